"""The forms of a product in which each span takes its own slot, and the choice among them.

A form takes `x` of (spans, tokens, in) and one or two stacks of matrices to apply in turn. It gives
zeros where a span is off. None waits for a device, and none lets a NaN reach another slot's spans
or gradients.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

from .._torch.tensors import in_function_transform, is_transformed
from .choice import Choice
from .matmul import Context, cast, is_one_token, per_span, project, select, take

# "lookup" copies each span's matrices, and goes on as if for one adapter. The others are below.
Form = Literal["lookup", "grouped", "blocks", "mask"]

_FEW = 8  # so few copies of the factors cost less than sorting does
_NARROW = 128  # on an accelerator, a product of this many columns costs no more than a thinner one
_IDLE_SLOT = 8192  # `grouped_mm` spends as long on an empty group as on copying this many values


def choose_form(x: Tensor, stacks: Sequence[Tensor], choice: Choice, whole: bool = False) -> Form:
    """The fastest form whose memory follows the tokens and the slots. This adds no guard.

    `whole` says that the one stack holds whole weights, which are too large to copy.
    """
    assert choice.ids is not None
    picks, (slots, rank, width) = choice.ids.numel(), stacks[0].shape
    rank = min(rank, width) * (choice.ids.shape[-1] if choice.mixed else 1)
    # Inductor fuses the lookup into a multiply and a sum, but not in backward or in an export.
    if is_compiling() and is_one_token(x, stacks[0]) and not (is_exporting() or _trains(x, stacks)):
        return "lookup"
    if whole:
        if in_function_transform() or statically_known_true(picks * _FEW <= slots):
            return "grouped" if _can_group(x, stacks, choice) else "lookup"
        return "grouped" if _can_group(x, stacks, choice) else "mask"
    if not statically_known_true(math.prod(x.shape[1:-1]) < rank):
        return "lookup"  # a span's own input and output are larger than its copy
    if statically_known_true(picks <= _FEW):
        return "lookup"
    may_mask = len(stacks) == 2 and not in_function_transform()
    if may_mask and choice.mixed and statically_known_true(2 * choice.ids.shape[-1] > slots):
        return "mask"
    if _can_group(x, stacks, choice):
        return "grouped" if 2 * len(choice.groups(slots).used) <= picks else "lookup"
    if statically_known_true(picks <= slots):
        return "lookup"
    narrow = x.device.type != "cpu" and statically_known_true(slots * stacks[0].shape[1] <= _NARROW)
    return "mask" if may_mask and narrow else "blocks"


def _trains(x: Tensor, stacks: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in (x, *stacks))


def _can_group(x: Tensor, stacks: Sequence[Tensor], choice: Choice) -> bool:
    """`grouped_mm` needs rows of whole 16 bytes, and on most GPUs it waits for its offsets."""
    if is_transformed() or type(x) is not Tensor or not x.is_cpu or x.dtype is torch.float64:
        return False
    sizes = [size for stack in stacks for size in stack.shape[1:]]
    if len(stacks) == 1 and stacks[0].is_contiguous() and not torch.is_grad_enabled():
        sizes = sizes[1:]  # only backward reads rows of the output's size
    if not x.numel() or any(size * x.itemsize % 16 for size in sizes):
        return False
    return len(choice.groups(len(stacks[0])).used) > 0


def routed(
    form: Form, x: Tensor, stacks: Sequence[Tensor], scale: Tensor, choice: Choice, exact: bool
) -> Tensor:
    """Each span of `x` through its slot's matrices, times its `scale`, in the dtype of `x`."""
    assert choice.ids is not None
    ids, tokens = choice.ids, as_spans(x)
    if form == "mask":
        y = _masked(tokens, stacks, scale.expand(ids.shape), choice, exact)
    else:
        apply = _grouped if form == "grouped" else _in_blocks
        y = apply(tokens, stacks, scale.expand(ids.shape).flatten(), choice, exact)
        y = y.unflatten(0, ids.shape).sum(1) if choice.mixed else y
    return cast(y, x.dtype).reshape(*x.shape[:-1], y.shape[-1])


def as_spans(x: Tensor) -> Tensor:
    return x.flatten(1, -2) if x.ndim > 2 else x.unsqueeze(1)


def _spans_of(members: Tensor, choice: Choice) -> Tensor:
    """The span that each index into the flattened ids belongs to."""
    return members // choice.ids.shape[-1] if choice.mixed and choice.ids is not None else members


