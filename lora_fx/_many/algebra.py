"""Adapters in, adapters out: `scale`, `combine` and `align`. Exact, unless asked to compress."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import overload

import torch
from torch import Tensor
from torch.nn import functional as F

from .._errors import MismatchError, OptionError, RowError, TargetError, listing, suggest
from .._model.tree import prefixes
from .._value.adapter import Adapter
from .._value.entries import (
    Entry,
    Factors,
    Tied,
    follow,
    groups,
    map_tensors,
    pack,
    revived,
    untied,
)
from .._value.origin import joined
from .._value.selection import Selection
from .._value.validate import is_number, positive_int
from .linear import Amounts, as_amounts, linear_part, require_linear
from .padding import common_options, first_tensor, gathered, padded, require_alike


@overload
def scale(adapter: Adapter, s: float | Mapping[str, float | Tensor]) -> Adapter: ...
@overload
def scale(adapter: Selection, s: Amounts) -> Selection: ...
@overload
def scale(adapter: Adapter, s: Amounts) -> Adapter | Selection: ...
def scale(
    adapter: Adapter | Selection, s: Amounts | Mapping[str, float | Tensor]
) -> Adapter | Selection:
    """The adapter with its update multiplied by `s`. It is differentiable in both.

    DoRA, replaced tensors and token rows are not linear in a strength, so they are refused.

    Args:
        adapter: An adapter or a selection.
        s: One strength, or one for each row or token, in the shape (rows,) or (rows, tokens).
            Or, for an adapter, a mapping from the starts of paths to strengths. The longest
            match wins, and the other layers take `"*"`, which is 1 unless it is given. A part
            whose strength is the number 1 need not be linear.

    Returns:
        A selection if it was given one or if `s` differs by row; otherwise a new adapter.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)).requires_grad_(False)
        >>> half = lx.scale(lx.init(model), 0.5)
        >>> by_part = lx.scale(lx.init(model), {"0": 0.5, "*": 1.0})
    """
    if isinstance(adapter, Selection):
        if isinstance(s, Mapping):
            raise OptionError("strengths by part are for an adapter: scale it before it is stacked")
        adapter = linear_part(adapter, "scale")
        strength, old = as_amounts(s, "the strength", 2, adapter.tensors[0]), adapter.strength
        strength = strength.clone() if old is None else _times(strength, old)
        check = None if torch.compiler.is_compiling() else adapter.check  # a graph would guard it
        layout, tensors, ids = adapter.layout, adapter.tensors, adapter.ids
        return Selection(layout, tensors, ids, strength, adapter.weights, check, adapter.ended)
    (adapter,) = gathered([adapter])
    if isinstance(s, Mapping):
        return _scaled_by_part(adapter, s)
    require_linear(adapter, "scale")
    strength = as_amounts(s, "the strength", 2, adapter.tensors[0])
    if strength.numel() > 1:
        layout, tensors = pack(untied(adapter))
        slot = strength.new_zeros((), dtype=torch.long)
        return Selection(layout, tuple([t[None].clone() for t in tensors]), slot, strength.clone())
    entries = {path: _scaled(entry, strength.reshape(())) for path, entry in adapter.items()}
    return Adapter(entries, origin=adapter.origin)


def _scaled_by_part(adapter: Adapter, strengths: Mapping[str, float | Tensor]) -> Adapter:
    parts = _parts_of(adapter, strengths)
    like = adapter.tensors[0]
    given = {"*": 1.0, **strengths}
    amounts = {k: as_amounts(s, f"the strength of {k!r}", 0, like) for k, s in given.items()}
    entries: dict[str, Entry] = {}
    for path, entry in adapter.items():
        part = parts[path]
        if isinstance(entry, Tied) and parts[entry.source] != part:
            entry = follow(adapter[entry.source])  # the two may differ now
        if not (is_number(given[part]) and given[part] == 1) and not isinstance(entry, Tied):
            require_linear({path: entry}, "scale")
        entries[path] = _scaled(entry, amounts[part])
    return Adapter(entries, origin=adapter.origin)


def _parts_of(adapter: Adapter, names: Collection[str]) -> dict[str, str]:
    """For each path, the longest of `names` that is the path or one of its parents, or "*"."""
    parts, known = {}, {"*": None}
    for path in adapter:
        parents = prefixes(path)[::-1]
        known.update(dict.fromkeys(parents))
        parts[path] = next((parent for parent in parents if parent in names), "*")
    unknown = [f"{name!r}{suggest(str(name), known)}" for name in names if name not in known]
    if unknown:
        way_out = 'Give a module\'s path from the top of the model, or "*" for all the rest.'
        raise TargetError(listing("no path of the adapter starts with", unknown, way_out))
    return parts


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


def _scaled(entry: Entry, strength: Tensor) -> Entry:
    """A copy of the entry, with the strength folded in if it is `Factors`."""
    if not isinstance(entry, Factors):
        return map_tensors(_copy, entry)
    strength = strength.to(entry.b.device)

    def times(tensor: Tensor) -> Tensor:
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        return (wide * strength).to(entry.b.dtype).contiguous()

    return entry._replace(
        a=_copy(entry.a),
        b=times(entry.b),
        magnitude=None if entry.magnitude is None else _copy(entry.magnitude),
        bias=None if entry.bias is None else times(entry.bias),
    )


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def combine(
    adapters: Sequence[Adapter], weights: Amounts | None = None, *, rank: int | None = None
) -> Adapter:
    """The adapter whose update is the weighted sum of the updates. Its rank is the sum of theirs.

    Args:
        adapters: Adapters of one model, without DoRA, replaced tensors or token rows.
        weights: A number for each adapter, 1 by default. A tensor of them gets gradients.
        rank: Cuts each layer to the best update of at most this rank. The result's
            `compression_error` then gives each layer's relative error.

    Returns:
        A new adapter, differentiable in the given ones.

    Example:
        >>> layer = nn.Linear(4, 3).requires_grad_(False)
        >>> lx.combine([lx.init(layer, rank=1), lx.init(layer, rank=2)], [0.7, -0.3])
        Adapter(1 entries, rank 3, 21 parameters)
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
            most = positive_int("rank", rank)
            entries[path], errors[path] = _compressed(path, entries[path], most)
    origin = replace(joined([adapter.origin for adapter in adapters]), compression_error=errors)
    return Adapter(entries, origin=origin)


