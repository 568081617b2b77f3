"""transformers' own quantized layers, and its record that a model is quantized."""

from torch import nn

from ..._layers.quantized import IS_QUANTIZED_CLASS
from ..._layers.rules import LIBRARY_RULE, OPAQUE, Rule
from ..._model.plain import FORGET_QUANTIZATION
from ..._model.tree import is_a

_MARKS = ("hf_quantizer", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit")
_CONFIG_MARKS = ("quantization_config", "_is_quantized", "_pre_quantization_dtype")


def _is_bitnet(cls: type) -> bool:
    """Its weight is in floating point, but it is ternary, and the layer scales its own output."""
    return cls.__name__ == "AutoBitLinear" and cls.__module__.startswith("transformers.")


@LIBRARY_RULE.register
def _rule(cls: type) -> Rule | None:
    return OPAQUE if _is_bitnet(cls) else None


@IS_QUANTIZED_CLASS.register
def _is_quantized_class(cls: type) -> bool | None:
    return any(map(_is_bitnet, cls.__mro__)) or None


@FORGET_QUANTIZATION.register
def _forget(module: nn.Module) -> None:
    if not is_a(module, "transformers", "PreTrainedModel"):
        return
    state = vars(module)
    if state.pop("is_quantized", False):
        state.pop("_weight_conversions", None)  # `save_pretrained` would undo the packing again
    for name in _MARKS:
        state.pop(name, None)
    for name in _CONFIG_MARKS:
        vars(module.config).pop(name, None)
