"""Weights packed by bitsandbytes or torchao. Neither package is imported unless it is in use."""

import sys
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._layers.quantizer import Quantizer
from .._layers.rules import OPAQUE, Rule
from .._libraries import refuse_release
from .._model.tree import is_a
from .._torch.tensors import is_torchao

_REPACKS = "support_avx512bf16_for_cpu"  # an attribute of a 4-bit layer
# What unpacking reads from the state of a repacked weight, beside its scales.
_STATE_FIELDS = (
    *("shape", "code", "blocksize", "quant_type", "packing_format_for_cpu"),
    *("original_qshape", "original_dtype"),
)
_BITSANDBYTES: dict[str, type[nn.Module]] = {
    "Linear4bit": nn.Linear,
    "Linear8bitLt": nn.Linear,
    "Embedding4bit": nn.Embedding,
    "Embedding8bit": nn.Embedding,
}
RULES = {
    # These have a forward of their own, which computes what `nn.Linear`'s does.
    ("bitsandbytes", "Linear4bit"): Rule(),
    ("bitsandbytes", "Linear8bitLt"): Rule(),
    # Of torch's own quantized layers, only this one takes and gives floats.
    ("torch.ao.nn.quantized.dynamic.modules.linear", "Linear"): OPAQUE,
}


class BitsAndBytes(Quantizer):
    mutable_attributes = ("quant_state",)  # a layer that repacks its weight for the CPU edits it

    def is_packed(self, weight: Tensor) -> bool:
        return hasattr(weight, "quant_state")

    def unpacked(self, module: nn.Module, weight: Tensor) -> Tensor | None:
        if self.is_packed(weight):
            return _unpacked_4_bits(weight)
        return _unpacked_8_bits(module, weight)

    def unpacked_shape(self, parametrizations: Any) -> tuple[int, ...] | None:
        """`replace_parameter_4bit` packs any parameter, such as a stack of experts."""
        state = getattr(parametrizations[0], "quant_state", None)
        return None if state is None or len(parametrizations) > 1 else tuple(state.shape)

    def lacks_backward(self, weight: Tensor) -> bool:
        return _is_repacked(weight)

    def may_drop_backward(self, layer: nn.Module) -> bool:
        """A 4-bit layer in eval mode, on a CPU with AVX512-BF16, reorders its weight for good."""
        may_repack = vars(layer).get(_REPACKS, is_a(layer, "bitsandbytes", "Linear4bit"))
        return bool(may_repack) and not layer.weight.is_cuda

    def keep_backward(self, layer: nn.Module) -> None:
        if _REPACKS in vars(layer):
            vars(layer)[_REPACKS] = False

    def plain_class(self, layer: nn.Module) -> type[nn.Module] | None:
        for name, plain in _BITSANDBYTES.items():
            if is_a(layer, "bitsandbytes", name):
                # Someone's subclass with a forward of its own may compute anything.
                return plain if type(layer).forward.__module__.startswith("bitsandbytes.") else None
        return None

    def forget(self, module: nn.Module) -> None:
        _forget(module, "bitsandbytes")


class TorchAo(Quantizer):
    """torchao, and the quantized layers in `torch.ao` that came before it."""

    def is_packed(self, weight: Tensor) -> bool:
        return is_torchao(weight)

    def unpacked(self, module: nn.Module, weight: Tensor) -> Tensor | None:
        return _unpacked_by_torchao(weight) if is_torchao(weight) else None

    def saves_unpacked(self, weight: Tensor) -> bool:
        return is_torchao(weight)

    def is_quantized_class(self, cls: type) -> bool:
        """torch's own quantized layers keep their weights outside their parameters and buffers."""
        homes = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quant")
        is_theirs = cls.__module__.startswith(homes)
        return is_theirs and cls.__name__.startswith("Linear") and hasattr(cls, "weight")

    def plain_class(self, layer: nn.Module) -> type[nn.Module] | None:
        """torchao quantizes the tensors and leaves the class alone."""
        return type(layer) if any(map(is_torchao, layer.parameters(recurse=False))) else None

    def forget(self, module: nn.Module) -> None:
        _forget(module, "torchao")


