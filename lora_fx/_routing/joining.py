"""One result for the batch, from the results of a run for each adapter. It never guesses."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import RowError


class Outputs(NamedTuple):
    """What is known of a call that is run once for each adapter. By default, nothing."""

    is_known: bool = False  # whether the model keeps no state, and its caches have the rows first
    takes_some_rows: bool = False  # whether each tensor among the arguments has the rows first
    axis: int = 0  # of the rows in the main input
    padding: Mapping[str, int] | None = None  # in `generate`: what fills up each output, by name
    is_left_out: Callable[[str], object] | None = None  # says by its name that an output is None


class Run(NamedTuple):
    own: list[int]  # the rows of the batch that made this run's choice
    given: list[int]  # the rows that it ran on


def plan_runs(leaders: list[int], takes_some_rows: bool) -> list[Run]:
    """Runs on some of the rows never all have one size, so their results show where rows are."""
    groups: dict[int, list[int]] = {}
    for row, leader in enumerate(leaders):
        groups.setdefault(leader, []).append(row)
    if not takes_some_rows:
        return [Run(own, list(range(len(leaders)))) for own in groups.values()]
    runs = [Run(own, own.copy()) for own in groups.values()]
    if len(runs) > 1 and len({len(run.own) for run in runs}) == 1:
        runs[0].given.append(runs[0].own[0])
    return runs


class Joiner(NamedTuple):
    runs: list[Run]
    outputs: Outputs
    in_cache: bool = False

    def join(self, values: Sequence[Any], name: str = "output") -> Any:
        """`values` has what each run gave for the output of this name."""
        first, padding = values[0], self.outputs.padding
        if self.outputs.is_left_out is not None and self.outputs.is_left_out(name):
            return None
        if any(type(value) is not type(first) for value in values):
            raise _unjoined(name)
        if isinstance(first, Tensor):
            return self._tensors(values, name)
        if isinstance(first, (list, tuple)):
            return self._sequences(values, name)
        if isinstance(first, dict):
            if any(value.keys() != first.keys() for value in values):
                raise _unjoined(name)
            return rebuilt(first, {k: self.join([v[k] for v in values], str(k)) for k in first})
        if hasattr(first, "__dict__") and not callable(first) and padding is None:
            joined, inner = copy.copy(first), self._replace(in_cache=self.outputs.is_known)
            vars(joined).update(inner.join([vars(value) for value in values], name))
            return joined
        if any(value != first for value in values):
            raise _unjoined(name)
        return first

    def _sequences(self, values: Sequence[Sequence[Any]], name: str) -> Any:
        first, is_generated = values[0], self.outputs.padding is not None
        fits = all(len(v) == len(run.given) for v, run in zip(values, self.runs, strict=True))
        if fits and isinstance(first, list) and not self.in_cache:
            if not (self.outputs.takes_some_rows or is_generated):
                raise _unjoined(name)  # it may have an item for each row, or for each layer
            found = zip(values, self.runs, strict=True)
            by_row = {row: v[run.given.index(row)] for v, run in found for row in run.own}
            return [by_row[row] for row in sorted(by_row)]
        if len({len(value) for value in values}) > 1:
            if not is_generated or not all(isinstance(v[-1], Tensor) for v in values):
                raise _unjoined(name)
            steps = max(map(len, values))  # some runs ended sooner
            values = [(*v, *[torch.zeros_like(v[-1])] * (steps - len(v))) for v in values]
        return rebuilt(first, [self.join(items, name) for items in zip(*values, strict=True)])

    def _tensors(self, values: Sequence[Tensor], name: str) -> Tensor:
        axis, padding = self._axis(values), self.outputs.padding
        if axis is None:
            if all(torch.equal(value, values[0]) and not value.requires_grad for value in values):
                return values[0]  # all rows share it
            raise _unjoined(name)
        if padding is not None and name in padding and values[0].ndim == 2:
            most, fill = max(value.shape[1] for value in values), padding[name]
            fill = 0 if values[0].is_floating_point() else fill  # a sound, say, and not tokens
            values = [torch.constant_pad_nd(v, (0, most - v.shape[1]), fill) for v in values]
        pieces = []
        for value, run in zip(values, self.runs, strict=True):
            by_row = torch.unflatten(value.movedim(axis, 0), 0, (len(run.given), -1))
            pieces.append(by_row[[run.given.index(row) for row in run.own]])
        if len({piece.shape[1:] for piece in pieces}) > 1:
            raise _unjoined(name)
        order = torch.tensor(list(itertools.chain(*[run.own for run in self.runs]))).argsort()
        return torch.cat(pieces)[order].flatten(0, 1).movedim(0, axis)

    def _axis(self, values: Sequence[Tensor]) -> int | None:
        """The axis in which each row has an equal share, if that is certain."""
        outputs, shape, rows = self.outputs, values[0].shape, len(self.runs[0].given)
        if any(value.ndim != len(shape) or not value.numel() for value in values):
            return None

        def follows(axis: int) -> bool:
            share, pairs = shape[axis] // rows, zip(values, self.runs, strict=True)
            return all(value.shape[axis] == share * len(run.given) for value, run in pairs)

        if outputs.padding is not None:
            return 0 if shape and follows(0) else None
        if outputs.takes_some_rows:
            axes = [axis for axis in range(len(shape)) if follows(axis)]
            return axes[0] if len(axes) == 1 and (not axes[0] or shape[axes[0]] == rows) else None
        axes = [axis for axis in range(len(shape))[: 2 - self.in_cache] if shape[axis] == rows]
        return outputs.axis if axes == [outputs.axis] else None


def rebuilt(like: Any, items: Any) -> Any:
    """A container of the class of `like`, which may be a named tuple or a dataclass and a dict."""
    if type(like) is not dict and isinstance(like, dict):
        return type(like)(**items)
    return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)


def _unjoined(name: str) -> RowError:
    return RowError(f"it is not certain which part of its output {name!r} is whose")
