"""A few values of each weight of a base, to tell later whether someone has written to it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._model.tree import Modules, join

_VALUES = 16


class Sample(NamedTuple):
    shape: torch.Size
    values: Tensor


def parameters_of(modules: Modules) -> dict[str, nn.Parameter]:
    """The base's parameters, under each of their paths."""
    return {
        join(path, name): parameter
        for path, module in modules.items()
        for name, parameter in module._parameters.items()
        if parameter is not None
    }


def sample(parameter: Tensor) -> Sample | None:
    """None if the values cannot be read cheaply."""
    is_plain = type(parameter) is nn.Parameter and parameter.dtype.itemsize > 1
    if (
        not is_plain
        or not parameter.is_floating_point()
        or parameter.is_meta
        or parameter.layout != torch.strided
    ):
        return None
    if not parameter.is_contiguous() or not parameter.numel():
        return None
    step = parameter.numel() // _VALUES | 1  # odd, or all would be from one column
    values = parameter.detach().view(-1)[::step].clone()
    return Sample(parameter.shape, values)


def has_changed(parameter: Tensor, before: Sample | None) -> bool:
    now = sample(parameter)
    if before is None or now is None:
        return False
    return now.shape != before.shape or differs(now.values, before.values)


def differs(now: Tensor, before: Tensor) -> bool:
    """Whether the values have changed by more than a cast of the model."""
    casts = (before.to(dtype).to(now) for dtype in (now.dtype, torch.bfloat16, torch.float16))
    return not any(torch.allclose(now, old, rtol=0, atol=0, equal_nan=True) for old in casts)
