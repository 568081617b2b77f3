"""Adapters in, adapters out: `scale`, `combine` and `align`. Exact, unless asked to compress."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, overload

import torch
from torch import Tensor
from torch.nn import functional as F

from .._errors import MismatchError, OptionError, RowError
from .._layers.route import strengthened
from .._value.adapter import Adapter
from .._value.entries import Factors, groups, map_tensors, pack, untied
from .._value.origin import joined
from .._value.selection import Selection
from .._value.validate import positive_int
from .linear import as_amounts, require_linear
from .padding import common_options, gathered, padded, require_alike


@overload
def scale(adapter: Adapter, s: float) -> Adapter: ...
@overload
def scale(adapter: Adapter | Selection, s: Any) -> Any: ...
def scale(adapter: Adapter | Selection, s: Any) -> Adapter | Selection:
    """The adapter at strength `s`, differentiable in both. With one `s` per row, a selection."""
    if isinstance(adapter, Selection):
        require_linear(adapter.entries(), "scale")
        strength = as_amounts(s, "the strength", 2, adapter.tensors[0])
        strength = (
            strength.clone() if adapter.strength is None else _times(strength, adapter.strength)
        )
        return Selection(adapter.layout, adapter.tensors, adapter.ids, strength, adapter.weights)
    (adapter,) = gathered([adapter])
    require_linear(adapter, "scale")
    strength = as_amounts(s, "the strength", 2, adapter.tensors[0])
    if strength.numel() > 1:
        layout, tensors = pack(untied(adapter))
        slot = strength.new_zeros((), dtype=torch.long)
        return Selection(layout, tuple([t[None].clone() for t in tensors]), slot, strength.clone())
    entries = {
        path: _snapshot(strengthened(e, strength.reshape(())), e) if isinstance(e, Factors) else e
        for path, e in adapter.items()
    }
    return Adapter(entries, origin=adapter.origin)


def _times(new: Tensor, old: Tensor) -> Tensor:
    """The product of two strengths. A row's strength holds for each of its tokens."""
    if any(n != m and 1 not in (n, m) for n, m in zip(new.shape, old.shape, strict=False)):
        raise RowError(
            f"the selection has strengths of shape {tuple(old.shape)}, "
            f"so it cannot be scaled by some of shape {tuple(new.shape)}"
        )
    longer, shorter = (new, old) if new.ndim > old.ndim else (old, new)
    shorter = shorter[:, None] if (longer.ndim, shorter.ndim) == (2, 1) else shorter
    return longer.to(new.device) * shorter.to(new.device)


def _snapshot(new: Factors, old: Factors) -> Factors:
    bias = None if new.bias is None else new.bias.to(old.b.dtype)
    return new._replace(
        a=new.a.contiguous().clone(), b=new.b.to(old.b.dtype).contiguous(), bias=bias
    )


def combine(
    adapters: Sequence[Adapter], weights: Any = None, *, rank: int | None = None
) -> Adapter:
    """The adapter whose update is the weighted sum of the updates. Its rank is the sum of theirs.

    With `rank`, each layer is cut to the best update of at most that rank, and the result's
    `compression_error` gives each layer's relative error.
    """
    adapters = gathered(adapters)
    weights = [1.0] * len(adapters) if weights is None else weights
    amounts = as_amounts(weights, "weights", 1, adapters[0].tensors[0]).reshape(-1)
    if len(amounts) != len(adapters):
        raise OptionError(f"got {len(adapters)} adapters but {len(amounts)} weights")
    resolved = [require_linear(adapter, "combine") for adapter in adapters]
    entries, errors = {}, {}
    for path in sorted({path for factors in resolved for path in factors}):
        terms = [(fs[path], amounts[i]) for i, fs in enumerate(resolved) if path in fs]
        require_alike(path, [f for f, _ in terms])
        entries[path] = _sum(terms)
        if rank is not None:
            entries[path], errors[path] = _compressed(
                path, entries[path], positive_int("rank", rank)
            )
    origin = replace(joined([adapter.origin for adapter in adapters]), compression_error=errors)
    return Adapter(entries, origin=origin)


def _sum(terms: list[tuple[Factors, Tensor]]) -> Factors:
    """Factors side by side have no cross terms: [B1 B2] @ [A1; A2] = B1 @ A1 + B2 @ A2."""
    parts = [strengthened(f, weight.to(f.scale.device) * f.scale.detach()) for f, weight in terms]
    count = groups(parts[0])
    a = torch.cat([f.a.unflatten(-2, (count, -1)) for f in parts], dim=-2).flatten(-3, -2)
    b = torch.cat([f.b for f in parts], dim=-1).to(a.dtype)
    biases = [f.bias for f in parts if f.bias is not None]
    bias = torch.stack(biases).sum(0).to(a.dtype) if biases else None
    rates, compute_dtype = common_options(parts)
    return Factors(a, b, torch.ones(()), None, bias, max(map(float, rates)), compute_dtype)


def _compressed(path: str, f: Factors, rank: int) -> tuple[Factors, float]:
    """Truncated SVD of b @ a, taken on the small core between the QR factors of each."""
    count = groups(f)
    if rank % count:
        raise OptionError(f"{path!r} has {count} groups, so its rank must be a multiple: {rank}")
    if f.a.shape[-2] <= rank:
        return f, 0.0
    keep, dtype = rank // count, torch.promote_types(f.a.dtype, torch.float32)
    a, b = f.a.unflatten(-2, (count, -1)).to(dtype), f.b.unflatten(-2, (count, -1)).to(dtype)
    with torch.no_grad():  # QR and SVD have no gradient where factors lack full rank
        q, r = torch.linalg.qr(b)
        u, values, _ = torch.linalg.svd(r @ torch.linalg.qr(a.mT).R.mT, full_matrices=False)
        basis = F.pad(q @ u[..., :keep], (0, max(0, keep - u.shape[-1])))
        root = F.pad(values[..., :keep], (0, max(0, keep - values.shape[-1]))).sqrt()
        root = torch.where(root > 0, root, 1)
        total = float(values.square().sum())
        error = (float(values[..., keep:].square().sum()) / total) ** 0.5 if total else 0.0
    a = (basis.mT @ b) @ a / root.unsqueeze(-1)
    b = (basis * root.unsqueeze(-2)).flatten(-3, -2).to(f.b.dtype).contiguous()
    return f._replace(a=a.flatten(-3, -2).to(f.a.dtype), b=b.requires_grad_(a.requires_grad)), error


def align(adapters: Sequence[Adapter]) -> list[Adapter]:
    """The same adapters, padded with zeros to one layout so that they all share a graph."""
    adapters = gathered(adapters)
    resolved = [untied(adapter) for adapter in adapters]
    columns = {}
    for path in sorted({path for entries in resolved for path in entries}):
        column, active = padded(path, [entries.get(path) for entries in resolved])
        if active is not None and not all(active):
            raise MismatchError(
                f"only some of the adapters have DoRA or replaced values at {path!r}, and no "
                "padding stands for their absence: lx.stack them instead"
            )
        columns[path] = column
    origin = joined([adapter.origin for adapter in adapters])
    trainable = any(t.requires_grad for adapter in adapters for t in adapter.parameters())
    aligned = []
    for i in range(len(adapters)):
        copies = {
            p: map_tensors(lambda t: t.contiguous().clone(), c[i]) for p, c in columns.items()
        }
        aligned.append(Adapter(copies, origin=origin))
        for tensor in aligned[-1].parameters():
            if trainable and not tensor.requires_grad:
                tensor.requires_grad_()
    return aligned
