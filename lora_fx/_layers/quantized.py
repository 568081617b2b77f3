"""Packed weights. What each quantizer's look like is in `_integrations/`, behind these hooks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._errors import UnsupportedError
from .._hooks import Hook
from .._torch.tensors import is_transformed
from .matmul import Context

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# Dynamo traces the answers to all three.
IS_PACKED: Hook[[Tensor], bool] = Hook()
UNPACKED: Hook[[Tensor], Tensor] = Hook()
# Whether `F.linear` on this weight would keep an unpacked copy of it for backward.
SAVES_UNPACKED: Hook[[Tensor], bool] = Hook()


def is_quantized(weight: Tensor) -> bool:
    if IS_PACKED.first(weight):
        return True
    return isinstance(weight, nn.Parameter) and weight.dtype not in _FLOATS


def dequantized(module: nn.Module, weight: Tensor) -> Tensor:
    """The weight's values in floating point."""
    values = UNPACKED.first(weight)
    if values is None and weight.dtype not in _FLOATS:
        raise UnsupportedError(
            f"cannot read the {weight.dtype} weight of a {type(module).__name__} as a matrix; "
            "lx.register a rule whose to_matrix dequantizes it"
        )
    return weight if values is None else values


def saves_unpacked_weight(module: nn.Module) -> bool:
    weight = module._parameters.get("weight") if isinstance(module, nn.Linear) else None
    return weight is not None and bool(SAVES_UNPACKED.first(weight))


def lean_linear(module: nn.Linear, x: Tensor) -> Tensor:
    """The output of a layer that `saves_unpacked_weight`, with a backward that unpacks it anew."""
    if is_transformed():
        return F.linear(x, module.weight, module.bias)
    y: Tensor = _UnpackAgain.apply(x, module.weight, module.bias)
    return y


class _UnpackAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        for_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return grad @ ctx.weight.dequantize().to(grad.dtype), None, for_bias