def _grouped(
    x: Tensor, stacks: Sequence[Tensor], scale: Tensor, choice: Choice, exact: bool
) -> Tensor:
    """Sort the tokens by slot, and multiply each slot's by its matrices where they lie."""
    slots, tokens = len(stacks[0]), x.shape[1]
    groups = choice.groups(slots)
    h, used = x.index_select(0, _spans_of(groups.members, choice)), len(groups.used)
    for index, stack in enumerate(stacks):
        ends = groups.ends if tokens == 1 else groups.ends * tokens
        if stack.dtype is not x.dtype or (slots - used) * _IDLE_SLOT > used * stack.stride(0):
            stack, ends = stack.index_select(0, groups.used).to(x.dtype), ends[groups.used]
        h = F.grouped_mm(h.flatten(0, 1), stack.mT, offs=ends).unflatten(0, (-1, tokens))
        if index == 0:
            h = cast(h * scale[groups.members].view(-1, 1, 1), x.dtype)
    y = h.index_select(0, groups.seats)
    return y.index_fill_(0, groups.off, 0) if len(groups.off) else y


def _in_blocks(
    x: Tensor, stacks: Sequence[Tensor], scale: Tensor, choice: Choice, exact: bool
) -> Tensor:
    """Sort the tokens into blocks of one slot each, and give each block a copy of its matrices."""
    blocks = choice.blocks(stacks[0].shape[0])
    taken, members = blocks.members >= 0, blocks.members.clamp(min=0)
    h = select(taken, take(x, _spans_of(members, choice)), 0)  # (blocks, size, tokens, in)
    for index, stack in enumerate(stacks):
        h = project(h, cast(stack.index_select(0, blocks.slots), x.dtype), exact)
        if index == 0:
            h = cast(h * per_span(select(taken, take(scale, members), 0), h), x.dtype)
    y = h.flatten(0, 1).index_select(0, blocks.seats)
    return select(None if choice.on is None else choice.on.flatten(), y, 0)


def _masked(
    x: Tensor, stacks: Sequence[Tensor], scale: Tensor, choice: Choice, exact: bool
) -> Tensor:
    """Multiply by every slot's matrix in one plain product, and keep what each span chose.

    Zero times NaN is NaN, so one bad slot or token would reach all the others. Bad values are
    therefore taken out of the operands, and put back only into the spans that they belong to.
    """
    assert choice.ids is not None
    spans, slots, training = x.shape[0], stacks[0].shape[0], torch.is_grad_enabled()
    ids, scale = choice.ids.reshape(spans, -1), scale.reshape(spans, -1)
    on = torch.ones_like(ids, dtype=torch.bool) if choice.on is None else choice.on.view_as(ids)
    matrices = [cast(stack, x.dtype) for stack in stacks]
    faults = None
    if training or len(stacks) == 2:
        by_slot = torch.stack([_fault(stack.flatten(1)) for stack in matrices]).sum(0)
        faults = select(on, take(by_slot, ids).unsqueeze(-1) + _fault(x).unsqueeze(1), 0).sum(1)
        x, matrices = _finite(x), [_finite(stack) for stack in matrices]
    h = project(x, matrices[0].flatten(0, 1), exact).unflatten(-1, (slots, -1))
    if len(stacks) == 1:
        y = h[torch.arange(spans, device=x.device), :, ids.squeeze(1)]
        y = select(on.squeeze(1), cast(y * scale.unsqueeze(-1), x.dtype), 0)
    else:
        amounts = scale.new_zeros(spans, slots).scatter_add(1, ids, select(on, scale, 0))
        chosen = ids.new_zeros(spans, slots).scatter_add(1, ids, on.long()) > 0
        h = torch.where(chosen.view(spans, 1, -1, 1), h, 0) * amounts.view(spans, 1, -1, 1)
        y = project(cast(h, x.dtype).flatten(-2), matrices[1].transpose(0, 1).flatten(1), exact)
    return y if faults is None else _WithFaults.apply(y, cast(faults, y.dtype))


def _finite(t: Tensor) -> Tensor:
    return t.nan_to_num(0.0, 0.0, 0.0)


def _fault(t: Tensor) -> Tensor:
    """NaN where the last axis holds a NaN or an infinity, and zero elsewhere."""
    total = t.sum(-1, dtype=torch.promote_types(t.dtype, torch.float32))
    return total - total


class _WithFaults(torch.autograd.Function):
    """Adds each token's fault. In backward, a token's bad gradient flows only through its fault."""

    @staticmethod
    def forward(ctx: Context, y: Tensor, faults: Tensor) -> Tensor:
        ctx.save_for_backward(faults)
        return y + faults.unsqueeze(-1)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor]:
        return _finite(grad), _fault(grad).to(grad.dtype) + ctx.saved_tensors[0]
