"""`Bank`: many adapters stacked along a slot axis, so that each row of a batch can take its own."""

import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._call.routing import require_in_range
from .._errors import MismatchError, OptionError, RowError, UnsupportedError, listing, suggest
from .._model.init import init
from .._model.targets import ALL_LINEAR, Targets
from .._torch.tensors import assert_in_graph, is_transformed, version
from .._value.adapter import Adapter, assemble
from .._value.entries import Entry, outline, pack, tensors_of, unpack, untied, with_fields
from .._value.origin import Origin, joined
from .._value.selection import Selection
from .._value.validate import float_dtype, positive_int
from . import refill
from .linear import Amounts, as_amounts, require_linear
from .padding import gathered, padded

Ids = Tensor | int | str | None | Sequence["Ids"]

_NAMES = threading.Lock()  # held only while names are read or changed


class Bank:
    """Made by `lx.stack` or `Bank.empty`. `bank.select(ids)` goes wherever an adapter goes."""

    def __init__(self, entries: Mapping[str, Entry], origin: Origin) -> None:
        self._layout, self._tensors = pack({p: refill.arranged(e) for p, e in entries.items()})
        self._origin = origin
        slots = self._tensors[0].shape[0]
        self._names: list[str | None] = [None] * slots
        self._held: list[refill.Held | None] = [None] * slots
        self._sources: list[Adapter] = []  # of a differentiable bank
        self._leaves: list[Adapter] = []  # the same, as given: perhaps distributed
        self._versions: list[list[int]] = []

    @classmethod
    def empty(
        cls,
        model: nn.Module,
        targets: Targets | None = ALL_LINEAR,
        *,
        slots: int,
        rank: int | Mapping[str, int],
        dtype: torch.dtype | None = None,
        **parts: Any,
    ) -> "Bank":
        """A bank for serving, sized ahead. An empty slot gives the base's output.

        `dtype` defaults to the base's. `parts` are `lx.init`'s keywords for what the slots may
        also hold: `dora`, `lora_bias`, `bias`, `full`, `tokens`, `compute_dtype` and so on.
        """
        positive_int("slots", slots)
        float_dtype("dtype", dtype)
        if dtype is None:
            floats = (
                p.dtype for p in model.parameters() if p.is_floating_point() and p.itemsize > 1
            )
            dtype = next(floats, torch.float32)
        template = init(model, targets, rank=rank, generator=torch.Generator(), **parts)
        entries = untied(template.detach().to(dtype))
        with torch.inference_mode(False):
            stored = {path: refill.empty_slots(entry, slots) for path, entry in entries.items()}
            return cls(stored, template.origin)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        filled = sum(held is not None for held in self._held)
        return f"Bank({filled} of {len(self)} slots filled, {len(outline(self._layout))} entries)"

    @property
    def names(self) -> list[str | None]:
        """Each slot's name, or None."""
        return list(self._names)

    def _slot(self, slot: Any) -> int:
        if isinstance(slot, str):
            if slot not in self._names:
                known = filter(None, self._names)
                raise RowError(f"the bank holds no adapter named {slot!r}{suggest(slot, known)}")
            return self._names.index(slot)
        if isinstance(slot, bool) or not hasattr(slot, "__index__") or not 0 <= slot < len(self):
            raise RowError(f"expected a name or a slot from 0 to {len(self) - 1}, got {slot!r}")
        return operator.index(slot)

    def __getitem__(self, slot: int | str) -> Adapter:
        """A copy of one adapter, at its own rank and with its own targets."""
        index = self._slot(slot)
        outline = self._held[index]
        if outline is None:
            raise RowError(f"slot {index} is empty")
        entries = refill.read(unpack(self._layout, self._tensors), index, outline)
        return Adapter(entries, origin=self._origin).requires_grad_(bool(self._sources))

    def __iter__(self) -> Any:
        return (self[slot] for slot, held in enumerate(self._held) if held is not None)

    def select(self, ids: Ids) -> Selection:
        """One adapter for the batch, one per row, or one per token. -1 or None is the base."""
        return self._selection(self._ids(ids, (0, 1, 2), "(), (rows,) or (rows, tokens)"), None)

    def mix(self, ids: Ids, weights: Amounts) -> Selection:
        """The weighted sum of k adapters' updates, for the batch, each row or each token."""
        require_linear(unpack(self._layout, self._tensors), "mix")
        slots = self._ids(ids, (1, 2, 3), "(k,), (rows, k) or (rows, tokens, k)")
        amounts = as_amounts(weights, "weights", 3, self._tensors[0])
        if slots.shape not in (amounts.shape, amounts.shape[-1:]):
            raise RowError(
                f"expected a weight for each id, got ids of shape {tuple(slots.shape)} "
                f"and weights of shape {tuple(amounts.shape)}"
            )
        return self._selection(slots.expand(amounts.shape).contiguous(), amounts.clone())

    def _ids(self, ids: Ids, axes: tuple[int, ...], shapes: str) -> Tensor:
        if not isinstance(ids, Tensor):
            ids = self._numbers(ids)
        integers = not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool)
        if ids.ndim not in axes or not ids.numel() or not integers:
            got = f"{ids.dtype} {tuple(ids.shape)}"
            raise RowError(f"ids must be names or integers of shape {shapes}, got {got}")
        return ids

    def _selection(self, ids: Tensor, weights: Tensor | None) -> Selection:
        ids, tensors = ids.to(torch.long, copy=True), self._tensors
        known = ids.device.type == "cpu" and not is_transformed()
        if known:
            require_in_range(ids, len(self))
        if self._sources:
            self._require_fresh()
            used = set(ids.reshape(-1).tolist()) if known else set(range(len(self)))
            if not used.issuperset(range(len(self))) and torch.is_grad_enabled():
                sources = enumerate(self._sources)
                tensors = _stacked([a if i in used else _unused(a) for i, a in sources])._tensors
        return Selection(self._layout, tensors, ids.to(tensors[0].device), None, weights)

    def _numbers(self, ids: Ids) -> Tensor:
        if torch.compiler.is_compiling():
            numbers, shape = self._flat_numbers(ids, 3)
        else:
            with _NAMES:
                numbers, shape = self._flat_numbers(ids, 3)
        return torch.tensor(numbers, dtype=torch.long).reshape(shape)

    def _flat_numbers(self, ids: object, axes: int) -> tuple[list[int], tuple[int, ...]]:
        """The slots that nested lists of names stand for, and the shape of those lists."""
        if not isinstance(ids, (list, tuple)) or not axes:
            return [-1 if ids is None or (type(ids) is int and ids == -1) else self._slot(ids)], ()
        parts = [self._flat_numbers(part, axes - 1) for part in ids]
        inner = parts[0][1] if parts else ()
        for _, shape in parts:
            if shape != inner:
                raise RowError(
                    f"the lists of ids must have one shape, got {inner} and {shape}: "
                    "pad the short ones with None"
                )
        return [number for numbers, _ in parts for number in numbers], (len(parts), *inner)

    def _require_fresh(self) -> None:
        message = "an adapter has changed since lx.stack copied it: stack the adapters in each step"
        entries = unpack(self._layout, self._tensors)
        # Fused optimizers leave the version counters alone, so compare some values as well.
        same = torch.stack(
            [refill.still_holds(entries, i, a) for i, a in enumerate(self._sources)]
        ).all()
        if is_transformed() or same.device.type != "cpu":
            assert_in_graph(same, f"lora_fx: {message}")
        elif not same:
            raise MismatchError(message)
        if self._versions and not is_transformed() and self._versions != _versions(self._leaves):
            raise MismatchError(message)

    def set_(self, slot: int, adapter: Adapter, name: str | None = None) -> None:
        """Refill a slot in place. If the adapter does not fit, the slot stays as it was."""
        index = self._writable(slot)
        if name is not None and not isinstance(name, str):
            raise OptionError(f"a name must be a string or None, got {name!r}")
        if name is not None and name in self._names and self._names[index] != name:
            raise OptionError(f"{name!r} already names slot {self._slot(name)}: clear_ that first")
        with torch.no_grad():
            entries = untied(gathered([adapter])[0])
            writes, problems = refill.prepare(unpack(self._layout, self._tensors), entries)
        if problems:
            way_out = "Size the bank for it: see Bank.empty's targets, rank and further keywords."
            raise MismatchError(listing("the adapter does not fit the bank", problems, way_out))
        self._write(index, writes, name, refill.held(entries))

    def clear_(self, slot: int | str) -> None:
        """Empty a slot in place. Its rows then get the base's output."""
        index = self._writable(slot)
        self._write(index, refill.prepare(unpack(self._layout, self._tensors), {})[0], None, None)

    def _writable(self, slot: Any) -> int:
        if any(t.requires_grad for t in self._tensors):
            raise UnsupportedError(
                "this bank is differentiable, so it cannot be refilled: "
                "stack detached adapters, or use Bank.empty"
            )
        return self._slot(slot)

    def _write(
        self, index: int, writes: refill.Writes, name: str | None, held: refill.Held | None
    ) -> None:
        with _NAMES:  # no name leads to a slot that is half written
            self._names[index] = self._held[index] = None
        with torch.inference_mode(self._tensors[0].is_inference()), torch.no_grad():
            for stored, value in writes:
                stored[index] = value
        with _NAMES:
            self._names[index], self._held[index] = name, held


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(t.view_as(t) for t in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * len(grads)


def _unused(adapter: Adapter) -> Adapter:
    """An adapter that no row takes gets no gradient: one of zero would move it under AdamW.

    It is not detached, because backward must reach a distributed adapter on every rank.
    """
    function: Any = _NoGradient
    tensors = function.apply(*adapter.tensors)
    kept = [
        new if old.requires_grad else old for new, old in zip(tensors, adapter.tensors, strict=True)
    ]
    return assemble(adapter.layout, kept, adapter.origin)


def _versions(adapters: Sequence[Adapter]) -> list[list[int]]:
    return [[version(t) for t in adapter.parameters()] for adapter in adapters]


def _stacked(adapters: Sequence[Adapter]) -> Bank:
    resolved, entries = [untied(adapter) for adapter in adapters], {}
    for path in sorted({path for own in resolved for path in own}):
        column, active = padded(path, [own.get(path) for own in resolved])
        fields = {k: torch.stack([getattr(e, k) for e in column]) for k in tensors_of(column[0])}
        if active is not None:
            fields["active"] = torch.tensor(active, device=column[0][0].device)
        entries[path] = with_fields(column[0], fields)
    origins = [adapter.origin for adapter in adapters]
    bank = Bank(entries, origins[0] if is_transformed() else joined(origins))
    bank._held = [refill.held(own) for own in resolved]
    return bank


def stack(adapters: Sequence[Adapter] | Mapping[str, Adapter]) -> Bank:
    """A differentiable copy of the adapters, as a bank. To train them, stack in each step."""
    named = isinstance(adapters, Mapping) and not isinstance(adapters, Adapter)
    names: Any = list(adapters) if named else None
    if named and not all(isinstance(name, str) for name in names):
        raise OptionError(f"adapters' names must be strings, got {names}")
    given: Any = list(adapters.values()) if named else adapters  # type: ignore[union-attr]
    bank = _stacked(whole := gathered(given))
    bank._names = names or bank._names
    if any(t.requires_grad for t in bank._tensors):
        bank._sources = whole
        bank._leaves = list(given)
        bank._versions = [] if is_transformed() else _versions(given)
    return bank
