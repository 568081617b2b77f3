"""The files that diffusers loads, as one source in PEFT's spelling for each component."""

import json
import re
from dataclasses import replace

from torch import nn

from ..._errors import FileError
from ..._files.encode import Encoded
from ..._files.formats import FileFormat, OtherFormat
from ..._files.names import without_wrappers
from ..._files.reading import Json, parse_object
from ..._files.source import Source, own_entries, own_header
from ..._model.parts import part_names
from ..._model.tree import Modules, unwrap, walk
from .components import Components, is_text_encoder, kind_of
from .control import WAY_OUT, needs_widening, norms_in, stored_width, takes_control, widened
from .saving import METADATA, WEIGHTS, for_diffusers
from .sorting import COMPONENT, Part, sorted_by_component

_DENOISERS = ("unet", "transformer")  # kohya calls every denoiser "unet"


class DiffusersFiles(FileFormat):
    weights_names = WEIGHTS, "pytorch_lora_weights.bin"

    def respelled(
        self, source: Source, modules: Modules | None, component: str | None
    ) -> Source | None:
        if source.config is not None:
            saved = _saved_components(source)
            if modules is None or not saved or any(name in modules for name in saved):
                return None
            # The keys alone do not show a pipeline: GPT-2 has a "transformer" too.
            if "Pipeline" not in str(source.config.get("auto_mapping")):
                return None
            return _saved_part(source, _chosen(source, saved, component))
        is_denoiser = modules is not None and kind_of(modules[""]) is not None
        is_peft = any("base_model.model." in key for key in source.tensors)
        is_torchtunes = any(".lora_a." in key for key in source.tensors)
        if not source.tensors or is_torchtunes or (is_peft and not is_denoiser):
            return None
        parts = sorted_by_component(source, lambda _: modules, None, component)
        if modules is None and component is None and len(parts) > 1:
            return _as_source(source, "all", Part.together(parts))
        others = [name for name in parts if not is_text_encoder(name)]
        if is_denoiser and component in _DENOISERS and component not in parts and len(others) == 1:
            component = others[0]
        name = _chosen(source, list(parts), component)
        if modules is not None and needs_widening(modules[""], stored_width(parts[name].tensors)):
            raise FileError(f"cannot load {source.label} for a bare denoiser, as {WAY_OUT}")
        return _as_source(source, name, parts[name])

    def by_component(
        self, source: Source, model: nn.Module, component: str | None
    ) -> dict[str, Source] | None:
        return _for_a_pipeline(source, model, component) if isinstance(model, Components) else None

    def encode(self, encoded: Encoded) -> OtherFormat | None:
        return for_diffusers(encoded)


def _for_a_pipeline(source: Source, model: Components, component: str | None) -> dict[str, Source]:
    children = {name: dict(walk(child)) for name, child in model.named_children()}
    denoiser = next((name for name in children if kind_of(unwrap(getattr(model, name)))), "")
    # Wan 2.2 has two denoisers, and the files for both call theirs "transformer".
    is_second = component in children and re.fullmatch(rf"{denoiser}_\d", component or "")
    if source.config is not None:
        sources = {name: _saved_part(source, name) for name in _saved_components(source)}
        sources = sources or {"": replace(source)}
    else:
        parts = sorted_by_component(
            source,
            lambda name: children.get(name if is_text_encoder(name) else denoiser),
            model.pipeline_class,
            None if is_second else component,
            is_pipeline=True,
        )
        sources = {name: _as_source(source, name, part) for name, part in parts.items()}
    placed: dict[str, Source] = {}
    for name, own in sources.items():
        if name in ("", *_DENOISERS):
            name = component if component and is_second else denoiser
        if name in placed:
            raise FileError(f"{source.label} has two sets of keys for {name}: keep one")
        placed[name] = own
    wanted = list(placed) if component is None else [_chosen(source, list(placed), component)]
    if lacking := [name for name in wanted if name not in children]:
        raise FileError(
            f"{source.label} has adapters for {lacking}, and the pipeline has {list(children)}: "
            "load it on the pipeline that it was trained for, or pass one as component="
        )
    if not wanted:
        raise FileError(f"cannot load {source.label}: it holds no adapter")
    width = stored_width(placed[denoiser].tensors) if denoiser in wanted else 0
    if width and needs_widening(getattr(model, denoiser), width):
        if not takes_control(model.pipeline_class):
            raise FileError(f"cannot load {source.label} for this pipeline, as {WAY_OUT}")
        # `model` was made for this load, so the pipeline keeps its own denoiser.
        setattr(model, denoiser, widened(getattr(model, denoiser)))
    return {name: placed[name] for name in wanted}


def _chosen(source: Source, names: list[str], component: str | None) -> str:
    if component is None and len(names) == 1:
        return names[0]
    if component is None or component not in names:
        raise FileError(f"{source.label} has adapters for {sorted(names)}: pass one as component=")
    return component


def _saved_components(source: Source) -> list[str]:
    """The components in PEFT's files, if `lx.save` wrote those for a pipeline."""
    keys = own_entries(source) or {}
    return part_names(keys) if all(map(COMPONENT.fullmatch, keys)) else []


def _saved_part(source: Source, name: str) -> Source:
    """The keys stay as they are, because the config's patterns are written against them."""
    start = f"{name}."
    tensors = {k: t for k, t in source.tensors.items() if without_wrappers(k).startswith(start)}
    entries = {k: own for k, own in (own_entries(source) or {}).items() if k.startswith(start)}
    header = own_header(source.metadata, source.label) | {"entries": entries}
    config = dict(source.config or {})
    if isinstance(ids := config.get("trainable_token_indices"), dict):
        config["trainable_token_indices"] = {k: v for k, v in ids.items() if k.startswith(start)}
    metadata = {"lora_fx": json.dumps(header)}
    return replace(source, tensors=tensors, config=config, metadata=metadata, root=name)


def _as_source(source: Source, name: str, part: Part) -> Source:
    whole: Json = {"modules_to_save": norms} if (norms := norms_in(part.tensors)) else {}
    if METADATA in source.metadata:
        stored = parse_object(source.metadata[METADATA], source.label)
        prefix = f"{name}." if any(COMPONENT.fullmatch(key) for key in stored) else ""
        config = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        if "r" in config:
            if part.has_alphas:
                raise FileError(f"{source.label} has both a config and alpha keys: keep one")
            return replace(source, tensors=part.tensors, config=config | whole)
    if not part.is_scaled:
        return replace(source, tensors=part.tensors, scales={})
    return replace(source, tensors=part.tensors, scales=part.scales, config=whole or None)
