"""In `generate`, a choice by token covers the prompt, and new tokens take its last value."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from .._errors import RowError
from .route import Route


class Steps:
    """Moves the route that a call's layers hold along the sequence, before each step."""

    def __init__(self, route: Route) -> None:
        assert route.extent is not None
        self._route, self._prompt = route, copy.copy(route)
        self.rows, self.length = route.extent.shape
        self.end = 0  # where in the sequence the last step ended
        # A copy, whose strides do not tell a compiled step the length of the prompt.
        self._last = route.rearranged(lambda values: values.select(1, -1).squeeze(0).clone())

    def move(self, end: int, x: Tensor, kept: Callable[[], int | Tensor | None]) -> None:
        """The next step runs on `x`, whose tokens are the last of the first `end`.

        `kept` is as for `Route`. It is asked late, as the loop may yet add to the step's arguments.
        """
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
        vars(self._route).update(vars(step), kept=kept, rows_equal_tokens=False)
        self.end = end
