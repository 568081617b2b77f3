"""`lora-fx check`, `merge` and `extract`, which load a transformers model."""

import dataclasses
import os
import sys
import tempfile
import warnings
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import _api as lx
from .._errors import FileError, LoraWarning, OptionError, listing, printable, require
from .._files.atomic import CONFIG, copy_access
from .._files.finding import open_source
from .._files.formats import in_peft_spelling
from .._files.load import fitted, given_fields
from .._files.reading import Json
from .._integrations.transformers import checkpoints
from .._layers.quantized import is_quantized_layer
from .._model.tree import walk
from .._value.entries import untied

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _progress(message: str) -> None:
    print(f"lora-fx: {printable(message)}", file=sys.stderr, flush=True)


def load_both(options: Namespace) -> tuple["PreTrainedModel", lx.Adapter, list[str]]:
    """The model, the adapter, and the model's tensors that neither has values for."""
    require("transformers", "transformers", f"lora-fx {options.command}")
    where = {name: getattr(options, name) for name in ("revision", "subfolder", "filename")}
    # Read first: it may fail sooner, and it says which head the model needs.
    source = open_source(options.adapter, **where) if options.adapter else None
    _progress(f"loading {options.model}")
    model, random = checkpoints.load_model(options.model, source, options.dtype)
    if source is None:
        return model, lx.init(model), random
    source = in_peft_spelling(source, dict(walk(model)), None)
    given = given_fields(options.alpha, options.rslora, options.config)
    adapter = fitted(source, model, None, given, options.ignore)
    replaced = {key for key, e in untied(adapter).items() if isinstance(e, lx.Replacement)}
    return model, adapter, [key for key in random if key not in replaced]


def check(options: Namespace) -> tuple[Json, str]:
    """The report as data, and as text."""
    if options.backend not in (backends := torch.compiler.list_backends(exclude_tags=())):
        raise OptionError(f"unknown backend {options.backend!r}; torch has {', '.join(backends)}")
    model, adapter, _ = load_both(options)
    _progress(f"compiling on and off with {options.backend}, which can take minutes")
    report = lx.check(model, adapter, backend=options.backend, **checkpoints.example_input(model))
    return {"ok": report.ok, **dataclasses.asdict(report)}, str(report)


def extract(options: Namespace) -> tuple[Json, str]:
    """What was written and how near it comes, as data and as text."""
    require("transformers", "transformers", "lora-fx extract")
    out = Path(os.path.expanduser(options.out))
    if checkpoints.weights_in(out):
        raise FileError(f"{options.out} holds a model, which would then load with the adapter on")
    if (out / CONFIG).exists() and not options.force:
        raise FileError(f"{options.out} holds an adapter: pass --force to replace it")
    models = []
    for name in (options.base, options.tuned):
        _progress(f"loading {name}")
        model, random = checkpoints.load_model(name, None, None)
        if random:
            raise FileError(listing(f"{name} lacks these, so they would be random", random))
        models.append(model)
    parts = {name: getattr(options, name) for name in ("rank", "full", "bias", "experts")}
    adapter = lx.extract(models[0], models[1], options.targets or "all-linear", **parts)
    lx.save(adapter, out)
    errors = dict(adapter.compression_error)
    data: Json = {"out": options.out, "entries": len(adapter), "compression_error": errors}
    worst = f"the largest relative error is {max(errors.values(), default=0):.3g}"
    return data, printable(f"wrote {len(adapter)} entries to {options.out}; {worst}")


def _require_free(options: Namespace, out: Path) -> None:
    for given in (options.model, options.adapter):
        path = os.path.expanduser(given)
        if os.path.exists(path) and Path(path).resolve().is_relative_to(out):
            raise FileError(f"{options.out} is or holds the input {given}: choose another folder")
    if out.exists() and not out.is_dir():
        raise FileError(f"{options.out} is a file: choose a folder")
    if (out / CONFIG).exists():
        raise FileError(f"{options.out} holds an adapter, which transformers would apply again")
    for name in checkpoints.PICKLED:
        if (out / name).exists():
            raise FileError(
                f"{options.out} holds {name}, which the new weights would hide: "
                "move it, or choose another folder"
            )
    if out.exists() and any(out.iterdir()) and not options.force:
        raise FileError(f"{options.out} already exists: pass --force to replace the model in it")


def merge(options: Namespace) -> tuple[Json, str]:
    """What was written, as data and as text."""
    out = Path(os.path.realpath(os.path.expanduser(options.out)))
    _require_free(options, out)
    old_weights = checkpoints.weights_in(out)
    model, adapter, random = load_both(options)
    if random:
        title = f"neither {options.model} nor the adapter has these, so they would be random"
        raise FileError(listing(title, random, "Give the model that the adapter was trained on."))
    if options.dequantize and not any(map(is_quantized_layer, model.modules())):
        warnings.warn(
            f"{options.model} is not quantized, so --dequantize changes nothing. If the adapter "
            "was trained on a quantized model, save that one and merge into it",
            LoraWarning,
            stacklevel=1,
        )
    _progress(f"merging {len(adapter)} entries")
    merged = lx.merge(model, adapter, dequantize=options.dequantize)
    _progress(f"writing {options.out}")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        try:
            merged.save_pretrained(scratch)
        except Exception as error:  # safetensors has its own error for a full disk
            raise FileError(f"cannot write {options.out}: {error}") from error
        if not checkpoints.copy_processor(options.adapter, options.model, Path(scratch)):
            _progress("found no tokenizer or processor to copy")
        written = _move_into(out, Path(scratch), old_weights)
    data: Json = {"out": options.out, "entries": len(adapter), "files": written}
    return data, printable(f"merged {len(adapter)} entries into {options.out}")


def _move_into(out: Path, scratch: Path, old_weights: list[str]) -> list[str]:
    """Replace the model in `out`. Each new file is as private as the one that it stands for."""
    written = sorted(str(p.relative_to(scratch)) for p in scratch.rglob("*") if p.is_file())
    new_weights = checkpoints.weights_in(scratch)
    for name in written:
        if (out / name).is_file():
            copy_access(out / name, scratch / name)
        elif name in new_weights and old_weights:
            copy_access(out / old_weights[0], scratch / name)
    for name in written:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(scratch / name, out / name)
    for name in set(old_weights) - set(written):  # these could be loaded in place of the new ones
        (out / name).unlink()
    return written
