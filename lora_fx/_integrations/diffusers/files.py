"""diffusers' and kohya's single-file adapters, respelled as PEFT's."""

import re
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..._errors import FileError, listing
from ..._files.finding import WEIGHTS_NAMES
from ..._files.reading import parse_object
from ..._files.source import DIALECT, Source, respell
from ..._model.tree import Modules
from ..._value.validate import is_number

_KOHYA = {"unet": "unet", "te": "text_encoder", "te1": "text_encoder", "te2": "text_encoder_2"}
_COMPONENT = re.compile(r"(unet|transformer|text_encoder(?:_\d)?)\.(.*)")
_SPELLINGS = (
    (r"\.processor\.to_out_lora\.", ".to_out.0.lora."),
    (r"\.processor\.(\w+)_lora\.", r".\1.lora."),
    (r"\.(lora\.|lora_linear_layer\.|lora_)down\.weight$", ".lora_A.weight"),
    (r"\.(lora\.|lora_linear_layer\.|lora_)up\.weight$", ".lora_B.weight"),
)


@WEIGHTS_NAMES.register
def _weights_names() -> tuple[str, ...]:
    return "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin"


@DIALECT.register
def _single_file(source: Source, modules: Modules | None, component: str | None) -> Source | None:
    others = any("base_model.model." in key or ".lora_a." in key for key in source.tensors)
    if source.config is not None or others or not source.tensors:
        return None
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
        parts.setdefault(part, {})[respell(key, _SPELLINGS)] = tensor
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


def _kohya_names(modules: Modules) -> Iterator[tuple[str, str]]:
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


def _original_unet_blocks(modules: Modules) -> Iterator[tuple[str, str]]:
    """A diffusers UNet's blocks under the original numbering, which SDXL's files use."""
    for i, block in enumerate(("resnets.0", "attentions.0", "resnets.1")):
        yield f"mid_block.{block}", f"middle_block.{i}"
    for side, original, index in (("down", "input", 1), ("up", "output", 0)):
        for i, block in enumerate(getattr(modules.get(""), f"{side}_blocks", ())):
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
