"""The file that `load_lora_weights` reads, which `lx.save` writes beside PEFT's."""

import json
import sys

from torch import Tensor

from ..._files.encode import PREFIX, Encoded
from ..._files.formats import OtherFormat
from ..._model.parts import entries_of_part, origin_of_part, part_names
from ..._value.entries import Factors
from ..._value.origin import Origin
from .components import PIPELINE, TRANSFORMER, UNET, is_text_encoder, loadable
from .control import norms_in

WEIGHTS = "pytorch_lora_weights.safetensors"
METADATA = "lora_adapter_metadata"  # in the header: each component's PEFT config, keys prefixed


def for_diffusers(encoded: Encoded) -> OtherFormat | None:
    entries, origin = encoded.entries, encoded.origin
    if origin.family == PIPELINE:
        parts = {
            name: Encoded(entries_of_part(entries, name), origin_of_part(origin, name))
            for name in part_names(entries)
        }
        problems = [problem for name in parts if (problem := _unread(name, origin))]
    elif origin.family in (UNET, TRANSFORMER):
        parts, problems = {origin.family.removeprefix("diffusers."): encoded}, []
    else:
        return None
    tensors: dict[str, Tensor] = {}
    config: dict[str, object] = {}
    for name, part in parts.items():
        # Flux's pipelines read these norms by their keys, and PEFT must not look for them.
        is_flux = hasattr(_class_of(origin), "_control_lora_supported_norm_keys")
        norms = [f"{path}.weight" for path in norms_in(part.replacements)] if is_flux else []
        problems += [f"{name}: {problem}" for problem in _obstacles(part, norms)]
        tensors |= {_key(name, key): tensor for key, tensor in part.tensors.items()}
        own = part.config | {"modules_to_save": None}
        config |= {f"{name}.{field}": value for field, value in own.items()}
    return OtherFormat("diffusers", WEIGHTS, tensors, {METADATA: json.dumps(config)}, problems)


def _class_of(origin: Origin) -> type | None:
    module, name = origin.base_class or ("", "")
    return getattr(sys.modules.get(module), name, None)


def _unread(name: str, origin: Origin) -> str | None:
    """Why the pipeline would pass over a component's keys."""
    if name == "transformer_2":
        return (
            "transformer_2 is read only from a file of its own: lx.save(bound.transformer_2, ...) "
            "writes one for load_into_transformer_2=True"
        )
    cls = _class_of(origin)
    if cls is not None and name not in loadable(cls):
        return f"{cls.__name__} loads no adapter into {name}"
    return None


def _obstacles(part: Encoded, norms: list[str]) -> list[str]:
    odd = [
        f"{key!r} is not LoRA on a linear layer or a convolution"
        for key, entry in part.entries.items()
        if key not in norms
        if not isinstance(entry, Factors) or part.sites[key].kind not in ("linear", "convolution")
    ]
    return odd or part.obstacles


def _key(name: str, stored: str) -> str:
    key = name + stored.removeprefix(PREFIX)
    if is_text_encoder(name):  # diffusers knows PEFT's spelling there only for attention layers
        key = key.replace(".lora_A.weight", ".lora_linear_layer.down.weight")
        key = key.replace(".lora_B.weight", ".lora_linear_layer.up.weight")
        # Without this ending, transformers would pass over the magnitudes and start them afresh.
        key = key.replace(".lora_magnitude_vector", ".lora_magnitude_vector.weight")
    return key
