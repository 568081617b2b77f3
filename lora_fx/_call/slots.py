"""`Slots`: one module's share of an adapter, held as parameters inside a bound model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.route import Place, Route
from .._model.tree import SLOTS
from .._value.entries import Entry, follow, is_trained, pack, tensors_of, unpack, with_fields
from .layer import Layer
from .lazy import lazy


class Slots(nn.Module):
    """The tensors are only ever used inside this module's forward, so FSDP can wrap it alone.

    It has to when the base's dtype or `requires_grad` differs: one FSDP unit takes only one.
    """

    def __init__(self, parts: dict[str, Entry], tied: tuple[str, ...], names: tuple[str, ...]):
        super().__init__()
        self.layout, self.tied, self.names = pack(parts)[0], tied, names
        self.replaces = any(parts)
        fields, data = [], []
        for part in sorted(parts):
            for field, tensor in tensors_of(parts[part]).items():
                name = f"{part}_{field}" if part else field
                fields.append(name)
                if isinstance(tensor, nn.Parameter):
                    self.register_parameter(name, tensor)
                elif field == "value" or is_trained(parts[part], field):
                    self.register_buffer(name, tensor)
                else:  # not a buffer: DDP would rewrite it in place, and .half() would round it
                    setattr(self, name, tensor)
                    data.append(name)
        self.fields, self.data = tuple(fields), tuple(data)
        self.shapes = tuple(getattr(self, name).shape for name in fields)

    def parts(self) -> dict[str, Entry]:
        return unpack(self.layout, [getattr(self, name) for name in self.fields])

    def forward(self, use: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        parts = self.parts()
        for name in self.tied:
            parts[name] = follow(parts[name])
        return use(parts, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow `.to()`, but keep the values through `.to_empty()`, which is for the base."""
        before = {name: getattr(self, name).data for name in self.fields if name not in self.data}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        with torch.no_grad():
            for name, old in before.items():
                new = getattr(self, name)
                old, new = [t.to_local() if hasattr(t, "to_local") else t for t in (old, new)]
                if not old.is_meta and not new.is_meta and new.data_ptr() != old.data_ptr():
                    new.copy_(old)
        for name in self.data:
            tensor = getattr(self, name)
            setattr(self, name, tensor.to(fn(tensor).device))
        return self

    def get_extra_state(self) -> Tensor:
        """The scales and token ids, so that a state dict carries the whole adapter."""
        flat = [getattr(self, name).detach().flatten().cpu().double() for name in self.data]
        return torch.cat([torch.zeros(0, dtype=torch.float64), *flat])

    def set_extra_state(self, state: object) -> None:
        if not isinstance(state, Tensor):  # Distributed Checkpoint's stand-in for a missing key
            return
        tensors = [getattr(self, name) for name in self.data]
        for tensor, values in zip(tensors, state.split([t.numel() for t in tensors]), strict=False):
            tensor.detach().copy_(values.view(tensor.shape))

    def extra_repr(self) -> str:
        return ", ".join(self.fields)


def as_parameters(entry: Entry) -> Entry:
    """Trained leaves as Parameters on the same storage. Other tensors keep their history."""
    tensors = tensors_of(entry).items()
    leaves = {k: t for k, t in tensors if is_trained(entry, k) and t.is_leaf}
    return with_fields(
        entry, {k: nn.Parameter(t.detach(), t.requires_grad) for k, t in leaves.items()}
    )


class SlotLayer:
    """A `Layer` that asks the module's slots for its entries each time: FSDP replaces them."""

    def __init__(self, module: Any, cls: Any, route: Route, place: Place) -> None:
        self.module, self.cls, self.route, self.place = module, cls, route, place
        self.derived: dict[str, Any] | None = {} if module._modules[SLOTS].replaces else None

    @property
    def names(self) -> tuple[str, ...]:
        names: tuple[str, ...] = self.module._modules[SLOTS].names
        return names

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def use(parts: dict[str, Entry], /, *args: Any, **kwargs: Any) -> Any:
            layer = Layer(self.module, self.cls, parts, self.route, self.place)
            layer.derived = self.derived
            return method(layer, *args, **kwargs)

        return self.module._modules[SLOTS](use, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(Layer.forward, *args, **kwargs)

    def attribute(self, name: str) -> Tensor:
        return lazy(self, name, self.route.training)

    def takes(self, name: str, lookup: bool) -> bool:
        return bool(self._call(Layer.takes, name, lookup))

    def product(self, x: Tensor, bias: Any) -> Any:
        return self._call(Layer.product, x, bias)

    def add_bias(self, name: str, y: Tensor) -> Any:
        return self._call(Layer.add_bias, name, y)

    def dense(self, name: str) -> Any:
        return self._call(lambda layer: layer.dense(name).clone())  # FSDP frees the original
