"""What a call's arguments ask of the adapter."""

from typing import Any

import torch
from torch import Tensor, nn

from .._errors import OptionError, UnsupportedError
from .._libraries import first
from .._routing.choice import Choice
from .._routing.choosing import check_against, chosen_route
from .._routing.route import Route
from .._value.selection import Selection
from .conventions import CONVENTIONS, Args, Kwargs, Method, kept_tokens, main_input


def is_off(enabled: object) -> bool:
    """Whether `enabled` is plainly False. Raises unless it is a bool or a bool tensor."""
    if isinstance(enabled, bool):
        return not enabled
    if isinstance(enabled, Tensor) and enabled.dtype == torch.bool and enabled.ndim <= 2:
        return False
    got = f"{enabled.dtype} {tuple(enabled.shape)}" if isinstance(enabled, Tensor) else enabled
    raise OptionError(
        "enabled must be a bool, or a bool tensor of shape (), (rows,) or (rows, tokens), "
        f"got {got!r}; for a strength, use lx.scale"
    )


def make_route(
    model: nn.Module,
    selection: Selection | None,
    enabled: bool | Tensor,
    inputs: tuple[Args, Kwargs],
    *,
    wants_gradients: bool,
    generating: bool,
) -> Route:
    """`selection` is None for a single adapter, and `inputs` are the call's args and kwargs."""
    on = enabled if isinstance(enabled, Tensor) else None
    steered = first([convention.steer(model, selection, inputs[1]) for convention in CONVENTIONS])
    selection, strength = steered or (selection, None)
    route = Route() if selection is None and on is None else chosen_route(selection, on)
    if strength is not None:
        route.choice = Choice(None, None if route.choice is None else route.choice.on, strength)
    route.wants_gradients, route.generating = wants_gradients, generating
    x = None if route.choice is None else main_input(*inputs)
    if x is not None and route.extent is not None:
        route.rows_equal_tokens = check_against(x, route.extent.shape)
    if route.by_token:
        kept = kept_tokens(inputs[1])
        route.kept = lambda: kept
    if x is not None and x.device.type != "cpu":  # a sharded layer has no device until it runs
        route.send_to(x.device)
    return route


def refusing_forward(forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """For an inner module. A call settles its route as it begins, so steering comes too late."""
    if (name := first([each.steering_argument(kwargs) for each in CONVENTIONS])) is not None:
        raise UnsupportedError(
            f"{name} cannot change inside a call: adapt the model that takes it alone, or use the "
            "result of lx.scale"
        )
    return forward(*args, **kwargs)
