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

from .._layers.matmul import Context, apply, cast, is_one_token, per_span, project, select, take
from .._torch.tensors import in_function_transform, is_transformed
from .choice import Choice
from .sorting import Blocks, into_blocks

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
    fuses = is_compiling() and is_one_token(x, stacks[0])
    fuses = fuses and not is_exporting() and not _trains(x, stacks)
    if whole:
        return _form_for_whole_weights(x, stacks[0], choice, fuses)
    if fuses or not statically_known_true(math.prod(x.shape[1:-1]) < rank):
        return "lookup"  # no copy is made, or a span's own input and output are larger than it
    if statically_known_true(picks <= _FEW):
        return "lookup"
    may_mask = len(stacks) == 2 and not in_function_transform()
    if may_mask and choice.mixed and statically_known_true(2 * choice.ids.shape[-1] > slots):
        return "mask"
    if _can_group(x, stacks, choice):
        return "grouped" if 2 * choice.groups(slots).used.numel() <= picks else "lookup"
    if statically_known_true(picks <= slots):
        return "lookup"
    if is_exporting() and torch.onnx.is_in_onnx_export():
        return "lookup"  # ONNX has no stable sort and no searchsorted
    narrow = x.device.type != "cpu" and statically_known_true(slots * stacks[0].shape[1] <= _NARROW)
    return "mask" if may_mask and narrow else "blocks"


def _form_for_whole_weights(x: Tensor, stack: Tensor, choice: Choice, fuses: bool) -> Form:
    """None of these takes more room than the output and about twice the bank."""
    spans, (slots, _, width) = x.shape[0], stack.shape
    if _can_group(x, (stack,), choice):
        return "grouped"
    if statically_known_true(spans * _FEW <= slots):
        return "lookup"
    if fuses and not statically_known_true(spans > slots):
        return "lookup"
    if statically_known_true(math.prod(x.shape[:-1]) <= 2 * width) and not in_function_transform():
        return "mask"
    return "lookup" if statically_known_true(spans <= 2 * slots) else "blocks"


def _trains(x: Tensor, stacks: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in (x, *stacks))


def _can_group(x: Tensor, stacks: Sequence[Tensor], choice: Choice) -> bool:
    """`grouped_mm` needs rows of whole 16 bytes, and on most GPUs it waits for its offsets."""
    # A trace would keep the groups of the one call that it saw.
    if is_transformed() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    if type(x) is not Tensor or not x.is_cpu or x.dtype is torch.float64:
        return False
    sizes = [size for stack in stacks for size in stack.shape[1:]]
    if len(stacks) == 1 and stacks[0].is_contiguous() and not torch.is_grad_enabled():
        sizes = sizes[1:]  # only backward reads rows of the output's size
    if not x.numel() or any(size * x.itemsize % 16 for size in sizes):
        return False
    return choice.groups(stacks[0].shape[0]).used.numel() > 0


def routed(
    form: Form, x: Tensor, stacks: Sequence[Tensor], scale: Tensor, choice: Choice, exact: bool
) -> Tensor:
    """Each span of `x` through its slot's matrices, times its `scale`, in the dtype of `x`."""
    assert choice.ids is not None
    ids, tokens = choice.ids, as_spans(x)
    if form == "mask":
        y = _masked(tokens, stacks, scale.expand(ids.shape), choice, exact)
    else:
        by_sorting = _grouped if form == "grouped" else _in_blocks
        y = by_sorting(tokens, stacks, scale.expand(ids.shape).flatten(), choice, exact)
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
    slots, tokens = stacks[0].shape[0], x.shape[1]
    groups = choice.groups(slots)
    if groups.even is not None and tokens == 1 and len(stacks) == 2 and not _trains(x, stacks):
        y = _evenly(x, stacks, scale, choice, groups.even)
        return y.index_fill_(0, groups.off, 0) if groups.off.numel() else y
    in_order, used = groups.in_order and not choice.mixed, groups.used.numel()
    h = x.contiguous() if in_order else x.index_select(0, _spans_of(groups.members, choice))
    h, scale = h.flatten(0, 1), scale.index_select(0, groups.members)
    for index, stack in enumerate(stacks):
        ends = groups.ends if tokens == 1 else groups.ends * tokens
        if stack.dtype is not x.dtype or (slots - used) * _IDLE_SLOT > used * stack.stride(0):
            stack, ends = cast(take(stack, groups.used), x.dtype), take(ends, groups.used)
        h = F.grouped_mm(h, stack.mT, offs=ends)
        if index == 0:
            scale = scale if tokens == 1 else scale.repeat_interleave(tokens)
            h = cast(h * scale.unsqueeze(1), x.dtype)
    y = h.view(-1, tokens, h.shape[1])
    if in_order and not y.requires_grad:  # in backward, the copy makes the gradient contiguous
        return y
    y = y.index_select(0, groups.seats)
    return y.index_fill_(0, groups.off, 0) if groups.off.numel() else y


def _evenly(
    x: Tensor, stacks: Sequence[Tensor], scale: Tensor, choice: Choice, blocks: Blocks
) -> Tensor:
    """All groups in one `bmm`, where `grouped_mm` would wake the CPU's threads once for each."""
    members, slots = blocks.members.flatten(), len(stacks[0])
    whole = len(blocks.slots) == len(choice.groups(slots).used) == slots
    a, b = (cast(stack if whole else take(stack, blocks.slots), x.dtype) for stack in stacks)
    h = x.index_select(0, _spans_of(members, choice)).view(*blocks.members.shape, -1)
    h = cast(torch.bmm(h, a.mT) * scale[blocks.members].unsqueeze(-1), x.dtype)
    return torch.bmm(h, b.mT).flatten(0, 1).index_select(0, blocks.seats).unsqueeze(1)


def _in_blocks(
    x: Tensor, stacks: Sequence[Tensor], scale: Tensor, choice: Choice, exact: bool
) -> Tensor:
    """Sort the tokens into blocks of one slot each, and give each block a copy of its matrices."""
    assert choice.ids is not None
    slots = stacks[0].shape[0]
    alone = len(stacks) == 1  # it may be a whole weight
    blocks = into_blocks(choice.ids, choice.on, slots, True) if alone else choice.blocks(slots)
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
    spans, slots = x.shape[0], stacks[0].shape[0]
    ids, scale = choice.ids.reshape(spans, -1), scale.reshape(spans, -1)
    on = torch.ones_like(ids, dtype=torch.bool) if choice.on is None else choice.on.view_as(ids)
    matrices = [cast(stack, x.dtype) for stack in stacks]
    faults = None
    if len(stacks) == 2 or _trains(x, stacks):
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
    return y if faults is None else apply(_WithFaults, y, cast(faults, y.dtype))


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
