"""Where transformers has moved a model's layers, by its own table of checkpoint conversions."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from torch import nn

from ..._files.formats import FileFormat, Part, Stack
from ..._libraries import require_api
from ..._model.tree import Modules, join, plain_class, prefixes
from .expert_forwards import is_llama4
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
# Layers and stacks that other code bases keep in parts: the name, the parts in the order of their
# rows, and a pattern for the holder's path and class. Other families order "qkv_proj" by heads.
_JOINED = (
    ("gate_up_proj", ("gate_proj", "up_proj"), ""),
    ("gate_up_proj", ("w1", "w3"), r"\.experts "),
    ("gate_up_proj", ("gate_up_proj gate_up_projs",), r"\.experts "),
    ("gate_proj", ("gate_proj w1",), r"\.experts "),
    ("up_proj", ("up_proj w3 w1",), r"\.experts "),  # "w1" only where there is no gate
    ("down_proj", ("down_proj down_projs w2",), r"\.experts "),
    ("qkv_proj", ("q_proj", "k_proj", "v_proj"), " Phi"),
    ("in_proj_qkv", ("in_proj_q", "in_proj_k", "in_proj_v"), ""),
    ("in_proj", ("gate_proj", "x_proj", ""), " NemotronH"),
)
# A list of experts that each have layers, or a list of one layer for each expert.
_LISTED = re.compile(r"(.*\bexperts)\.(?:(\d{1,6})\.(\w+)|(\w+)\.(\d{1,6}))")
# The libraries whose models hold one of transformers', and the names that they hold it under.
_WRAPPERS = ("transformers.", "sentence_transformers.", "trl.")
_HELD_AS = r"0\.model|0\.auto_model|model|base_model|language_model|pretrained_model"


class _Conversions:
    """transformers renames tensors, so a layer's path is looked up as that of its weight."""

    def __init__(self, model: "PreTrainedModel", modules: Modules) -> None:
        require_api("transformers", "loading layers under older names", dict.fromkeys(_API))
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self.modules, steps = modules, get_model_conversion_mapping(model)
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
        if old.endswith(".router.linear"):  # as gpt-oss is rebuilt for bitsandbytes
            yield old.removesuffix(".linear")

    def paths_in_other_models(self, old: str) -> list[str]:
        return [new + old.removeprefix(start) for start, new in _PARTS if old.startswith(start)]

    def parts(self, old: str) -> Iterator[Part]:
        key = self._renamed(f"{old}.weight")
        above, _, name = (path := key.removesuffix(".weight")).rpartition(".")
        expert = None
        if listed := _LISTED.fullmatch(path):
            above, name, expert = listed[1], listed[3] or listed[4], int(listed[2] or listed[5])
        for step in self.converters:
            fused, pattern = step.rename_source_key(key)
            if pattern and listed and [type(op).__name__ for op in step.operations] in _STACKING:
                parts = step.source_patterns
                yield Part(fused, expert, parts.index(pattern), len(parts))
        holder = f"{above} {type(self.modules.get(above)).__name__}"
        for whole, names, family in _JOINED:
            numbers = [i for i, spellings in enumerate(names) if name in spellings.split()]
            if numbers and re.search(family, holder) and join(above, whole) != path:
                yield Part(join(above, whole), expert, numbers[0], len(names))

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
        return None if model is None else _Conversions(model, modules)

    def moves(self, modules: Modules, paths: Iterable[str]) -> list[tuple[str, str]]:
        models = {p: own for p, m in modules.items() if (own := as_pretrained(m)) is not None}
        wrapped = [path for path in models if _is_wrapped(modules, path)]
        names = [re.escape(models[path].base_model_prefix or "model") for path in wrapped]
        start = re.compile(rf"(?:(?:{'|'.join([_HELD_AS, *names])})\.){{0,4}}")
        starts = Counter(found[0].rstrip(".") for found in map(start.match, paths) if found)
        olds = {old for common, _ in starts.most_common(4) for old in prefixes(common)}
        return [(old, new) for old in sorted(olds) for new in wrapped]

    def stack(self, module: nn.Module) -> Stack:
        return Stack(not getattr(module, "is_concatenated", True), is_llama4(plain_class(module)))


def _is_wrapped(modules: Modules, path: str) -> bool:
    """Whether a model is whole, unlike OPT's decoder, and inside the libraries' classes only."""
    if not path:
        return True
    above, (parent, _, name) = prefixes(path)[:-1], path.rpartition(".")
    shares_config = getattr(modules[parent], "config", None) is modules[path].config
    holder = as_pretrained(modules[parent])
    if holder is not None and shares_config and name != holder.base_model_prefix:
        return False
    return all(
        any(cls.__module__.startswith(_WRAPPERS) for cls in type(modules[p]).__mro__)
        or (p != "" and type(modules[p]) in (nn.ModuleDict, nn.Sequential))
        for p in above
    )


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
