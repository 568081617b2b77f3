"""A module's own tensors: their values, where new ones for it belong, and which are tied."""

from itertools import chain

import torch
from torch import Tensor, nn

from .._distributed.gather import whole
from .._errors import UnsupportedError
from .._layers.quantized import is_quantized
from .._libraries import first
from .._value.entries import Replacement
from .placements import PLACEMENTS
from .tree import Modules, join


def settle(model: nn.Module) -> None:
    """Put back whatever a call has left gathered, so that the parameters can be read."""
    for each in PLACEMENTS if isinstance(model, nn.Module) else ():
        each.settle(model)


def _require_readable(module: nn.Module) -> None:
    for each in PLACEMENTS:
        each.require_readable(module)


def placement(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of new factors for a module. They get real values on a meta base."""
    _require_readable(module)
    weight = next(chain(module.parameters(), module.buffers()), None)  # a packed one is a buffer
    device = torch.device("cpu") if weight is None or weight.is_meta else weight.device
    wide = weight is not None and weight.dtype == torch.float64
    device = first(each.execution_device(module) for each in PLACEMENTS) or device
    return device, torch.float64 if wide else torch.float32


def values_of(module: nn.Module, name: str) -> Tensor | None:
    """All of a tensor's values, though it be sharded or offloaded. None if it has none yet."""
    _require_readable(module)
    tensor = getattr(module, name, None)
    if not isinstance(tensor, Tensor):
        raise UnsupportedError(
            f"a {type(module).__name__} has no tensor {name!r} to start from: give it plain "
            "factors, without DoRA"
        )
    if not tensor.is_meta:
        return tensor if is_quantized(tensor) else whole(tensor.detach())
    offloaded = first(each.offloaded(module, name) for each in PLACEMENTS)
    return None if offloaded is None else offloaded.to(placement(module)[0])


def tied_to(modules: Modules, path: str, name: str) -> list[str]:
    """The tensor paths, on other modules, of the parameter `name` of the module at `path`."""
    module = modules[path]
    found: dict[tuple[int, str], str] = {}
    parameter = module._parameters.get(name)
    for other_path, other in modules.items():
        for other_name, candidate in other._parameters.items():
            if candidate is parameter and parameter is not None and other is not module:
                found.setdefault((id(other), other_name), join(other_path, other_name))
    return list(found.values())


def replacement(module: nn.Module, name: str, value: Tensor, trained: bool) -> Replacement:
    """An entry that holds its own copy of `value`: in fp32 if trained, else as the module's."""
    device, dtype = placement(module)
    if not trained:  # a float count keeps the adapter usable with torch.func.grad
        dtype = torch.float32 if name == "num_batches_tracked" else getattr(module, name).dtype
    value = value.detach().to(device, dtype, copy=True).contiguous()
    return Replacement(value.requires_grad_(trained), trained)
