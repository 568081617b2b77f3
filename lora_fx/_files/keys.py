"""Sorting a file's tensors by layer and role. This needs no model."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .config import Config
from .names import without_wrappers

DIFFERENCE = "lora_difference"  # after a tensor's path: what another tool adds to the whole of it
_NAME = r"(?:\.(?!weight$|bias$)[^.]+)?"  # a raw state dict has the adapter's name here
_ROLES = {
    "a": rf"lora_A{_NAME}\.weight|lora_embedding_A{_NAME}",
    "b": rf"lora_B{_NAME}\.weight|lora_embedding_B{_NAME}",
    "bias": rf"lora_B{_NAME}\.bias",
    "magnitude": rf"lora_magnitude_vector{_NAME}(?:\.weight)?",
    "difference": DIFFERENCE,
    "rows": rf"token_adapter\.trainable_tokens_delta{_NAME}",
}
_KEY = re.compile(
    rf"(?s)(?:(?P<path>.*)\.)?(?:{'|'.join(f'(?P<{r}>{p})' for r, p in _ROLES.items())})"
)
_TRAINING_ONLY = {
    "velora_config": "lora_velora_embed",
    "monteclora_config": "lora_monteclora_sampler",
}


@dataclass
class Contents:
    """Paths are as stored: those of layers still have PEFT's `base_layer` segments."""

    layers: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    tokens: dict[str, Tensor] = field(default_factory=dict)
    differences: dict[str, Tensor] = field(default_factory=dict)
    plain: dict[str, Tensor] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    # The adapter's keys, where the file lists them: a model may have a "base_layer" of its own.
    keys: Collection[str] = ()

    def __post_init__(self) -> None:
        self._by_bare = {_bare(key): key for key in self.keys}

    def path(self, stored: str) -> str:
        """A stored path without the segments of PEFT's wrappers."""
        return stored if stored in self.keys else self._by_bare.get(_bare(stored), _bare(stored))


def _bare(path: str) -> str:
    return ".".join(name for name in path.split(".") if name not in ("base_layer", "token_adapter"))


def sort_keys(tensors: dict[str, Tensor], config: Config, keys: Collection[str]) -> Contents:
    contents = Contents(keys=keys)
    skipped = [mark for name, mark in _TRAINING_ONLY.items() if config.raw.get(name) is not None]
    for stored, tensor in tensors.items():
        key = without_wrappers(stored)
        if any(mark in key for mark in skipped) or _is_leaked_copy(stored, tensors):
            continue
        if tensor.is_complex() or not is_finite(tensor):
            contents.problems.append(f"{key!r} has non-finite or complex values: training diverged")
        match = _KEY.fullmatch(key)
        if match is None:
            table, name = contents.plain, contents.path(key)
        elif match["rows"] or match["difference"]:
            table = contents.tokens if match["rows"] else contents.differences
            name = contents.path(match["path"] or "")
        else:
            table, name = contents.layers.setdefault(match["path"] or "", {}), str(match.lastgroup)
        if name in table and not torch.equal(table[name], tensor):
            contents.problems.append(f"{key!r} is stored twice, with different values")
        table[name] = tensor
    for path, roles in list(contents.layers.items()):
        if problem := _incomplete(roles, config):
            contents.problems.append(f"{path!r}: {problem}")
            del contents.layers[path]
    return contents


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    # NaN reaches both extremes. Tensor.isfinite would take more memory than the tensor has.
    extremes = torch.aminmax(tensor.float() if tensor.itemsize == 1 else tensor)
    return all(math.isfinite(extreme.item()) for extreme in extremes)


def _is_leaked_copy(stored: str, tensors: dict[str, Tensor]) -> bool:
    """With bias="all", PEFT also stores both halves of each whole module's wrapper."""
    plain = re.sub(r"\.(modules_to_save|original_module)\.", ".", stored)
    return plain != stored and plain in tensors


def _incomplete(roles: dict[str, Tensor], config: Config) -> str | None:
    if "a" not in roles or "b" not in roles:
        return f"lora_{'B' if 'a' in roles else 'A'} is missing from the file"
    if any(roles[role].ndim < 2 or not roles[role].numel() for role in "ab"):
        return "its factors are flat or empty, as in a ZeRO-3 or FSDP save that was not gathered"
    if not all(tensor.is_floating_point() for tensor in roles.values()):
        return "its factors must be floating-point"
    if config.use_dora and "magnitude" not in roles:
        return "use_dora is set, but it has no lora_magnitude_vector"
    if config.lora_bias and "bias" not in roles:
        return "lora_bias is set, but it has no lora_B.bias"
    return None
