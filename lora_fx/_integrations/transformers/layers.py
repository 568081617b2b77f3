"""The kinds of layer that transformers adds, and its record that a model is quantized."""

from typing import Any

from torch import Tensor, nn

from ..._layers.quantizer import Quantizer
from ..._layers.rules import OPAQUE, Module, Rule, Transposed
from ..._model.tree import is_subclass
from ..._torch.constant import class_constant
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


@class_constant
def _is_fp8(cls: type) -> bool:
    forward = getattr(getattr(cls, "_lora_fx_class", cls), "forward", None)
    return is_subclass(cls, "transformers", "FP8Linear") and (
        getattr(forward, "__qualname__", "") == "FP8Linear.forward"
    )


class TransformersQuantizers(Quantizer):
    def is_quantized_class(self, cls: type) -> bool:
        return is_subclass(cls, *_BITNET)

    def unpacked(self, module: Any, weight: Tensor) -> Tensor | None:
        """An `FP8Linear` has a scale for each block of its weight, or one for all of it."""
        if not (_is_fp8(type(module)) and weight.is_floating_point()):
            return None
        scales: Tensor = module.weight_scale_inv.float()
        if weight is module.weight_scale_inv or weight.itemsize > 1:
            return weight.float()
        for axis, size in enumerate(module.block_size or ()):
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
        return weight.float() * scales

    def plain_class(self, layer: nn.Module) -> type[nn.Module] | None:
        return nn.Linear if _is_fp8(type(layer)) else None

    def forget(self, module: nn.Module) -> None:
        if type(module) is nn.Linear and "activation_scheme" in vars(module):  # it was in FP8
            for name in ("weight_scale_inv", "activation_scale"):
                module._parameters.pop(name, None)
        if not is_pretrained_class(type(module)):
            return
        state = vars(module)
        if state.pop("is_quantized", False):
            state.pop("_weight_conversions", None)  # `save_pretrained` would undo the packing again
        for name in _MARKS:
            state.pop(name, None)
        for name in _CONFIG_MARKS:
            vars(module.config).pop(name, None)
