"""Every private torch API that lora_fx uses. tests/test_torch_internals.py pins each one.

The one exception is the layout of `nn.Module` itself (`_modules`, `_parameters`, `_buffers`),
which `_apply` reads directly and the same tests pin.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as RunningNorm
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

__all__ = ["BatchNorm", "RunningNorm", "pytree"]

# The child under which each of torch's wrappers keeps the module it wraps.
COMPILED = "_orig_mod"
FSDP1 = "_fsdp_wrapped_module"
WRAPPED = (COMPILED, FSDP1, "_checkpoint_wrapped_module")
# Where `module.compile()` keeps its compiled call.
COMPILED_CALL = "_compiled_call_impl"
# What a compiled function calls when Dynamo meets it inside another.
COMPILED_ORIGINALS = ("_torchdynamo_orig_callable", "_torchdynamo_inline", "__wrapped__")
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


def call_with_hooks(stand_in: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `stand_in` with the hooks of `module` around it."""
    for name in _HOOK_TABLES:  # set outright: Dynamo takes a new module's tables to be empty
        object.__setattr__(stand_in, name, getattr(module, name))
    call: Callable[..., Any] = nn.Module._call_impl
    return call(stand_in, *args, **kwargs)


def never_a_graph(*, callees: bool) -> Callable[[F], F]:
    """Dynamo may inline the function, but starts no graph in it; nor, if so told, in its callees."""

    def mark(fn: F) -> F:
        below = FrameAction.SKIP if callees else FrameAction.DEFAULT
        set_code_exec_strategy(fn.__code__, FrameExecStrategy(FrameAction.SKIP, below))
        return fn

    return mark


def assert_in_graph(condition: Tensor, message: str) -> None:
    """An assertion that compiles into the graph and never waits for the device."""
    torch._assert_async(condition, message)


def version(tensor: Tensor) -> int:
    """A counter of the in-place changes to `tensor`."""
    return 0 if tensor.is_inference() else tensor._version


def is_transformed() -> bool:
    """Whether tensors may be stand-ins: inside `torch.compile`, export or a `torch.func` call."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def same_class_parameter(parameter: nn.Parameter, requires_grad: bool) -> nn.Parameter:
    """A new object of a `Parameter` subclass, on the same storage."""
    return Tensor._make_subclass(type(parameter), parameter.data, requires_grad)


def in_dead_checkpoint() -> bool:
    """Whether the caller runs under a reentrant checkpoint that backward will never reach."""
    inputs = None
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code is CheckpointFunction.forward.__code__:
            inputs = frame.f_locals["args"]  # the outermost checkpoint decides
        frame = frame.f_back
    return inputs is not None and not any(getattr(x, "requires_grad", False) for x in inputs)


def graphs_compiled() -> int:
    """How many graphs Dynamo has compiled in this process."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


@contextmanager
def compile_events() -> Iterator[tuple[list[str], list[str]]]:
    """Collect the graph breaks and the causes of recompiles inside a block."""
    breaks: list[str] = []
    recompiles: list[str] = []
    utils = torch._dynamo.utils
    broken = utils.counters["graph_break"] + utils.counters["unimplemented"]
    failed = {code: len(failures) for code, failures in utils.guard_failures.items()}
    try:
        yield breaks, recompiles
    finally:
        breaks += utils.counters["graph_break"] + utils.counters["unimplemented"] - broken
        for code, failures in utils.guard_failures.items():
            recompiles += [str(failure) for failure in failures[failed.get(code, 0) :]]
