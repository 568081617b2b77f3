"""torchtune's adapter files, respelled as PEFT's."""

import re
from dataclasses import replace

import torch
from torch import Tensor, nn

from .._errors import FileError
from .._files.formats import FileFormat
from .._files.source import Source, respell
from .._model.tree import Modules

_SPELLINGS = (
    (r"\.lora_a\.weight$", ".lora_A.weight"),
    (r"\.lora_b\.weight$", ".lora_B.weight"),
    (r"\.magnitude$", ".lora_magnitude_vector"),
)
_TO_TRANSFORMERS = (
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


class Torchtune(FileFormat):
    def respelled(
        self, source: Source, modules: Modules | None, component: str | None
    ) -> Source | None:
        if any(key.endswith(".lora_a.weight") for key in source.tensors):
            return _native(source, modules)
        magnitudes = [key for key in source.tensors if key.endswith("_proj.lora_magnitude_vector")]
        if modules and magnitudes and source.config is not None and "use_dora" not in source.config:
            # torchtune's export reorders the rows of B but not the magnitudes that go with them.
            fixed = {key: _reordered(key, source.tensors[key], modules[""]) for key in magnitudes}
            return replace(source, tensors=source.tensors | fixed)
        return None


def _native(source: Source, modules: Modules | None) -> Source:
    tensors = {respell(key, _SPELLINGS): tensor for key, tensor in source.tensors.items()}
    config = None if source.config is None else {**source.config, "target_modules": None}
    if modules and hasattr(modules[""], "config"):
        renamed = {respell(key, _TO_TRANSFORMERS): tensor for key, tensor in tensors.items()}
        tensors = {key: _reordered(key, tensor, modules[""]) for key, tensor in renamed.items()}
    return replace(source, tensors=tensors, config=config)


def _reordered(key: str, tensor: Tensor, model: nn.Module) -> Tensor:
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
