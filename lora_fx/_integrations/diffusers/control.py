"""Flux Control LoRAs, which replace some norms and give the model channels for a control image.

An adapter changes no shape, so the pipeline's copy gets a wider input layer. The new columns are
zero: without the adapter, that copy ignores the control image.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ..._errors import MismatchError, UnsupportedError
from ..._layers.quantized import dequantized, is_quantized_layer
from ..._model.owned import owned_copy
from ..._model.tree import is_a, unwrap
from ..._value.entries import Entry, Factors
from .memory import is_offloaded_in_parts

_NORM = re.compile(r"(.*transformer_blocks\.\d+\.attn\.norm_(?:added_)?[qk])\.weight")
_PIPELINES = ("FluxControlPipeline", "FluxControlImg2ImgPipeline", "FluxControlInpaintPipeline")
WAY_OUT = (
    "it is a Flux Control LoRA, which doubles the model's input channels: use it on "
    "FluxControlPipeline.from_pipe(pipe), whose bound or merged copy gets them"
)


def norms_in(keys: Iterable[str]) -> list[str]:
    """The paths of the norms whose weights are among these keys."""
    return [norm[1] for key in keys if (norm := _NORM.fullmatch(key))]


def stored_width(tensors: Mapping[str, Tensor]) -> int:
    """How many input channels a file's share for a denoiser takes, or 0 if it does not say."""
    found = (t for k, t in tensors.items() if re.search(r"\bx_embedder\.lora_A\b", k) and t.ndim)
    return max((a.shape[-1] for a in found), default=0)


def input_width(model: Any) -> int | None:
    """How many input channels a Flux denoiser takes. For any other model, None."""
    is_flux = is_a(model, "diffusers", "FluxTransformer2DModel")
    return model.x_embedder.in_features if is_flux else None


def needs_widening(model: nn.Module, width: int) -> bool:
    own = input_width(unwrap(model))
    return own is not None and width == 2 * own


def takes_control(pipeline_class: type) -> bool:
    return any(cls.__name__ in _PIPELINES for cls in pipeline_class.__mro__)


def is_too_wide(models: Mapping[str, nn.Module], entries: Mapping[str, Entry]) -> bool:
    first, model = entries.get("transformer.x_embedder"), models.get("transformer")
    width = first.a.shape[-1] if isinstance(first, Factors) else 0
    return model is not None and needs_widening(model, width)


def fitted_models(
    pipeline_class: type, models: Mapping[str, nn.Module], entries: Mapping[str, Entry]
) -> dict[str, nn.Module]:
    """A pipeline's models, with a wider copy of the denoiser if the entries need one."""
    if not is_too_wide(models, entries):
        return dict(models)
    if not takes_control(pipeline_class):
        raise MismatchError(f"the adapter does not fit a {pipeline_class.__name__}, as {WAY_OUT}")
    return {**models, "transformer": widened(models["transformer"])}


def widened(model: nn.Module) -> nn.Module:
    """A copy with twice the input channels. It shares the storage of all its other layers."""
    if is_offloaded_in_parts(model):
        raise UnsupportedError(
            "a Flux Control LoRA needs a wider input layer, which offloading that is on already "
            "would not know of: load and bind first, and offload the result"
        )
    outer = owned_copy(model, requires_grad=lambda parameter: parameter.requires_grad)
    twin: Any = unwrap(outer)
    old, dtype = twin.x_embedder, twin.dtype
    is_cast = "_diffusers_hook" in vars(old)  # layerwise casting keeps plain values in fp8
    is_packed = is_quantized_layer(old) and not is_cast
    weight = dequantized(old, old.weight) if is_packed else old.weight.detach()
    new = nn.Linear(2 * old.in_features, old.out_features, device="meta").train(old.training)
    padded = F.pad(weight.to(dtype), (0, old.in_features))
    new.weight = nn.Parameter(padded, old.weight.requires_grad)
    new.bias = nn.Parameter(old.bias.detach().to(dtype), old.bias.requires_grad)
    twin.x_embedder = new
    twin.register_to_config(in_channels=new.in_features, out_channels=twin.out_channels)
    return outer
