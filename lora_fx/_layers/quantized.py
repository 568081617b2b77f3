"""Packed weights. Each `Quantizer` knows what its own look like."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._errors import UnsupportedError
from .._libraries import first
from .._torch.tensors import is_transformed
from .matmul import Context, apply
from .quantizer import QUANTIZERS

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INDICES = (torch.bool, torch.int64)  # of masks and lookup tables, never of packed weights


def _is_packed(weight: Tensor) -> bool:
    return any(quantizer.is_packed(weight) for quantizer in QUANTIZERS)


def is_quantized(weight: Tensor) -> bool:
    if _is_packed(weight):
        return True
    return isinstance(weight, nn.Parameter) and weight.dtype not in _FLOATS


def is_quantized_layer(module: nn.Module) -> bool:
    """Whether the module itself, not a child of it, computes with quantized weights."""
    if any(q.is_quantized_class(type(module)) for q in QUANTIZERS) or is_quantized_linear(module):
        return True
    if module._modules:  # a block's integer buffers are tables of indices
        return any(map(is_quantized, module.parameters(recurse=False)))
    return _has_packed_tensor(module)


def is_quantized_linear(module: nn.Module) -> bool:
    """Whether the module has packed weights and the sizes of a linear layer, whatever its class."""
    sizes = getattr(module, "in_features", None), getattr(module, "out_features", None)
    return isinstance(sizes[0], int) and isinstance(sizes[1], int) and _has_packed_tensor(module)


def _has_packed_tensor(module: nn.Module) -> bool:
    own = (*module._parameters.values(), *module._buffers.values())
    return any(tensor is not None and _looks_packed(tensor) for tensor in own)


def _looks_packed(tensor: Tensor) -> bool:
    """A matrix or a stack of them, of narrow numbers. Attention masks in bytes have four axes."""
    is_narrow = tensor.dtype not in _FLOATS + _INDICES and not tensor.is_complex()
    return _is_packed(tensor) or (is_narrow and tensor.ndim in (2, 3))


def dequantized(module: nn.Module, weight: Tensor) -> Tensor:
    """The weight's values in floating point."""
    values = first([quantizer.unpacked(module, weight) for quantizer in QUANTIZERS])
    if values is None and weight.dtype not in _FLOATS:
        raise UnsupportedError(
            f"cannot read the {weight.dtype} weight of a {type(module).__name__} as a matrix; "
            "lx.register a rule whose to_matrix dequantizes it"
        )
    return weight if values is None else values


def saves_unpacked_weight(module: nn.Module) -> bool:
    weight = module._parameters.get("weight") if isinstance(module, nn.Linear) else None
    return weight is not None and any(q.saves_unpacked(weight) for q in QUANTIZERS)


def lacks_backward(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and any(q.lacks_backward(weight) for q in QUANTIZERS)


def may_need_our_backward(module: nn.Module) -> bool:
    return saves_unpacked_weight(module) or any(q.may_drop_backward(module) for q in QUANTIZERS)


def lean_linear(module: nn.Linear, x: Tensor) -> Tensor:
    """The output of a layer that `saves_unpacked_weight`, with a backward that unpacks it anew."""
    if is_transformed():
        return F.linear(x, module.weight, module.bias)
    return apply(_UnpackAgain, x, module.bias, module.weight, module.weight.dequantize)


def unpacked_linear(module: nn.Linear, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """The output of a layer that `lacks_backward`, from its unpacked weight."""
    unpack = functools.partial(dequantized, module, weight)
    values, bias = unpack().to(x.dtype), None if bias is None else bias.to(x.dtype)
    if is_transformed():
        return F.linear(x, values, bias)
    return apply(_UnpackAgain, x, bias, values, unpack)


class _UnpackAgain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, bias: Tensor | None, weight: Tensor, unpack: Callable[[], Tensor]
    ) -> Tensor:
        ctx.unpack = unpack
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        for_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
        return grad @ ctx.unpack().to(grad.dtype), for_bias, None, None
