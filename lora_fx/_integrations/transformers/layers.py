"""The kinds of layer that transformers adds, and its record that a model is quantized."""

from torch import nn

from ..._layers.quantizer import Quantizer
from ..._layers.rules import OPAQUE, Module, Rule, Transposed
from ..._model.tree import is_subclass
from .origin import is_pretrained_class

_MARKS = ("hf_quantizer", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit")
_CONFIG_MARKS = ("quantization_config", "_is_quantized", "_pre_quantization_dtype")
# BitNet's weight is in floating point, but it is ternary, and the layer scales its own output.
_BITNET = "transformers", "AutoBitLinear"


class Conv1DRule(Transposed):
    """`Conv1D` is a linear layer, whatever its name says."""

    def shape(self, module: Module) -> tuple[int, int]:
        return module.nf, module.nx


RULES = {
    ("transformers", "Conv1D"): Conv1DRule(),
    ("transformers", "FalconLinear"): Rule(),
    _BITNET: OPAQUE,
}


class TransformersQuantizers(Quantizer):
    def is_quantized_class(self, cls: type) -> bool:
        return is_subclass(cls, *_BITNET)

    def forget(self, module: nn.Module) -> None:
        if not is_pretrained_class(type(module)):
            return
        state = vars(module)
        if state.pop("is_quantized", False):
            state.pop("_weight_conversions", None)  # `save_pretrained` would undo the packing again
        for name in _MARKS:
            state.pop(name, None)
        for name in _CONFIG_MARKS:
            vars(module.config).pop(name, None)
