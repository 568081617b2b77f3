"""`product`: the low-rank product of ungathered factors, with every fast form behind it."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._layers.lowrank import Down, low_rank
from .._layers.matmul import cast, project, select
from .._torch.tensors import in_function_transform, is_exporting
from .._value.entries import Factors
from . import forms
from .choice import Choice, is_readable, trains
from .kernels import dispatch, operators
from .sorting import into_blocks


def product(
    x: Tensor,
    f: Factors,
    choice: Choice | None = None,
    onto: Tensor | None = None,
    *,
    down: Down | None = None,
    dtype: torch.dtype | None = None,
    spare: bool = False,
) -> Tensor:
    """`onto + scale * x @ a.T @ b.T`, where each span of `x` takes the slot that it chose.

    Args:
        x: (..., in). If anything differs by span, the first axis is that of the spans.
        f: One adapter's factors, or a bank's with their slot axis. Only `a`, `b`, `scale` and
            `compute_dtype` are read, and a bank's `scale` may be one value for all slots.
        choice: The slots, switches and strengths. Layers that share one also share its sorting.
        onto: The base's output, which is kept as it is where a span is off.
        down: Applies `a` to `x`, for a layer where that is not a plain matrix product.
        dtype: What to compute in if `f` does not say: by default that of `onto`, or else of `x`.
        spare: Whether nothing else holds `onto`, so that it may be overwritten.

    Returns:
        (..., out), in the dtype of `onto` if there is one.
    """
    if choice is not None and down is None and x.device.type == dispatch.DEVICE_TYPE:
        arithmetic = f.compute_dtype or dtype or (x if onto is None else onto).dtype
        if dispatch.takes(x, f, choice, onto, arithmetic, product):
            return operators.product(x, f, choice, onto, arithmetic)
    if choice is not None and onto is not None and choice.is_idle(onto, f):
        return onto
    if f.compute_dtype is None:
        dtype = dtype or (x if onto is None else onto).dtype
        return _product(x, f, choice, onto, down, dtype, spare)
    with torch.autocast(x.device.type, enabled=False):
        return _product(x, f, choice, onto, down, f.compute_dtype, spare)


def _product(
    x: Tensor,
    f: Factors,
    choice: Choice | None,
    onto: Tensor | None,
    down: Down | None,
    dtype: torch.dtype,
    spare: bool,
) -> Tensor:
    x, exact = cast(x, dtype) if down is None else x, f.compute_dtype is not None
    if choice is None:
        return low_rank(x, f.a, f.b, f.scale.detach(), onto, down, dtype, exact)
    if choice.slots_differ and down is None:
        if choice.mixed and (shared := forms.side_by_side(x, f, choice)) is not None:
            return low_rank(x, *shared, onto, None, dtype, exact)
        fits = onto is not None and onto.dtype is dtype and onto.is_contiguous()
        in_place = spare and fits and not torch.is_grad_enabled()
        form = forms.choose_form(x, f.a, f.b, choice, in_place)
        if form != "copies":
            return _without_copies(form, x, f, choice, onto, in_place)
        if forms.needs_blocks(x, (f.a, f.b), choice):

            def run(x: Tensor, blocks: Choice) -> Tensor:
                a, b, scale = blocks.pick(f.a), blocks.pick(f.b), blocks.scale(f)
                return low_rank(x, a, b, scale, None, None, dtype, exact)

            update = forms.in_blocks(x, choice, choice.blocks(len(f.a)), run)
            return update if onto is None else cast(onto + update, onto.dtype)
    if choice.mixed:
        a, b, scale = choice.entry(f._replace(bias=None))[:3]
    else:
        a, b, scale = choice.pick(f.a), choice.pick(f.b), choice.scale(f)
    on = None if choice.is_all_on(x) else choice.any_on
    y = low_rank(_silenced(x, on), a, b, scale, onto, down, dtype, exact)
    return select(on, y, 0 if onto is None else onto)


def _without_copies(
    form: forms.Form, x: Tensor, f: Factors, choice: Choice, onto: Tensor | None, in_place: bool
) -> Tensor:
    scale = choice.scale(f)
    if form == "bags":
        update = forms.by_bags(x, f.a, f.b, scale, choice)
    elif in_place and onto is not None and choice.is_packed():
        forms.add_groups(onto, x, f.a, f.b, scale, choice)
        return onto
    else:
        update = forms.by_groups(x, (f.a, f.b), scale, choice, f.compute_dtype is not None)
    if onto is None:
        return update
    return onto.add_(update) if in_place else cast(onto + update, onto.dtype)


def one_matrix(x: Tensor, stack: Tensor, choice: Choice, exact: bool, whole: bool) -> Tensor:
    """`x @ matrix.T` with each span's own matrix of a (slots, out, in) stack; zeros where off.

    `whole` says that they are whole weights. Then this takes no more room than the output and
    about twice the bank. In inference on a CPU or with the kernels, a span that is off is free.
    """

    def run(x: Tensor, choice: Choice) -> Tensor:
        on = None if choice.is_all_on(x) else choice.on
        return select(on, project(_silenced(x, on), cast(choice.pick(stack), x.dtype), exact), 0)

    if not choice.slots_differ:
        return run(x, choice)
    assert choice.ids is not None
    if not whole and not forms.needs_blocks(x, (stack,), choice):
        return run(x, choice)
    # In backward the kernels would leave the whole sum over the outputs to a few programs.
    infers = whole and not trains(x, stack) and not in_function_transform()
    if infers and x.device.type == dispatch.DEVICE_TYPE:
        f = Factors(stack, stack.mT, x.new_ones((), dtype=torch.float32))  # its `a` is the weight
        if dispatch.takes(x, f, choice, None, x.dtype, product):
            h = operators.shrink(
                forms.as_spans(x), stack, choice.ids, choice.on, f.scale, x.dtype, 1
            )
            return cast(h, x.dtype).view(*x.shape[:-1], stack.shape[1])
    if is_readable(x):
        return forms.by_groups(x, (stack,), None, choice, exact)
    spans, (slots, _, width) = x.shape[0], stack.shape
    if infers:
        if is_dynamo_compiling() and not is_exporting() and x.device.type == "cpu":
            y: Tensor = _whole_by_groups(x, stack, choice.ids, choice.on)
            return y
        few_tokens = statically_known_true(math.prod(x.shape[:-1]) <= 2 * width)
        cannot_sort = is_exporting() and torch.onnx.is_in_onnx_export()
        if cannot_sort or (few_tokens and not statically_known_true(spans * forms.FEW <= slots)):
            # Reading all of the bank once takes an accelerator less time than copying from it.
            y = project(forms.as_spans(x), cast(stack, x.dtype).flatten(0, 1))
            y = y.unflatten(-1, (slots, -1))[torch.arange(spans, device=x.device), :, choice.ids]
            return select(choice.on, y, 0).reshape(*x.shape[:-1], -1)
    if whole and statically_known_true(spans <= 2 * slots):
        return run(x, choice)
    blocks = into_blocks(choice.ids, choice.on, slots, few_copies=True)
    return forms.in_blocks(x, Choice(choice.ids, choice.on), blocks, run)


@torch.library.custom_op("lora_fx::whole_by_groups", mutates_args=(), device_types="cpu")
def _whole_by_groups(x: Tensor, stack: Tensor, ids: Tensor, on: Tensor | None) -> Tensor:
    """An operator is opaque to a graph, so it may read the ids, and skip the spans that are off."""
    return forms.by_groups(x, (stack,), None, Choice(ids, on), False)


@_whole_by_groups.register_fake
def _(x: Tensor, stack: Tensor, ids: Tensor, on: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], stack.shape[1])


def _silenced(x: Tensor, on: Tensor | None) -> Tensor:
    """Zeros where a span is off. Else an inf there would reach the adapter's gradients."""
    return select(on, x, 0) if torch.is_grad_enabled() and x.is_floating_point() else x
