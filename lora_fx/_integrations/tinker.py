"""Tinker's adapter files, which are PEFT's with a few names of their own."""

from dataclasses import replace

from .._files.formats import FileFormat
from .._files.source import Source, respell
from .._model.tree import Modules


class Tinker(FileFormat):
    def respelled(
        self, source: Source, modules: Modules | None, component: str | None
    ) -> Source | None:
        steps = []
        if modules and "lm_head" in modules and "model.unembed_tokens" not in modules:
            steps.append((r"\bmodel\.unembed_tokens\.", "lm_head."))
        if modules and getattr(getattr(modules[""], "config", None), "model_type", "") == "gpt_oss":
            steps.append((r"\.attn\.", ".self_attn."))
        tensors = {
            respell(key, steps): tensor
            for key, tensor in source.tensors.items()
            if tensor.numel() or ".experts.w3." not in key  # empty where experts have no gate
        }
        return None if tensors.keys() == source.tensors.keys() else replace(source, tensors=tensors)
