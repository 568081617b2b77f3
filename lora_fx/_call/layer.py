"""One module's share of a call: its entries, applied beside it or in place of its tensors."""

from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._distributed.gather import is_distributed
from .._errors import UnsupportedError
from .._layers.attention import attend
from .._layers.matmul import per_span, select
from .._layers.quantized import (
    is_quantized,
    lacks_backward,
    lean_linear,
    saves_unpacked_weight,
    unpacked_linear,
)
from .._layers.rules import Rule
from .._model.tree import SLOTS
from .._routing import beside
from .._routing.beside import Base
from .._routing.replaced import with_tokens, with_weight
from .._routing.spans import FIRST, FIRST_OR_POSITIONS, refuse_tokens
from .._torch.dynamo import never_a_graph
from .._torch.modules import RunningNorm
from .._torch.tensors import in_dead_checkpoint
from .._value.entries import Entry, Factors, Replacement, Tokens
from .tensors import AdaptedTensors

Inputs = tuple[Any, ...]  # a layer's positional arguments, of which only the first is looked at


def require_gradient_path() -> None:
    if not torch.is_grad_enabled() and not torch.compiler.is_compiling() and in_dead_checkpoint():
        raise UnsupportedError(
            "the adapter would get no gradients: it runs under a reentrant checkpoint none of "
            "whose inputs requires grad. Pass use_reentrant=False, or make the input require grad"
        )


def refuse_split(path: str, reason: str) -> NoReturn:
    raise UnsupportedError(
        f"{path!r} is split over several ranks in a way that an adapter cannot follow: {reason}. "
        "Linear layers and embeddings can be split column-wise or row-wise. Leave this layer out "
        "of the adapter or of the plan, or lx.merge the adapter before splitting the model"
    )


def _is_cross_attention(args: Inputs, kwargs: dict[str, Any]) -> bool:
    given = dict(zip(("query", "key"), args, strict=False)) | kwargs
    return given["query"] is not given["key"]


def _is_norm_of_each_token(module: nn.Module) -> bool:
    """Models bring their own layer and RMS norms, which have only their names in common."""
    return "Norm" in type(module).__name__ and not isinstance(module, (RunningNorm, nn.GroupNorm))


