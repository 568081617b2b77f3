"""Two ways of bringing together the ids that name one slot. Both index the flattened ids."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

_SMALL_GROUP = 24  # groups of a larger mean size are worth a product each


class Blocks(NamedTuple):
    """Blocks of one size, each with one slot."""

    slots: Tensor  # (blocks,)
    members: Tensor  # (blocks, size): the id in each seat, or -1 if it is empty or off
    seats: Tensor  # (ids,): where each id sits in the flattened blocks


def into_blocks(ids: Tensor, on: Tensor | None, slots: int, few_copies: bool = False) -> Blocks:
    """Blocks whose shape does not depend on the ids' values.

    Larger blocks leave more seats empty, but make fewer copies of the slots' matrices.
    """
    keys, order = (ids if on is None else torch.where(on, ids, -1)).flatten().sort(stable=True)
    count = keys.shape[0]
    if few_copies:
        size, blocks = count // slots + 2, 2 * slots + 1
    else:
        many = statically_known_true(count > 512 * slots)
        size = 64 if many else 4 if statically_known_true(count <= 8 * slots) else 16
        blocks = count // size + min(count, slots + 1)  # each key may leave one part full
    turn = (torch.arange(count, device=ids.device) - torch.searchsorted(keys, keys)) % size
    block = (turn == 0).cumsum(0) - 1
    seats = block * size + turn
    members = keys.new_full((blocks * size,), -1).scatter(
        0, seats, torch.where(keys < 0, -1, order)
    )
    return Blocks(
        keys.new_zeros(blocks).scatter(0, block, keys.clamp(min=0)),
        members.view(blocks, size),
        torch.zeros_like(seats).scatter(0, order, seats),
    )


class Groups(NamedTuple):
    """One group for each slot, with no padding. Making it reads the ids, so it is for a CPU."""

    members: Tensor  # the ids that are on, in the order of their slots
    seats: Tensor  # (ids,): where each id is among the members
    off: Tensor  # the ids that are off
    used: Tensor  # the slots that have members
    ends: Tensor  # (slots,): where each slot's members end
    in_order: bool  # whether all are on and were sorted already, as in many a packed batch
    even: Blocks | None  # the same in blocks of one size, if the groups are small


def into_groups(ids: Tensor, on: Tensor | None, slots: int) -> Groups:
    keys = (ids if on is None else torch.where(on, ids, -1)).flatten()
    order, counts = keys.argsort(stable=True), torch.bincount(keys + 1, minlength=slots + 1)
    off, counts = int(counts[0]), counts[1:]
    seats = (order.argsort() - off).clamp(min=0)
    in_order = not off and torch.equal(keys[order], keys)
    used, ends = counts.nonzero().squeeze(1), counts.cumsum(0).int()
    # A group of one is a product with a vector, which is cheap as it is.
    is_small = 1 < len(used) < 2 * int((counts > 1).sum())
    is_small = is_small and len(keys) - off <= _SMALL_GROUP * len(used)
    even = _evened(order[off:], seats, used, counts[used]) if is_small else None
    return Groups(order[off:], seats, order[:off], used, ends, in_order, even)


def _evened(members: Tensor, seats: Tensor, used: Tensor, counts: Tensor) -> Blocks:
    """Blocks that about double the seats at most. A group's last member fills its spare seats."""
    size = int(counts.max())
    if size * len(used) > 2 * len(members):
        size = -(-len(members) // len(used))
    shares, ends = (counts + size - 1) // size, counts.cumsum(0)
    group = torch.repeat_interleave(shares)  # of each block
    turns = torch.arange(len(group) * size, device=used.device).view(-1, size)
    turns = turns + (ends - counts - (shares.cumsum(0) - shares) * size)[group, None]
    last = ends[group, None] - 1
    real = (turns <= last).flatten().nonzero().squeeze(1)
    return Blocks(used[group], members[turns.minimum(last)], real[seats])
