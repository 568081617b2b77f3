"""Following the steps of `generate`, so that each gets the choice for its own rows and tokens."""

import functools

from torch import nn

from .._errors import RowError
from .._libraries import first
from .._routing.route import Route
from .._routing.steps import Steps
from .._view.twins import alike, override
from .conventions import CONVENTIONS, Method, kept_tokens, main_input


def follow_steps(twin: nn.Module, route: Route) -> None:
    """Have the model's twin keep the route in step."""
    if (wrapper := _wrapper(alike(twin), route)) is not None:
        override(twin, *wrapper)


def _wrapper(model: nn.Module, route: Route) -> tuple[str, Method] | None:
    if route.by_token:
        steps = Steps(route)
        known = first(convention.follow_tokens(model, steps) for convention in CONVENTIONS)
        return known or ("forward", _counting(model.forward, steps))
    if route.extent is None or (rows := len(route.extent)) == 1:
        return None

    def report(count: int) -> None:
        route.beams = max(count // rows, 1)

    return first(convention.follow_rows(model, report) for convention in CONVENTIONS)


def _counting(forward: Method, steps: Steps) -> Method:
    """For a loop of the model's own, which feeds either the tokens that are new or all so far."""

    @functools.wraps(forward)
    def step(*args: object, **kwargs: object) -> object:
        x = main_input(args, kwargs)
        if x is not None and x.ndim > 1:
            count, end = x.shape[1], steps.end
            if count > 1 and end + count > steps.length and count != end + 1:
                raise RowError(
                    f"cannot tell where a step of {count} tokens lies in a sequence of {end}, as "
                    "the choice differs by token: choose for each row, or call the model yourself"
                )
            is_whole = count == end + 1 and end >= steps.length
            steps.move(
                count if is_whole else end + count, x, functools.partial(kept_tokens, kwargs)
            )
        return forward(*args, **kwargs)

    return step
