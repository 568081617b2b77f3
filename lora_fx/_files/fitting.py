"""Fitting stored factors to a layer or a stack of experts, whoever wrote them.

A file may pack the experts, share a factor among them, store a pair transposed, or keep apart what
the model holds joined. Each function here undoes one of those, and raises `Misfit` if it cannot.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._value.entries import Factors
from .formats import Part


class Misfit(Exception):
    """One cause for the `FileError` that lists them all."""


def by_expert(a: Tensor, b: Tensor, count: int, grouped: bool) -> tuple[Tensor, Tensor]:
    """A pair for `count` experts, with a leading axis for them.

    In a flat pair, A holds each expert's rows together. So does B with its columns if `grouped`,
    and else it interleaves them. In a stacked pair, all experts share a factor that has one matrix.
    """
    if a.ndim == b.ndim == 2 and len(a) == b.shape[1] and not len(a) % count:
        b = b.unflatten(1, (count, -1)) if grouped else b.unflatten(1, (-1, count)).mT
        return a.unflatten(0, (count, -1)), b.transpose(0, 1)
    leads = {a.shape[:-2], b.shape[:-2]}
    if leads <= {(), (1,), (count,)} and leads != {()} and a.shape[-2] == b.shape[-1]:
        return a.expand(count, -1, -1), b.expand(count, -1, -1)
    raise Misfit(f"A is {tuple(a.shape)} and B is {tuple(b.shape)}, not pairs for {count} experts")


def sizes(f: Factors) -> tuple[int, int]:
    """The (out, in) of the update."""
    return f.b.shape[-2], f.a.shape[-1]


def is_transposed(f: Factors, part: Part, shape: tuple[int, ...]) -> bool | None:
    """Whether a pair for a target of this shape is stored so, if its sizes show it."""
    *_, out, width = shape
    shows = out != width and part.among == 1 and sizes(f) in ((out, width), (width, out))
    return sizes(f) == (width, out) if shows else None


def transposed(f: Factors) -> Factors:
    return f._replace(a=f.b.mT, b=f.a.mT)


def joined(parts: Mapping[Part, Factors], shape: tuple[int, ...], interleaved: bool) -> Factors:
    """One pair for a target of shape (out, in) or (experts, out, in), from those of its parts.

    Each part keeps ranks of its own, so `b` is block-diagonal. What the file lacks is zero.
    """
    *lead, out, width = shape
    first, heights = next(iter(parts.values())), {p.number: sizes(f)[0] for p, f in parts.items()}
    if len({(part.expert is None, part.among) for part in parts}) > 1:
        raise Misfit("it is stored twice, whole and in parts")
    rank, present = max(f.a.shape[-2] for f in parts.values()), sorted(heights)
    dtype = torch.promote_types(first.a.dtype, torch.float32)
    a = first.a.new_zeros(*lead, len(present) * rank, width, dtype=dtype)
    b = a.new_zeros(*lead, out, len(present) * rank)
    scale = first.scale if first.scale else torch.ones_like(first.scale)
    for part, f in parts.items():
        rows = _rows(part, heights, out, interleaved)
        expected, start = (len(range(out)[rows]), width), present.index(part.number) * rank
        if f.magnitude is not None or f.bias is not None or f.a.shape[-2] != f.b.shape[-1]:
            raise Misfit("only plain LoRA can be joined from parts, with no DoRA or bias")
        if sizes(f) != expected:
            raise Misfit(f"expected a part of (out, in) = {expected}, got {sizes(f)}")
        if part.expert is not None and part.expert >= lead[0]:
            raise Misfit(f"the file has expert {part.expert}, and the model only {lead[0]} experts")
        experts = ... if part.expert is None else part.expert
        ranks = slice(start, start + f.a.shape[-2])
        a[experts, ranks, :] = f.a
        b[experts, rows, ranks] = f.b.to(b) * (f.scale / scale)
    return Factors(a, b, scale, dropout=first.dropout)


def _rows(part: Part, heights: Mapping[int, int], out: int, interleaved: bool) -> slice:
    """Two parts are halves. More may differ in height, so each is placed by its neighbours'."""
    number, among = part.number, part.among
    if interleaved:
        return slice(number, None, among)
    if among <= 2:
        return slice(number * out // among, (number + 1) * out // among)
    total = sum(heights.values())
    if total > out or (total == out) != (len(heights) == among):
        raise Misfit(f"{len(heights)} of its {among} parts have {total} rows, and it has {out}")
    if all(n in heights for n in range(number)):
        start = sum(heights[n] for n in range(number))
    elif all(n in heights for n in range(number, among)):
        start = out - sum(heights[n] for n in range(number, among))
    else:
        raise Misfit("the file has only a middle part of it: add zero factors for the first part")
    return slice(start, start + heights[number])
