"""A live `PeftModel` as a source."""

import importlib
from typing import Any

from torch import nn

from .._errors import FileError
from .._model.owned import owned_copy
from .._model.tree import is_a, walk
from .config import PEFT_VERSION, type_problem
from .source import Source


def from_peft(wrapped: Any, model: nn.Module | None, name: str | None) -> tuple[Source, nn.Module]:
    """The adapter of a `PeftModel`, and the plain model to fit it to."""
    peft = importlib.import_module("peft")
    names = [name] if name else wrapped.active_adapters
    if len(names) != 1 or names[0] not in wrapped.peft_config:
        raise FileError(
            f"pass subfolder= one of the PeftModel's adapters: {[*wrapped.peft_config]}"
        )
    (name,), base = names, wrapped.get_base_model()
    config = {k: _plain(v) for k, v in wrapped.peft_config[name].to_dict().items()}
    if problem := type_problem(config):
        raise FileError(f"the PeftModel {problem}")
    config["peft_version"] = getattr(peft, "__version__", PEFT_VERSION)
    layers = {p: m for p, m in walk(base) if name in getattr(m, "lora_dropout", ())}
    if model is None or any(is_a(module, "peft", "BaseTunerLayer") for module in model.modules()):
        if any(layer.merged for layer in layers.values()):
            raise FileError("the PeftModel is merged: call its unmerge_adapter() first")
        model, config["init_lora_weights"] = _unloaded(base), True  # PiSSA has changed this base
    is_text = getattr(base, "main_input_name", None) == "input_ids"
    tensors = peft.get_peft_model_state_dict(
        wrapped, adapter_name=name, save_embedding_layers=is_text
    )
    scales = {path: layer.scaling[name] for path, layer in layers.items()}  # set_scale edits these
    return Source("the PeftModel", dict(tensors), config, scales=scales), model


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, (set, tuple)) else getattr(value, "value", value)


def _unloaded(base: nn.Module) -> nn.Module:
    """A copy of the model without PEFT's layers."""
    model: nn.Module = owned_copy(base, lambda _: False)
    pending: list[Any] = [model]
    while pending:
        children = pending.pop()._modules
        for name, child in children.items():
            while is_a(child, "peft", "BaseTunerLayer") or is_a(
                child, "peft", "AuxiliaryTrainingWrapper"
            ):
                child = (
                    child.base_layer
                    if is_a(child, "peft", "BaseTunerLayer")
                    else child.original_module
                )
            children[name] = child
            pending += [] if child is None else [child]
    return model
