"""Running diffusers' converters on another tool's tensors, and seeing what becomes of each.

The converters drop what they cannot place, often with no word. So every result is traced back to
the stored tensors that it was made from.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._files.source import respell
from ..._torch.tensors import pytree
from .components import UNET, kind_of

State = dict[str, Tensor]
_LOADER = "LoraLoaderMixin"
_UNET_FIXES = (
    (r"\.attentions\.\d+\.conv\.", ".upsamplers.0.conv."),  # in a block that has no attention
    (r"\.in\.layers\.0\.", ".norm1."),
    (r"\.out\.layers\.0\.", ".norm2."),
)


class Converted(NamedTuple):
    tensor: Tensor
    sources: frozenset[str]  # the stored keys that it was made from


class _Tracing(TorchFunctionMode):
    def __init__(self, state: State) -> None:
        super().__init__()
        self._sources = WeakIdKeyDictionary({t: frozenset([key]) for key, t in state.items()})

    def sources(self, values: object) -> frozenset[str]:
        tensors = [value for value in pytree.tree_leaves(values) if isinstance(value, Tensor)]
        return frozenset(key for tensor in tensors for key in self._sources.get(tensor, ()))

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Iterable[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result, sources = func(*args, **(kwargs or {})), self.sources((args, kwargs))
        for value in pytree.tree_leaves(result):
            if isinstance(value, Tensor):
                self._sources[value] = sources
        return result


def loader_for(denoiser: nn.Module, pipeline_class: type | None) -> type | None:
    """The class whose `lora_state_dict` converts this denoiser's files."""
    kind = kind_of(denoiser)
    if kind is None:
        return None
    from diffusers.loaders import lora_pipeline

    if kind == UNET:  # this one alone takes the config that the original block numbers need
        return lora_pipeline.StableDiffusionXLLoraLoaderMixin
    if pipeline_class is not None and hasattr(pipeline_class, "lora_state_dict"):
        return pipeline_class
    # diffusers has no table for this, but FluxTransformer2DModel goes with FluxLoraLoaderMixin.
    families = [name.removesuffix(_LOADER) for name in vars(lora_pipeline) if _LOADER in name]
    classes = [cls.__name__ for cls in type(denoiser).__mro__]
    found = [f for f in families if f and any(name.startswith(f) for name in classes)]
    return vars(lora_pipeline).get(max(found, key=len) + _LOADER) if found else None


def convert(state: State, loader: type, denoiser: nn.Module) -> list[tuple[str, Converted]]:
    """The tensors under diffusers' names. It raises whatever the converter raises."""
    if kind_of(denoiser) != UNET:
        return [(key, _corrected(key, c, state)) for key, c in _traced(state, loader)]
    # Given a whole file, the UNet's converter takes block 10 for block 1, and fails.
    layers: dict[str, State] = {}
    for key, tensor in state.items():
        layers.setdefault(key.partition(".")[0], {})[key] = tensor
    return [
        (respell(key, _UNET_FIXES), converted)
        for layer in layers.values()
        for key, converted in _traced(layer, loader, unet_config=denoiser.config)
    ]


def _corrected(key: str, converted: Converted, state: State) -> Converted:
    """The converters for whole checkpoints only cut and reorder a layer's outputs, which are B's.

    Of those for LoRA, FLUX.2's does not swap the last norm's shift and scale, Flux Control's and
    HunyuanVideo's swap the halves of A too, and HunyuanVideo's cuts the text refiner's A in three.
    """
    for source in [source for source in converted.sources if not source.endswith(".alpha")]:
        stored, is_last_norm = state[source], re.search(r"final_layer.adaLN_modulation.1", source)
        if ".lora_A." in key and (is_last_norm or "self_attn_qkv" in source):
            return converted._replace(tensor=stored)
        if "norm_out.linear.lora_B." in key and is_last_norm:
            return converted._replace(tensor=stored.roll(len(stored) // 2, 0))
    return converted


def _traced(state: State, loader: Any, **options: object) -> list[tuple[str, Converted]]:
    with _Tracing(state) as tracing:
        result = loader.lora_state_dict(dict(state), **options)
    converted: State = result[0] if isinstance(result, tuple) else result
    return [(key, Converted(tensor, tracing.sources(tensor))) for key, tensor in converted.items()]