def _sum(terms: list[tuple[Factors, Tensor]]) -> Factors:
    """Factors side by side have no cross terms: [B1 B2] @ [A1; A2] = B1 @ A1 + B2 @ A2."""
    parts = [f for f, _ in terms]
    strengths = [weight.to(f.scale.device) * f.scale.detach() for f, weight in terms]
    pairs = list(zip(parts, strengths, strict=True))
    count = groups(parts[0])
    a = torch.cat([f.a.unflatten(-2, (count, -1)) for f in parts], dim=-2).flatten(-3, -2)
    b = torch.cat([f.b.to(s.dtype) * s for f, s in pairs], dim=-1).to(a.dtype)
    biases = [f.bias.to(s.dtype) * s for f, s in pairs if f.bias is not None]
    bias = torch.stack(biases).sum(0).to(a.dtype) if biases else None
    rates, compute_dtype = common_options(parts)
    return Factors(a, b, a.new_ones(()), None, bias, max(map(float, rates)), compute_dtype)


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
    """The same adapters, padded to one layout so that they all share a graph.

    Args:
        adapters: Adapters of one model, which may differ in rank and in targets.

    Returns:
        A copy of each, with the same outputs as the original. The padding starts as a new
        adapter does, so it can learn.

    Example:
        >>> layer = nn.Linear(4, 3).requires_grad_(False)
        >>> [a[""].a.shape[0] for a in lx.align([lx.init(layer, rank=1), lx.init(layer, rank=2)])]
        [2, 2]
    """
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
    generator = None if torch.compiler.is_compiling() else torch.Generator().manual_seed(0)
    aligned = []
    for i, own in enumerate(resolved):
        copies = {p: map_tensors(_copy, c[i]) for p, c in columns.items()}
        usual = next((f.scale for f in own.values() if isinstance(f, Factors)), torch.ones(()))
        for path, f in copies.items():
            if isinstance(f, Factors) and path not in own:
                copies[path] = revived(f._replace(scale=usual), generator)
            elif isinstance(f, Factors) and f.a.shape != first_tensor(own[path]).shape:
                copies[path] = revived(f, generator)
        aligned.append(Adapter(copies, origin=origin))
        for tensor in aligned[-1].parameters():
            if trainable and not tensor.requires_grad:
                tensor.requires_grad_()
    return aligned
