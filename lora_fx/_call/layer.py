"""One module's share of a call: its entries, applied beside it or in place of its tensors."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional as F

from .._distributed.gather import is_distributed
from .._errors import UnsupportedError
from .._layers import lowrank, simple
from .._layers.attention import attend
from .._layers.lowrank import Base
from .._layers.products import per_row
from .._layers.quantized import has_torchao_weight, is_quantized, lean_linear
from .._layers.route import FIRST, select
from .._layers.tokens import with_tokens
from .._model.tree import SLOTS
from .._torch.dynamo import never_a_graph
from .._torch.tensors import in_dead_checkpoint
from .._value.entries import Entry, Factors, Tokens
from .tensors import Tensors


def require_gradient_path() -> None:
    if not torch.compiler.is_compiling() and not torch.is_grad_enabled() and in_dead_checkpoint():
        raise UnsupportedError(
            "the adapter would get no gradients: it runs under a reentrant checkpoint none of "
            "whose inputs requires grad. Pass use_reentrant=False, or make the input require grad"
        )


def refuse_tensor_parallel(path: str) -> NoReturn:
    raise UnsupportedError(
        f"{path!r} is split by tensor parallelism, which lora_fx cannot run yet: shard the model "
        "with fully_shard, or lx.merge the adapter before splitting it"
    )


class Layer(Tensors):
    """What runs in place of a module's forward."""

    @never_a_graph(callees=True)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        own = self.parts.get("")
        self.note_reached(self.place.path)
        if self.route.training:
            require_gradient_path()
        if len(args) == len(self.parts) == 1 and not kwargs and self._is_simple(own):
            return simple.adapted(self.base, own, args[0])
        return self._run(args, kwargs)

    def _is_simple(self, own: Entry | None) -> TypeGuard[Factors]:
        """Whether this is the usual case: one adapter's bare factors on a plain `nn.Linear`."""
        route = self.route
        if not self.kind.is_linear or route.stacked or route.on is not None:
            return False
        return isinstance(own, Factors) and simple.applies(self.base, own) and self.foreign is None

    def _refuse_foreign(self) -> None:
        if self.foreign is not None:
            raise UnsupportedError(
                f"{self.place.path!r} has had its forward replaced, so the adapter's tensors "
                "cannot reach it: give it a class of its own, or leave it out of the adapter"
            )

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rule, own = self.kind.rule, self.parts.get("")
        if any(is_distributed(self.base._parameters.get(name)) for name in self.names):
            refuse_tensor_parallel(self.place.path)
        if rule is None or not self._is_known():
            return self._own_forward(self.names, args, kwargs)
        if rule.name == "attention":
            self._refuse_foreign()
            extra = self._for_all_rows("bias_k"), self._for_all_rows("bias_v")
            return attend(self.module, self._project, extra, *args, **kwargs)
        if not args:
            kwargs = dict(kwargs)
            args = (kwargs.pop(next(iter(kwargs))),)

        def run(x: Tensor) -> Any:
            return self._without_update((x, *args[1:]), kwargs)

        if own is None:
            return run(args[0])
        return self._beside(self.route.pick(own), args[0], self._base(run, self._bias))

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
        marker = self.route.marker
        if marker is None:
            return self._gated(entry, x, base.run(x), base)
        if (
            not x.is_floating_point()
            and x.ndim > 1
            and x.shape[0] == 1
            and self.place.layout == FIRST
        ):
            x = x.expand(marker.shape[0], *x.shape[1:])  # positions that all rows share
        rows, run = self._rows(x), base.run
        base = base._replace(run=lambda split: rows.split(run(rows.join(split))))
        return rows.join(self._gated(entry, rows.split(x), rows.split(run(x)), base))

    def _gated(self, entry: Entry, x: Tensor, y: Tensor, base: Base) -> Tensor:
        on, start = self.route.on, y
        if on is not None and torch.is_grad_enabled():
            # Keep an inf in a row that is off out of the adapter's gradients too.
            x = select(on, x, 0) if x.is_floating_point() else x
            start = y if getattr(entry, "magnitude", None) is None else select(on, y, 0)
        if isinstance(entry, Tokens):
            return select(on, with_tokens(base, entry, x, start), y)
        assert isinstance(entry, Factors)
        return select(on, lowrank.adapted(base, entry, x, start), y)

    def _project(self, x: Tensor, part: slice) -> Tensor:
        """A slice of attention's packed projection."""
        weight, packed = self._weight()[part], self._for_all_rows("in_proj_bias")
        bias, own = None if packed is None else packed[part], self.parts.get("")
        if not isinstance(own, Factors):
            return F.linear(x, weight, bias)
        f = self.route.pick(own)
        f = f._replace(
            b=f.b[..., part, :],
            magnitude=None if f.magnitude is None else f.magnitude[..., part],
            bias=None if f.bias is None else f.bias[..., part],
        )
        base = self._base(lambda x: F.linear(x, weight, bias), lambda: bias)
        return self._beside(f, x, base._replace(matrix=lambda: weight))

    # Tensors in place of the module's own.

    def _without_update(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = tuple(name for name in self.parts if name)
        if names not in ((), ("bias",)):
            return self._own_forward(names, args, kwargs)
        if self.route.training and has_torchao_weight(self.base):
            y = lean_linear(self.base, args[0])
        else:
            y = self.run_forward({}, args, kwargs)
        if not names:
            return y
        # Adding the difference leaves the layer's own call, perhaps a quantized one, as it is.
        axis = self.rule.feature_axis
        shift = self._value("bias", rounded=False) - self.own("bias")
        rows = None if self.route.marker is None else self._rows(args[0])
        y = y if rows is None else rows.split(y)
        y = y + per_row(shift.to(y.dtype), y, 1).movedim(-1, axis)
        return y if rows is None else rows.join(y)

    def _own_forward(
        self, names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The forward of the module's class, with the adapter's version of `names`."""
        if not names:
            return self.run_forward({}, args, kwargs)
        self._refuse_foreign()
        replaced = [name for name in self.parts if name]
        is_leaf = all(name == SLOTS for name in self.base._modules)
        if self.route.marker is None or not replaced:
            updated = names[len(replaced) :]
            values = {n: self.lazy(n) if n in updated else self._value(n) for n in names}
            return self.run_forward(values, args, kwargs)
        if not is_leaf or len(replaced) < len(names) or len(args) != 1 or kwargs:
            values = {name: self.lazy(name) for name in names}  # each raises if it is used
            return self.run_forward(values, args, kwargs)
        rows = self._rows(args[0])

        def one_row(values: dict[str, Tensor], x: Tensor) -> Any:
            return self.run_forward(values, (x,), {})

        values = {name: self._value(name) for name in names}
        result = torch.vmap(one_row, randomness="different")(values, rows.split(args[0]))
        if isinstance(result, Tensor):
            return rows.join(result)
        return tuple(rows.join(tensor) for tensor in result)

    # What a `LazyTensor` asks for.

    def is_own_product(self, name: str, lookup: bool) -> bool:
        """Whether `F.embedding`, or else `F.linear`, on this tensor is the layer's own product."""
        rule = self.rule
        if "" not in self.parts or name != rule.weight_name:
            return False
        return bool(rule.name == ("embedding" if lookup else "linear"))

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self.note_reached(self.place.path)
        module, weight, entry = self.base, self._weight(), self.route.pick(self.parts[""])
        if isinstance(entry, Factors):
            entry = entry._replace(bias=None)  # whoever reads the weight reads the bias too

        def run(x: Tensor) -> Tensor:
            if x.is_floating_point():
                return F.linear(x, weight, bias)
            return F.embedding(x, weight, module.padding_idx)

        return self._beside(entry, x, self._base(run, lambda: bias))

    def add_bias(self, name: str, y: Tensor) -> Tensor:
        self.note_reached(self.place.path)
        if self.route.marker is None:
            return y + self.dense(name).to(y.dtype)
        rows, own = self._rows(y), self.parts.get("")
        bias = self._value(name) if name in self.parts else self.own(name)
        bias = y.new_zeros(y.shape[-1]) if bias is None else bias
        if isinstance(own, Factors) and own.bias is not None:
            merged: Any = lowrank.merged_bias(bias, self.route.pick(own))
            bias = select(self.route.on, merged.expand(rows.number, -1), bias)
        split = rows.split(y)
        return rows.join(split + per_row(bias.to(y.dtype), split, 1))
