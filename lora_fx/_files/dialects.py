"""Other tools' files, respelled as PEFT's: torchtune, diffusers and kohya."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._errors import FileError, listing
from .._value.validate import is_number
from .reading import parse_object
from .source import Source

_KOHYA = {"unet": "unet", "te": "text_encoder", "te1": "text_encoder", "te2": "text_encoder_2"}
_COMPONENT = re.compile(r"(unet|transformer|text_encoder(?:_\d)?)\.(.*)")
_SPELLINGS = (
    (r"\.processor\.to_out_lora\.", ".to_out.0.lora."),
    (r"\.processor\.(\w+)_lora\.", r".\1.lora."),
    (r"\.(lora\.|lora_linear_layer\.|lora_)down\.weight$", ".lora_A.weight"),
    (r"\.(lora\.|lora_linear_layer\.|lora_)up\.weight$", ".lora_B.weight"),
)
_TORCHTUNE = (
    (r"\.lora_a\.weight$", ".lora_A.weight"),
    (r"\.lora_b\.weight$", ".lora_B.weight"),
    (r"\.magnitude$", ".lora_magnitude_vector"),
)
_TORCHTUNE_TO_HF = (
    (r"^layers\.", "model.layers."),
    (r"^output\.", "lm_head."),
    (r"\.attn\.output_proj\.", ".self_attn.o_proj."),
    (r"\.attn\.", ".self_attn."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)
# Whether torchtune orders a head's q and k rows differently from transformers.
_INTERLEAVED = {"llama": True, "mistral": True, "gemma": True, "gemma2": True, "qwen2": False}


def _respell(key: str, steps: tuple[tuple[str, str], ...]) -> str:
    for old, new in steps:
        key = re.sub(old, new, key)
    return key


def in_peft_spelling(
    source: Source, modules: dict[str, Any] | None, component: str | None
) -> Source:
    """Without `modules`, names stay as stored and every component is kept."""
    keys = list(source.tensors)
    if any(key.endswith(".lora_a.weight") for key in keys):
        return _torchtune(source, modules)
    if source.config is not None:
        magnitudes = [key for key in keys if key.endswith("_proj.lora_magnitude_vector")]
        if modules and magnitudes and "use_dora" not in source.config:
            # torchtune's export reorders the rows of B but not the magnitudes that go with them.
            fixed = {key: _reordered(key, source.tensors[key], modules[""]) for key in magnitudes}
            return replace(source, tensors=source.tensors | fixed)
        return source
    if any("base_model.model." in key for key in keys):
        return source
    return _single_file(source, modules, component)


def _torchtune(source: Source, modules: dict[str, Any] | None) -> Source:
    tensors = {_respell(key, _TORCHTUNE): tensor for key, tensor in source.tensors.items()}
    config = None if source.config is None else {**source.config, "target_modules": None}
    if modules and hasattr(modules[""], "config"):
        renamed = {_respell(key, _TORCHTUNE_TO_HF): tensor for key, tensor in tensors.items()}
        tensors = {key: _reordered(key, tensor, modules[""]) for key, tensor in renamed.items()}
    return replace(source, tensors=tensors, config=config)


def _reordered(key: str, tensor: Tensor, model: Any) -> Tensor:
    """Within a head, torchtune's row 2j + p is transformers' row p * head_dim / 2 + j."""
    if not re.search(r"\.[qk]_proj\.lora_(B\.weight|magnitude_vector)$", key):
        return tensor
    config = getattr(model, "config", None)
    family = getattr(config, "model_type", None)
    if config is None or family not in _INTERLEAVED:
        raise FileError(
            f"torchtune's order of q and k rows is known for {list(_INTERLEAVED)}, not for "
            f"{family!r}: export the adapter from torchtune in PEFT's format"
        )
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if not _INTERLEAVED[family] or not tensor.ndim or tensor.shape[0] % size:
        return tensor
    return torch.unflatten(tensor, 0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _single_file(source: Source, modules: dict[str, Any] | None, component: str | None) -> Source:
    parts: dict[str, dict[str, Tensor]] = {}
    lookup = dict(_kohya_names(modules or {}))
    for key, tensor in source.tensors.items():
        if kohya := re.fullmatch(r"lora_(unet|te\d?)_([^.]+)\.(.*)", key):
            part, key = (
                _KOHYA.get(kohya[1], kohya[1]),
                f"{lookup.get(kohya[2], kohya[2])}.{kohya[3]}",
            )
        elif (prefixed := _COMPONENT.fullmatch(key)) and not (modules and prefixed[1] in modules):
            part, key = prefixed[1], prefixed[2]
        else:
            part = ""
        parts.setdefault(part, {})[_respell(key, _SPELLINGS)] = tensor
    if modules is None and component is None and len(parts) > 1:
        parts = {"all": {f"{part}.{k}": t for part, own in parts.items() for k, t in own.items()}}
    if component is None and len(parts) == 1:
        (component,) = parts
    if component not in parts:
        raise FileError(f"{source.label} has adapters for {sorted(parts)}: pass one as component=")
    tensors = parts[component]
    _refuse_other_factorisations(source.label, tensors)

    if "lora_adapter_metadata" in source.metadata:
        stored = parse_object(source.metadata["lora_adapter_metadata"], source.label)
        prefix = f"{component}." if any(k.startswith(f"{component}.") for k in stored) else ""
        config = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        if "r" in config:
            return replace(source, tensors=tensors, config=config)
    if not component and tensors.keys() == source.tensors.keys():
        return source  # a bare PEFT state dict: its alpha is unknown
    scales = {}
    for key in [key for key in tensors if key.endswith(".lora_A.weight") and tensors[key].ndim]:
        path, rank = key.removesuffix(".lora_A.weight"), tensors[key].shape[0]
        stored_alpha = tensors.pop(f"{path}.alpha", None)
        if stored_alpha is not None and not (
            stored_alpha.numel() == 1 and is_number(stored_alpha.item())
        ):
            raise FileError(f"{source.label}: {path}.alpha must be one finite number")
        alpha = 0.0 if stored_alpha is None else stored_alpha.item()
        scales[path] = alpha / rank if alpha and rank else 1.0
    return replace(source, tensors=tensors, scales=scales)


def _refuse_other_factorisations(label: str, tensors: dict[str, Tensor]) -> None:
    known = {
        "hada_": "LoHa is not LoRA",
        "lokr_": "LoKr is not LoRA",
        "lora_mid": "a Tucker core is not LoRA",
        "dora_scale": "kohya's DoRA may normalise along another axis than PEFT's",
        "double_blocks": "Flux's original fused layers must be split",
    }
    found = [f"{mark}: {why}" for mark, why in known.items() if any(mark in key for key in tensors)]
    if found:
        way_out = "Load it with diffusers, and save it with save_lora_adapter if it is plain LoRA."
        raise FileError(listing(f"cannot reproduce {label} exactly", found, way_out))


def _kohya_names(modules: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """kohya writes dots as underscores, which only the model's own names can undo."""
    blocks = dict(_original_unet_blocks(modules))
    inner = {
        "conv1": "in_layers.2",
        "conv2": "out_layers.3",
        "time_emb_proj": "emb_layers.1",
        "conv_shortcut": "skip_connection",
    }
    for path in modules:
        yield f"text_model.{path}".replace(".", "_"), path
        yield path.replace(".", "_"), path
        block = re.match(r"(mid_block|\w+_blocks\.\d+)\.(\w+samplers\.0\.conv|\w+\.\d+)\.?", path)
        if block and block[0].rstrip(".") in blocks:
            rest = path[block.end() :]
            name = f"{blocks[block[0].rstrip('.')]}.{inner.get(rest, rest)}"
            yield name.rstrip(".").replace(".", "_"), path


def _original_unet_blocks(modules: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """A diffusers UNet's blocks under the original numbering, which SDXL's files use."""
    for i, block in enumerate(("resnets.0", "attentions.0", "resnets.1")):
        yield f"mid_block.{block}", f"middle_block.{i}"
    for side, original, index in (("down", "input", 1), ("up", "output", 0)):
        for i, block in enumerate(modules.get(f"{side}_blocks", ())):
            here = f"{side}_blocks.{i}"
            for j in range(len(getattr(block, "resnets", ()))):
                yield f"{here}.resnets.{j}", f"{original}_blocks.{index}.0"
                yield f"{here}.attentions.{j}", f"{original}_blocks.{index}.1"
                index += 1
            if side == "up":
                place = 1 + hasattr(block, "attentions")
                yield f"{here}.upsamplers.0.conv", f"output_blocks.{index - 1}.{place}.conv"
            else:
                yield f"{here}.downsamplers.0.conv", f"input_blocks.{index}.0.op"
                index += 1
