"""Which adapter each row of a call takes, and where a layer's input keeps those rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import RowError
from .._value.entries import E, Factors, map_tensors
from .choice import strengthened as strengthened
from .matmul import select as select

# What is known about the input of a layer.
FIRST = "first"  # rows are on axis 0
FOLDED = "folded"  # axis 0 holds each row's tokens, one row after another
OTHER_TOKENS = "other tokens"  # rows are on axis 0, but its tokens are not those of the main input
SECOND = "second"  # time first: rows are on axis 1
UNKNOWN = "unknown"  # rows are taken to be on axis 0 if no other axis could hold them
SCATTERED = "scattered"  # the input is not laid out by row


class Place:
    """A layer's layout and path. In an object, the path reaches no guard of a block."""

    def __init__(self, layout: str, path: str, tables: tuple[int, ...] = ()) -> None:
        self.layout, self.path = layout, path
        self.tables = tables  # lengths of the model's learned tables, which could pass for rows


class Route(NamedTuple):
    """The per-call choices that every adapted layer reads. Each tensor is 0-D or one per row."""

    stacked: bool = False  # whether the adapter's tensors have a leading slot axis
    ids: Tensor | None = None  # slots, all in range; None if row i takes slot i
    on: Tensor | None = None
    strength: Tensor | None = None
    marker: Tensor | None = None  # has one value per row, if anything differs by row
    repeats: bool = False  # in `generate`: each row may have become several beams
    square: bool = False  # the call's input has as many tokens as rows
    training: bool = False  # the caller expects gradients for the adapter

    def pick(self, entry: E) -> E:
        """The entry for this call: one adapter's, or with a row axis in place of the slot axis."""
        if self.ids is not None:
            ids = self.ids
            entry = map_tensors(lambda t: _take(t, ids.to(t.device)), entry)
        if self.strength is not None and isinstance(entry, Factors):
            return strengthened(entry, self.strength)  # type: ignore[return-value]
        return entry


def _take(slots: Tensor, ids: Tensor) -> Tensor:
    return slots.index_select(0, ids) if ids.ndim else slots.index_select(0, ids.view(1))[0]


class Rows(NamedTuple):
    """Views a layer's input or output as (row, each row's share of the axis, ...)."""

    axis: int
    number: int

    def split(self, x: Tensor) -> Tensor:
        return torch.unflatten(x.movedim(self.axis, 0), 0, (self.number, -1))

    def join(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).movedim(0, self.axis)


def find_rows(route: Route, place: Place, sizes: tuple[int, ...], floating: bool) -> Rows:
    """Find the rows among `sizes`, the axes of a layer's input that are not features."""
    assert route.marker is not None
    count, layout = route.marker.shape[0], place.layout
    axis = 1 if layout == SECOND and len(sizes) > 1 else 0
    if layout == SCATTERED or not sizes:
        found = False
    elif len(sizes) == 1 and not floating:  # a 1-D lookup may be of positions, in any model
        found = sizes[0] == count and not route.square and not route.repeats
    elif layout == UNKNOWN:
        rivals = (*sizes[1:], *place.tables)
        found = sizes[0] == count and not route.square and all(size != count for size in rivals)
    elif layout == FOLDED or (route.repeats and layout in (FIRST, OTHER_TOKENS)):
        found = sizes[0] % count == 0
    else:
        found = sizes[axis] == count
    if not found:
        raise RowError(
            f"cannot tell where {place.path!r} keeps the batch's {count} rows: the leading axes "
            f"of its input are {tuple(sizes)}. {_way_out(layout)}"
        )
    return Rows(axis, count)


def _way_out(layout: str) -> str:
    apart = "Leave it out of the adapters, or give each adapter a call of its own"
    if layout == SCATTERED:
        return f"Its input is not in equal shares by row, as images and experts' tokens. {apart}"
    if layout != UNKNOWN:
        return apart
    return (
        "If the rows lie in order along one axis there, and always with equal shares of it, name "
        "that axis with row_axis= in lx.functional or lx.bind. If they do not, or if all rows "
        f"share that input, as they do positions: {apart.lower()}"
    )
