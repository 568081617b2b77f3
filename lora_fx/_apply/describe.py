"""What a model says about an adapter's entries: their origin, device and tied partners."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.quantized import is_quantized
from .._layers.rules import rule_of
from .._value.entries import Entry, Replacement, untied
from .._value.gather import whole
from .._value.origin import Origin, Site
from .tree import is_a, join, owner, unwrap, walk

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


def placement(module: Any) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of new factors for a module. They get real values on a meta base."""
    weight = next(module.parameters(), None)
    hook = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    device = torch.device("cpu") if weight is None or weight.is_meta else weight.device
    wide = weight is not None and weight.dtype == torch.float64
    return device if hook is None else torch.device(hook), torch.float64 if wide else torch.float32


def values_of(module: Any, name: str) -> Tensor | None:
    """All of a tensor's values, though it be sharded or offloaded. None if it has none yet."""
    tensor = getattr(module, name)
    if not tensor.is_meta:
        return tensor if is_quantized(tensor) else whole(tensor.detach())
    offloaded = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
    return None if offloaded is None else offloaded[name].to(placement(module)[0])


def tied_to(modules: dict[str, Any], path: str, name: str) -> list[str]:
    """The tensor paths, on other modules, of the parameter `name` of the module at `path`."""
    module = modules[path]
    found: dict[tuple[int, str], str] = {}
    parameter = module._parameters.get(name)
    for other_path, other in modules.items():
        for other_name, candidate in other._parameters.items():
            if candidate is parameter and parameter is not None and other is not module:
                found.setdefault((id(other), other_name), join(other_path, other_name))
    return list(found.values())


def replacement(module: Any, name: str, value: Tensor, trained: bool) -> Replacement:
    """An entry that holds its own copy of `value`: in fp32 if trained, else as the module's."""
    device, dtype = placement(module)
    if not trained:  # a float count keeps the adapter usable with torch.func.grad
        dtype = torch.float32 if name == "num_batches_tracked" else getattr(module, name).dtype
    value = value.detach().to(device, dtype, copy=True).contiguous()
    return Replacement(value.requires_grad_(trained), trained)
