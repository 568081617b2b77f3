# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The Triton kernels. `operators` gives their formulas and the shapes of their tensors.

A row is one token, and a tile is `ROWS` neighbouring rows. The tokens of a request lie together, so
a tile has few slots, and one product for each of them takes the place of sorting.

Each output is written by one program, with no atomics, so results repeat exactly. Other slots' rows
are kept out by masks and `where`, never by a product with zero, which would spread a NaN. Offsets
are int64. Grids have one axis, because the other two end at 65,535.
"""

import triton
import triton.language as tl

# Triton builds a kernel anew when an integer becomes 1 or a multiple of 16, or a pointer changes
# its alignment. These change from call to call, and knowing either of them would gain nothing.
_CHOICE = ["ids", "on", "ids_span", "ids_member", "on_span", "on_member", "slots", "members"]
_VARYING = [*_CHOICE, "rows", "tokens", "scale", "scale_slot"]

# fmt: off


@triton.jit
def _slots_of(span, member, valid, ids, on, ids_span, ids_member, on_span, on_member, slots):
    """The slot that each span takes as this member of its mixture, or -1 if off or not `valid`."""
    span = span.to(tl.int64)
    slot = tl.load(ids + span * ids_span + member * ids_member, mask=valid, other=-1)
    is_on = (slot >= 0) & (slot < slots)
    if on is not None:
        is_on &= tl.load(on + span * on_span + member * on_member, mask=valid, other=0) != 0
    return tl.where(is_on, slot, -1).to(tl.int32)


@triton.jit
def _row_offsets(row, tokens, span_stride, token_stride):
    return (row // tokens).to(tl.int64) * span_stride + (row % tokens).to(tl.int64) * token_stride


@triton.jit
def _scaled(values, slot, scale, scale_slot):
    if scale is not None:
        values *= tl.load(scale + slot.to(tl.int64) * scale_slot).to(tl.float32)
    return values


@triton.jit(do_not_specialize=_VARYING)
def shrink(
    x, x_span, x_token, x_column, w, w_slot, w_rank, w_column, h,
    ids, on, ids_span, ids_member, on_span, on_member, slots, members, scale, scale_slot,
    rows, tokens, rank, width,
    PARTS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr,
):
    """Every row has programs. Those of a slot's first row in a tile do all of its rows there."""
    program, blocks = tl.program_id(0), tl.cdiv(rank, RANKS)
    ranks = (program % blocks * RANKS + tl.arange(0, RANKS)).to(tl.int64)
    part, pair = program // blocks % PARTS, program // blocks // PARTS
    row, member = pair // members, pair % members
    tile = row // ROWS * ROWS + tl.arange(0, ROWS)
    chosen = _slots_of(
        tile // tokens, member, tile < rows,
        ids, on, ids_span, ids_member, on_span, on_member, slots,
    )
    slot = tl.max(tl.where(tile == row, chosen, -1), 0)
    mine = (chosen == slot) & (tile < rows)
    if tl.min(tl.where(mine, tile, rows), 0) == row:
        total = tl.zeros((ROWS, RANKS), tl.float32)
        if slot >= 0:
            x_rows = x + _row_offsets(tile, tokens, x_span, x_token)
            w_ranks = w + slot.to(tl.int64) * w_slot + ranks * w_rank
            for start in range(part * COLUMNS, width, PARTS * COLUMNS):
                columns = (start + tl.arange(0, COLUMNS)).to(tl.int64)
                left = tl.load(
                    x_rows[:, None] + columns[None, :] * x_column,
                    mask=mine[:, None] & (columns < width)[None, :], other=0.0,
                )
                right = tl.load(
                    w_ranks[None, :] + columns[:, None] * w_column,
                    mask=(ranks < rank)[None, :] & (columns < width)[:, None], other=0.0,
                )
                total = tl.dot(left.to(DTYPE), right.to(DTYPE), total, input_precision=PRECISION)
            total = _scaled(total, slot, scale, scale_slot)
        h_rows = h + ((tile.to(tl.int64) * members + member) * PARTS + part) * rank
        inside = mine[:, None] & (ranks < rank)[None, :]
        tl.store(h_rows[:, None] + ranks[None, :], total, mask=inside)


