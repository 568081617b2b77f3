"""The kernels as torch operators. Each one's gradients are the other two, to any order.

    shrink   h = scale * x @ w.T         with each member's slot, as partial sums; zeros where off
    expand   y = onto + scale * h @ w    summed over the parts, and over the members that are on
    outer    w = scale * h.T @ x         for each slot, over the members that chose it and are on

    x, y     (spans, tokens, width)
    w        (slots, rank, width): a bank's `a`, or its `b` transposed
    h        (spans, tokens, members, parts, rank), in fp32
    ids, on  (spans,) or (spans, members): the slots of each span, and which of them count
    scale    () or (slots,), a constant

Any strides will do, and the last three broadcast. Operands are rounded to `dtype` as they are read,
and sums are in fp32.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._layers.matmul import cast
from ..._value.entries import Factors
from ..choice import Choice

PARTS = 4
_MANY_ROWS = 512  # more than this fill a GPU without being cut into parts
_LIBRARY = torch.library.Library("lora_fx", "FRAGMENT")

Gradients = tuple[Tensor | None, ...]


def product(
    x: Tensor,
    f: Factors,
    choice: Choice,
    onto: Tensor | None,
    dtype: torch.dtype,
    parts: int | None = None,
) -> Tensor:
    """What `products.product` gives, in two operations, or three with strengths.

    An eager step on a GPU waits for Python, so this takes no view that it can do without.
    """
    given, axes = (choice.ids, choice.on, choice.strength), int(choice.mixed)
    by_span = any(t is not None and t.ndim > axes for t in given)
    ids, on, strength = [t if t is None or t.ndim > axes else t.view(1, -1) for t in given]
    assert ids is not None
    (_, out, rank), members = f.b.shape, ids.shape[1] if choice.mixed else 1
    spans, result = x.shape[0] if by_span else 1, dtype if onto is None else onto.dtype
    tokens, is_folded = x, x.ndim != 3 or not by_span
    if is_folded:
        tokens = x.reshape(spans, -1, x.shape[-1])
        onto = None if onto is None else onto.reshape(spans, -1, out)
    if parts is None:
        thin = members * rank * (4 if strength is None else 8)
        parts = _parts(spans * tokens.shape[1], thin, out * result.itemsize)
    scale = f.scale.detach() if f.scale.requires_grad else f.scale
    h = shrink(tokens, f.a, ids, on, scale, dtype, parts)
    if strength is not None:
        each = strength.shape[1] if strength.ndim == 2 else 1
        h = cast(h * strength.view(-1, 1, each, 1, 1), torch.float32)
    y = expand(h, f.b.mT, ids, on, None, dtype, onto, result)
    return y.view(*x.shape[:-1], out) if is_folded else y


def _parts(rows: int, thin: int, wide: int) -> int:
    """In decode a few programs would each read all of a slot's `a`, so several share its columns.

    Their partial sums, of `thin` bytes for a row, must stay within half of the `wide` output.
    """
    pays = statically_known_true(rows <= _MANY_ROWS) and not torch.is_grad_enabled()
    return PARTS if pays and statically_known_true(2 * PARTS * thin <= wide) else 1


def _new_h(x: Tensor, w: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    members, parts = ids.shape[1] if ids.ndim == 2 else 1, rest[-1]
    return x.new_empty((*x.shape[:2], members, parts, w.shape[1]), dtype=torch.float32)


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


@functools.cache
def _launch() -> ModuleType:
    return importlib.import_module(".launch", __package__)


def _operator(
    name: str,
    operands: str,
    options: str,
    new: Callable[..., Tensor],
    backward: Callable[[Any, Tensor], Gradients],
) -> Callable[..., Tensor]:
    """Register a function of `launch`. `torch.library.custom_op` would cost more for each call."""

    def run(*args: Any) -> Tensor:
        output = new(*args)
        getattr(_launch(), name)(output, *args)
        return output

    shared = "Tensor ids, Tensor? on, Tensor? scale, ScalarType dtype"
    schema, full_name = f"({operands}, {shared}, {options}) -> Tensor", f"lora_fx::{name}"
    torch.library.define(full_name, schema, lib=_LIBRARY, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(full_name, "default", torch.compiler.disable(run), lib=_LIBRARY)
    torch.library.register_fake(full_name, new, lib=_LIBRARY)
    torch.library.register_autograd(full_name, backward, setup_context=_save, lib=_LIBRARY)
    operator: Callable[..., Tensor] = getattr(torch.ops.lora_fx, name).default
    return operator


shrink = _operator("shrink", "Tensor x, Tensor w", "int parts", _new_h, _shrink_backward)
expand = _operator(
    "expand", "Tensor h, Tensor w", "Tensor? onto, ScalarType result", _new_y, _expand_backward
)
outer = _operator(
    "outer", "Tensor h, Tensor x", "SymInt slots, ScalarType result", _new_w, _outer_backward
)
