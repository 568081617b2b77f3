"""What `scale`, `combine` and `mix` share: linear entries, and the numbers that weigh them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._errors import OptionError, UnsupportedError, listing
from .._torch.tensors import assert_in_graph, is_transformed
from .._value.entries import Entry, Factors, Tokens, pack, untied
from .._value.selection import Selection
from .._value.validate import is_number

Amounts = float | Tensor | Sequence["Amounts"]


def require_linear(entries: Mapping[str, Entry], verb: str) -> dict[str, Factors]:
    """The entries with ties resolved, if the output is linear in each of them."""
    resolved = untied(entries)
    factors = {p: e for p, e in resolved.items() if isinstance(e, Factors) and e.magnitude is None}
    if len(factors) < len(resolved):
        found = [
            f"{path!r} {'has DoRA' if isinstance(entry, Factors) else 'replaces base values'}"
            for path, entry in resolved.items()
            if path not in factors
        ]
        way_out = "Build an lx.Adapter of the other entries, or lx.merge this one first."
        raise UnsupportedError(listing(f"there is no exact way to {verb} these", found, way_out))
    return factors


def linear_part(selection: Selection, verb: str) -> Selection:
    """The selection without the bank's room for other parts, if no chosen slot makes use of it."""
    entries, ids = selection.entries(), selection.ids
    factors = {p: e for p, e in entries.items() if isinstance(e, Factors)}
    others = [e for p, e in entries.items() if p not in factors or factors[p].magnitude is not None]
    if not others:
        return selection
    if ids is None or not factors or any(getattr(e, "active", True) is None for e in others):
        require_linear(entries, verb)
    assert ids is not None

    def require_unused() -> None:
        used = [(e.ids >= 0).any(-1) if isinstance(e, Tokens) else e[-1] for e in others]
        flags = torch.stack([flag.to(ids.device) for flag in used if isinstance(flag, Tensor)])
        chosen = (flags.any(0)[ids.clamp(min=0).reshape(-1)] & (ids.reshape(-1) >= 0)).any()
        if is_transformed():
            assert_in_graph(~chosen, f"lora_fx: there is no exact way to {verb} a chosen adapter")
        elif chosen:
            require_linear(entries, verb)

    def check() -> None:  # a slot may have been refilled since
        selection.require_fresh()
        require_unused()

    require_unused()
    layout, tensors = pack({p: f._replace(magnitude=None, active=None) for p, f in factors.items()})
    later = None if torch.compiler.is_compiling() else check
    strength, weights = selection.strength, selection.weights
    return Selection(layout, tensors, ids, strength, weights, later, selection.ended)


def as_amounts(values: object, what: str, axes: int, like: Tensor) -> Tensor:
    """Numbers, tensors or nested lists of them, as one tensor on the device of `like`.

    It is float64 only where `like` is, because some devices have no float64.
    """
    found = _as_tensor(values, torch.promote_types(like.dtype, torch.float32), axes)
    if found is None:
        got = f"{values.dtype} {tuple(values.shape)}" if isinstance(values, Tensor) else values
        raise OptionError(
            f"{what} must be finite numbers, as a tensor or as lists of equal length, with at "
            f"most {axes} {'axis' if axes == 1 else 'axes'}, got {got!r:.200}"
        )
    return found.to(like.device)


def _as_tensor(values: object, dtype: torch.dtype, axes: int) -> Tensor | None:
    if isinstance(values, Tensor):
        fits = values.ndim <= axes and values.numel() > 0 and not values.is_complex()
        return values.to(dtype) if fits else None
    if is_number(values):
        return torch.tensor(values, dtype=dtype)
    if not isinstance(values, (list, tuple)) or not values or not axes:
        return None
    if all(is_number(value) for value in values):
        return torch.tensor(values, dtype=dtype)
    parts: list[Tensor] = []
    for value in values:
        single = isinstance(value, Tensor) and value.shape == (1,)  # as a Parameter often is
        part = _as_tensor(value[0] if single else value, dtype, axes - 1)
        if part is None or (parts and part.shape != parts[0].shape):
            return None
        parts.append(part)
    return torch.stack([part.to(parts[0].device) for part in parts])
