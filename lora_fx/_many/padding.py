"""Bringing several adapters' entries for one path to one shape, without changing what they do."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .._distributed.gather import gather
from .._errors import MismatchError, OptionError
from .._value.adapter import Adapter
from .._value.entries import (
    Entry,
    Factors,
    Replacement,
    Tokens,
    groups,
    map_tensors,
    pad_rank,
    tensors_of,
    with_fields,
)


def gathered(adapters: Sequence[Adapter]) -> list[Adapter]:
    if not isinstance(adapters, (list, tuple)) or not adapters:
        raise OptionError(f"expected a list of at least one lx.Adapter, got {adapters!r}")
    return [gather(adapter) for adapter in adapters]


def first_tensor(entry: Entry) -> Tensor:
    """A tensor that tells an untied entry's device."""
    assert isinstance(entry[0], Tensor)
    return entry[0]


def signature(entry: Entry) -> str:
    """What padding cannot change about an entry."""
    if isinstance(entry, Factors):
        sizes = (*entry.b.shape[:-1], entry.a.shape[-1])
        return f"factors for {sizes} in {groups(entry)} group(s)"
    if isinstance(entry, Tokens):
        return f"token rows of width {entry.rows.shape[-1]}"
    return f"a tensor of shape {tuple(first_tensor(entry).shape)}"


def require_alike(path: str, entries: Sequence[Entry]) -> None:
    kinds = {f"{signature(e)} on {first_tensor(e).device}" for e in entries}
    if len(kinds) > 1:
        raise MismatchError(
            f"the adapters disagree at {path!r}: {' and '.join(sorted(kinds))}. They must be for "
            "one model, on one device, and their own heads must have one shape"
        )


def common_options(factors: Sequence[Factors]) -> tuple[list[float | Tensor], torch.dtype | None]:
    """Each one's dropout, and the widest compute dtype that any asks for."""
    asked = [f.compute_dtype for f in factors if f.compute_dtype is not None]
    widest = functools.reduce(torch.promote_types, asked) if asked else None
    return [f.dropout for f in factors], widest


def stacked(adapters: Sequence[Mapping[str, Entry]]) -> dict[str, Entry]:
    """The untied entries of several adapters, padded and stacked along a new slot axis."""
    entries = {}
    for path in sorted({path for own in adapters for path in own}):
        column, active = padded(path, [own.get(path) for own in adapters])
        fields = {k: torch.stack([getattr(e, k) for e in column]) for k in tensors_of(column[0])}
        if active is not None:
            fields["active"] = torch.tensor(active, device=first_tensor(column[0]).device)
        entries[path] = with_fields(column[0], fields)
    return entries


def padded(path: str, column: Sequence[Entry | None]) -> tuple[Sequence[Entry], list[bool] | None]:
    """Entries of one shape, with zeros for each None.

    The flags, if any, tell which have the part that zeros cannot stand for: a magnitude or a value.
    """
    present = [entry for entry in column if entry is not None]
    if _are_alike(column):  # as in each step of a sweep
        return present, None
    require_alike(path, present)  # so all are of one kind
    blank = map_tensors(lambda t: t.new_zeros(()).expand(t.shape), present[0])  # takes no memory
    if isinstance(blank, Factors):
        return _factors([f if isinstance(f, Factors) else None for f in column], blank)
    if isinstance(blank, Tokens):
        blank = blank._replace(ids=blank.ids - 1)
        tokens = [t if isinstance(t, Tokens) else blank for t in column]
        count, dtype = max(t.ids.shape[0] for t in tokens), _widest([t.rows for t in tokens])
        return [pad_tokens(t, count, dtype) for t in tokens], None
    values = [first_tensor(blank if r is None else r) for r in column]
    dtype, trained = _widest(values), any(isinstance(r, Replacement) and r.trained for r in column)
    return [Replacement(v.to(dtype), trained) for v in values], [r is not None for r in column]


def _are_alike(column: Sequence[Entry | None]) -> bool:
    """Whether these are all bare factors that need no padding."""
    kinds = []
    for f in column:
        if not isinstance(f, Factors) or f.magnitude is not None or f.bias is not None:
            return False
        if isinstance(f.dropout, Tensor):
            return False
        kinds.append((f.a.shape, f.b.shape, f.a.dtype, f.a.device, f.dropout, f.compute_dtype))
    return all(kind == kinds[0] for kind in kinds)


def pad_tokens(tokens: Tokens, count: int, dtype: torch.dtype) -> Tokens:
    extra = count - tokens.ids.shape[0]
    rows = F.pad(tokens.rows.to(dtype), (0, 0, 0, extra))
    return Tokens(F.pad(tokens.ids, (0, extra), value=-1), rows)


def _widest(tensors: Sequence[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, [t.dtype for t in tensors])


def _factors(
    column: Sequence[Factors | None], blank: Factors
) -> tuple[list[Factors], list[bool] | None]:
    present = [f for f in column if f is not None]
    filled = [blank if f is None else f for f in column]
    rank, dtype = max(f.a.shape[-2] for f in present), _widest([f.a for f in present])
    rates, compute_dtype = common_options(present)
    one_rate = not any(isinstance(rate, Tensor) for rate in rates) and len(set(rates)) == 1
    has_bias = any(f.bias is not None for f in present)
    has_dora = any(f.magnitude is not None for f in present)

    def vector(f: Factors, value: Tensor | None) -> Tensor:
        return f.b.new_zeros(f.b.shape[:-1], dtype=dtype) if value is None else value.to(dtype)

    result = []
    for f in filled:
        wide = pad_rank(f, rank)
        scale = f.scale.to(torch.promote_types(dtype, torch.float32))
        rate = rates[0] if one_rate else torch.as_tensor(f.dropout, device=f.a.device)
        magnitude = vector(f, f.magnitude) if has_dora else None
        bias = vector(f, f.bias) if has_bias else None
        result.append(
            Factors(wide.a.to(dtype), wide.b.to(dtype), scale, magnitude, bias, rate, compute_dtype)
        )
    return result, [f is not None and f.magnitude is not None for f in column] if has_dora else None