def _is_repacked(weight: Tensor) -> bool:
    """The usual packing is one column of bytes, or one row."""
    state = getattr(weight, "quant_state", None)
    is_repacked = bool(getattr(state, "packing_format_for_cpu", False))
    if state is not None and not is_repacked and weight.ndim == 2 and min(weight.shape) > 1:
        problem = "it has repacked a weight without setting packing_format_for_cpu"
        refuse_release("bitsandbytes", "reading a 4-bit weight", problem)
    return is_repacked


def _unpacked_4_bits(weight: Tensor) -> Tensor | None:
    state, data = getattr(weight, "quant_state", None), weight.data
    if state is None:
        return None
    bitsandbytes = sys.modules["bitsandbytes.functional"]  # which defines the state's class
    if _is_repacked(weight):
        # Its bytes and its scales are in another order, and `dequantize_4bit` does not look. The
        # inverse restores the scales only by rounding them.
        scales = state.absmax.T.flatten().float()
        own = bitsandbytes.QuantState(scales)  # the inverse writes to it
        for name in _STATE_FIELDS:  # torch 2.11 cannot trace `copy.copy`
            setattr(own, name, getattr(state, name))
        own.original_nested = False
        own.original_storage_type = getattr(state, "original_storage_type", None)
        data, state = bitsandbytes._convert_weight_packed_for_cpu_inverse(data, own)
    values: Tensor = bitsandbytes.dequantize_4bit(data, state)
    return values


def _unpacked_8_bits(module: nn.Module, weight: Tensor) -> Tensor | None:
    if not hasattr(weight, "SCB") or weight.is_floating_point():
        return None
    # The layer's first call moves the scales of the rows from the weight to the layer's state.
    scales = getattr(module.state, "SCB", None) if weight.SCB is None else weight.SCB
    return None if scales is None else weight.data * (scales.unsqueeze(-1) / 127)


def _unpacked_by_torchao(weight: Any) -> Tensor | None:
    """None for a packing that only its kernel can read."""
    if hasattr(type(weight), "get_original_weight"):  # NF4, whose `dequantize` is something else
        values = weight.get_original_weight()
    elif type(weight).__name__ == "Int4Tensor":  # pairs of signed nibbles, the low one first
        nibbles = torch.stack([weight.qdata << 4, weight.qdata], -1).view(torch.int8) >> 4
        steps = weight.scale.mT.float(), weight.zero_point.mT.float()
        scale, zero = [t.repeat_interleave(weight.block_size[-1], -1) for t in steps]
        values = (
            nibbles.flatten(-2) * scale[..., : weight.shape[-1]] + zero[..., : weight.shape[-1]]
        )
    elif type(weight).dequantize is not Tensor.dequantize:
        values = weight.dequantize()
    else:
        return None
    before = getattr(weight, "act_pre_scale", None)  # AWQ and SmoothQuant scale the input
    return cast(Tensor, values if before is None else values * before)


def _forget(module: nn.Module, package: str) -> None:
    """Drop what holds the packed weights or loads them, and torchao's text for `repr`."""
    state = vars(module)
    for name in ("state", "quant_state", "extra_repr"):
        if _is_from(package, state.get(name)):
            del state[name]
    forward = module._forward_pre_hooks, module._forward_hooks  # these cache what is unpacked
    for hooks in (module._load_state_dict_pre_hooks, module._state_dict_hooks, *forward):
        for key in [key for key, hook in hooks.items() if _is_from(package, hook)]:
            del hooks[key]


def _is_from(package: str, value: object) -> bool:
    source = getattr(getattr(value, "__func__", value), "func", value)  # in a method, a partial
    return str(getattr(source, "__module__", "")).startswith(f"{package}.")
