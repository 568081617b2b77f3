"""Writing one adapter into one slot of a bank's stacked entries, and reading it back."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import suggest
from .._value.adapter import Adapter
from .._value.entries import (
    Entry,
    Factors,
    Replacement,
    Tied,
    Tokens,
    groups,
    map_tensors,
    pad_rank,
    tensors_of,
)
from .padding import pad_tokens, signature

# What an adapter had before padding. By path: its rank or token count, and its optional parts.
Held = dict[str, tuple[int, tuple[str, ...]]]
# Stacked tensors, each with what goes in the slot.
Writes = list[tuple[Tensor, Tensor | float]]


def _size(entry: Entry) -> int:
    if isinstance(entry, Factors):
        return entry.a.shape[-2]
    return entry.ids.shape[-1] if isinstance(entry, Tokens) else 0


def _optional(entry: Entry) -> tuple[str, ...]:
    return tuple([k for k in ("magnitude", "bias") if getattr(entry, k, None) is not None])


def held(entries: Mapping[str, Entry]) -> Held:
    return {path: (_size(entry), _optional(entry)) for path, entry in entries.items()}


def empty_slots(entry: Any, slots: int) -> Any:
    stored = map_tensors(lambda t: t.new_zeros(slots, *t.shape), entry)
    if isinstance(stored, Tokens):
        return stored._replace(ids=stored.ids - 1)
    if isinstance(stored, Replacement) or stored.magnitude is not None:
        stored = stored._replace(active=stored[0].new_zeros(slots, dtype=torch.bool))
    return stored


def arranged(stacked: Entry) -> Entry:
    """Keep a half-precision `b` rank by rank, so that a CPU widens whole vectors of outputs.

    The strides follow from dtype, device and `requires_grad`, so one layout is still one graph.
    """
    if not isinstance(stacked, Factors):
        return stacked
    b = stacked.b
    if b.dtype.itemsize > 2 or b.requires_grad or b.device.type != "cpu":
        return stacked
    return stacked._replace(b=b.mT.clone(memory_format=torch.contiguous_format).mT)


def prepare(stored: Mapping[str, Entry], entries: Mapping[str, Entry]) -> tuple[Writes, list[str]]:
    """What to write to every tensor of a slot for it to hold `entries`, and what is in the way."""
    problems = [f"{p!r} is not in the bank{suggest(p, stored)}" for p in entries if p not in stored]
    writes: Writes = []
    for path, stacked in stored.items():
        room, entry = map_tensors(lambda t: t[0], stacked), entries.get(path)
        if entry is not None and (problem := _no_room(room, entry)):
            problems.append(f"{path!r}: {problem}")
            continue
        values = {} if entry is None else _fields(room, entry)
        for field, tensor in tensors_of(stacked).items():
            value = values.get(field, -1 if field == "ids" else 0)
            if isinstance(value, Tensor):
                given, value = value, value.to(tensor.device, tensor.dtype)
                if value.dtype != given.dtype and (
                    value.isinf().any() > given.isinf().any().to(value.device)
                ):
                    problems.append(f"{path!r}: {field} is too large for {tensor.dtype}")
            writes.append((tensor, value))
    return writes, problems


def _no_room(room: Entry, entry: Entry) -> str | None:
    if signature(entry) != signature(room):
        return f"expected {signature(room)}, got {signature(entry)}"
    if _size(entry) > _size(room):
        what = "rank" if isinstance(entry, Factors) else "token count"
        return f"its {what} is {_size(entry)}, and the bank's is {_size(room)}"
    if isinstance(entry, Factors) and isinstance(room, Factors):
        if entry.magnitude is not None and room.magnitude is None:
            return "it has DoRA, and the bank was made without dora=True"
        if entry.bias is not None and room.bias is None:
            return "it has a bias on b, and the bank was made without lora_bias=True"
        if entry.compute_dtype not in (None, room.compute_dtype):
            return (
                f"its compute_dtype is {entry.compute_dtype}, and the bank's {room.compute_dtype}"
            )
    return None


def _fields(room: Any, entry: Any) -> dict[str, Any]:
    if isinstance(entry, Tokens):
        return tensors_of(pad_tokens(entry, _size(room), entry.rows.dtype))
    if isinstance(entry, Replacement):
        return {"value": entry.value, "active": True}
    fields = tensors_of(pad_rank(entry, _size(room)))
    return {**fields, "dropout": entry.dropout, "active": entry.magnitude is not None}


def _trimmed(stacked: Any, slot: int, size: int, fields: tuple[str, ...]) -> Any:
    entry = map_tensors(lambda t: t.detach()[slot], stacked)
    if isinstance(entry, Tokens):
        return Tokens(entry.ids[:size], entry.rows[:size])
    if isinstance(entry, Replacement):
        return entry._replace(active=None)
    count = groups(entry)
    return entry._replace(
        a=entry.a.unflatten(-2, (count, -1))[..., : size // count, :].flatten(-3, -2),
        b=entry.b[..., : size // count],
        magnitude=entry.magnitude if "magnitude" in fields else None,
        bias=entry.bias if "bias" in fields else None,
        active=None,
    )


def read(stored: Mapping[str, Entry], slot: int, sizes: Held) -> dict[str, Entry]:
    """Copies of a slot's entries, without their padding."""
    entries = {}
    for path, (size, fields) in sizes.items():
        entry = _trimmed(stored[path], slot, size, fields)
        if isinstance(entry, Factors):
            entry = entry._replace(dropout=float(entry.dropout))
        entries[path] = map_tensors(lambda t: t.clone(memory_format=torch.contiguous_format), entry)
    return entries


def still_holds(stored: Mapping[str, Entry], slot: int, adapter: Adapter) -> Tensor:
    """Whether the slot's copy of the adapter's first entry is still equal to it."""
    path = next(path for path in adapter if not isinstance(adapter[path], Tied))
    tensors = tensors_of(adapter[path])
    copies = tensors_of(_trimmed(stored[path], slot, _size(adapter[path]), tuple(tensors)))
    same = [((copies[k] == t) | t.isnan()).all() for k, t in tensors.items()]
    return torch.stack(same).all()
