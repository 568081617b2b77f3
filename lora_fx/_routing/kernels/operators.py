"""The kernels as torch operators. Each one's gradients are the other two, to any order.

    x, y     (spans, tokens, width)
    w        (slots, rank, width): a bank's `a`, or its `b` transposed
    h        (spans, tokens, members, parts, rank), in fp32
    ids, on  (spans, members): the slots that each span mixes, and which of them count
    scale    (slots,), a constant

Any strides will do. Operands are rounded to `dtype` as they are read, and sums are in fp32.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._layers.matmul import cast
from ..._value.entries import Factors
from ..choice import Choice

PARTS = 4
_MANY_ROWS = 512  # more than this fill a GPU without being cut into parts

Gradients = tuple[Tensor | None, ...]


@torch.library.custom_op("lora_fx::shrink", mutates_args=())
def shrink(
    x: Tensor,
    w: Tensor,
    ids: Tensor,
    on: Tensor | None,
    scale: Tensor | None,
    dtype: torch.dtype,
    parts: int,
) -> Tensor:
    """`h = scale * x @ w.T` with each member's slot, as partial sums. Zeros where it is off."""
    from . import launch

    h = _new_h(x, w, ids, on, scale, dtype, parts)
    launch.shrink(h, x, w, ids, on, scale, dtype)
    return h


@torch.library.custom_op("lora_fx::expand", mutates_args=())
def expand(
    h: Tensor,
    w: Tensor,
    ids: Tensor,
    on: Tensor | None,
    scale: Tensor | None,
    dtype: torch.dtype,
    onto: Tensor | None,
    result: torch.dtype,
) -> Tensor:
    """`y = onto + scale * h @ w`, summed over the parts and over the members that are on."""
    from . import launch

    y = _new_y(h, w, ids, on, scale, dtype, onto, result)
    launch.expand(y, h, w, onto, ids, on, scale, dtype)
    return y


@torch.library.custom_op("lora_fx::outer", mutates_args=())
def outer(
    h: Tensor,
    x: Tensor,
    ids: Tensor,
    on: Tensor | None,
    scale: Tensor | None,
    dtype: torch.dtype,
    slots: int,
    result: torch.dtype,
) -> Tensor:
    """`w = scale * h.T @ x` for each slot, over the members that chose it and are on."""
    from . import launch

    w = _new_w(h, x, ids, on, scale, dtype, slots, result)
    launch.outer(w, h, x, ids, on, scale, dtype)
    return w


def _new_h(x: Tensor, w: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:2], ids.shape[1], rest[-1], w.shape[1]), dtype=torch.float32)


def _new_y(h: Tensor, w: Tensor, *rest: Any) -> Tensor:
    onto, result = rest[-2:]
    if onto is not None:  # in its order of axes, as the model may go on to take a view
        return torch.empty_like(onto, dtype=result)
    return h.new_empty((*h.shape[:2], w.shape[2]), dtype=result)


def _new_w(h: Tensor, x: Tensor, *rest: Any) -> Tensor:
    slots, result = rest[-2:]
    return x.new_empty((slots, h.shape[4], x.shape[2]), dtype=result)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Each operand is kept only for the other's gradient."""
    first, second, ids, on, scale, ctx.dtype = inputs[:6]
    ctx.dtypes, ctx.slots = (first.dtype, second.dtype), second.shape[0]
    kept = first if second.requires_grad else None, second if first.requires_grad else None
    ctx.save_for_backward(*kept, ids, on, scale)


def _shrink_backward(ctx: Any, grad: Tensor) -> Gradients:
    assert grad.shape[3] == 1, "only a product without gradients is cut into parts"
    x, w, *choice = ctx.saved_tensors
    dx = None if w is None else expand(grad, w, *choice, ctx.dtype, None, ctx.dtypes[0])
    dw = None if x is None else outer(grad, x, *choice, ctx.dtype, ctx.slots, ctx.dtypes[1])
    return dx, dw, None, None, None, None, None


def _expand_backward(ctx: Any, grad: Tensor) -> Gradients:
    h, w, *choice = ctx.saved_tensors
    dh = None if w is None else shrink(grad, w, *choice, ctx.dtype, 1)
    dw = None if h is None else outer(h, grad, *choice, ctx.dtype, ctx.slots, ctx.dtypes[1])
    return dh, dw, None, None, None, None, grad if ctx.needs_input_grad[6] else None, None


def _outer_backward(ctx: Any, grad: Tensor) -> Gradients:
    h, x, *choice = ctx.saved_tensors
    dh = None if x is None else shrink(x, grad, *choice, ctx.dtype, 1)
    dx = None if h is None else expand(h, grad, *choice, ctx.dtype, None, ctx.dtypes[1])
    return dh, dx, None, None, None, None, None, None


shrink.register_fake(_new_h)
expand.register_fake(_new_y)
outer.register_fake(_new_w)
shrink.register_autograd(_shrink_backward, setup_context=_save)
expand.register_autograd(_expand_backward, setup_context=_save)
outer.register_autograd(_outer_backward, setup_context=_save)


def product(
    x: Tensor,
    f: Factors,
    choice: Choice,
    onto: Tensor | None,
    dtype: torch.dtype,
    parts: int | None = None,
) -> Tensor:
    """What `products.product` gives, in two operations, or three with strengths."""
    ids, on, strength = [
        t if t is None or choice.mixed else t.unsqueeze(-1)
        for t in (choice.ids, choice.on, choice.strength)
    ]
    assert ids is not None
    by_span = any(t is not None and t.ndim == 2 for t in (ids, on, strength))
    spans, members, (slots, out, rank) = x.shape[0] if by_span else 1, ids.shape[-1], f.b.shape
    ids, on = ids.expand(spans, members), None if on is None else on.expand(spans, members)
    tokens, result = x.reshape(spans, -1, x.shape[-1]), dtype if onto is None else onto.dtype
    if parts is None:
        thin = members * rank * (4 if strength is None else 8)
        parts = _parts(spans * tokens.shape[1], thin, out * result.itemsize)
    h = shrink(tokens, f.a, ids, on, f.scale.detach().expand(slots), dtype, parts)
    if strength is not None:
        h = cast(h * strength.expand(spans, members).view(spans, 1, members, 1, 1), torch.float32)
    onto = None if onto is None else onto.reshape(spans, -1, out)
    y: Tensor = expand(h, f.b.mT, ids, on, None, dtype, onto, result)
    return y.view(*x.shape[:-1], out)


def _parts(rows: int, thin: int, wide: int) -> int:
    """In decode a few programs would each read all of a slot's `a`, so several share its columns.

    Their partial sums, of `thin` bytes for a row, must stay within half of the `wide` output.
    """
    pays = statically_known_true(rows <= _MANY_ROWS) and not torch.is_grad_enabled()
    return PARTS if pays and statically_known_true(2 * PARTS * thin <= wide) else 1