class Layer(AdaptedTensors):
    """What runs in place of a module's forward."""

    @never_a_graph(callees=True)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._enter_forward()
        return self._run(args, kwargs)

    def _enter_forward(self) -> None:
        self._enter()
        if self.route.wants_gradients:
            require_gradient_path()

    def _refuse_foreign(self) -> None:
        if self.foreign is not None:
            raise UnsupportedError(
                f"{self.facts.path!r} has had its forward replaced, so the adapter's tensors "
                "cannot reach it: give it a class of its own, or leave it out of the adapter"
            )

    def _run(self, args: Inputs, kwargs: dict[str, Any]) -> Any:
        rule, own = self.kind.rule, self.parts.get("")
        if any(is_distributed(self.base._parameters.get(name)) for name in self.names):
            refuse_split(self.facts.path, "its tensors became DTensors only during the call")
        if rule is None or not self._is_known():
            return self._own_forward(self.names, args, kwargs)
        if rule.name == "attention":
            self._refuse_foreign()
            if self.route.by_token and own is not None and _is_cross_attention(args, kwargs):
                refuse_tokens(self.facts.path, "its keys may be of another sequence")
            extra = self._for_all_rows("bias_k"), self._for_all_rows("bias_v")
            return attend(
                cast(nn.MultiheadAttention, self.module), self._project, extra, *args, **kwargs
            )
        if not args:
            kwargs = dict(kwargs)
            args = (kwargs.pop(next(iter(kwargs))),)

        def run(x: Tensor) -> Tensor:
            return self._without_update((x, *args[1:]), kwargs)

        if own is None:
            return run(args[0])
        return self._beside(own, args[0], self._base(run, self._bias))

    def _is_known(self) -> bool:
        """Whether the layer computes what its rule says. A quantized subclass is taken to."""
        if self.kind.is_stock:
            return bool(self.rule.refusal(self.base) is None)
        weight = self.own(self.rule.weight_name)
        return weight is not None and is_quantized(weight)

    # The update beside a layer.

    def _base(self, run: Callable[[Tensor], Tensor], bias: Callable[[], Tensor | None]) -> Base:
        return Base(self.rule, self.base, run, self._matrix, bias)

    def _beside(self, entry: Entry, x: Tensor, base: Base) -> Tensor:
        """The output of `base.run`, changed as the entry says."""
        extent = self.route.extent
        if extent is None:
            return self._changed(entry, x, base.run(x), base)
        is_shared = not x.is_floating_point() and x.ndim > 1 and x.shape[0] == 1
        if is_shared and self.facts.rows in (FIRST, FIRST_OR_POSITIONS):  # all rows' positions
            x = x.expand(extent.shape[0] * self.route.beams, *x.shape[1:])
        spans, run = self._spans(x), base.run
        base = base._replace(run=lambda split: spans.split(run(spans.join(split))))
        return spans.join(self._changed(entry, spans.split(x), spans.split(run(x)), base))

    def _changed(self, entry: Entry, x: Tensor, y: Tensor, base: Base) -> Tensor:
        if isinstance(entry, Factors):
            return beside.adapted(base, entry, x, y, self._choice())
        if isinstance(entry, Tokens):
            return with_tokens(base, entry, x, y, self._choice())
        assert isinstance(entry, Replacement)
        weights = self._replacement("weight", entry)
        return with_weight(base, weights, x, y, self._choice_with_value(entry))

    def _project(self, x: Tensor, part: slice) -> Tensor:
        """A slice of attention's packed projection."""
        weight, packed = self._weight()[part], self._for_all_rows("in_proj_bias")
        bias, own = None if packed is None else packed[part], self.parts.get("")
        if not isinstance(own, Factors):
            return F.linear(x, weight, bias)
        f = own._replace(
            b=own.b[..., part, :],
            magnitude=None if own.magnitude is None else own.magnitude[..., part],
            bias=None if own.bias is None else own.bias[..., part],
        )
        base = self._base(lambda x: F.linear(x, weight, bias), lambda: bias)
        return self._beside(f, x, base._replace(matrix=lambda: weight))

    # Tensors in place of the module's own.

    def _has_weight_by_span(self) -> bool:
        """Whether spans differ in a whole weight that `with_weight` can use where it lies."""
        if self.route.extent is None or not isinstance(self.parts.get("weight"), Replacement):
            return False
        rule = self.kind.rule
        if rule is None or rule.refusal(self.base) is not None:
            return False
        return type(rule) is Rule or rule.name in ("embedding", "transposed")

    def _without_update(self, args: Inputs, kwargs: dict[str, Any]) -> Tensor:
        names = {name for name in self.parts if name}
        if names <= {"weight", "bias"} and self.foreign is None and self._has_weight_by_span():
            base = self._base(lambda x: self._frozen((x,), kwargs), lambda: self.own("bias"))
            y = self._beside(self.parts["weight"], args[0], base)
        elif names <= {"bias"}:
            y = self._frozen(args, kwargs)
        else:
            replaced = tuple(name for name in self.parts if name)
            return cast(Tensor, self._own_forward(replaced, args, kwargs))
        if "bias" not in names:
            return y
        # Adding the difference leaves the layer's own call, perhaps a quantized one, as it is.
        shift = self._value("bias", rounded=False) - cast(Tensor, self.own("bias"))
        spans = None if self.route.extent is None else self._spans(args[0])
        y = y if spans is None else spans.split(y)
        y = y + per_span(shift.to(y.dtype), y, 1).movedim(-1, self.rule.feature_axis)
        return y if spans is None else spans.join(y)

    def _own_weight(self) -> Tensor:
        return cast(Tensor, self.own("weight"))

    def _frozen(self, args: Inputs, kwargs: dict[str, Any]) -> Tensor:
        """The output of the layer as it is without the adapter."""
        base, is_stock = cast(nn.Linear, self.base), self.kind.is_stock and self.foreign is None
        if is_stock and saves_unpacked_weight(base):
            passes_gradients = torch.is_grad_enabled() and args[0].requires_grad
            if self.route.wants_gradients or passes_gradients:
                return lean_linear(base, self._own_weight(), self.own("bias"), args[0])
        if torch.is_grad_enabled() and lacks_backward(base) and args[0].requires_grad:
            if not is_stock:
                raise UnsupportedError(
                    f"{self.facts.path!r} repacked its weight for inference in eval mode, and its "
                    "forward now has no backward: load the model again, and keep it in train mode"
                )
            return unpacked_linear(base, self._own_weight(), self.own("bias"), args[0])
        return cast(Tensor, self.run_forward({}, args, kwargs))

    def _own_forward(self, names: tuple[str, ...], args: Inputs, kwargs: dict[str, Any]) -> Any:
        """The forward of the module's class, with the adapter's version of `names`."""
        if not names:
            return self.run_forward({}, args, kwargs)
        self._refuse_foreign()
        replaced = [name for name in self.parts if name]
        is_leaf = all(name == SLOTS for name in self.base._modules)
        if self.route.extent is None or not replaced:
            updated = names[len(replaced) :]
            values = {n: self.lazy(n) if n in updated else self._value(n) for n in names}
            return self.run_forward(values, args, kwargs)
        # A subclass of an embedding ends in `F.embedding`, which a lazy tensor does without copies.
        is_large = self._has_weight_by_span() and (
            self.route.by_token or self.rule.name == "embedding"
        )
        if is_large or not is_leaf or len(replaced) < len(names) or len(args) != 1 or kwargs:
            values = {name: self.lazy(name) for name in names}  # any other use of one raises
            return self.run_forward(values, args, kwargs)
        if self.route.by_token and not _is_norm_of_each_token(self.base):
            refuse_tokens(self.facts.path, "each of its outputs may read several tokens")
        spans = self._spans(args[0])

        def one_span(values: dict[str, Tensor], x: Tensor) -> Any:
            return self.run_forward(values, (x,), {})

        values = {name: self._value(name) for name in names}
        result = torch.vmap(one_span, randomness="different")(values, spans.split(args[0]))
        if isinstance(result, Tensor):
            return spans.join(result)
        return tuple(spans.join(tensor) for tensor in result)

    # What a `LazyTensor` asks for.

    def is_own_product(self, name: str, lookup: bool) -> bool:
        """Whether `F.embedding`, or else `F.linear`, on this tensor is the layer's own product."""
        if "" not in self.parts and not self._has_weight_by_span():
            return False
        rule = self.rule
        return name == rule.weight_name and rule.name == ("embedding" if lookup else "linear")

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self._enter()
        entry, by_span = self.parts.get(""), self._has_weight_by_span()
        weight = cast(Tensor, self.own("weight")) if by_span else self._weight()
        if isinstance(entry, Factors):
            entry = entry._replace(bias=None)  # whoever reads the weight reads the bias too

        def run(x: Tensor) -> Tensor:
            if x.is_floating_point():
                return F.linear(x, weight, bias)
            return F.embedding(x, weight, cast(nn.Embedding, self.base).padding_idx)

        base = whole = self._base(run, lambda: bias)
        if by_span:
            base = base._replace(run=lambda x: self._beside(self.parts["weight"], x, whole))
        return base.run(x) if entry is None else self._beside(entry, x, base)

    def add_bias(self, name: str, y: Tensor) -> Tensor:
        self._enter()
        if self.route.extent is None:
            return y + self.dense(name).to(y.dtype)
        spans, own, choice = self._spans(y), self.parts.get(""), self._choice()
        bias = self._value(name) if name in self.parts else self.own(name)
        bias = y.new_zeros(y.shape[-1]) if bias is None else bias
        if isinstance(own, Factors) and (shift := choice.bias(own)) is not None:
            bias = bias + select(choice.any_on, shift.expand(spans.number, -1), 0)
        split = spans.split(y)
        return spans.join(split + per_span(bias.to(y.dtype), split, 1))
