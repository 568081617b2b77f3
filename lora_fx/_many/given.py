"""Checking the entries that `lx.Bank` is given, whose tensors already have a slot axis."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._errors import OptionError, listing
from .._value.adapter import Adapter
from .._value.entries import Entry, Factors, Tied, Tokens, tensors_of, untied, with_fields
from .._value.validate import is_number
from .refill import Held


def with_slots(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The entries, checked and untied, with a scale and token ids for each slot."""
    if not isinstance(entries, Mapping) or not all(isinstance(e, Entry) for e in entries.values()):
        raise OptionError(
            "a Bank is built from a mapping of module paths to lx.Factors; for adapters, use "
            "lx.stack"
        )
    own = {path: _filled(e) for path, e in entries.items() if not isinstance(e, Tied)}
    shapes = {f"{p}.{k}": t.shape for p, e in own.items() for k, t in tensors_of(e).items()}
    slots = next(iter(shapes.values()), ())[:1]
    if odd := [k for k, s in shapes.items() if s[:1] != slots or not s or not s[0]]:
        problems = [f"{name!r} has shape {tuple(shapes[name])}" for name in odd]
        title = f"every tensor must lead with the slot axis, {tuple(slots)} in the first"
        raise OptionError(listing(title, problems, "Expand a tensor that the slots share."))
    Adapter({**entries, **{p: _first_slot(e) for p, e in own.items()}})  # which checks all else
    return untied({**entries, **own})


def _first_slot(entry: Entry) -> Entry:
    first = with_fields(entry, {name: tensor[0] for name, tensor in tensors_of(entry).items()})
    some_have_dora = isinstance(first, Factors) and first.active is not None
    return with_fields(first, {"magnitude": None}) if some_have_dora else first


def _filled(entry: Entry) -> Entry:
    """Scales and ids are data, so the bank has its own. One may stand for all slots."""
    like = entry.rows if isinstance(entry, Tokens) else entry[0]
    if not isinstance(entry, (Factors, Tokens)) or not isinstance(like, Tensor):
        return entry
    if isinstance(entry, Tokens):
        ids = torch.as_tensor(entry.ids, dtype=torch.float32, device=like.device)
        return entry._replace(ids=(ids.expand(len(like), -1) if ids.ndim == 1 else ids).clone())
    if not isinstance(entry.scale, Tensor) and not is_number(entry.scale):
        raise OptionError(f"a scale must be a finite number or a tensor, got {entry.scale!r}")
    dtype = torch.promote_types(like.dtype, torch.float32)
    scale = torch.as_tensor(entry.scale, dtype=dtype, device=like.device).detach().flatten()
    return entry._replace(
        scale=(scale.expand(like.shape[:1]) if len(scale) == 1 else scale).clone()
    )


def only_active(stored: Mapping[str, Entry], slot: int, held: Held) -> Held:
    """What a slot holds. `bank.stacked()` has values and DoRA that some slots may lack."""
    found = dict(held)
    for path, (size, fields) in held.items():
        active = getattr(stored[path], "active", None)
        if active is not None and isinstance(stored[path], Factors):
            lacking = "bias" if active[slot] else "magnitude"
            found[path] = size, tuple([name for name in fields if name != lacking])
        elif active is not None and not active[slot]:
            del found[path]
    return found
