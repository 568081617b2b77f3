"""A transformers model's own files, as the command line reads and writes them."""

import contextlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..._errors import FileError, UnsupportedError
from ..._files.reading import config_bytes, parse_config
from ..._files.source import Source
from .origin import require_supported_release

if TYPE_CHECKING:
    from transformers import PreTrainedModel

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# from_pretrained takes `WHOLE` in place of these.
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_HEADS = ("classifier.weight", "score.weight", "classifier.out_proj.weight")
_TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


def load_model(
    name: str, adapter: Source | None, dtype: str | None
) -> tuple["PreTrainedModel", list[str]]:
    """The model with the head that the adapter needs, and its tensors that were left random."""
    import transformers

    require_supported_release()
    task = str((adapter.config or {}).get("task_type")) if adapter else ""
    labels = [
        len(tensor)
        for key, tensor in (adapter.tensors if adapter else {}).items()
        if key.removeprefix("base_model.model.") in _HEADS and tensor.ndim
    ]
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        if labels and config.num_labels != labels[0]:
            config.num_labels = labels[0]
        stored = (config.architectures or ["AutoModel"])[0]
        generates = task == "CAUSAL_LM" and "Generation" in stored
        wanted = stored if generates else _TASK_CLASSES.get(task, stored)
        model, report = getattr(transformers, wanted, transformers.AutoModel).from_pretrained(
            name,
            config=config,
            dtype=dtype or "auto",
            ignore_mismatched_sizes=bool(labels),
            output_loading_info=True,
        )
    except Exception as error:  # transformers and the hub raise many kinds
        reason = str(error).strip().partition("\n")[0]
        raise FileError(f"cannot load the model {name!r}: {reason}") from error
    random = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    return model.eval().requires_grad_(False), sorted(random)


def example_input(model: "PreTrainedModel") -> dict[str, object]:
    """Keyword arguments for one call of the model."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = [size] * 2 if isinstance(size, int) else size
        pixels = torch.randn(2, getattr(config, "num_channels", 3), *sides, generator=generator)
        return {"pixel_values": pixels.to(model.dtype)}
    if model.main_input_name != "input_ids":
        raise UnsupportedError(
            f"cannot make up {model.main_input_name}: call lx.check with your own"
        )
    vocabulary = min(config.get_text_config().vocab_size, 1000)
    ids = torch.randint(3, vocabulary, (1, 8), generator=generator)
    inputs: dict[str, object] = {"input_ids": ids}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    return inputs | ({"use_cache": False} if model.can_generate() else {})


def weights_in(folder: Path) -> list[str]:
    """The files that make up the weights of the model in `folder`, and no others."""
    names = {WHOLE, INDEX}
    if (folder / INDEX).is_file():
        shards = parse_config(config_bytes(folder / INDEX), folder / INDEX).get("weight_map")
        listed = shards.values() if isinstance(shards, dict) else ()
        names |= {name for name in listed if isinstance(name, str) and _SHARD.fullmatch(name)}
    return sorted(name for name in names if (folder / name).is_file())


def copy_processor(adapter: str, model: str, folder: Path) -> bool:
    """Whether there was a tokenizer or processor. The adapter's wins: it may have added tokens."""
    import transformers

    files = ("tokenizer_config.json", "preprocessor_config.json")
    for source in (adapter, model):
        is_hub_model = source == model and not os.path.isdir(source)
        if is_hub_model or any(Path(source, name).exists() for name in files):
            with contextlib.suppress(OSError, ValueError, ImportError):
                transformers.AutoProcessor.from_pretrained(source).save_pretrained(folder)
                return True
    return False
