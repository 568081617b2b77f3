"""Every private torch API that lora_fx uses. tests/test_torch_internals.py pins each one.

The one exception is the layout of `nn.Module` itself (`_modules`, `_parameters`, `_buffers`),
which `_apply` reads directly and the same tests pin.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch import nn
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as RunningNorm

__all__ = ["BatchNorm", "RunningNorm"]

# The child under which each of torch's wrappers keeps the module it wraps.
COMPILED = "_orig_mod"
FSDP1 = "_fsdp_wrapped_module"
WRAPPED = (COMPILED, FSDP1, "_checkpoint_wrapped_module")
WRAPPERS = dict(
    zip(("OptimizedModule", "FullyShardedDataParallel", "ActivationWrapper"), WRAPPED, strict=True),
    DistributedDataParallel="module",
)
# Where `module.compile()` keeps its compiled call.
COMPILED_CALL = "_compiled_call_impl"
# What a compiled function calls when Dynamo meets it inside another.
COMPILED_ORIGINALS = ("_torchdynamo_orig_callable", "_torchdynamo_inline", "__wrapped__")
_frames: Any = torch._C._dynamo.eval_frame
_RESHARD_HOOK = "_post_backward_hook_state"
_HOOK_TABLES = tuple(name for name in vars(nn.Module()) if "ward_" in name)

F = TypeVar("F", bound=Callable[..., Any])


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
    )


def call_with_hooks(
    stand_in: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `stand_in` with the hooks of `module` around it."""
    for name in _HOOK_TABLES:  # set outright: Dynamo takes a new module's tables to be empty
        object.__setattr__(stand_in, name, getattr(module, name))
    call: Callable[..., Any] = nn.Module._call_impl
    return call(stand_in, *args, **kwargs)


def never_a_graph(*, callees: bool) -> Callable[[F], F]:
    """Dynamo may inline the function, but starts no graph in it or, if told, its callees."""

    def mark(fn: F) -> F:
        action = _frames._FrameAction
        below = action.SKIP if callees else action.DEFAULT
        _frames.set_code_exec_strategy(fn.__code__, _frames._FrameExecStrategy(action.SKIP, below))
        return fn

    return mark


@never_a_graph(callees=True)
def fsdp_marks(model: nn.Module) -> list[tuple[Any, bool, bool]]:
    """What each FSDP unit has noted for backward so far. Pass it to `keep_fsdp_marks` later."""
    dist = torch.distributed
    if not (torch.is_grad_enabled() and dist.is_available() and dist.is_initialized()):
        return []
    handles: list[Any] = [m._handle for m in model.modules() if FSDP1 in m._modules and m._handle]
    return [
        (h, h._needs_pre_backward_unshard, hasattr(h.flat_param, _RESHARD_HOOK)) for h in handles
    ]


@never_a_graph(callees=True)
def keep_fsdp_marks(marks: list[tuple[Any, bool, bool]]) -> None:
    """Undo what a call that needs no gradient from a frozen FSDP unit did to the unit.

    FSDP takes a step's last call to decide whether to gather in backward, and its first to decide
    when to free. So off after on would read freed memory, and off before on would free nothing.
    """
    for handle, needed, hooked in marks:
        if not handle._needs_pre_backward_unshard and not handle.flat_param.requires_grad:
            handle._needs_pre_backward_unshard = needed
            if not hooked and hasattr(handle.flat_param, _RESHARD_HOOK):
                delattr(handle.flat_param, _RESHARD_HOOK)


def sharding_options(unit: Any) -> dict[str, Any]:
    """The arguments that `fully_shard` was given for an FSDP2 unit."""
    state = unit._get_fsdp_state()
    group, options = state._fsdp_param_group, {"mp_policy": state._mp_policy}
    if group is not None:
        options |= {"mesh": group.mesh_info.mesh, "offload_policy": group.offload_policy}
        if not state._auto_reshard_after_forward:
            options["reshard_after_forward"] = group.post_forward_mesh_info is not None
    return options


def forget_sharding(copy: Any) -> None:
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


def _is_fsdp_hook(hook: Any) -> bool:
    return "distributed.fsdp" in str(getattr(getattr(hook, "hook", hook), "__module__", ""))
