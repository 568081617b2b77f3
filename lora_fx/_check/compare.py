"""Comparing two runs of a model: its outputs, and the adapter's gradients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor

from .._torch.tensors import pytree
from .._value.adapter import Adapter

# How far two correct runs may differ, relative to the norm of what they compute.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}


def outputs_of(value: object) -> list[Tensor]:
    """The tensors in whatever a model returns."""
    found = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):  # this and the next: classes that pytree was not told of
            found += outputs_of(dict(leaf))
        elif is_dataclass(leaf):
            found += outputs_of([getattr(leaf, field.name) for field in fields(leaf)])
    return found


def probe_loss(output: object) -> Tensor:
    """An uneven weighting of the outputs: a plain sum hides errors behind a softmax or norm."""
    terms = []
    for t in outputs_of(output):
        if t.is_floating_point():
            weights = torch.arange(t.numel(), device=t.device).cos().view(t.shape)
            terms.append((torch.where(t.isfinite(), t, 0) * weights).sum().cpu())
    return torch.stack(terms).sum() if terms else torch.zeros(())


def gradients(output: object, adapter: Adapter) -> list[Tensor]:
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
