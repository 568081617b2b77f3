"""Following `generate`: a choice by token covers the prompt, and new tokens take its last value."""

import copy
import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from .._errors import RowError
from .._hooks import Hook
from .._routing.route import Route
from .._torch.dynamo import never_a_graph
from .routing import KEPT, main_input

Method = Callable[..., object]


class Steps:
    """Moves the route that a call's layers hold along the sequence, before each step."""

    def __init__(self, route: Route) -> None:
        assert route.extent is not None
        self._route, self._prompt = route, copy.copy(route)
        self.rows, self.length = route.extent.shape
        self.end = 0  # where in the sequence the last step ended
        # A copy, whose strides do not tell a compiled step the length of the prompt.
        self._last = route.rearranged(lambda values: values.select(1, -1).squeeze(0).clone())

    def move(self, end: int, x: Tensor, kwargs: Mapping[str, object]) -> None:
        """The next step runs on `x`, whose tokens are the last of the first `end`."""
        rows, start = x.shape[0], end - x.shape[1]
        if rows % self.rows or start < 0:
            raise RowError(
                f"the choice is for {self.rows} rows of {self.length} tokens, but a step of "
                f"generate has an input of shape {tuple(x.shape)}"
            )

        def window(values: Tensor) -> Tensor:
            columns = torch.arange(start, end, device=values.device).clamp(max=self.length - 1)
            return values.index_select(1, columns).repeat_interleave(rows // self.rows, 0)

        step = self._last if start >= self.length - 1 else self._prompt.rearranged(window)
        kept = functools.partial(KEPT.first, kwargs)  # late, as the loop may yet add to `kwargs`
        vars(self._route).update(vars(step), kept=kept, rows_equal_tokens=False)
        self.end = end


# For a library's model: a method that `generate` calls before each step, and a wrapper of it that
# moves the steps along.
BEFORE_STEP: Hook[[nn.Module, Steps], tuple[str, Method]] = Hook()
# The same for a choice by row. The wrapper reports how many rows the step has.
STEP_ROWS: Hook[[nn.Module, Callable[[int], None]], tuple[str, Method]] = Hook()


@never_a_graph(callees=True)
def follow_steps(model: nn.Module, route: Route | None) -> list[Callable[[], None]]:
    """Have the view `model` keep a route in step. Returns what undoes that."""
    if route is None or not route.generating or (wrapper := _wrapper(model, route)) is None:
        return []
    (name, method), state = wrapper, vars(model)
    before = {key: value for key, value in state.items() if key == name}
    state[name] = method

    def undo() -> None:
        del state[name]
        state.update(before)

    return [undo]


def _wrapper(model: nn.Module, route: Route) -> tuple[str, Method] | None:
    if route.by_token:
        steps = Steps(route)
        return BEFORE_STEP.first(model, steps) or ("forward", _counting(model.forward, steps))
    if route.extent is None or (rows := len(route.extent)) == 1:
        return None
    return STEP_ROWS.first(model, lambda count: setattr(route, "beams", max(count // rows, 1)))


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
            steps.move(count if is_whole else end + count, x, kwargs)
        return forward(*args, **kwargs)

    return step
