"""PEFT folders written by hand."""

import json

from safetensors.torch import save_file

import lora_fx as lx
from tests.helpers.scalars import chain, one

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def write(folder, tensors=None, **fields):
    """A PEFT folder written by hand. As it stands, it holds P."""
    tensors = {"0.lora_A.weight": one(), "0.lora_B.weight": 2 * one()} | (tensors or {})
    folder.mkdir(exist_ok=True)
    save_file(
        {f"base_model.model.{k}": t for k, t in tensors.items() if t is not None}, folder / WEIGHTS
    )
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["0"]} | fields
    (folder / CONFIG).write_text(json.dumps(config, indent=1, ensure_ascii=False), "utf-8")
    return folder


def output(source, model=None, **options):
    model = chain() if model is None else model
    return lx.functional(model)(lx.load(source, model, **options), one()).item()
