"""`lx.extract`: an adapter from a model that was fine-tuned whole."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from .._errors import LoraWarning, MismatchError, UnsupportedError, listing
from .._layers.dense import stored_transposed
from .._layers.quantized import dequantized, is_quantized
from .._layers.rules import rule_of
from .._value.adapter import Adapter
from .._value.entries import Entry, Factors, Replacement, revived
from .init import init
from .pipelines import as_module
from .targets import ALL_LINEAR, Targets
from .tree import Modules, is_bound, join, own_state, owner, walk
from .values import values_of


@torch.no_grad()
def extract(
    base: object,
    tuned: object,
    targets: Targets | None = ALL_LINEAR,
    *,
    rank: int | Mapping[str, int],
    bias: Literal["none", "lora_only", "all"] = "none",
    full: Targets | None = None,
    exclude: Targets | None = None,
    experts: bool | None = None,
) -> Adapter:
    """The adapter of this rank that brings the weights of `base` nearest to those of `tuned`.

    It warns of each tensor that differs and that the adapter leaves out.

    Args:
        base: The model, or the pipeline, that the adapter is for.
        tuned: One of the same architecture. Neither is changed.
        targets: The layers to give factors, as for `lx.init`.
        rank: One value, or a mapping from suffixes.
        bias: Biases to take from `tuned` as they are, as for `lx.init`.
        full: Modules to take from `tuned` whole.
        exclude: Modules to leave out of `targets`.
        experts: Also give factors to every stack of fused experts.

    Returns:
        A trainable adapter, whose `compression_error` gives each layer's relative error.

    Example:
        >>> base, tuned = nn.Linear(4, 3, bias=False), nn.Linear(4, 3, bias=False)
        >>> lx.extract(base, tuned, rank=3).compression_error
        {'': 0.0}
    """
    old, new = dict(walk(as_module(base))), dict(walk(as_module(tuned)))
    if is_bound(old[""]) or is_bound(new[""]):
        raise UnsupportedError("a bound model's weights lack its adapter: pass lx.merge(bound)")
    keys, others = _tensor_keys(old), _tensor_keys(new)
    if odd := [f"{key!r} is in only one" for key in sorted(keys.keys() ^ others.keys())]:
        raise MismatchError(listing("the models differ", odd, "Load both with one class."))
    parts: dict[str, Any] = {"bias": bias, "full": full, "exclude": exclude, "experts": experts}
    with warnings.catch_warnings():  # nothing trains here, and what is left out is listed below
        warnings.simplefilter("ignore", LoraWarning)
        template = init(base, targets, rank=rank, generator=torch.Generator(), **parts)
    entries: dict[str, Entry] = dict(template)
    errors, taken = {}, set()
    for key, entry in template.items():
        path, name = owner(old, key)
        rule = None if name else rule_of(old[path])
        name = name if rule is None else rule.weight_name
        taken.add((id(old[path]), name))
        before, after = _pair(old, new, path, name)
        if isinstance(entry, Replacement):
            entries[key] = entry._replace(value=after.to(entry.value, copy=True))
        elif isinstance(entry, Factors):
            change = after.to(entry.a) - before.to(entry.a)
            if rule is not None:
                change = rule.to_matrix(old[path], change)
            elif stored_transposed(old[path], change):
                change = change.mT
            entries[key], errors[key] = _nearest(key, change, entry)
    left = [key for key, (path, name) in keys.items() if (id(old[path]), name) not in taken]
    if lost := [repr(key) for key in left if _differ(*_pair(old, new, *keys[key]))]:
        title = "the models also differ in these, which the adapter leaves out"
        way_out = 'Name them in targets or full=, or pass bias="all".'
        warnings.warn(listing(title, lost, way_out), LoraWarning, stacklevel=3)
    origin = replace(template.origin, compression_error=errors)
    return Adapter(entries, origin=origin).requires_grad_()


def _tensor_keys(modules: Modules) -> dict[str, tuple[str, str]]:
    return {join(path, name): (path, name) for path, m in modules.items() for name in own_state(m)}


def _pair(old: Modules, new: Modules, path: str, name: str) -> tuple[Tensor, Tensor]:
    found = []
    for module in (old[path], new[path]):
        if (values := values_of(module, name)) is None:
            raise UnsupportedError(f"{join(path, name)!r} is on the meta device: load its values")
        is_packed = is_quantized(getattr(module, name))
        found.append(dequantized(module, values) if is_packed else values)
    before, after = found
    if before.shape != after.shape:
        raise MismatchError(
            f"{join(path, name)!r} has shape {tuple(before.shape)} in the base and "
            f"{tuple(after.shape)} in the tuned model: resize the base first"
        )
    return before, after.to(before.device)


def _differ(before: Tensor, after: Tensor) -> bool:
    """By more than a cast of one of the models."""
    return not (torch.equal(before, after.to(before)) or torch.equal(before.to(after), after))


def _nearest(key: str, change: Tensor, like: Factors) -> tuple[Factors, float]:
    """The truncated SVD of a matrix, or of each expert's, and its relative error."""
    if not change.isfinite().all():
        raise MismatchError(f"{key!r} has values that are not finite in one of the models")
    keep = like.b.shape[-1]
    u, values, vh = torch.linalg.svd(change, full_matrices=False)
    total, rest = float(values.square().sum()), float(values[..., keep:].square().sum())
    root, extra = values[..., :keep].sqrt(), max(keep - values.shape[-1], 0)
    a = F.pad(vh[..., :keep, :] * root.unsqueeze(-1), (0, 0, 0, extra))
    b = F.pad(u[..., :keep] * root.unsqueeze(-2), (0, extra))
    f = revived(like._replace(a=a, b=b.contiguous()), torch.Generator().manual_seed(0))
    return f._replace(a=f.a.contiguous()), (rest / total) ** 0.5 if total else 0.0
