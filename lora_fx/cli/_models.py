"""`lora-fx check` and `lora-fx merge`, which load a transformers model."""

import contextlib
import dataclasses
import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from .. import _api as lx
from .._errors import FileError, OptionError, UnsupportedError, require
from .._files.atomic import CONFIG
from .._files.source import open_source

_TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


def _progress(message: str) -> None:
    print(f"lora-fx: {message}", file=sys.stderr, flush=True)


def _load(options: Namespace) -> tuple[Any, lx.Adapter]:
    transformers = require("transformers", "transformers", f"lora-fx {options.command}")
    where = {"revision": options.revision, "subfolder": options.subfolder}
    task, settings = None, {}
    if options.adapter:  # read first: it may fail sooner, and it says which head the model needs
        source = open_source(options.adapter, **where)
        task = str((source.config or {}).get("task_type"))
        heads = ("classifier.weight", "score.weight", "classifier.out_proj.weight")
        labels = [
            len(t)
            for k, t in source.tensors.items()
            if k.removeprefix("base_model.model.") in heads
        ]
        settings = {"num_labels": labels[0]} if labels else {}
    _progress(f"loading {options.model}")
    try:
        config = transformers.AutoConfig.from_pretrained(options.model)
        if settings and config.num_labels != settings["num_labels"]:
            config.num_labels = settings["num_labels"]
        stored = (config.architectures or ["AutoModel"])[0]
        name = (
            stored
            if task == "CAUSAL_LM" and "Generation" in stored
            else _TASK_CLASSES.get(task or "", stored)
        )
        cls = getattr(transformers, name, transformers.AutoModel)
        model = cls.from_pretrained(
            options.model,
            config=config,
            dtype=options.dtype or "auto",
            ignore_mismatched_sizes=bool(settings),
        )
    except Exception as error:  # transformers and the hub raise many kinds
        reason = str(error).strip().partition("\n")[0]
        raise FileError(f"cannot load the model {options.model!r}: {reason}") from error
    model.eval().requires_grad_(False)
    if not options.adapter:
        return model, lx.init(model)
    return model, lx.load(
        options.adapter, model, alpha=options.alpha, ignore=options.ignore, **where
    )


def _example_input(model: Any) -> dict[str, Any]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (
            2,
            getattr(config, "num_channels", 3),
            *([size] * 2 if isinstance(size, int) else size),
        )
        return {"pixel_values": torch.randn(shape, generator=generator).to(model.dtype)}
    if model.main_input_name != "input_ids":
        raise UnsupportedError(
            f"cannot make up {model.main_input_name}: call lx.check with your own"
        )
    ids = torch.randint(
        3, min(config.get_text_config().vocab_size, 1000), (1, 8), generator=generator
    )
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})
    return inputs | ({"use_cache": False} if model.can_generate() else {})


def check(options: Namespace) -> tuple[dict[str, Any], str]:
    if options.backend not in (backends := torch.compiler.list_backends(exclude_tags=())):
        raise OptionError(f"unknown backend {options.backend!r}; torch has {', '.join(backends)}")
    model, adapter = _load(options)
    _progress(f"compiling on and off with {options.backend}, which can take minutes")
    report = lx.check(model, adapter, backend=options.backend, **_example_input(model))
    return {"ok": report.ok, **dataclasses.asdict(report)}, str(report)


def _require_free(options: Namespace, out: Path) -> None:
    for given in (options.model, options.adapter):
        if os.path.exists(given) and Path(given).resolve().is_relative_to(out):
            raise FileError(f"{options.out} is or holds the input {given}: choose another folder")
    if out.exists() and not out.is_dir():
        raise FileError(f"{options.out} is a file: choose a folder")
    if (out / CONFIG).exists():
        raise FileError(f"{options.out} holds an adapter, which transformers would apply again")
    if out.exists() and any(out.iterdir()) and not options.force:
        raise FileError(f"{options.out} already exists: pass --force to replace the model in it")


def merge(options: Namespace) -> tuple[dict[str, Any], str]:
    out = Path(options.out).expanduser().resolve()
    _require_free(options, out)
    model, adapter = _load(options)
    _progress(f"merging {len(adapter)} entries")
    merged = lx.merge(model, adapter)
    _progress(f"writing {options.out}")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        try:
            merged.save_pretrained(scratch)
        except Exception as error:  # safetensors has its own error for a full disk
            raise FileError(f"cannot write {options.out}: {error}") from error
        _copy_processor(options, scratch)
        out.mkdir(exist_ok=True)
        written = sorted(path.name for path in Path(scratch).iterdir())
        for name in written:
            os.replace(Path(scratch, name), out / name)
    for stale in out.glob("model*.safetensors*"):  # an old shard would be loaded in place of these
        if stale.name not in written:
            stale.unlink()
    data = {"out": options.out, "entries": len(adapter), "files": written}
    return data, f"merged {len(adapter)} entries into {options.out}"


def _copy_processor(options: Namespace, folder: str) -> None:
    """The adapter's own tokenizer wins: it may have added tokens."""
    transformers = require("transformers", "transformers", "lora-fx merge")
    for source in (options.adapter, options.model):
        files = ("tokenizer_config.json", "preprocessor_config.json")
        is_hub_model = source == options.model and not os.path.isdir(source)
        if is_hub_model or any(Path(source, name).exists() for name in files):
            with contextlib.suppress(OSError, ValueError, ImportError):
                transformers.AutoProcessor.from_pretrained(source).save_pretrained(folder)
                return
    _progress("found no tokenizer or processor to copy")
