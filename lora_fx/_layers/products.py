"""The one matrix product that every low-rank update is made of."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import linear


def project(x: Tensor, weight: Tensor, exact: bool = False) -> Tensor:
    """`x @ weight.mT`. A (rows, out, in) weight gives each row of `x` its own matrix.

    Compiled, one token's product is a multiply and a sum: Inductor fuses that with its neighbours
    and with a bank's lookup, where a matmul is a call of its own.
    With `exact`, backward too keeps the operands' dtype under autocast.
    """
    if is_compiling() and is_one_token(x, weight):
        wide = torch.promote_types(x.dtype, torch.float32)
        terms = _tokens(x, weight).unsqueeze(-2).to(wide) * weight.unsqueeze(-3).to(wide)
        product = terms.sum(-1).to(x.dtype)
    elif exact:
        function: Any = _Exact if is_compiling() else _ExactWithJvp
        product = function.apply(_tokens(x, weight), weight)
    elif weight.ndim == 2:
        return linear(x, weight)
    else:
        product = torch.bmm(_tokens(x, weight), weight.mT)
    return product.reshape(*x.shape[:-1], weight.shape[-2])


def add_update(y: Tensor, h: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    """`y + scale * h @ b.mT`, in the fewest passes over the wide `y`."""
    if is_one_token(h, b):  # calls are what cost here, and scaling last keeps the sum's loop bare
        return cast(torch.addcmul(y, project(h, b), per_row(scale, y)), y.dtype)
    h = cast(h * per_row(scale, h), y.dtype)
    if is_compiling() or not y.is_contiguous():  # Inductor fuses the sum with what follows
        return cast(y + project(h, b), y.dtype)
    accumulate = torch.addmm if b.ndim == 2 else torch.baddbmm
    return cast(accumulate(_tokens(y, b), _tokens(h, b), b.mT).view(y.shape), y.dtype)


def is_one_token(x: Tensor, weight: Tensor) -> bool:
    """Whether each matrix meets one token. This adds no guard: a dynamic size is never 1."""
    if not is_compiling():
        return x.numel() == x.shape[-1] * (1 if weight.ndim == 2 else len(weight))
    return statically_known_true(x.shape[weight.ndim - 2 : -1].numel() == 1)


def _tokens(x: Tensor, weight: Tensor) -> Tensor:
    return x.reshape(*weight.shape[:-2], -1, x.shape[-1])


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # in decode, even a no-op costs


def per_row(values: Tensor, like: Tensor, trailing: int = 0) -> Tensor:
    """Shape `values` to broadcast over `like`, keeping a leading row axis, if any, in front.

    `trailing` counts the axes at the end of `values` that are not the row axis.
    """
    if values.ndim == 0:
        return values
    rows, ones = values.ndim - trailing, [1] * (like.ndim - values.ndim)
    return values.reshape(*values.shape[:rows], *ones, *values.shape[rows:])


class _Exact(torch.autograd.Function):
    """Turning autocast off in forward is not enough: torch.compile traces backward under it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.mT

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            return grad @ weight, grad.mT @ x


class _ExactWithJvp(_Exact):
    """Dynamo does not trace a function that has a `jvp`, so only eager calls get one."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        x, weight = ctx.saved_tensors
        tangent: Tensor = tangents[0] @ weight.mT + x @ tangents[1].mT
        return tangent
