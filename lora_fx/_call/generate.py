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
    for name, wrapper in _wrappers(alike(twin), route).items():
        override(twin, name, wrapper)


def _wrappers(model: nn.Module, route: Route) -> dict[str, Method]:
    if route.by_token:
        steps = Steps(route)
        known = first(convention.follow_tokens(model, steps) for convention in CONVENTIONS)
        return dict([known or ("forward", _counting(model.forward, steps))])
    if route.extent is None:
        return {}
    return {k: v for each in CONVENTIONS for k, v in each.follow_rows(model, route).items()}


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
