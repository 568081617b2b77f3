"""A module's own tensors: their values, where new ones for it belong, and which are tied."""

from typing import Any

import torch
from torch import Tensor

from .._distributed.gather import whole
from .._layers.quantized import is_quantized
from .._value.entries import Replacement
from .tree import join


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
