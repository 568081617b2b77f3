"""transformers' own quantized layers, and its record that a model is quantized."""

from torch import nn

from ..._layers.quantizer import Quantizer
from ..._layers.rules import OPAQUE, Rule
from ..._model.tree import is_a, is_subclass

_MARKS = ("hf_quantizer", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit")
_CONFIG_MARKS = ("quantization_config", "_is_quantized", "_pre_quantization_dtype")


# BitNet's weight is in floating point, but it is ternary, and the layer scales its own output.
_BITNET = "transformers", "AutoBitLinear"
RULES: dict[tuple[str, str], Rule] = {_BITNET: OPAQUE}


class TransformersQuantizers(Quantizer):
    def is_quantized_class(self, cls: type) -> bool:
        return is_subclass(cls, *_BITNET)

    def forget(self, module: nn.Module) -> None:
        if not is_a(module, "transformers", "PreTrainedModel"):
            return
        state = vars(module)
        if state.pop("is_quantized", False):
            state.pop("_weight_conversions", None)  # `save_pretrained` would undo the packing again
        for name in _MARKS:
            state.pop(name, None)
        for name in _CONFIG_MARKS:
            vars(module.config).pop(name, None)
