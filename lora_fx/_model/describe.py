"""What a file needs to know of a model, and an adapter's tensors do not say."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from .._layers.rules import rule_of
from .._value.entries import Entry, Replacement, untied
from .._value.origin import Origin, Site
from .tree import is_a, owner, unwrap, walk

HEADS = ("pre_classifier", "classifier", "score", "qa_outputs")
_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}


def describe(model: nn.Module, entries: Mapping[str, Entry], full: Iterable[str] = ()) -> Origin:
    modules, sites = dict(walk(model)), {}
    for key, entry in untied(entries).items():
        path, name = owner(modules, key)
        module, rule = modules[path], rule_of(modules[path])
        if isinstance(entry, Replacement):
            sites[key] = Site("tensor")
        elif name or rule is None:
            names = list(module._parameters)
            sites[key] = Site("parameter", order=names.index(name) if name in names else 0)
        elif path and isinstance(modules[path.rpartition(".")[0]], nn.MultiheadAttention):
            sites[key] = Site("attention_out")
        else:
            sites[key] = Site(rule.name, tuple(getattr(module, "kernel_size", ())))
    lookalikes = [p for p in modules if p not in sites and any(s in sites for s in _suffixes(p))]
    root = unwrap(model)
    known = is_a(root, "transformers", "PreTrainedModel")
    base = (root.name_or_path or None) if known else None
    heads = tuple(name for name in HEADS if name in root._modules)
    return Origin(
        base, _task(root) if known else None, sites, tuple(full), tuple(lookalikes), heads
    )


def _suffixes(path: str) -> list[str]:
    names = path.split(".")
    return [".".join(names[i:]) for i in range(1, len(names))]


def _task(model: Any) -> str | None:
    name = type(model).__name__
    if name.endswith("ForConditionalGeneration") and model.main_input_name == "input_ids":
        return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else None
    return next((task for ending, task in _TASKS.items() if name.endswith(ending)), None)
