"""Packed weights. Each `Quantizer` knows what its own look like."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import ParametrizationList

from .._errors import UnsupportedError
from .._libraries import first
from .._torch.tensors import is_transformed
from .matmul import Context, apply
from .measuring import FLOATS, Run, measure, measured
from .quantizer import QUANTIZERS

_INDICES = (torch.bool, torch.int64)  # of masks and lookup tables, never of packed weights


def _is_packed(weight: Tensor) -> bool:
    return any(quantizer.is_packed(weight) for quantizer in QUANTIZERS)


def is_quantized(weight: Tensor) -> bool:
    if _is_packed(weight):
        return True
    return isinstance(weight, nn.Parameter) and weight.dtype not in FLOATS


def is_quantized_layer(module: nn.Module) -> bool:
    """Whether the module itself, not a child of it, computes with quantized weights."""
    if any(q.is_quantized_class(type(module)) for q in QUANTIZERS) or is_quantized_linear(module):
        return True
    if isinstance(module, ParametrizationList):  # its owner reads plain values
        return False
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
    is_narrow = tensor.dtype not in FLOATS + _INDICES and not tensor.is_complex()
    return _is_packed(tensor) or (is_narrow and tensor.ndim in (2, 3))


def dequantized(module: nn.Module, weight: Tensor, run: Run | None = None) -> Tensor:
    """The weight's values in floating point: as its library gives them, or else as measured."""
    values = first([quantizer.unpacked(module, weight) for quantizer in QUANTIZERS])
    if values is not None or (weight.dtype in FLOATS and not _is_packed(weight)):
        return weight if values is None else values
    if weight.dtype in FLOATS and weight.ndim == 2:  # the tensor's class computes the product
        return measure(lambda x: F.linear(x, weight), weight.shape[1], weight, type(weight))[0]
    if is_quantized_linear(module):
        return measured(module, run)[0]
    raise UnsupportedError(
        f"cannot read the {weight.dtype} weight of a {type(module).__name__} as a matrix; "
        "lx.register a rule whose to_matrix dequantizes it"
    )


def packed_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Empty stand-ins for the parameters that the module unpacks whenever it reads one."""
    held = module._modules.get("parametrizations")
    found = {}
    for name, steps in () if held is None else held._modules.items():
        shape = first([quantizer.unpacked_shape(steps) for quantizer in QUANTIZERS])
        if shape is not None:
            found[name] = torch.empty(shape, device="meta")
    return found


def lean_product(product: Run, x: Tensor) -> Tensor:
    """`product(x)` for one that is linear in `x` and unpacks a weight, which backward does anew."""
    return product(x) if is_transformed() else apply(_ProductAgain, x, product)


def saves_unpacked_weight(module: nn.Module) -> bool:
    weight = module._parameters.get("weight") if isinstance(module, nn.Linear) else None
    return weight is not None and any(q.saves_unpacked(weight) for q in QUANTIZERS)


def lacks_backward(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and any(q.lacks_backward(weight) for q in QUANTIZERS)


def may_need_our_backward(module: nn.Module) -> bool:
    return saves_unpacked_weight(module) or any(q.may_drop_backward(module) for q in QUANTIZERS)


def lean_linear(module: nn.Linear, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """The output of a layer that `saves_unpacked_weight`, with a backward that unpacks it anew."""
    unpack = functools.partial(dequantized, module, weight)
    if is_transformed():  # a packing that rounds its input has no gradient of its own
        y = F.linear(x.detach(), weight, bias)
        return apply(_Through, y, x, unpack().detach().to(y.dtype))
    return apply(_UnpackAgain, x, bias, weight, unpack)


def unpacked_linear(module: nn.Linear, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """The output of a layer that `lacks_backward`, from its unpacked weight."""
    unpack = functools.partial(dequantized, module, weight)
    values, bias = unpack().to(x.dtype), None if bias is None else bias.to(x.dtype)
    if is_transformed():
        return F.linear(x, values, bias)
    return apply(_UnpackAgain, x, bias, values, unpack)


class _Through(torch.autograd.Function):
    """`y`, with the gradient for `x` that it would have as a product with `matrix`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(y: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad @ ctx.saved_tensors[0], None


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


class _ProductAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Run) -> Tensor:
        ctx.product, ctx.shape, ctx.dtype = product, x.shape, x.dtype
        device = x.device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        return product(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x = grad.new_zeros(ctx.shape, dtype=ctx.dtype).requires_grad_()  # any value will do
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            y = ctx.product(x)
        return torch.autograd.grad(y, x, grad, create_graph=torch.is_grad_enabled())[0], None
