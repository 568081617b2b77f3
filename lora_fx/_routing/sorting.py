"""Two ways of bringing together the ids that name one slot. Both index the flattened ids."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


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
    """One group for each slot in use, with no padding. It reads the ids, so it is for a CPU."""

    members: Tensor  # the ids that are on, in the order of their slots
    slots: list[int]
    sizes: list[int]
    starts: list[int] | None  # if each group's members lie side by side, as in a packed batch


def into_groups(ids: Tensor, on: Tensor | None) -> Groups:
    keys, order = (ids if on is None else torch.where(on, ids, -1)).flatten().sort(stable=True)
    members = order[keys >= 0]
    if not len(members):  # an empty product still gives the gradients their zeros
        return Groups(members, [0], [0], [0])
    slots, sizes = keys[keys >= 0].unique_consecutive(return_counts=True)
    ends = sizes.cumsum(0)
    starts = members[ends - sizes]
    are_runs = torch.equal(members[ends - 1] - starts + 1, sizes)
    return Groups(members, slots.tolist(), sizes.tolist(), starts.tolist() if are_runs else None)
