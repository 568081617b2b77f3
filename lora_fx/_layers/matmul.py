"""One matrix product, and the small helpers for shapes and dtypes that every layer uses."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import linear


class Context(Protocol):
    """What autograd hands to a custom function. torch's own class leaves most of this out."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    unpack: Callable[[], Tensor]  # ours: gives backward the values of a packed weight

    def save_for_backward(self, *tensors: Tensor) -> None: ...

    def save_for_forward(self, *tensors: Tensor) -> None: ...


def apply(function: type[torch.autograd.Function], *inputs: object) -> Tensor:
    """`function.apply`, to which only some releases of torch give a type."""
    call: Callable[..., Tensor] = function.apply
    return call(*inputs)


def project(x: Tensor, weight: Tensor, exact: bool = False) -> Tensor:
    """`x @ weight.mT`. A (spans, out, in) weight gives each span of `x` its own matrix.

    Compiled, one token's product is a multiply and a sum: Inductor fuses that with its neighbours
    and with a bank's lookup, where a matmul is a call of its own.
    With `exact`, backward too keeps the operands' dtype under autocast.
    """
    if is_compiling() and is_one_token(x, weight):
        wide = torch.promote_types(x.dtype, torch.float32)
        terms = as_tokens(x, weight).unsqueeze(-2).to(wide) * weight.unsqueeze(-3).to(wide)
        product = terms.sum(-1).to(x.dtype)
    elif exact:
        function = _Exact if is_compiling() else _ExactWithJvp
        product = apply(function, as_tokens(x, weight), weight)
    elif weight.ndim == 2:
        return linear(x, weight)
    else:
        product = torch.bmm(as_tokens(x, weight), weight.mT)
    return product.reshape(*x.shape[:-1], weight.shape[-2])


def is_one_token(x: Tensor, weight: Tensor) -> bool:
    """Whether each matrix meets one token. This adds no guard: a dynamic size is never 1."""
    if not is_compiling():
        return x.numel() == x.shape[-1] * (1 if weight.ndim == 2 else len(weight))
    return statically_known_true(math.prod(x.shape[weight.ndim - 2 : -1]) == 1)


def as_tokens(x: Tensor, weight: Tensor) -> Tensor:
    """`x` with one axis of tokens for each matrix of `weight`."""
    return x.reshape(*weight.shape[:-2], -1, x.shape[-1])


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # in decode, even a no-op costs


def per_span(values: Tensor, like: Tensor, trailing: int = 0) -> Tensor:
    """Shape `values` to broadcast over `like`, keeping a leading span axis, if any, in front.

    `trailing` counts the axes at the end of `values` that line up with the end of `like`.
    """
    if values.ndim == 0:
        return values
    front, ones = values.ndim - trailing, [1] * (like.ndim - values.ndim)
    return values.reshape(*values.shape[:front], *ones, *values.shape[front:])


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, by the kernel that copies whole rows."""
    if index.ndim == 1:
        return values.index_select(0, index)
    return values.index_select(0, index.reshape(-1)).view((*index.shape, *values.shape[1:]))


def select(on: Tensor | None, chosen: Tensor, other: Tensor | float) -> Tensor:
    """`chosen` where `on`, for all spans or by span. Never a product, which would spread NaN."""
    return chosen if on is None else torch.where(per_span(on, chosen), chosen, other)


class _Exact(torch.autograd.Function):
    """Turning autocast off in forward is not enough: torch.compile traces backward under it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.mT

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            return grad @ weight, grad.mT @ x


class _ExactWithJvp(_Exact):
    """Dynamo does not trace a function that has a `jvp`, so only eager calls get one."""

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor) -> Tensor:
        x, weight = ctx.saved_tensors
        tangent: Tensor = tangents[0] @ weight.mT + x @ tangents[1].mT
        return tangent
