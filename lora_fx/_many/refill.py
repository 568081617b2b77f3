"""Writing one adapter into one slot of a bank's stacked entries, and reading it back."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import MismatchError, listing, suggest
from .._value.adapter import Adapter
from .._value.entries import (
    E,
    Entry,
    Factors,
    Replacement,
    Tied,
    Tokens,
    groups,
    map_tensors,
    pad_rank,
    tensors_of,
    with_fields,
)
from .._value.transfer import moved, on_host
from .padding import first_tensor, pad_tokens, signature

# What an adapter had before padding. By path: its rank or token count, and its optional parts.
Held = dict[str, tuple[int, tuple[str, ...]]]


class Filling(NamedTuple):
    """An adapter that is known to fit a bank, ready for any slot."""

    values: list[Tensor | float]  # one for each of the bank's tensors, in its shape and dtype
    held: Held | None  # None for an empty slot


def _size(entry: Entry) -> int:
    if isinstance(entry, Factors):
        return entry.a.shape[-2]
    return entry.ids.shape[-1] if isinstance(entry, Tokens) else 0


def _optional(entry: Entry) -> tuple[str, ...]:
    return tuple([k for k in ("magnitude", "bias") if getattr(entry, k, None) is not None])


def held(entries: Mapping[str, Entry]) -> Held:
    return {path: (_size(entry), _optional(entry)) for path, entry in entries.items()}


def empty_slots(entry: Entry, slots: int) -> Entry:
    stored = map_tensors(lambda t: t.new_zeros(slots, *t.shape), entry)
    if isinstance(stored, Tokens):
        return stored._replace(ids=stored.ids - 1)
    if isinstance(stored, Replacement) or "magnitude" in _optional(stored):
        active = first_tensor(stored).new_zeros(slots, dtype=torch.bool)
        return with_fields(stored, {"active": active})
    return stored


def arranged(stacked: E) -> E:
    """Keep a serving bank's `b` rank by rank, so that a CPU sums whole rows of outputs.

    The strides follow from the device and `requires_grad`, so one layout is still one graph.
    """
    if not isinstance(stacked, Factors):
        return stacked
    b = stacked.b
    if b.requires_grad or b.device.type != "cpu":
        return stacked
    return with_fields(stacked, {"b": b.mT.clone(memory_format=torch.contiguous_format).mT})


def prepare(stored: Mapping[str, Entry], entries: Mapping[str, Entry]) -> Filling:
    """What a slot must be given to hold `entries`, still on their own devices. Raises if unfit."""
    problems = [f"{p!r} is not in the bank{suggest(p, stored)}" for p in entries if p not in stored]
    values: list[Tensor | float] = []
    overflows: dict[str, Tensor] = {}
    for path, stacked in stored.items():
        room, entry = map_tensors(lambda t: t[0], stacked), entries.get(path)
        if entry is not None and (problem := _no_room(room, entry)):
            problems.append(f"{path!r}: {problem}")
            continue
        fields = {} if entry is None else _fields(room, entry)
        for field, tensor in tensors_of(stacked).items():
            value = fields.get(field, -1 if field == "ids" else 0)
            if isinstance(value, Tensor):
                given, value = value, value.to(tensor.dtype)
                if _has_less_range(tensor.dtype, given.dtype):
                    problem = f"{path!r}: {field} is too large for {tensor.dtype}"
                    overflows[problem] = (value.isinf() & given.isfinite()).any()
            values.append(value)
    found = on_host(list(overflows.values()))  # all at once: each read would wait for the device
    problems += [problem for problem, flag in zip(overflows, found, strict=True) if flag]
    if problems:
        way_out = "Size the bank for it: see Bank.empty's targets, rank and further keywords."
        raise MismatchError(listing("the adapter does not fit the bank", problems, way_out))
    return Filling(values, held(entries) or None)


def fits(stored: Mapping[str, Entry], entries: Mapping[str, Entry]) -> bool:
    return entries.keys() <= stored.keys() and not any(
        _no_room(map_tensors(lambda t: t[0], stored[path]), e) for path, e in entries.items()
    )


def _has_less_range(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether `dtype` has fewer exponents, as float16 has than float32, and bfloat16 has not."""
    floats = dtype.is_floating_point and other.is_floating_point
    return floats and torch.finfo(dtype).max < torch.finfo(other).max / 2


def delivered(filling: Filling, stored: Sequence[Tensor]) -> list[Tensor | float]:
    """The filling's values, each on the device of the bank's tensor that it is for."""
    pairs = [(v, t) for v, t in zip(filling.values, stored, strict=True) if isinstance(v, Tensor)]
    arrived = iter(moved([value for value, _ in pairs], [t.device for _, t in pairs]))
    return [next(arrived) if isinstance(v, Tensor) else v for v in filling.values]


def write(place: Tensor, value: Tensor | float) -> None:
    if isinstance(value, Tensor):
        place.copy_(value)
    else:  # assigning a number would send it to the device as a tensor
        place.fill_(value)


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


def _fields(room: Entry, entry: Entry) -> Mapping[str, Tensor | float]:
    if isinstance(entry, Tokens):
        return tensors_of(pad_tokens(entry, _size(room), entry.rows.dtype))
    if not isinstance(entry, Factors):
        return {"value": first_tensor(entry), "active": True}
    fields = tensors_of(pad_rank(entry, _size(room)))
    return {**fields, "dropout": entry.dropout, "active": entry.magnitude is not None}


def _trimmed(stacked: Entry, slot: int, size: int, fields: tuple[str, ...]) -> Entry:
    entry = map_tensors(lambda t: t.detach()[slot], stacked)
    if isinstance(entry, Tokens):
        return Tokens(entry.ids[:size], entry.rows[:size])
    if not isinstance(entry, Factors):
        return with_fields(entry, {"active": None})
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
