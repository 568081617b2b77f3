"""Private parts of `nn.Module` and of the wrappers that torch puts round one.

The tables `_modules`, `_parameters` and `_buffers` are read directly wherever they are needed.
"""

from collections.abc import Callable, Mapping
from types import MethodType

import torch
from torch import nn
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
# The attributes that every module has: its tables of tensors, children and hooks, and a few flags.
STANDARD = frozenset(vars(nn.Module()))
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The hooks that `register_module_forward_hook` and its kin give to every module.
GLOBAL_HOOKS = [
    hooks
    for name, hooks in vars(nn.modules.module).items()
    if name.startswith("_global_") and name.endswith("_hooks")
]


def has_class_of_its_own(cls: type) -> bool:
    """Whether torch made this class for one module: a parametrized one, or a traced one."""
    return cls.__module__.startswith(("torch.nn.utils.parametrize", "torch.fx."))


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def call_module(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return module._call_impl(*args, **kwargs)


def compile_in_place(
    module: nn.Module, call: Callable[..., object], options: Mapping[str, object]
) -> None:
    """`module.compile`, which alone does nothing for a module made of torch's own classes.

    Dynamo starts no graph in their code, so there it starts in `call`, a copy of `call_module`.
    """
    if all(type(part).forward.__module__.startswith("torch.nn.") for part in module.modules()):
        compiler: Callable[..., object] = torch.compile
        setattr(module, COMPILED_CALL, compiler(MethodType(call, module), **options))
    else:
        module.compile(**options)


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made this module. Its tensors train, though it lists none."""
    return "_is_replica" in vars(module)


def is_compiler_state(cls: type) -> bool:
    """Whether this is a class of the records that a compiled function or a traced module holds."""
    internal = cls.__module__.startswith(("torch._dynamo", "torch._inductor", "torch.fx"))
    return internal and not issubclass(cls, nn.Module)
