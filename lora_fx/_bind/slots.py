"""`Slots`: one module's share of an adapter, held as parameters inside a bound model."""

import warnings
from collections.abc import Callable
from typing import Self, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._errors import LoraWarning, UnsupportedError
from .._libraries import first
from .._model.libraries import LIBRARIES
from .._value.entries import (
    Entry,
    Factors,
    Layout,
    follow,
    is_trained,
    pack,
    tensors_of,
    unpack,
    with_fields,
)

R = TypeVar("R")


_DROPOUT = "input_dropout"  # not "dropout", which names a bank's tensor of rates
_BARE = pack({"": Factors(torch.empty(0), torch.empty(0), torch.empty(0))})[
    0
]  # the layout of factors alone


class Slots(nn.Module):
    """The `lora_fx` child of an adapted layer in a bound model. It holds that layer's tensors.

    Under a sharding wrapper they are only used inside this module's forward, so it can be a unit
    of its own. It has to be when the base's dtype or `requires_grad` differs from the adapter's.

    If the layer's update has dropout, an `nn.Dropout` child holds the rate. Code that sets `p = 0`
    on every such module of a model therefore turns this dropout off too.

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

    layout: Layout
    tied: tuple[str, ...]
    names: tuple[str, ...]
    replaces: bool
    fields: tuple[str, ...]  # the names of all of its tensors
    shapes: tuple[torch.Size, ...]
    data: tuple[str, ...]  # those that are neither parameters nor buffers
    scale: Tensor  # if its entry for the layer is factors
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
        held: dict[str, Tensor] = {}
        data: dict[str, Tensor] = {}
        for part in sorted(parts):
            for field, tensor in tensors_of(parts[part]).items():
                name = f"{part}_{field}" if part else field
                held[name] = tensor
                if isinstance(tensor, nn.Parameter):
                    self._parameters[name] = tensor
                elif field == "value" or is_trained(parts[part], field):
                    self._buffers[name] = tensor
                else:  # not a buffer: DDP would rewrite it in place, and .half() would round it
                    data[name] = tensor
        # A module's own `__setattr__` would take a quarter of the time of `lx.bind`.
        state = vars(self)
        state.update(data, data=tuple(data), fields=tuple(held), layout=pack(parts)[0])
        state.update(tied=tied, names=names, in_bank=in_bank, replaces=any(parts))
        state.update(shapes=tuple([tensor.shape for tensor in held.values()]))
        self._add_dropout(parts.get(""))

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Release 0.1 had no such child. The tensors may be sharded or not yet unpickled.
        self._add_dropout(unpack(self.layout, [torch.empty(0)] * len(self.fields)).get(""))

    def _add_dropout(self, own: Entry | None) -> None:
        """The child is never called: the layer applies the dropout, between its two products."""
        if isinstance(own, Factors) and _DROPOUT not in self._modules:
            # A bank's rates differ by adapter. They stay in force for as long as `p` is not 0.
            rate = 1.0 if isinstance(own.dropout, Tensor) else own.dropout
            if rate:
                self.add_module(_DROPOUT, nn.Dropout(rate).train(self.training))

    def tensors(self) -> list[Tensor]:
        """The tensors of all parts, on the device where the layer runs."""
        # `getattr` comes to this table too, but only after an exception.
        own = cast("dict[str, Tensor]", self._parameters)
        tensors = [own[name] if name in own else getattr(self, name) for name in self.fields]
        if self.destination is not None:
            return [t.to(self.destination) for t in tensors]
        # DataParallel and FSDP move a module's parameters and buffers without calling `.to()` on
        # it, which leaves the scales behind.
        device = tensors[int(self.fields[0] in self.data)].device  # token ids come before rows
        return [t if t.device == device else t.to(device, non_blocking=t.is_cpu) for t in tensors]

    def parts(self) -> dict[str, Entry]:
        return unpack(self.layout, self.tensors())

    def resolved(self) -> dict[str, Entry]:
        """The parts as the layer uses them, with ties followed and the dropout as it is set."""
        if self.layout == _BARE and self.destination is None and not self.tied:
            tensors = self._parameters  # the usual case, in a fraction of the steps
            a, b, scale = tensors.get("a"), tensors.get("b"), self.scale
            if a is not None and b is not None and scale.device == a.device:
                return {"": Factors(a, b, scale)}
        parts, dropout = self.parts(), self._modules.get(_DROPOUT)
        if dropout is not None and isinstance(own := parts[""], Factors):
            rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0  # it may be an Identity
            if not (rate and isinstance(own.dropout, Tensor)):
                parts[""] = own._replace(dropout=float(rate))
        for name in self.tied:
            parts[name] = follow(parts[name])
        return parts

    def forward(self, use: Callable[..., R], /, *args: object, **kwargs: object) -> R:
        return use(self.resolved(), *args, **kwargs)

    def register_forward_hook(
        self, hook: Callable[..., object], **options: bool
    ) -> RemovableHandle:
        if (reason := first(library.hook_refusal(hook) for library in LIBRARIES)) is not None:
            raise UnsupportedError(reason)
        return super().register_forward_hook(hook, **options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to()`, but keep the values through `.to_empty()`, which is for the base."""
        if self.in_bank:
            return self._stay_in_bank(fn)
        if fn(torch.empty(0, device="cpu")).itemsize == 1:  # 8-bit storage is for the base alone
            return self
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

    @property
    def _extra_state(self) -> Tensor:
        """Loaders that take each key of a state dict for an attribute look for this one too."""
        return self.get_extra_state()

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
