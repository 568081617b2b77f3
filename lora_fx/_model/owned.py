"""A copy of a model that owns its modules, hooks and Parameter objects, and shares storage."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from .._torch.modules import RunningNorm
from .._torch.tensors import same_class_parameter
from .references import STANDARD, Rebinder, shallow

_CONFIGS = ("config", "generation_config")


def owned_copy(model: nn.Module, requires_grad: Callable[[nn.Parameter], bool]) -> Any:
    """Ties, shared modules and compiled calls carry over. Running statistics are copied."""
    copies = {id(module): shallow(module) for module in model.modules()}
    parameters = {id(p): _parameter(p, requires_grad(p), copies) for p in model.parameters()}
    rebinder, configs = Rebinder(copies, deep=True), dict[int, Any]()
    for twin in copies.values():
        state = vars(twin)
        state.update(rebinder.attributes(twin))
        for name, value in state.items():
            if name in _CONFIGS and hasattr(value, "to_json_string"):  # Trainer edits these
                state[name] = copy.deepcopy(value, configs)
            elif isinstance(value, (dict, set, list)) and (
                name in STANDARD or type(value) in (dict, set, list)
            ):
                state[name] = copy.copy(value)
        for name in STANDARD:
            if name.endswith("_hooks"):
                state[name].update({key: rebinder(hook) for key, hook in state[name].items()})
        state["_modules"].update({k: copies.get(id(m)) for k, m in twin._modules.items()})
        state["_parameters"].update({k: parameters.get(id(p)) for k, p in twin._parameters.items()})
        if isinstance(twin, RunningNorm):
            state["_buffers"].update({k: b.clone() for k, b in twin.named_buffers(recurse=False)})
    return copies[id(model)]


def _parameter(parameter: Any, requires_grad: bool, copies: dict[int, Any]) -> Any:
    if type(parameter) is nn.Parameter or not issubclass(type(parameter), nn.Parameter):
        return nn.Parameter(parameter.detach(), requires_grad)
    twin = same_class_parameter(parameter, requires_grad)  # bitsandbytes
    for name, value in vars(parameter).items():
        vars(twin)[name] = (
            copy.copy(value) if name == "quant_state" else copies.get(id(value), value)
        )
    return twin
