"""The three forms of a product in which each span takes its own slot, and the choice among them.

- "copies" gives each span, or each block of sorted spans, a copy of its slot's matrices. Its shapes
  do not depend on the ids, so it never waits for a device, and it can be traced.
- "bags" sums the chosen rows of the bank where they lie. It is for a few tokens to each slot.
- "groups" makes one dense product for each slot in use. It is for many, and for whole weights.

The last two read the ids, so they are for eager calls on a CPU. Each gives zeros where a span is
off, and none lets a NaN reach another slot's spans or gradients.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._layers.matmul import cast, is_one_token, per_span, project, select, take
from .._torch.bags import has_bags
from .._torch.tensors import is_exporting
from .._value.entries import Factors
from .bags import TABLE, TOKENS, WEIGHTS, contract
from .choice import Choice, is_readable, trains
from .sorting import Blocks

Form = Literal["copies", "bags", "groups"]

FEW = 8  # so few copies of the factors cost less than sorting or listing the tokens does
# A dense product outruns bags from so many multiplications for each slot in use. Unless it can add
# to the output in place, it has tokens to copy as well, which only a high rank makes up for.
_DENSE = 600_000
_HIGH_RANK = 48


def choose_form(x: Tensor, a: Tensor, b: Tensor, choice: Choice, in_place: bool) -> Form:
    """The fastest form. `in_place` says that the update may be added to the base's output."""
    assert choice.ids is not None
    if not is_readable(x) or not x.numel():
        return "copies"
    picks = choice.ids.numel()
    if picks <= FEW and (b.stride(1) != 1 or b.dtype is not x.dtype):
        return "copies"  # bags would need a copy of `b` too
    _, rank, width = a.shape
    tokens = x.numel() // (x.shape[0] * width)
    if tokens >= rank * (picks // x.shape[0]):
        return "copies"  # they are smaller than the spans
    groups = choice.groups
    work = sum(groups.sizes) * tokens * rank * (width + b.shape[1])
    is_packed = in_place and choice.is_packed()
    is_dense = work >= _DENSE * len(groups.slots) and (is_packed or rank >= _HIGH_RANK)
    return "groups" if is_dense or not has_bags() else "bags"


def needs_blocks(x: Tensor, stacks: Sequence[Tensor], choice: Choice) -> bool:
    """Whether a copy for each span would outgrow the tokens and the slots. This adds no guard."""
    assert choice.ids is not None
    if statically_known_true(choice.ids.numel() <= FEW):
        return False
    slots, rank, width = stacks[0].shape
    rank = min(rank, width) * (choice.ids.shape[-1] if choice.mixed else 1)
    if not statically_known_true(math.prod(x.shape[1:-1]) < rank):
        return False
    if statically_known_true(choice.ids.numel() <= slots):
        return False
    if is_exporting():
        return not torch.onnx.is_in_onnx_export()  # ONNX has no stable sort and no searchsorted
    # Inductor fuses one token's copy away into a multiply and a sum, but not in backward.
    return not (is_compiling() and is_one_token(x, stacks[0])) or trains(x, *stacks)


def as_spans(x: Tensor) -> Tensor:
    return x.flatten(1, -2) if x.ndim > 2 else x.unsqueeze(1)


def side_by_side(x: Tensor, f: Factors, choice: Choice) -> tuple[Tensor, Tensor, Tensor] | None:
    """A dense mixture as one adapter: `a`, `b`, and a scale for each span and rank.

    Where every span mixes the same slots, one copy of them serves all, in two wide products.
    """
    if not choice.mixed or not is_readable(x) or not choice.is_all_on(x) or len(x) < 2:
        return None
    if (order := choice.common_order) is None:
        return None
    assert choice.ids is not None
    slots, rank = choice.ids[0, order[0]], f.a.shape[1]
    scale = choice.scale(f).expand(order.shape).gather(1, order).repeat_interleave(rank, 1)
    a, b = take(f.a, slots).flatten(0, 1), take(f.b.mT, slots).flatten(0, 1).T
    return a, b, per_span(scale, x, 1)


def _spans_of(members: Tensor, choice: Choice) -> Tensor:
    """The span that each index into the flattened ids belongs to."""
    return members // choice.ids.shape[-1] if choice.mixed and choice.ids is not None else members


def in_blocks(
    x: Tensor, choice: Choice, blocks: Blocks, run: Callable[[Tensor, Choice], Tensor]
) -> Tensor:
    """Sort the spans into blocks of one slot each, and `run` those as if they were the spans.

    It is given (blocks, size, tokens, in), and a choice with a strength for each seat.
    """
    assert choice.ids is not None
    taken, members, strength = blocks.members >= 0, blocks.members.clamp(min=0), choice.strength
    if strength is not None:
        strength = select(taken, take(strength.expand(choice.ids.shape).flatten(), members), 0)
    seated = select(taken, take(as_spans(x), _spans_of(members, choice)), 0)
    y = run(seated, Choice(blocks.slots, None, strength)).flatten(0, 1)
    y = select(None if choice.on is None else choice.on.flatten(), take(y, blocks.seats), 0)
    y = y.unflatten(0, choice.ids.shape).sum(1) if choice.mixed else y
    return cast(y, x.dtype).reshape(*x.shape[:-1], y.shape[-1])


def by_bags(x: Tensor, a: Tensor, b: Tensor, scale: Tensor, choice: Choice) -> Tensor:
    """`scale` has one value, or one for each id."""
    tokens, rank = x.flatten(0, -2), a.shape[1]
    table = _table(a, x.dtype, choice)
    bags = choice.bags(tokens.shape[0], table.shape[0] // rank, rank)
    h = contract(bags, {TOKENS: tokens, TABLE: table})
    h = cast(h * (take(scale.flatten(), bags.picks) if scale.ndim else scale), x.dtype)
    table = _table(b.mT, x.dtype, choice)
    bags = choice.bags(tokens.shape[0], table.shape[0] // rank, rank)
    return contract(bags, {WEIGHTS: h, TABLE: table}).view(*x.shape[:-1], -1)


def _table(stack: Tensor, dtype: torch.dtype, choice: Choice) -> Tensor:
    """The stack's rows, or if it has another dtype or order, a copy of those that are in use."""
    if stack.dtype is not dtype or not stack.is_contiguous():
        if len(used := choice.groups.slots) < len(stack):
            stack = take(stack, torch.tensor(used, device="cpu"))
        stack = cast(stack, dtype).contiguous()
    return stack.flatten(0, 1)


def by_groups(
    x: Tensor, stacks: Sequence[Tensor], scale: Tensor | None, choice: Choice, exact: bool
) -> Tensor:
    """Each span through its slot's matrices in turn. `scale` is applied after the first."""
    groups, spans = choice.groups, as_spans(x)
    places = _spans_of(groups.members, choice)
    h = take(spans, places)
    for stack in stacks:
        # In backward, each slice would fill a tensor as large as the stack with zeros.
        matrices = stack.unbind() if trains(stack) else stack
        parts = zip(h.split_with_sizes(groups.sizes), groups.slots, strict=True)
        h = torch.cat([project(part, cast(matrices[slot], x.dtype), exact) for part, slot in parts])
        if scale is not None:
            h = h * per_span(take(scale.flatten(), groups.members) if scale.ndim else scale, h)
        h, scale = cast(h, x.dtype), None
    y = h.new_zeros(*spans.shape[:2], h.shape[2]).index_add_(0, places, h)
    return y.view(*x.shape[:-1], h.shape[2])


def add_groups(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: Tensor, choice: Choice) -> None:
    """`y += by_groups(...)` with no copy at all, for groups whose spans lie side by side."""
    groups, each = choice.groups, x.numel() // (len(x) * x.shape[-1])
    assert groups.starts is not None
    scale = scale.expand(len(x)).repeat_interleave(each).unsqueeze(1)
    x, y = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
    for slot, start, size in zip(groups.slots, groups.starts, groups.sizes, strict=True):
        run = slice(start * each, (start + size) * each)
        h = project(x[run], cast(a[slot], x.dtype)).mul_(scale[run])
        y[run].addmm_(cast(h, y.dtype), cast(b[slot], y.dtype).T)
