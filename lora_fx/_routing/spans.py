"""Finding a call's rows, or its tokens, in the input of one layer. It never guesses."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from .._distributed.split import Split
from .._errors import RowError

# How a layer's input is arranged. Pickles hold these strings.
FIRST = "first"  # rows are on axis 0
FIRST_OR_POSITIONS = "first or positions"  # as FIRST, but ids with one axis are not of rows
FOLDED = "folded"  # axis 0 holds each row's tokens, one row after another
SECOND = "second"  # time first: rows are on axis 1
UNKNOWN = "unknown"  # rows are taken to be on axis 0 if no other axis could hold them
SCATTERED = "scattered"  # the rows have no equal shares of any axis

# Which tokens a layer's input holds.
ALL_TOKENS = "all"  # those of the model's main input
KEPT_TOKENS = "kept"  # those of them for which the call asks for an output
OTHER_TOKENS = "other"  # those of another sequence, as a decoder's are

_APART = "Leave it out of the adapters, or give each adapter a call of its own"


class RowsLost(RowError):
    """The rows cannot be followed at a path. An eager call then looks for a way out.

    Its arguments are the message and that path.
    """

    def __str__(self) -> str:
        return str(self.args[0])


class LayerFacts:
    """What is known of a layer before the call.

    Dynamo guards on every item of a tuple, but only on the attributes that it reads. So as an
    object this lets compiled blocks that differ in `path` alone share a graph.
    """

    def __init__(
        self,
        path: str,
        rows: str = FIRST,
        tokens: str = ALL_TOKENS,
        tables: tuple[int, ...] = (),
        split: Split | None = None,
    ) -> None:
        self.path, self.rows, self.tokens, self.split = path, rows, tokens, split
        self.tables = tables  # lengths of the model's learned tables, which could pass for an axis


class Spans(NamedTuple):
    """Views a layer's input or output as (span, the span's share of that axis, ...)."""

    row_axis: int
    number: int
    merged: tuple[int, int] | None = None  # (rows, tokens), if those two axes make up the spans

    def are_first_axis_of(self, x: Tensor) -> bool:
        return not self.row_axis and self.merged is None and x.shape[0] == self.number

    def split(self, x: Tensor) -> Tensor:
        x = x.movedim(1, 0) if self.row_axis else x
        if self.merged is not None:
            return x.flatten(0, 1).unsqueeze(1)
        return torch.unflatten(x, 0, (self.number, -1))

    def join(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1) if self.merged is None else x.reshape(*self.merged, *x.shape[2:])
        return x.movedim(0, 1) if self.row_axis else x


def find_rows(
    facts: LayerFacts,
    sizes: tuple[int, ...],
    rows: int,
    *,
    is_lookup: bool,
    could_be_tokens: bool,
    has_beams: bool,
) -> Spans:
    """Find the rows among `sizes`, the axes of a layer's input that are not features.

    `could_be_tokens` says that the call has as many tokens as rows, and `has_beams` that each row
    may have become several.
    """
    if rows == 1:  # all of the input takes one choice
        return Spans(0, 1)
    how = facts.rows
    axis = 1 if how == SECOND and len(sizes) > 1 else 0
    if how == FIRST_OR_POSITIONS and len(sizes) > 1:
        how = FIRST
    if how in (SCATTERED, FIRST_OR_POSITIONS) or not sizes:
        found = False
    elif len(sizes) == 1 and is_lookup:  # it may be of positions, in any model
        found = sizes[0] == rows and not could_be_tokens and not has_beams
    elif how == UNKNOWN:
        rivals = (*sizes[1:], *facts.tables)
        found = sizes[0] == rows and not could_be_tokens and all(size != rows for size in rivals)
    elif how == FOLDED or (has_beams and how == FIRST):
        found = sizes[0] % rows == 0
    else:
        found = sizes[axis] == rows
    if not found:
        raise RowsLost(
            f"cannot tell where {facts.path!r} keeps the batch's {rows} rows: the leading axes "
            f"of its input are {tuple(sizes)}. {_way_out(how)}",
            facts.path,
        )
    return Spans(axis, rows)


def find_tokens(facts: LayerFacts, sizes: tuple[int, ...], rows: int, tokens: int) -> Spans:
    """Find each row's tokens among `sizes`, as `find_rows` finds the rows."""
    how = facts.rows
    if facts.tokens == OTHER_TOKENS:
        refuse_tokens(facts.path, "it reads another sequence than the main input")
    expected = (tokens, rows) if how == SECOND else (rows, tokens)
    if how != SCATTERED and len(sizes) > 1 and sizes[0] == expected[0] and sizes[1] == expected[1]:
        rivals = (*sizes[2:], rows, *facts.tables) if how == UNKNOWN else sizes[2:]
        if all(size != tokens for size in rivals):
            return Spans(int(how == SECOND), rows * tokens, (rows, tokens))
    elif how == FOLDED and sizes and sizes[0] == rows * tokens:
        return Spans(0, rows * tokens)
    raise RowError(
        f"cannot tell where {facts.path!r} keeps the batch's {rows} rows of {tokens} tokens: the "
        f"leading axes of its input are {tuple(sizes)}. {_way_out(how)}"
    )


def refuse_tokens(path: str, reason: str) -> NoReturn:
    raise RowError(
        f"{path!r} cannot differ by token, because {reason}. Choose for each row instead, or leave "
        "it out of the adapters"
    )


def _way_out(how: str) -> str:
    """A declaration is trusted, so it is offered only where nothing speaks against it."""
    if how == SCATTERED:
        return f"Rows have no equal shares there, as with images or an expert's tokens. {_APART}"
    if how != UNKNOWN:
        return _APART
    return (
        "If the rows lie in order along one axis there, and always with equal shares of it, name "
        "that axis with row_axis= in lx.functional or lx.bind. If they do not, or if all rows "
        f"share that input, as they do positions: {_APART.lower()}"
    )
