"""A module's own tensors: their values, where new ones for it belong, and which are tied."""

from collections.abc import Mapping
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from .._distributed.gather import whole
from .._errors import UnsupportedError
from .._layers.quantized import is_quantized
from .._libraries import first
from .._value.entries import Entry, Replacement, map_tensors
from .placements import PLACEMENTS
from .tree import Modules, join, prefixes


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


def where_they_run(modules: Modules, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """New entries, each on the device that its layer is brought to with a module around it.

    They are made beside the weights that they start from, which between calls are elsewhere.
    """
    found = {p: first(each.onloaded_to(m) for each in PLACEMENTS) for p, m in modules.items()}
    devices = {path: device for path, device in found.items() if device is not None}
    placed = dict(entries)
    for key, entry in entries.items() if devices else ():
        if around := [path for path in prefixes(key) if path in devices]:
            placed[key] = map_tensors(partial(_leaf_on, devices[around[-1]]), entry)
    return placed


def _leaf_on(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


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


def replacement(
    module: nn.Module, name: str, value: Tensor, trained: bool, copy: bool = True
) -> Replacement:
    """An entry that holds `value`: in fp32 if it is trained, and else in the module's dtype."""
    device, dtype = placement(module)
    if not trained:  # a float count keeps the adapter usable with torch.func.grad
        dtype = torch.float32 if name == "num_batches_tracked" else getattr(module, name).dtype
    value = value.detach().to(device, dtype, copy=copy).contiguous()
    return Replacement(value.requires_grad_(trained), trained)
