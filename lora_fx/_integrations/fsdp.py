"""What `save` and `merge` need to know about FSDP and FSDP2."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._bind.bound import Bound
from .._model.tree import SLOTS, is_a, join, locate
from .._torch.modules import FSDP1, forget_sharding, sharding_options
from .._value.adapter import Adapter


def fsdp1_adapter(module: nn.Module, bound: Bound) -> Adapter | None:
    """The adapter of a bound model under FSDP, gathered one unit at a time. None without FSDP."""
    units = [m for m in module.modules() if FSDP1 in m._modules]
    if not units:
        return None
    from torch.distributed.fsdp import FullyShardedDataParallel

    slots = {id(m): m for m in bound.modules() if hasattr(m, "fields") and FSDP1 not in m._modules}
    found: dict[int, dict[str, Tensor]] = {}
    owned = {
        id(unit): [m for m in _members(unit._modules[FSDP1]) if id(m) in slots] for unit in units
    }
    for unit in units:
        if owned[id(unit)]:
            with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
                for m in owned[id(unit)]:
                    found[id(m)] = {name: getattr(m, name).detach().clone() for name in m.fields}
    state = {
        join(path, SLOTS, name): tensor
        for path in bound._lora_fx_below
        for name, tensor in found.get(id(locate(bound, join(path, SLOTS))), {}).items()
    }
    adapter: Adapter = bound._lora_fx_adapter_from(state)
    return adapter


def _members(module: Any) -> list[Any]:
    """The modules of one FSDP unit: those below it, down to the next units."""
    if FSDP1 in module._modules:
        return []
    return [module, *(m for child in module.children() for m in _members(child))]


def unsharded_skeleton(twin: nn.Module) -> None:
    """Strip what `fully_shard` did to a model from an owned copy of it."""
    for module in twin.modules():
        forget_sharding(module)


def shard_as(model: nn.Module, twin: nn.Module) -> None:
    """Make `twin`, whose parameters are DTensors already, an FSDP2 model with the same units."""
    from torch.distributed.fsdp import fully_shard

    values: Mapping[str, Any] = dict(twin.named_parameters(remove_duplicate=False))
    blanks: dict[int, nn.Parameter] = {}
    for name, value in values.items():
        if hasattr(value, "device_mesh"):  # fully_shard takes a DTensor for tensor parallelism
            blank = nn.Parameter(
                torch.empty(value.shape, dtype=value.dtype, device="meta"), value.requires_grad
            )
            assign(twin, name, blanks.setdefault(id(value), blank))
    mesh = next(value.device_mesh for value in values.values() if hasattr(value, "device_mesh"))
    for name, unit in reversed(list(model.named_modules())):
        if is_a(unit, "torch", "FSDPModule"):
            fully_shard(twin.get_submodule(name), **{"mesh": mesh} | sharding_options(unit))
    for name, value in values.items():
        assign(twin, name, value)  # FSDP2 takes these up at its first forward


def assign(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    path, _, last = name.rpartition(".")
    model.get_submodule(path)._parameters[last] = parameter
