"""From the arguments of a call to its `Route`."""

from typing import Any

import torch
from torch import Tensor

from .._errors import OptionError, RowError
from .._layers.route import Route
from .._torch.tensors import assert_in_graph, is_transformed
from .._value.selection import Selection

_MAIN_INPUTS = ("input_ids", "inputs", "inputs_embeds", "pixel_values", "input_features")


def is_off(enabled: object) -> bool:
    """Whether `enabled` is plainly False. Raises unless it is a bool or a bool tensor."""
    if isinstance(enabled, bool):
        return not enabled
    if isinstance(enabled, Tensor) and enabled.dtype == torch.bool and enabled.ndim <= 1:
        return False
    got = f"{enabled.dtype} {tuple(enabled.shape)}" if isinstance(enabled, Tensor) else enabled
    raise OptionError(
        f"enabled must be a bool, or a bool tensor of one value or one per row, got {got!r}; "
        "for a strength, use lx.scale"
    )


def require_in_range(ids: Tensor, slots: int) -> None:
    valid = ((ids >= -1) & (ids < slots)).all()
    if ids.device.type != "cpu" or is_transformed():
        assert_in_graph(valid, "lora_fx: an adapter id is outside the bank")
    elif not valid:
        raise RowError(f"ids must be -1 (the base) or from 0 to {slots - 1}, got {ids.tolist()}")


def make_route(
    selection: Selection | None,
    enabled: bool | Tensor,
    inputs: tuple[tuple[object, ...], dict[str, object]],
    *,
    training: bool,
    generating: bool,
) -> Route:
    """`selection` is None for a single adapter. `training` means that gradients are expected."""
    slots, ids, strength = None, None, None
    if selection is not None:
        slots, ids, strength = selection.tensors[0], selection.ids, selection.strength
    on = _one_or_rows(enabled) if isinstance(enabled, Tensor) else None
    if slots is None and on is None:
        return Route(repeats=generating, training=training)
    ids, strength = _one_or_rows(ids), _one_or_rows(strength)
    by_row = [t for t in (ids, on, strength) if t is not None and t.ndim]
    if slots is not None and ids is None and slots.shape[0] == 1:
        ids = torch.zeros((), dtype=torch.long)
    elif slots is not None and ids is None:
        by_row.append(slots.detach())
    if any(t.shape[0] != by_row[0].shape[0] for t in by_row):
        counts = [t.shape[0] for t in by_row]
        raise RowError(f"ids, enabled and strengths disagree on the number of rows: {counts}")
    if slots is not None and ids is not None:
        require_in_range(ids, slots.shape[0])
        if strength is not None and strength.ndim:
            ids = ids.expand(strength.shape)
        on = ids >= 0 if on is None else (ids >= 0) & on.to(ids.device)
        ids = ids.clamp(0, slots.shape[0] - 1)  # never read out of bounds, even before the assert
    marker = by_row[0] if by_row else None
    square = marker is not None and _is_square(marker.shape[0], *inputs)
    return Route(slots is not None, ids, on, strength, marker, generating, square, training)


def _one_or_rows(values: Tensor | None) -> Tensor | None:
    return values.reshape(()) if values is not None and values.numel() == 1 else values


def _is_square(count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Check that the batch has `count` rows, and say whether it has as many tokens."""
    named = [kwargs[name] for name in _MAIN_INPUTS if isinstance(kwargs.get(name), Tensor)]
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim]
    if not given:
        return False
    x = (named or given)[0]
    axes = x.shape[: min(2, max(1, x.ndim - x.is_floating_point()))]
    if all(size != count for size in axes):
        raise RowError(
            f"got an adapter, a switch or a strength for each of {count} rows, "
            f"but the input has shape {tuple(x.shape)}"
        )
    return len(axes) == 2 and axes[0] == axes[1]
