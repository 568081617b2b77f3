"""A bound diffusers model: its own LoRA switches, its memory savers, and `save_pretrained`."""

import functools
from typing import Any

import torch
from torch import nn

from ..._bind.merge import merge
from ..._call.conventions import Method
from ..._model.pipelines import as_module
from ..mixins import refusing
from .memory import without_slots

# diffusers' methods that act on PEFT's layers, of which a bound model has none, by the way out.
_WAYS_OUT = {
    "pass enabled=False to the call": ("disable_lora", "disable_adapters"),
    'pass {"scale": s} in the attention kwargs, or bind the result of lx.scale or lx.combine': (
        "set_adapters",
        "set_adapter",
    ),
    "use the original, which lx.bind left as it was": (
        "unload_lora_weights",
        "unload_lora",
        "delete_adapters",
        "unfuse_lora",
    ),
    "call lx.merge(bound)": ("fuse_lora",),
    "lx.load the file, and bind it or its lx.combine with this adapter to the original": (
        "load_lora_weights",
        "load_lora_adapter",
        "add_adapter",
    ),
    "bind adapters from lx.align, or selections from one bank, which share a graph": (
        "enable_lora_hotswap",
    ),
    "call lx.save(bound, folder)": ("save_lora_adapter",),
    "read or move bound.adapter": ("get_active_adapters", "get_list_adapters", "set_lora_device"),
}


def refusals(cls: type) -> dict[str, Method]:
    """In place of each of those methods that the class has, one that raises."""
    return {
        name: refusing(
            f"{name}() is for the adapters that diffusers loads, and would not reach the one "
            f"that lx.bind gave this {cls.__name__}: {way_out}"
        )
        for way_out, names in _WAYS_OUT.items()
        for name in names
        if hasattr(cls, name)
    }


def model_mixin(cls: Any) -> type:
    save, offload = cls.save_pretrained, cls.enable_group_offload

    @functools.wraps(save)  # a pipeline reads the signature to see which options to pass
    def save_pretrained(self: nn.Module, *args: object, **kwargs: object) -> None:
        # `from_pretrained` builds a plain model, so only merged weights bring the adapter back.
        save(as_module(merge(self)), *args, **kwargs)

    @functools.wraps(offload)
    def enable_group_offload(
        self: nn.Module, onload_device: torch.device | str, *args: object, **kwargs: object
    ) -> None:
        with without_slots([self]) as slots:
            offload(self, onload_device, *args, **kwargs)
        for own in slots:
            own.to(onload_device)

    members = {"save_pretrained": save_pretrained, "enable_group_offload": enable_group_offload}
    return type("BoundDiffusersModel", (), refusals(cls) | members)
