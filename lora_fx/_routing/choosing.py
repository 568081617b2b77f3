"""From a selection and a switch, of whatever shapes, to a route with one choice for each span."""

import torch
from torch import Tensor

from .._errors import RowError
from .._torch.per_call import treat_as_argument
from .._torch.tensors import assert_in_graph, is_exporting, is_transformed
from .._value.selection import Selection
from .choice import Choice
from .route import Route


def require_in_range(ids: Tensor, slots: int) -> None:
    valid = (ids >= -1) & (ids < slots)
    if ids.device.type != "cpu" or is_transformed():
        assert_in_graph(valid.all(), "lora_fx: an adapter id is outside the bank")
    elif not valid.all():
        bad = ids[~valid].unique()[:8].tolist()
        raise RowError(f"ids must be -1 (the base) or from 0 to {slots - 1}, got {bad}")


def chosen_route(selection: Selection | None, on: Tensor | None) -> Route:
    if selection is None:
        assert on is not None
        on = _squeezed(on, 0)
        return Route(Choice(on=_flat(on, on.shape)), 0, _extent(on.shape, on))
    treat_as_argument(selection)  # a bound model holds it, but is often bound for one request
    stack, ids = selection.tensors[0], selection.ids
    strength, weights = selection.strength, selection.weights
    slots, members = stack.shape[0], 0 if weights is None else 1
    if ids is None and slots == 1:
        ids = stack.new_zeros((), dtype=torch.long)
    if ids is not None:
        require_in_range(ids, slots)
        ids = _squeezed(ids, members)
    home = stack if ids is None else ids
    on = None if on is None else Choice(on=_squeezed(on, 0)).to(home.device).on
    strength = None if strength is None else _squeezed(strength, 0).to(home.device)
    shapes = [(slots,) if ids is None else ids.shape[: ids.ndim - members]]
    shape = _common([*shapes, *(t.shape for t in (on, strength) if t is not None)])
    if ids is None and len(shape) == 2:
        ids = torch.arange(slots, device=home.device)
    on, strength = _flat(on, shape), _flat(strength, shape)
    if ids is None:
        return Route(Choice(None, on, strength), slots, _extent(shape, home))
    if weights is not None:
        ids, weights = [_members(t, shape) for t in (ids, _squeezed(weights, 1).to(home.device))]
        strength = weights if strength is None else weights * strength.unsqueeze(-1)
        on = None if on is None else on.unsqueeze(-1)
    elif ids.ndim:
        ids = _spread(ids, shape).flatten()
    in_bank = ids >= 0
    if is_exporting():  # a runtime such as ONNX's drops the assertion
        in_bank = in_bank & (ids < slots)
    on = in_bank if on is None else in_bank & on
    if strength is not None:  # else a NaN in the slot that stands in would reach its gradient
        strength = torch.where(on, strength, 0)
    ids = ids.clamp(0, slots - 1)  # never read out of bounds, even before the assertion
    return Route(Choice(ids, on, strength, weights is not None), slots, _extent(shape, home))


def _squeezed(values: Tensor, members: int) -> Tensor:
    """One value for a row holds for all of its tokens, and one row's for all rows."""
    if values.ndim == members + 2 and values.shape[1] == 1:
        values = values.squeeze(1)
    return values.squeeze(0) if values.ndim == members + 1 and values.shape[0] == 1 else values


def _common(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """The longest of the shapes, which the others must be the start of."""
    longest: tuple[int, ...] = ()
    for shape in shapes:
        if any(mine != theirs for mine, theirs in zip(shape, longest, strict=False)):
            got = ", ".join(str(tuple(shape)) for shape in shapes if shape)
            raise RowError(f"ids, enabled and strengths disagree on the rows or tokens: {got}")
        longest = shape if len(shape) > len(longest) else longest
    return tuple(longest)


def _spread(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return values.unsqueeze(1).expand(shape) if values.ndim < len(shape) else values


def _flat(values: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """One value for each span, unless there is one for all."""
    return values if values is None or not values.ndim else _spread(values, shape).flatten()


def _members(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A mixture's ids or weights, as (spans, k) if anything differs by span."""
    values = values.unsqueeze(1) if values.ndim == len(shape) == 2 else values
    return values.expand(*shape, -1).flatten(0, -2) if shape else values


def _extent(shape: tuple[int, ...], like: Tensor) -> Tensor | None:
    return torch.empty(shape, dtype=torch.bool, device=like.device) if shape else None


def check_against(x: Tensor, shape: tuple[int, ...]) -> bool:
    """Raise unless the batch can have this shape, and say whether its rows equal its tokens."""
    axes = x.shape[: min(2, max(1, x.ndim - x.is_floating_point()))]
    fits = any(size == shape[0] for size in axes)
    if len(shape) == 2 and x.ndim - x.is_floating_point() == 2:  # ids or embeddings of tokens
        fits = fits and axes[0] * axes[1] == shape[0] * shape[1]
    if not fits:
        spans = f"{shape[0]} rows" + (f" of {shape[1]} tokens" if len(shape) == 2 else "")
        raise RowError(
            f"got an adapter, a switch or a strength for each of {spans}, "
            f"but the input has shape {tuple(x.shape)}"
        )
    return len(axes) == 2 and axes[0] == axes[1]
