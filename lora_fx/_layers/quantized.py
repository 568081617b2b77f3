"""Packed weights. What each quantizer's look like is in `_integrations/`, behind these hooks."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._errors import UnsupportedError
from .._hooks import Hook
from .._torch.tensors import is_transformed
from .matmul import Context, apply

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INDICES = (torch.bool, torch.int64)  # of masks and lookup tables, never of packed weights

# Dynamo traces the answers to these four.
IS_PACKED: Hook[[Tensor], bool] = Hook()
# The values of a packed weight of this module.
UNPACKED: Hook[[nn.Module, Tensor], Tensor] = Hook()
# Whether `F.linear` on this weight would keep an unpacked copy of it for backward.
SAVES_UNPACKED: Hook[[Tensor], bool] = Hook()
# Whether this weight is now in a form for inference, whose product has no backward.
LACKS_BACKWARD: Hook[[Tensor], bool] = Hook()
# Whether this layer may put its weight in such a form.
MAY_DROP_BACKWARD: Hook[[nn.Module], bool] = Hook()
# Whether layers of this class are quantized, though no tensor of theirs may show it.
IS_QUANTIZED_CLASS: Hook[[type], bool] = Hook()


def is_quantized(weight: Tensor) -> bool:
    if IS_PACKED.first(weight):
        return True
    return isinstance(weight, nn.Parameter) and weight.dtype not in _FLOATS


def is_quantized_layer(module: nn.Module) -> bool:
    """Whether the module itself, not a child of it, computes with quantized weights."""
    if IS_QUANTIZED_CLASS.first(type(module)) or is_quantized_linear(module):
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
    return bool(IS_PACKED.first(tensor)) or (is_narrow and tensor.ndim in (2, 3))


def dequantized(module: nn.Module, weight: Tensor) -> Tensor:
    """The weight's values in floating point."""
    values = UNPACKED.first(module, weight)
    if values is None and weight.dtype not in _FLOATS:
        raise UnsupportedError(
            f"cannot read the {weight.dtype} weight of a {type(module).__name__} as a matrix; "
            "lx.register a rule whose to_matrix dequantizes it"
        )
    return weight if values is None else values


def saves_unpacked_weight(module: nn.Module) -> bool:
    weight = module._parameters.get("weight") if isinstance(module, nn.Linear) else None
    return weight is not None and bool(SAVES_UNPACKED.first(weight))


def lacks_backward(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and bool(LACKS_BACKWARD.first(weight))


def may_need_our_backward(module: nn.Module) -> bool:
    return saves_unpacked_weight(module) or bool(MAY_DROP_BACKWARD.first(module))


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
