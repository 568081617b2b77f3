"""From a path in a file to the same layer's path in this model."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._errors import OptionError
from .._model.tree import is_a, owner
from .._torch.modules import WRAPPED

Rename = Mapping[str, str] | Callable[[str], str] | None

# How transformers 5 renamed the layers of transformers 4. Each family's steps apply in order.
_FAMILIES = (
    (  # LLaVA, PaliGemma, Gemma 3, Mistral 3, InternVL, Mllama
        (r"^language_model\.lm_head", "lm_head"),
        (r"^language_model\.model\.", "model.language_model."),
        (r"^(vision_tower|vision_model|multi_modal_projector)\b", r"model.\1"),
    ),
    ((r"^(model\.)?vision_tower\.vision_model\.", "model.vision_tower."),),
    (  # Qwen2-VL
        (r"^model\.(?=layers|embed_tokens|norm)", "model.language_model."),
        (r"^visual\.", "model.visual."),
    ),
    ((r"^(vision|text)_model\.", ""),),  # a CLIP or SigLIP tower on its own
    (  # ViT, DeiT, BEiT, AST
        (r"\bencoder\.layer\.", "layers."),
        (
            r"attention\.attention\.(q)uery|attention\.attention\.(k)ey|attention\.attention\.(v)alue",
            r"attention.\1\2\3_proj",
        ),
        (r"attention\.output\.dense", "attention.o_proj"),
        (r"intermediate\.dense", "mlp.fc1"),
        (r"output\.dense", "mlp.fc2"),
    ),
    ((r"^model\.language_model\.", "model."),),  # the text half of Qwen3.5 or Gemma 3n
    ((r"\.block_sparse_moe\.", ".mlp."),),  # Mixtral, MiniMax
)


def without_wrappers(key: str) -> str:
    """A stored key without the segments that PEFT's and torch's wrappers put in it."""
    key = ".".join(name for name in key.split(".") if name not in WRAPPED)
    return re.sub(r"^(module\.)*base_model\.model\.", "", key)


class Names:
    def __init__(self, modules: dict[str, Any], rename: Rename) -> None:
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
            raise OptionError(f"rename must map old names to new, or be a function: {rename!r}")
        self.modules, self.rename = modules, rename
        is_transformers = is_a(modules[""], "transformers", "PreTrainedModel")
        self.families = _FAMILIES if is_transformers else ()
        self.renamed = False

    def exists(self, key: str) -> bool:
        path, name = owner(self.modules, key)
        module = self.modules.get(path)
        return module is not None and (not name or isinstance(getattr(module, name, None), Tensor))

    def __call__(self, stored: str) -> str:
        """The path in the model. If there is none, the path to name in the error."""
        path = self._asked(stored)
        found = next(filter(self.exists, self._candidates(path)), path)
        self.renamed |= found != stored
        return found

    def _asked(self, path: str) -> str:
        if callable(self.rename):
            return self.rename(path)
        for old, new in (self.rename or {}).items():
            old, new = old.strip("."), new.strip(".")
            if not old or f".{old}." in f".{path}.":
                changed = f".{path}.".replace(f".{old}.", f".{new}.", 1) if old else f"{new}.{path}"
                return ".".join(filter(None, changed.split(".")))
        return path

    def _candidates(self, path: str) -> list[str]:
        found = [path, re.sub(r"^(module\.)+", "", path)]  # DDP's prefix
        for steps in self.families:
            renamed = found[1]
            for old, new in steps:
                renamed = re.sub(old, new, renamed)
            found.append(renamed)
        return found