@triton.jit(do_not_specialize=[*_VARYING, "step"])
def expand(
    h, w, w_slot, w_rank, w_column,
    onto, onto_span, onto_token, onto_column, y, y_span, y_token, y_column,
    ids, on, ids_span, ids_member, on_span, on_member, slots, members, scale, scale_slot,
    rows, tokens, rank, width, step,
    PARTS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr,
):
    """A program has some columns of `step` rows, and goes through the slots that they chose."""
    program, blocks = tl.program_id(0), tl.cdiv(width, COLUMNS)
    columns = (program % blocks * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    tile = program // blocks * step + tl.arange(0, ROWS)
    valid = (tl.arange(0, ROWS) < step) & (tile < rows)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for member in range(members):
        chosen = _slots_of(
            tile // tokens, member, valid, ids, on, ids_span, ids_member, on_span, on_member, slots
        )
        h_rows = h + (tile.to(tl.int64) * members + member) * PARTS * rank
        slot = tl.max(chosen, 0)
        while slot >= 0:
            mine = chosen == slot
            w_columns = w + slot.to(tl.int64) * w_slot + columns * w_column
            update = tl.zeros((ROWS, COLUMNS), tl.float32)
            for start in range(0, rank, RANKS):
                ranks = (start + tl.arange(0, RANKS)).to(tl.int64)
                left = tl.zeros((ROWS, RANKS), tl.float32)
                for part in tl.static_range(PARTS):
                    left += tl.load(
                        h_rows[:, None] + part * rank + ranks[None, :],
                        mask=mine[:, None] & (ranks < rank)[None, :], other=0.0,
                    )
                right = tl.load(
                    w_columns[None, :] + ranks[:, None] * w_rank,
                    mask=(columns < width)[None, :] & (ranks < rank)[:, None], other=0.0,
                )
                update = tl.dot(left.to(DTYPE), right.to(DTYPE), update, input_precision=PRECISION)
            total += tl.where(mine[:, None], _scaled(update, slot, scale, scale_slot), 0.0)
            slot = tl.max(tl.where(chosen < slot, chosen, -1), 0)
    inside = valid[:, None] & (columns < width)[None, :]
    if onto is not None:
        onto_rows = onto + _row_offsets(tile, tokens, onto_span, onto_token)
        base = tl.load(onto_rows[:, None] + columns[None, :] * onto_column, mask=inside, other=0.0)
        total += base.to(tl.float32)
    y_rows = y + _row_offsets(tile, tokens, y_span, y_token)
    total = total.to(y.dtype.element_ty)
    tl.store(y_rows[:, None] + columns[None, :] * y_column, total, mask=inside)


@triton.jit(do_not_specialize=[*_CHOICE, "spans"])
def find_bounds(
    bounds, ids, on, ids_span, ids_member, on_span, on_member, slots, members, spans,
    SPANS: tl.constexpr,
):
    """A program finds one slot's first span, and the one after its last. Both are 0 if none."""
    slot = tl.program_id(0)
    firsts, ends = tl.zeros((SPANS,), tl.int32) + spans, tl.zeros((SPANS,), tl.int32)
    for member in range(members):
        for start in range(0, spans, SPANS):
            span = start + tl.arange(0, SPANS)
            chosen = _slots_of(
                span, member, span < spans, ids, on, ids_span, ids_member, on_span, on_member, slots
            )
            firsts = tl.minimum(firsts, tl.where(chosen == slot, span, spans))
            ends = tl.maximum(ends, tl.where(chosen == slot, span + 1, 0))
    end = tl.max(ends, 0)
    tl.store(bounds + 2 * slot, tl.minimum(tl.min(firsts, 0), end))
    tl.store(bounds + 2 * slot + 1, end)


@triton.jit(do_not_specialize=[name for name in _VARYING if name != "rows"])
def outer(
    h, x, x_span, x_token, x_column, w, bounds,
    ids, on, ids_span, ids_member, on_span, on_member, slots, members, scale, scale_slot,
    tokens, rank, width,
    ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr,
):
    """A program has a block of one slot's matrix, and sums over that slot's rows in their order."""
    program, down, across = tl.program_id(0), tl.cdiv(rank, RANKS), tl.cdiv(width, COLUMNS)
    ranks = (program % down * RANKS + tl.arange(0, RANKS)).to(tl.int64)
    columns = (program // down % across * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    slot = program // down // across
    first, end = tl.load(bounds + 2 * slot) * tokens, tl.load(bounds + 2 * slot + 1) * tokens
    total = tl.zeros((RANKS, COLUMNS), tl.float32)
    for member in range(members):
        for start in range(first, end, ROWS):
            tile = start + tl.arange(0, ROWS)
            mine = slot == _slots_of(
                tile // tokens, member, tile < end,
                ids, on, ids_span, ids_member, on_span, on_member, slots,
            )
            h_rows = h + (tile.to(tl.int64) * members + member) * rank
            left = tl.load(
                h_rows[None, :] + ranks[:, None],
                mask=mine[None, :] & (ranks < rank)[:, None], other=0.0,
            )
            x_rows = x + _row_offsets(tile, tokens, x_span, x_token)
            right = tl.load(
                x_rows[:, None] + columns[None, :] * x_column,
                mask=mine[:, None] & (columns < width)[None, :], other=0.0,
            )
            total = tl.dot(left.to(DTYPE), right.to(DTYPE), total, input_precision=PRECISION)
    if end > 0:  # an idle slot gets zeros, whatever its scale
        total = _scaled(total, slot, scale, scale_slot)
    w_ranks = w + (slot.to(tl.int64) * rank + ranks) * width
    inside = (ranks < rank)[:, None] & (columns < width)[None, :]
    tl.store(w_ranks[:, None] + columns[None, :], total.to(w.dtype.element_ty), mask=inside)
