"""Where transformers has moved a model's layers, by its own table of checkpoint conversions."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from ..._files.formats import Expert, FileFormat
from ..._libraries import require_api
from ..._model.tree import Modules
from .origin import as_pretrained

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The table goes by the class that is being loaded. These are for an adapter that was made on one
# part of a multimodal model and is loaded on the whole, or the other way round.
_PARTS = (
    ("model.", "model.language_model."),
    ("model.language_model.", "model."),
    ("language_model.model.", "model.language_model."),
    ("language_model.lm_head", "lm_head"),
    ("vision_tower.vision_model.", "model.vision_tower."),
    ("model.vision_tower.vision_model.", "model.vision_tower."),
    ("vision_model.", ""),
    ("text_model.", ""),
    *[
        (name, f"model.{name}")
        for name in ("vision_tower", "vision_model", "visual.", "multi_modal_projector")
    ],
)
_API = (
    "conversion_mapping.get_model_conversion_mapping",
    "core_model_loading.WeightConverter.rename_source_key",
)
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
_CUTTING_ROWS = ([("Chunk", 0)], [("Split", 0)])
_EXPERT_PARTS = {
    **dict.fromkeys(("w1", "gate_proj"), ("gate_up_proj", 0, 2)),
    **dict.fromkeys(("w3", "up_proj"), ("gate_up_proj", 1, 2)),
    **dict.fromkeys(("w2", "down_proj"), ("down_proj", 0, 1)),
}


class _Conversions:
    """transformers renames tensors, so a layer's path is looked up as that of its weight."""

    def __init__(self, model: "PreTrainedModel") -> None:
        require_api("transformers", "loading layers under older names", dict.fromkeys(_API))
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        steps = get_model_conversion_mapping(model)
        self.converters = [step for step in steps if isinstance(step, WeightConverter)]
        self.renamings = [step for step in steps if step not in self.converters]

    def _renamed(self, key: str) -> str:
        for step in self.renamings:
            key, _ = step.rename_source_key(key)
        return key

    def paths(self, old: str) -> Iterator[str]:
        for key in (self._renamed(f"{old}.weight"), self._renamed(old)):
            if any(step.rename_source_key(key)[1] for step in self.converters):
                return  # its values were rearranged too, so a new name alone would be wrong
            yield key if old.endswith(".weight") else key.removesuffix(".weight")

    def paths_in_other_models(self, old: str) -> list[str]:
        return [new + old.removeprefix(start) for start, new in _PARTS if old.startswith(start)]

    def expert(self, old: str) -> Expert | None:
        key = self._renamed(f"{old}.weight")
        index = re.search(r"\.experts\.(\d{1,6})\.", key)
        for step in self.converters:
            fused, pattern = step.rename_source_key(key)
            if index and pattern and [type(op).__name__ for op in step.operations] in _STACKING:
                parts = step.source_patterns
                return Expert(fused, int(index[1]), parts.index(pattern), len(parts))
        # An adapter may spell its experts as another family's checkpoints do.
        if not index or (name := key[index.end() :].removesuffix(".weight")) not in _EXPERT_PARTS:
            return None
        stack, part, count = _EXPERT_PARTS[name]
        return Expert(f"{key[: index.start()]}.experts.{stack}", int(index[1]), part, count)

    def pieces(self, old: str) -> list[str]:
        key = self._renamed(f"{old}.weight")
        for step in self.converters:
            first, pattern = step.rename_source_key(key)
            cuts = [(type(op).__name__, getattr(op, "dim", None)) for op in step.operations]
            if pattern and cuts in _CUTTING_ROWS:
                before, _, after = first.rpartition(step.target_patterns[0])
                return [(before + t + after).removesuffix(".weight") for t in step.target_patterns]
        return []


class TransformersRenames(FileFormat):
    def history(self, modules: Modules) -> _Conversions | None:
        if as_pretrained(modules[""]) is None:
            return None
        # The table has nothing for a class from outside transformers (a subclass, or FSDP2's),
        # and it would take a wrapper's name for part of a path. So it is shown a plain tree.
        plain = {path: m if as_pretrained(m) is None else _native(m) for path, m in modules.items()}
        vars(plain[""])["named_modules"] = lambda **_: iter(plain.items())
        model = as_pretrained(plain[""])
        return None if model is None else _Conversions(model)


def _native(model: nn.Module) -> nn.Module:
    """The model's attributes, on an instance of the nearest class that transformers defines."""
    cls = next(
        cls
        for cls in type(model).__mro__
        if cls.__module__.startswith("transformers.") and issubclass(cls, nn.Module)
    )
    twin = object.__new__(cls)
    vars(twin).update(vars(model))
    return twin
