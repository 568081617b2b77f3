"""Weights packed by bitsandbytes or torchao. Neither package is imported unless it is in use."""

import sys

from torch import Tensor, nn

from .._bind.reference import MADE_REFERENCE
from .._layers.quantized import (
    IS_PACKED,
    IS_QUANTIZED_CLASS,
    LACKS_BACKWARD,
    MAY_DROP_BACKWARD,
    SAVES_UNPACKED,
    UNPACKED,
)
from .._layers.rules import LIBRARY_RULE, OPAQUE, Rule
from .._model.owned import IS_PARAMETER_STATE
from .._model.plain import FORGET_QUANTIZATION, PLAIN_CLASS
from .._model.tree import is_a
from .._torch.tensors import is_torchao

_LINEAR = Rule()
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


@LIBRARY_RULE.register
def _rule(cls: type) -> Rule | None:
    """These have a forward of their own, which computes what `nn.Linear`'s does."""
    is_theirs = cls.__module__.partition(".")[0] == "bitsandbytes"
    return _LINEAR if is_theirs and _BITSANDBYTES.get(cls.__name__) is nn.Linear else None


@IS_QUANTIZED_CLASS.register
def _is_torch_quantized(cls: type) -> bool | None:
    """torch's own quantized layers keep their weights outside their parameters and buffers."""
    is_theirs = cls.__module__.startswith(("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quant"))
    return (is_theirs and cls.__name__.startswith("Linear") and hasattr(cls, "weight")) or None


@LIBRARY_RULE.register
def _torch_rule(cls: type) -> Rule | None:
    """Of torch's own, only this one takes and gives floats."""
    return OPAQUE if cls.__module__ == "torch.ao.nn.quantized.dynamic.modules.linear" else None


@IS_PARAMETER_STATE.register
def _is_quant_state(name: str) -> bool | None:
    """A layer that repacks its weight for the CPU edits this, and the base's would not match."""
    return name == "quant_state" or None


@IS_PACKED.register
def _is_packed(weight: Tensor) -> bool | None:
    return True if hasattr(weight, "quant_state") or is_torchao(weight) else None


@SAVES_UNPACKED.register
def _saves_unpacked(weight: Tensor) -> bool | None:
    return True if is_torchao(weight) else None


@MAY_DROP_BACKWARD.register
def _may_repack(layer: nn.Module) -> bool | None:
    """A 4-bit layer in eval mode, on a CPU with AVX512-BF16, reorders its weight for good."""
    return True if vars(layer).get(_REPACKS) and not layer.weight.is_cuda else None


@LACKS_BACKWARD.register
def _is_repacked(weight: Tensor) -> bool | None:
    return getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False) or None


@MADE_REFERENCE.register
def _never_repack(reference: nn.Module) -> None:
    """Repacking would take a second copy of the base, and round it unlike the trained model's."""
    for layer in reference.modules():
        if _REPACKS in vars(layer):
            vars(layer)[_REPACKS] = False


@UNPACKED.register
def _unpacked_torchao(_: nn.Module, weight: Tensor) -> Tensor | None:
    return weight.dequantize() if is_torchao(weight) else None


@UNPACKED.register
def _unpacked_4_bits(_: nn.Module, weight: Tensor) -> Tensor | None:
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


@UNPACKED.register
def _unpacked_8_bits(module: nn.Module, weight: Tensor) -> Tensor | None:
    if not hasattr(weight, "SCB") or weight.is_floating_point():
        return None
    # The layer's first call moves the scales of the rows from the weight to the layer's state.
    scales = getattr(module.state, "SCB", None) if weight.SCB is None else weight.SCB
    return None if scales is None else weight.data * (scales.unsqueeze(-1) / 127)


@PLAIN_CLASS.register
def _plain_class(layer: nn.Module) -> type[nn.Module] | None:
    for name, plain in _BITSANDBYTES.items():
        if is_a(layer, "bitsandbytes", name):
            # Someone's subclass with a forward of its own may compute anything.
            return plain if type(layer).forward.__module__.startswith("bitsandbytes.") else None
    # torchao quantizes the tensors and leaves the class alone.
    return type(layer) if any(map(is_torchao, layer.parameters(recurse=False))) else None


@FORGET_QUANTIZATION.register
def _forget(module: nn.Module) -> None:
    """Drop what holds the packed weights or loads them, and torchao's text for `repr`."""
    state, hooks = vars(module), module._load_state_dict_pre_hooks
    for name in ("state", "quant_state", "extra_repr"):
        if _is_a_quantizers(state.get(name)):
            del state[name]
    for key in [key for key, hook in hooks.items() if _is_a_quantizers(hook)]:
        del hooks[key]


def _is_a_quantizers(value: object) -> bool:
    source = getattr(getattr(value, "__func__", value), "func", value)  # in a method, a partial
    return str(getattr(source, "__module__", "")).startswith(("bitsandbytes.", "torchao."))
