"""`lora-fx convert`: any file that `lx.load` reads, in PEFT's format or diffusers'."""

import os
import tempfile
from argparse import Namespace
from pathlib import Path

import torch

from .. import _api as lx
from .._errors import FileError, printable, require
from .._files.atomic import CONFIG, WEIGHTS
from .._files.reading import Json
from .._files.uniform import with_one_rank_and_scale
from .._integrations.diffusers import saving
from .._integrations.diffusers.components import load_pipeline
from ._models import load_both

_OPTIONS = ("revision", "subfolder", "filename", "alpha", "rslora", "ignore", "config")


def convert(options: Namespace) -> tuple[Json, str]:
    """What was written, as data and as text."""
    out = Path(os.path.realpath(os.path.expanduser(options.out)))
    names = [saving.WEIGHTS] if options.to == "diffusers" else [CONFIG, WEIGHTS]
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileError(f"{options.out} already exists: choose a new or empty folder")
    adapter = _adapter(options).detach()
    entries = with_one_rank_and_scale(adapter) if options.uniform else dict(adapter)
    if options.to == "diffusers":  # scales are folded in before the rounding
        entries = saving.unscaled(entries)
    adapter = lx.Adapter(entries, origin=adapter.origin).to(getattr(torch, options.to_dtype))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        lx.save(adapter, scratch)
        if not Path(scratch, names[0]).exists():
            raise FileError(
                "diffusers' format holds only LoRA on linear layers and convolutions, in the "
                "components that a pipeline loads: convert this adapter --to peft"
            )
        out.mkdir(exist_ok=True)
        for name in names:
            os.replace(Path(scratch, name), out / name)
    data: Json = {"out": options.out, "entries": len(adapter), "files": names}
    return data, printable(f"wrote {len(adapter)} entries to {options.out}")


def _adapter(options: Namespace) -> lx.Adapter:
    require("transformers", "transformers", "lora-fx convert")
    if (pipeline := load_pipeline(options.model)) is None:
        if options.component or options.to == "diffusers":
            raise FileError(f"expected a diffusers pipeline, and {options.model} is none")
        return load_both(options)[1]
    given = {name: getattr(options, name) for name in (*_OPTIONS, "component")}
    # PEFT knows no pipelines, so for it a component's paths start inside that component.
    is_one = options.to == "peft" and options.component in pipeline.components
    return lx.load(
        options.adapter, pipeline.components[options.component] if is_one else pipeline, **given
    )
