"""mlx-lm's adapter files, respelled as PEFT's."""

import re
from collections.abc import Iterable
from dataclasses import replace

from .._errors import FileError
from .._files.config import PEFT_VERSION
from .._files.formats import FileFormat
from .._files.reading import Json
from .._files.source import Source, respell
from .._model.tree import Modules
from .._model.values import tied_to
from .._value.validate import is_number

_FACTOR = re.compile(r"(?!base_model\.)(.+)\.lora_([ab])")
_SPELLINGS = (
    (r"\.switch_mlp\.fc1\b", ".experts.up_proj"),
    (r"\.switch_mlp\.fc2\b", ".experts.down_proj"),
    (r"\.switch_mlp\.", ".experts."),
    (r"\.m$", ".lora_magnitude_vector"),
)


class Mlx(FileFormat):
    configured_names = ("adapters.safetensors",)

    def has_config(self, keys: Iterable[str]) -> bool:
        return any(map(_FACTOR.fullmatch, keys))

    def peft_config(self, config: Json, label: str) -> Json | None:
        own = config.get("lora_parameters")
        if "peft_type" in config or not isinstance(own, dict):
            return None
        kind, rank, scale = config.get("fine_tune_type", "lora"), own.get("rank"), own.get("scale")
        if kind not in ("lora", "dora") or not (is_number(rank) and is_number(scale)):
            raise FileError(
                f"{label} must have the fine_tune_type 'lora' or 'dora', and numbers for rank and "
                f"scale; got {(kind, rank, scale)!r:.200}. Make a whole model with mlx_lm.fuse"
            )
        return {
            "peft_type": "LORA",
            "peft_version": PEFT_VERSION,
            "base_model_name_or_path": config.get("model"),
            "r": rank,
            "lora_alpha": scale * rank,
            "lora_dropout": own.get("dropout"),
            "use_dora": kind == "dora",
            "ensure_weight_tying": True,
            "alpha": own.get("alpha"),  # mlx-lm passes over it, which deserves the warning
        }

    def respelled(
        self, source: Source, modules: Modules | None, component: str | None
    ) -> Source | None:
        if not self.has_config(source.tensors):
            return None
        tensors = {respell(key, _SPELLINGS): tensor for key, tensor in source.tensors.items()}
        for key, path, side in [f.group(0, 1, 2) for f in map(_FACTOR.fullmatch, tensors) if f]:
            tensor = tensors.pop(key)
            # A layer's factors are (in, rank) and (rank, out). The experts' are as PEFT's.
            is_layer = tensor.ndim == 2
            tensors[f"{path}.lora_{side.upper()}.weight"] = tensor.T if is_layer else tensor
            # A tied head is the embedding itself there, so it has the adapter too.
            for head in tied_to(modules, path, "weight") if modules and path in modules else ():
                other = "B" if side == "a" else "A"
                tensors[f"{head.removesuffix('weight')}lora_{other}.weight"] = tensor.clone()
        return replace(source, tensors=tensors)
