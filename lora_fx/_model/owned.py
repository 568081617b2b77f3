"""A copy of a model that owns its modules, hooks and Parameter objects, and shares storage."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from .._layers.quantizer import QUANTIZERS
from .._torch.modules import STANDARD, RunningNorm
from .._torch.tensors import same_class_parameter
from .copies import Copier, shallow
from .libraries import LIBRARIES
from .references import SCALARS, References

M = TypeVar("M", bound=nn.Module)


def owned_copy(model: M, requires_grad: Callable[[nn.Parameter], bool]) -> M:
    """Ties, shared modules and every reference carry over. Running statistics are copied."""
    return copy_with_methods(model, requires_grad)[0]


def copy_with_methods(
    model: M, requires_grad: Callable[[nn.Parameter], bool]
) -> tuple[M, list[MethodType]]:
    """Also the copy's bound methods of modules, as in `self.step = self.fc.forward`."""
    modules = list(model.modules())
    parameters = {id(p): p for m in modules for p in m._parameters.values() if p is not None}
    twins: dict[int, Any] = {k: _parameter(p, requires_grad(p)) for k, p in parameters.items()}
    copies: dict[int, Any] = twins | {id(module): shallow(module) for module in modules}
    others = []  # the attributes that need more than a look-up, which are few
    for module in modules:
        state = vars(copies[id(module)])
        for name, value in state.items():
            if name in ("_modules", "_parameters"):
                state[name] = type(value)({key: copies.get(id(x)) for key, x in value.items()})
            elif type(value) in SCALARS:
                continue
            elif name in STANDARD and not value:
                state[name] = type(value)()
            else:
                others.append((state, name, value))
    references = References([value for _, _, value in others], ends=lambda x: id(x) in copies)
    copier = Copier(references.leading_to(copies, copyable=True), copies)
    settings: dict[int, Any] = {}  # so that modules that shared a config share its copy
    for state, name, value in others:
        if (twin := copier(value)) is not value:
            state[name] = twin
        elif name in STANDARD or type(value) in (dict, set, list):
            state[name] = copy.copy(value)
        elif any(library.is_settings(name, value) for library in LIBRARIES):
            state[name] = copy.deepcopy(value, settings)
    for norm in [copies[id(module)] for module in modules if isinstance(module, RunningNorm)]:
        norm._buffers.update({k: b.clone() for k, b in norm.named_buffers(recurse=False)})
    root: M = copies[id(model)]
    for twin in filter(vars, twins.values()):  # a quantized parameter may point back at its layer
        vars(twin).update({name: copier.follow(value) for name, value in vars(twin).items()})
    for library in LIBRARIES:
        library.after_copy(root)
    methods = [value for value in copier.copies.values() if type(value) is MethodType]
    return root, [method for method in methods if isinstance(method.__self__, nn.Module)]


def _parameter(parameter: nn.Parameter, requires_grad: bool) -> nn.Parameter:
    if type(parameter) is nn.Parameter or not issubclass(type(parameter), nn.Parameter):
        return nn.Parameter(parameter.detach(), requires_grad)
    twin = same_class_parameter(parameter, requires_grad)
    for name, value in vars(parameter).items():
        is_mutable = any(name in quantizer.mutable_attributes for quantizer in QUANTIZERS)
        vars(twin)[name] = copy.copy(value) if is_mutable else value
    return twin
