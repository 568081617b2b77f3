"""The file that `load_lora_weights` reads, which `lx.save` writes beside PEFT's.

ComfyUI reads it too. It sees only the tensors, so every scale is 1, and it knows fewer spellings.
"""

import json
import sys
from collections.abc import Mapping
from typing import cast

from torch import Tensor

from ..._files.encode import PREFIX, Encoded
from ..._files.formats import OtherFormat
from ..._files.source import respell
from ..._files.uniform import at_scale
from ..._model.parts import entries_of_part, origin_of_part, part_names
from ..._value.entries import Entry, Factors
from ..._value.origin import Origin
from .components import PIPELINE, TRANSFORMER, UNET, is_text_encoder, loadable
from .control import norms_in

WEIGHTS = "pytorch_lora_weights.safetensors"
METADATA = "lora_adapter_metadata"  # in the header: each component's PEFT config, keys prefixed
_OF_A_UNET = (
    (r"\.to_(q|k|v|out)(?:\.0)?\.lora_([AB]\.weight)$", r".processor.to_\1_lora.\2"),
    (r"\.lora_([AB]\.weight)$", r".lora.\1"),
    (r"lora\.A\.weight$", "lora.down.weight"),
    (r"lora\.B\.weight$", "lora.up.weight"),
)
_OF_A_TEXT_ENCODER = (
    (r"^(\w+)\.encoder\.layers\.", r"\1.text_model.encoder.layers."),  # CLIP, as it once was
    # diffusers knows PEFT's spelling there only for attention layers.
    (r"\.lora_A\.weight$", ".lora_linear_layer.down.weight"),
    (r"\.lora_B\.weight$", ".lora_linear_layer.up.weight"),
    # Without this ending, transformers would pass over the magnitudes and start them afresh.
    (r"\.lora_magnitude_vector$", ".lora_magnitude_vector.weight"),
)


def for_diffusers(encoded: Encoded) -> OtherFormat | None:
    entries, origin = encoded.entries, encoded.origin
    if origin.family == PIPELINE:
        parts = {
            name: Encoded(unscaled(entries_of_part(entries, name)), origin_of_part(origin, name))
            for name in part_names(entries)
        }
        problems = [problem for name in parts if (problem := _unread(name, origin))]
    elif origin.family in (UNET, TRANSFORMER):
        name, problems = origin.family.removeprefix("diffusers."), []
        parts = {name: Encoded(unscaled(entries), origin)}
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
        if is_text_encoder(name):  # a reader may keep "text_model." before these paths
            ranks = cast(Mapping[str, int], own["rank_pattern"])
            own["rank_pattern"] = {key.removeprefix("^"): rank for key, rank in ranks.items()}
            own["alpha_pattern"] = own["rank_pattern"]
        config |= {f"{name}.{field}": value for field, value in own.items()}
    return OtherFormat("diffusers", WEIGHTS, tensors, {METADATA: json.dumps(config)}, problems)


def unscaled(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {k: at_scale(e, 1.0) if isinstance(e, Factors) else e for k, e in entries.items()}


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
    steps = _OF_A_TEXT_ENCODER if is_text_encoder(name) else _OF_A_UNET if name == "unet" else ()
    return respell(name + stored.removeprefix(PREFIX), steps)
