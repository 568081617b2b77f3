"""A copy of a model that owns its modules, hooks and Parameter objects, and shares storage."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import TypeVar

from torch import nn

from .._layers.quantizer import QUANTIZERS
from .._torch.modules import STANDARD, RunningNorm
from .._torch.tensors import same_class_parameter
from .copies import Copier
from .libraries import LIBRARIES
from .references import References

M = TypeVar("M", bound=nn.Module)
_SCALARS = (int, float, str, type(None))


def owned_copy(model: M, requires_grad: Callable[[nn.Parameter], bool]) -> M:
    """Ties, shared modules and every reference carry over. Running statistics are copied."""
    return copy_with_methods(model, requires_grad)[0]


def copy_with_methods(
    model: M, requires_grad: Callable[[nn.Parameter], bool]
) -> tuple[M, list[MethodType]]:
    """Also the copy's bound methods of modules, as in `self.step = self.fc.forward`."""
    modules = list(model.modules())
    parameters = {id(p): p for m in modules for p in m._parameters.values() if p is not None}
    twins: dict[int, object] = {k: _parameter(p, requires_grad(p)) for k, p in parameters.items()}
    leading = References([model]).leading_to([*map(id, modules), *twins], copyable=True)
    copier, settings = Copier(leading, dict(twins)), dict[int, object]()
    root = copier(model)
    for module in modules:
        state = vars(copier(module))
        for name, value in state.items():
            if isinstance(value, _SCALARS):
                continue
            if name in STANDARD and isinstance(value, (dict, set)):
                state[name] = value.copy()
            elif type(value) in (dict, set, list) and value is vars(module)[name]:
                state[name] = copy.copy(value)
            elif name not in STANDARD and any(each.is_settings(name, value) for each in LIBRARIES):
                state[name] = copy.deepcopy(value, settings)
        if isinstance(module, RunningNorm):
            state["_buffers"].update({k: b.clone() for k, b in module.named_buffers(recurse=False)})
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
