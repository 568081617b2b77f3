"""torch's distributed wrappers: FullyShardedDataParallel (FSDP), `fully_shard` (FSDP2) and DDP.

This file uses their private state. tests/distributed/ pins it, on real processes.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from .._bind.bound import Bound
from .._bind.slots import Slots
from .._errors import UnsupportedError
from .._libraries import require_names
from .._model.placements import Placement
from .._model.splits import find_splits
from .._model.tree import SLOTS, assign, is_subclass, join, locate
from .._torch.constant import class_constant
from .._torch.modules import FSDP1

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

_WRAPPERS = ("FullyShardedDataParallel", "DistributedDataParallel")
_RESHARD_HOOK = "_post_backward_hook_state"


class Fsdp(Placement):
    def is_sharded(self, module: nn.Module) -> bool:
        return FSDP1 in module._modules or _is_fsdp2(module)

    def gathering_meshes(self, module: nn.Module) -> "list[DeviceMesh]":
        """With a number for `reshard_after_forward`, forward leaves them on a second mesh."""
        groups = _parameter_groups(module) if _is_fsdp2(module) else []
        infos = [info for g in groups for info in (g.mesh_info, g.post_forward_mesh_info)]
        return [info.mesh for info in infos if info is not None]

    def is_manager(self, cls: type) -> bool:
        return cls.__module__.startswith("torch.distributed.") and not issubclass(cls, nn.Module)

    def settle(self, model: nn.Module) -> None:
        """A forward leaves FSDP2's root gathered, with other Parameter objects in place."""
        for module in filter(_is_fsdp2, model.modules()):
            cast("FSDPModule", module).reshard()

    def gathered_slots(self, wrapper: nn.Module, bound: nn.Module) -> dict[str, Tensor] | None:
        """Gathers one FSDP unit at a time."""
        units = _fsdp1_units(wrapper)
        if not units:
            return None
        found: dict[nn.Module | None, dict[str, Tensor]] = {}
        for unit in units:
            if own := [m for m in _members(unit.module) if isinstance(m, Slots)]:
                with type(unit).summon_full_params(unit, recurse=False, writeback=False):
                    for slots in own:
                        found[slots] = {n: getattr(slots, n).detach().clone() for n in slots.fields}
        return {
            join(path, SLOTS, name): tensor
            for path in cast(Bound, bound)._lora_fx_below
            for name, tensor in found.get(locate(bound, join(path, SLOTS)), {}).items()
        }

    def while_merging(
        self, model: nn.Module, merged: nn.Module, changed: list[Tensor]
    ) -> AbstractContextManager[None]:
        if _fsdp1_units(model):
            raise UnsupportedError(
                "merge into the plain model, before FSDP wraps it (FSDP2 is fine)"
            )
        is_sharded = any(map(_is_fsdp2, model.modules()))
        return _sharded_again(model, merged) if is_sharded else nullcontext()

    def is_stateful_wrapper(self, cls: type) -> bool:
        return any(is_subclass(cls, "torch", name) for name in _WRAPPERS)

    def before_call(self, model: nn.Module) -> Callable[[], None] | None:
        dist = torch.distributed
        if not (dist.is_available() and dist.is_initialized()):
            return None
        if not (units := _fsdp1_units(model)):
            return None
        for unit in units:  # FSDP sets itself up around the first object called: never a twin
            unit.check_is_root()
        _refuse_split_ties(model, units)
        return _keep_marks(units) if torch.is_grad_enabled() else None


def _fsdp1_units(model: nn.Module) -> "list[FullyShardedDataParallel]":
    return [cast("FullyShardedDataParallel", m) for m in model.modules() if FSDP1 in m._modules]


def _is_fsdp2(module: nn.Module) -> bool:
    return _is_fsdp2_class(type(module))


@class_constant
def _is_fsdp2_class(cls: type) -> bool:
    return any(parent.__name__ == "FSDPModule" for parent in cls.__mro__)


def _parameter_groups(unit: Any) -> list[Any]:
    require_names("torch", "a model under FSDP2", unit, "_get_fsdp_state")
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    require_names("torch", "a model under FSDP2", state, "_fsdp_param_group")  # an older torch
    return list(filter(None, [state._fsdp_param_group]))


# Calling.


