"""Weights packed by bitsandbytes or torchao. Neither package is imported unless it is in use."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._errors import UnsupportedError, require
from .._torch.tensors import is_torchao, is_transformed

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_quantized(weight: Tensor) -> bool:
    if hasattr(weight, "quant_state") or is_torchao(weight):
        return True
    return isinstance(weight, nn.Parameter) and weight.dtype not in _FLOATS


def dequantized(module: Any, weight: Any) -> Tensor:
    """The weight's values in floating point. Only DoRA needs them, and it does not keep them."""
    if is_torchao(weight):
        values = weight.dequantize()
    elif getattr(weight, "quant_state", None) is not None:
        bitsandbytes = require("bitsandbytes.functional", "quantized", "reading a 4-bit weight")
        values = bitsandbytes.dequantize_4bit(weight.data, weight.quant_state)
    elif weight.dtype in _FLOATS:
        values = weight
    else:
        raise UnsupportedError(
            f"cannot read the {weight.dtype} weight of a {type(module).__name__} as a matrix; "
            "lx.register a rule whose to_matrix dequantizes it"
        )
    return cast(Tensor, values)


def has_torchao_weight(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and is_torchao(module._parameters.get("weight"))


def lean_linear(module: Any, x: Tensor) -> Tensor:
    """A torchao layer's output. Plain autograd would keep a dequantized copy for backward."""
    if is_transformed():
        return F.linear(x, module.weight, module.bias)
    function: Any = _Lean
    y: Tensor = function.apply(x, module.weight, module.bias)
    return y


class _Lean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        for_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return grad @ ctx.weight.dequantize().to(grad.dtype), None, for_bias
