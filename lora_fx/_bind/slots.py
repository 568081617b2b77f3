"""`Slots`: one module's share of an adapter, held as parameters inside a bound model."""

import warnings
from collections.abc import Callable
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from .._errors import LoraWarning, UnsupportedError
from .._value.entries import Entry, follow, is_trained, pack, tensors_of, unpack, with_fields

R = TypeVar("R")


class Slots(nn.Module):
    """The `lora_fx` child of an adapted layer in a bound model. It holds that layer's tensors.

    Under a sharding wrapper they are only used inside this module's forward, so it can be a unit
    of its own. It has to be when the base's dtype or `requires_grad` differs from the adapter's.

    Args:
        parts: The layer's entries: under "" for the layer, else by the name of its tensor.
        tied: The parts that follow another layer's entry.
        names: The layer's tensors that the entries change.
        in_bank: Whether the tensors are a bank's own, which a refill writes to.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 3)).requires_grad_(False)
        >>> isinstance(lx.bind(model, lx.init(model))[0].lora_fx, lx.Slots)
        True
    """

    in_bank = False
    destination: torch.device | None = None  # where a bank's tensors are sent in each call

    def __init__(
        self,
        parts: dict[str, Entry],
        tied: tuple[str, ...],
        names: tuple[str, ...],
        in_bank: bool = False,
    ) -> None:
        super().__init__()
        self.layout, self.tied, self.names, self.in_bank = pack(parts)[0], tied, names, in_bank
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

    def tensors(self) -> list[Tensor]:
        tensors = [getattr(self, name) for name in self.fields]
        return tensors if self.destination is None else [t.to(self.destination) for t in tensors]

    def parts(self) -> dict[str, Entry]:
        return unpack(self.layout, self.tensors())

    def resolved(self) -> dict[str, Entry]:
        """The parts as the layer uses them, with ties followed."""
        parts = self.parts()
        for name in self.tied:
            parts[name] = follow(parts[name])
        return parts

    def forward(self, use: Callable[..., R], /, *args: object, **kwargs: object) -> R:
        return use(self.resolved(), *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to()`, but keep the values through `.to_empty()`, which is for the base."""
        if self.in_bank:
            return self._stay_in_bank(fn)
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
            device = fn(tensor).device
            if device.type != "meta":  # a few numbers, which a state dict needs
                setattr(self, name, tensor.to(device))
        return self

    def _stay_in_bank(self, fn: Callable[[Tensor], Tensor]) -> Self:
        """A copy would miss the bank's refills. Each layer casts what it takes in any case."""
        home = getattr(self, self.fields[0]).device
        device = fn(torch.empty(0, device=self.destination or home)).device
        if device != home:
            warnings.warn(
                f"the bound model has moved to {device} and its bank is on {home}, so each call "
                "will copy the bank: move the model first, then make the bank and bind",
                LoraWarning,
                stacklevel=2,
            )
        self.destination = None if device == home else device
        return self

    def get_extra_state(self) -> Tensor:
        """The scales and token ids, so that a state dict carries the whole adapter."""
        flat = [getattr(self, name).detach().flatten().cpu().double() for name in self.data]
        return torch.cat([torch.zeros(0, dtype=torch.float64), *flat])

    def set_extra_state(self, state: object) -> None:
        if not isinstance(state, Tensor):  # Distributed Checkpoint's stand-in for a missing key
            return
        if torch.equal(state.cpu(), self.get_extra_state()):
            return
        if self.in_bank:
            raise UnsupportedError("these scales are a bank's: refill it with bank.set_ instead")
        sizes = [getattr(self, name).numel() for name in self.data]
        for name, values in zip(self.data, state.split(sizes), strict=True):
            old = getattr(self, name)  # not written to: the adapter that was bound has it too
            setattr(self, name, values.view(old.shape).to(old.device, old.dtype, copy=True))

    def extra_repr(self) -> str:
        return ", ".join(self.fields)


def as_parameters(entry: Entry) -> Entry:
    """Trained leaves as Parameters on the same storage. Other tensors keep their history."""
    tensors = tensors_of(entry).items()
    leaves = {k: t for k, t in tensors if is_trained(entry, k) and t.is_leaf}
    return with_fields(
        entry, {k: nn.Parameter(t.detach(), t.requires_grad) for k, t in leaves.items()}
    )
