"""One module's share of a call: its entries, applied beside it or in place of its tensors."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional as F

from .._errors import UnsupportedError
from .._layers import lowrank, simple
from .._layers.attention import attend
from .._layers.lowrank import Base
from .._layers.products import per_row
from .._layers.quantized import has_torchao_weight, is_quantized, lean_linear
from .._layers.route import FIRST, select
from .._layers.tokens import with_tokens
from .._model.tree import SLOTS
from .._torch.tensors import in_dead_checkpoint
from .._value.entries import Entry, Factors, Tokens
from .lazy import lazy
from .shadow import Swapped
from .tensors import Tensors

INNER = "_lora_fx_inner"  # in a bound model: a forward that was set on the instance


def bare_forward(module: Any, bound: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the module's forward, without what `lx.bind` or accelerate put around it."""
    state = module.__dict__
    if "_old_forward" in state and (INNER in state or not bound):
        return module._old_forward(*args, **kwargs)
    if not bound:
        return module.forward(*args, **kwargs)
    if INNER in state:
        return getattr(module, INNER)(*args, **kwargs)
    return module._lora_fx_class.forward(module, *args, **kwargs)


def require_gradient_path() -> None:
    if not torch.compiler.is_compiling() and not torch.is_grad_enabled() and in_dead_checkpoint():
        raise UnsupportedError(
            "the adapter would get no gradients: it runs under a reentrant checkpoint none of "
            "whose inputs requires grad. Pass use_reentrant=False, or make the input require grad"
        )


class Layer(Tensors):
    """What a shadow runs in place of its module's forward."""

    def attribute(self, name: str) -> Tensor:
        return lazy(self, name, self.route.training)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module, route, own = self.module, self.route, self.parts.get("")
        if route.training:
            require_gradient_path()
        if "_hf_hook" not in module.__dict__:
            if len(args) == len(self.parts) == 1 and not kwargs and self._is_simple(own):
                return simple.adapted(module, own, args[0])
            return self._run(args, kwargs)
        args, kwargs = module._hf_hook.pre_forward(module, *args, **kwargs)  # accelerate
        return module._hf_hook.post_forward(module, self._run(args, kwargs))

    def _is_simple(self, own: Entry | None) -> TypeGuard[Factors]:
        """Whether this is the usual case: one adapter's bare factors on a plain `nn.Linear`."""
        route = self.route
        if not self.cls._lora_fx_linear or route.stacked or route.on is not None:
            return False
        return isinstance(own, Factors) and simple.applies(self.module, own) and not self._patched()

    def _patched(self) -> bool:
        """Whether the module has been given a forward of its own, other than accelerate's."""
        state = self.module.__dict__
        name = INNER if self.cls._lora_fx_bound else "forward"
        return name in state and "_hf_hook" not in state

    def _refuse_patched(self) -> None:
        if self._patched():
            raise UnsupportedError(
                f"{self.place.path!r} has had its forward replaced, so the adapter's tensors "
                "cannot reach it: give it a class of its own, or leave it out of the adapter"
            )

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rule, own = self.cls._lora_fx_rule, self.parts.get("")
        if rule is None or not self._is_known():
            return self._own_forward(self.names, args, kwargs)
        if rule.name == "attention":
            self._refuse_patched()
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
        if self.cls._lora_fx_stock:
            return bool(self.cls._lora_fx_rule.refusal(self.module) is None)
        return is_quantized(getattr(self.module, self.cls._lora_fx_rule.weight_name))

    # The update beside a layer.

    def _base(self, run: Callable[[Tensor], Tensor], bias: Callable[[], Tensor | None]) -> Base:
        return Base(self.cls._lora_fx_rule, self.module, run, self._matrix, bias)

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
        if self.route.training and has_torchao_weight(self.module):
            y = lean_linear(self.module, args[0])
        else:
            y = bare_forward(self.module, self.cls._lora_fx_bound, args, kwargs)
        if not names:
            return y
        # Adding the difference leaves the layer's own call, perhaps a quantized one, as it is.
        axis = self.cls._lora_fx_rule.feature_axis
        shift = self._value("bias", rounded=False) - self.module.bias
        rows = None if self.route.marker is None else self._rows(args[0])
        y = y if rows is None else rows.split(y)
        y = y + per_row(shift.to(y.dtype), y, 1).movedim(-1, axis)
        return y if rows is None else rows.join(y)

    def _own_forward(
        self, names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The forward of the module's class, with the adapter's version of `names`."""
        if not names:
            return bare_forward(self.module, self.cls._lora_fx_bound, args, kwargs)
        self._refuse_patched()
        replaced = [name for name in self.parts if name]
        is_leaf = all(name == SLOTS for name in self.module._modules)
        if self.route.marker is None or not replaced:
            updated = names[len(replaced) :]
            values = {n: self.attribute(n) if n in updated else self._value(n) for n in names}
            return Swapped(self.module, values, self.derived).forward(*args, **kwargs)
        if not is_leaf or len(replaced) < len(names) or len(args) != 1 or kwargs:
            values = {name: self.attribute(name) for name in names}  # each raises if it is used
            return Swapped(self.module, values, self.derived).forward(*args, **kwargs)
        rows = self._rows(args[0])

        def one_row(values: dict[str, Tensor], x: Tensor) -> Any:
            return Swapped(self.module, values, {}).forward(x)

        values = {name: self._value(name) for name in names}
        result = torch.vmap(one_row, randomness="different")(values, rows.split(args[0]))
        if isinstance(result, Tensor):
            return rows.join(result)
        return tuple(rows.join(tensor) for tensor in result)

    # What a `LazyTensor` asks for.

    def takes(self, name: str, lookup: bool) -> bool:
        """Whether `F.embedding`, or else `F.linear`, on this tensor is the layer's own product."""
        rule = self.cls._lora_fx_rule
        if "" not in self.parts or name != rule.weight_name:
            return False
        return bool(rule.name == ("embedding" if lookup else "linear"))

    def product(self, x: Tensor, bias: Any) -> Tensor:
        module, weight, entry = self.module, self._weight(), self.route.pick(self.parts[""])
        if isinstance(entry, Factors):
            entry = entry._replace(bias=None)  # whoever reads the weight reads the bias too

        def run(x: Tensor) -> Tensor:
            if x.is_floating_point():
                return F.linear(x, weight, bias)
            return F.embedding(x, weight, module.padding_idx)

        return self._beside(entry, x, self._base(run, lambda: bias))

    def add_bias(self, name: str, y: Tensor) -> Tensor:
        if self.route.marker is None:
            return y + self.dense(name).to(y.dtype)
        rows, own = self._rows(y), self.parts.get("")
        bias = self._value(name) if name in self.parts else getattr(self.module, name)
        bias = y.new_zeros(y.shape[-1]) if bias is None else bias
        if isinstance(own, Factors) and own.bias is not None:
            merged: Any = lowrank.merged_bias(bias, self.route.pick(own))
            bias = select(self.route.on, merged.expand(rows.number, -1), bias)
        split = rows.split(y)
        return rows.join(split + per_row(bias.to(y.dtype), split, 1))
