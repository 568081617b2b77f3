"""Private parts of tensors, autograd and pytrees."""

import sys

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

__all__ = ["pytree"]


def assert_in_graph(condition: Tensor, message: str) -> None:
    """An assertion that compiles into the graph and never waits for the device."""
    torch._assert_async(condition, message)


def version(tensor: Tensor) -> int:
    """A counter of the in-place changes to `tensor`."""
    return 0 if tensor.is_inference() else tensor._version


def viewed(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if any."""
    return tensor._base


def backward_number() -> int:
    """A number that is the same throughout one backward pass, and new in the next."""
    return torch._C._current_graph_task_id()


def in_function_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents of `torch.autograd.forward_ad`."""
    return torch.autograd.forward_ad._current_level >= 0


def is_plain(tensor: Tensor) -> bool:
    """Whether the values lie where the strides say. A fake tensor stands for such a one."""
    return type(tensor) in (Tensor, nn.Parameter, FakeTensor)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Asked outside the trace, since torch 2.11's Dynamo says yes in any compiled code."""
    return torch.compiler.is_exporting()


def is_transformed() -> bool:
    """Whether tensors may be stand-ins: inside `torch.compile`, export or a `torch.func` call."""
    return torch.compiler.is_compiling() or in_function_transform()


def is_torchao(weight: object) -> bool:
    """By a name of TorchAOBaseTensor's or NF4Tensor's, which Dynamo finds only on the class."""
    return hasattr(type(weight), "_get_to_kwargs") or hasattr(type(weight), "get_original_weight")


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


def innermost_mode() -> object:
    """The `TorchFunctionMode` that was entered last, or None."""
    return torch.overrides._get_current_function_mode()


def push_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    torch.overrides._push_mode(mode)


def pop_mode() -> None:
    torch.overrides._pop_mode()
