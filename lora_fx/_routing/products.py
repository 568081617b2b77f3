"""`product`: the low-rank product of ungathered factors, with every fast form behind it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._layers.lowrank import Down, adapted_linear, low_rank
from .._layers.matmul import cast, project, select
from .._value.entries import Factors
from . import forms
from .choice import Choice
from .kernels import dispatch, operators


class Linear(NamedTuple):
    """A plain layer that has not run yet, so that `product` may choose the order of the two."""

    weight: Tensor
    bias: Tensor | None


def product(
    x: Tensor,
    f: Factors,
    choice: Choice | None = None,
    onto: Tensor | Linear | None = None,
    *,
    down: Down | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`onto + scale * x @ a.T @ b.T`, where each span of `x` takes the slot that it chose.

    Args:
        x: (..., in). If anything differs by span, the first axis is that of the spans.
        f: One adapter's factors, or a bank's with their slot axis. Only `a`, `b`, `scale` and
            `compute_dtype` are read, and a bank's `scale` may be one value for all slots.
        choice: The slots, switches and strengths. Layers that share one also share its sorting.
        onto: The base's output, which is kept as it is where a span is off. A `Linear` goes only
            with one adapter, no `choice` and no `compute_dtype`.
        down: Applies `a` to `x`, for a layer where that is not a plain matrix product.
        dtype: What to compute in if `f` does not say: by default that of `onto`, or else of `x`.

    Returns:
        (..., out), in the dtype of `onto` if there is one.
    """
    if isinstance(onto, Linear):
        return adapted_linear(x, f, onto.weight, onto.bias)
    if choice is not None and down is None and x.device.type == dispatch.DEVICE_TYPE:
        arithmetic = f.compute_dtype or dtype or (x if onto is None else onto).dtype
        if dispatch.takes(x, f, choice, onto, arithmetic, product):
            return operators.product(x, f, choice, onto, arithmetic)
    if f.compute_dtype is None:
        return _product(x, f, choice, onto, down, dtype or (x if onto is None else onto).dtype)
    with torch.autocast(x.device.type, enabled=False):
        return _product(x, f, choice, onto, down, f.compute_dtype)


def _product(
    x: Tensor,
    f: Factors,
    choice: Choice | None,
    onto: Tensor | None,
    down: Down | None,
    dtype: torch.dtype,
) -> Tensor:
    x, exact = cast(x, dtype) if down is None else x, f.compute_dtype is not None
    if choice is None:
        return low_rank(x, f.a, f.b, f.scale.detach(), onto, down, dtype, exact)
    if choice.slots_differ and down is None:
        form = forms.choose_form(x, (f.a, f.b), choice)
        if form != "lookup":
            update = forms.routed(form, x, (f.a, f.b), choice.scale(f), choice, exact)
            if onto is None:
                return update
            is_spare = form == "grouped" and not torch.is_grad_enabled()  # saves a wide tensor
            return cast(update.add_(onto) if is_spare else onto + update, onto.dtype)
    if choice.mixed:
        a, b, scale = choice.entry(f._replace(bias=None))[:3]
    else:
        a, b, scale = choice.pick(f.a), choice.pick(f.b), choice.scale(f)
    on = choice.any_on
    y = low_rank(_silenced(x, on), a, b, scale, onto, down, dtype, exact)
    return select(on, y, 0 if onto is None else onto)


def one_matrix(x: Tensor, stack: Tensor, choice: Choice, exact: bool, whole: bool) -> Tensor:
    """`x @ matrix.T` with each span's own matrix of a (slots, out, in) stack; zeros where off."""
    form = forms.choose_form(x, (stack,), choice, whole) if choice.slots_differ else "lookup"
    if form != "lookup":
        return forms.routed(form, x, (stack,), x.new_ones(()), choice, exact)
    y = project(_silenced(x, choice.on), cast(choice.pick(stack), x.dtype), exact)
    return select(choice.on, y, 0)


def _silenced(x: Tensor, on: Tensor | None) -> Tensor:
    """Zeros where a span is off. Else an inf there would reach the adapter's gradients."""
    return select(on, x, 0) if torch.is_grad_enabled() and x.is_floating_point() else x
