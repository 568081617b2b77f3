"""Comparing two runs of a model: its outputs, and the adapter's gradients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from .._value.adapter import Adapter

# How far two correct runs may differ, relative to the norm of what they compute.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}


def outputs_of(value: Any) -> list[Tensor]:
    """The tensors in whatever a model returns."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    return (
        [t for item in value for t in outputs_of(item)] if isinstance(value, (list, tuple)) else []
    )


def probe_loss(output: Any) -> Tensor:
    """An uneven weighting of the outputs: a plain sum hides errors behind a softmax or norm."""
    terms = []
    for t in outputs_of(output):
        if t.is_floating_point():
            weights = torch.arange(t.numel(), device=t.device).cos().view(t.shape)
            terms.append((torch.where(t.isfinite(), t, 0) * weights).sum().cpu())
    return torch.stack(terms).sum() if terms else torch.zeros(())


def gradients(output: Any, adapter: Adapter) -> list[Tensor]:
    """The gradients of `probe_loss`, leaving every `.grad` as it is."""
    trained, loss = [t for t in adapter.parameters() if t.requires_grad], probe_loss(output)
    if not loss.requires_grad or not trained:
        return [torch.zeros_like(t) for t in trained]
    return list(torch.autograd.grad(loss, trained, materialize_grads=True))


def distance(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The norm of the difference over the norm of `expected`. NaN is infinitely far from all."""
    if [t.shape for t in got] != [t.shape for t in expected]:
        return math.inf
    error = size = 0.0
    for mine, theirs in zip(got, expected, strict=True):
        a, b = mine.detach().cpu().double(), theirs.detach().cpu().double()
        error += float(torch.where(a == b, 0, a - b).square().sum())
        size += float(torch.where(b.isfinite(), b, 0).square().sum())
    if not error:
        return 0.0
    return math.sqrt(error / size) if size and not math.isnan(error) else math.inf


def tolerance(tensors: Sequence[Tensor]) -> float:
    """The tolerance of the coarsest dtype among `tensors`."""
    return max((TOLERANCE.get(t.dtype, 0.0) for t in tensors), default=0.0)
