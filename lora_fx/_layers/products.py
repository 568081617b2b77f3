"""The one matrix product that every low-rank update is made of."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# Up to this many tokens per matrix, a compiled product is written as a multiply and a sum.
# Inductor fuses that with its neighbours and with a bank's lookup; a matmul is a call of its own.
FUSED_TOKENS = 1


def project(x: Tensor, weight: Tensor, exact: bool = False) -> Tensor:
    """`x @ weight.mT`. A (rows, out, in) weight gives each row of `x` its own matrix.

    With `exact`, backward too keeps the operands' dtype under autocast.
    """
    tokens = x.reshape(*weight.shape[:-2], -1, x.shape[-1])
    if torch.compiler.is_compiling() and tokens.shape[-2] <= FUSED_TOKENS:
        wide = torch.promote_types(x.dtype, torch.float32)
        terms = tokens.unsqueeze(-2).to(wide) * weight.unsqueeze(-3).to(wide)
        product = terms.sum(-1).to(x.dtype)
    elif exact:
        function: Any = _Exact if torch.compiler.is_compiling() else _ExactWithJvp
        product = function.apply(tokens, weight)
    elif weight.ndim == 2:
        return F.linear(x, weight)
    else:
        product = torch.bmm(tokens, weight.mT)
    return product.reshape(*x.shape[:-1], weight.shape[-2])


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