def _refuse_split_ties(model: nn.Module, units: "list[FullyShardedDataParallel]") -> None:
    """Each FSDP unit flattens a copy of its own, so the two would train apart."""
    binding = vars(model).get("_lora_fx_binding")
    if binding is None or not binding.tied or model._lora_fx_path:
        return
    unit_of = {id(member): id(unit) for unit in units for member in _members(unit.module)}

    def unit_holding(key: str) -> int | None:
        path = key if locate(model, key) is not None else key.rpartition(".")[0]
        return unit_of.get(id(locate(model, join(path, SLOTS))))

    for key, tied in binding.tied.items():
        if unit_holding(key) != unit_holding(tied.source):
            raise UnsupportedError(
                f"{key!r} shares the adapter's tensors with {tied.source!r}, but FSDP has put them "
                "in two units. Use FSDP2, or use_orig_params=True and a policy without lx.Slots"
            )


def _keep_marks(units: "list[FullyShardedDataParallel]") -> Callable[[], None] | None:
    """Undo what a call that needs no gradient from a frozen FSDP unit does to the unit.

    FSDP takes a step's last call to decide whether to gather in backward, and its first to decide
    when to free. So off after on would read freed memory, and off before on would free nothing.
    """
    marks = [
        (handle, handle._needs_pre_backward_unshard, hasattr(handle.flat_param, _RESHARD_HOOK))
        for unit in units
        if (handle := unit._handle)
    ]

    def restore() -> None:
        for handle, needed, hooked in marks:
            if not handle._needs_pre_backward_unshard and not handle.flat_param.requires_grad:
                handle._needs_pre_backward_unshard = needed
                if not hooked and hasattr(handle.flat_param, _RESHARD_HOOK):
                    delattr(handle.flat_param, _RESHARD_HOOK)

    return restore if marks else None


def _members(module: nn.Module) -> list[nn.Module]:
    """The modules of one FSDP unit: those below it, down to the next units."""
    if FSDP1 in module._modules:
        return []
    return [module, *(m for child in module.children() for m in _members(child))]


# Merging.


@contextmanager
def _sharded_again(model: nn.Module, merged: nn.Module) -> Iterator[None]:
    """Strip FSDP2 from the copy, whose parameters stay DTensors, then give it the same units."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, distribute_tensor

    for module in merged.modules():
        _forget_sharding(module)
    yield
    values = dict(merged.named_parameters(remove_duplicate=False))
    spread = {name: value for name, value in values.items() if isinstance(value, DTensor)}
    blanks: dict[int, nn.Parameter] = {}
    splits = find_splits(model)
    for name, value in spread.items():  # fully_shard takes a DTensor for tensor parallelism
        blank = torch.empty(value.shape, dtype=value.dtype, device="meta")
        if (split := splits.get(name.rpartition(".")[0])) is not None:
            blank = distribute_tensor(blank, split.mesh, value.placements[-1:], src_data_rank=None)
        assign(merged, name, blanks.setdefault(id(value), nn.Parameter(blank, value.requires_grad)))
    mesh = next(iter(spread.values())).device_mesh
    for name, unit in reversed(list(model.named_modules())):
        if _is_fsdp2(unit):
            options: dict[str, Any] = {"mesh": mesh} | _options(unit)
            fully_shard(merged.get_submodule(name), **options)
    for name, parameter in values.items():
        assign(merged, name, parameter)  # FSDP2 takes these up at its first forward


def _options(unit: Any) -> dict[str, Any]:
    """The arguments that `fully_shard` was given for a unit."""
    require_names("torch", "merging under FSDP2", unit, "_get_fsdp_state")
    state = unit._get_fsdp_state()
    names = "_fsdp_param_group _mp_policy _auto_reshard_after_forward"
    require_names("torch", "merging under FSDP2", state, names)
    group, options = state._fsdp_param_group, {"mp_policy": state._mp_policy}
    if group is not None:
        options |= {"mesh": group.mesh_info.mesh, "offload_policy": group.offload_policy}
        if not state._auto_reshard_after_forward:
            options["reshard_after_forward"] = group.post_forward_mesh_info is not None
    return options


def _forget_sharding(copy: nn.Module) -> None:
    """Remove FSDP2's class, hooks and marks from a copy of one module of a sharded model."""
    state = vars(copy)
    for name in [name for name in state if "fsdp" in name or name.startswith("__composable_api")]:
        del state[name]
    for name, table in state.items():
        if name.endswith("_hooks") and isinstance(table, dict):
            for key in [key for key, hook in table.items() if _is_fsdp_hook(hook)]:
                del table[key]
    classes = [cls.__name__ for cls in type(copy).__mro__]
    if "FSDPModule" in classes:
        copy.__class__ = type(copy).__mro__[classes.index("FSDPModule") + 1]


def _is_fsdp_hook(hook: object) -> bool:
    return "distributed.fsdp" in str(getattr(getattr(hook, "hook", hook), "__module__", ""))
