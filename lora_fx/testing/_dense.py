"""The oracle: a copy of a model whose weights are the dense formula, written out plainly.

It shares no arithmetic with the runtime, so that the two can disagree.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._layers.rules import rule_of
from .._model.tree import owner, walk
from .._value.adapter import Adapter
from .._value.entries import Factors, Replacement, Tied, Tokens


def randomized(adapter: Adapter, seed: int = 0, size: float = 0.3) -> Adapter:
    """A trainable copy with noise on every tensor. A fresh adapter passes even on broken code."""
    generator = torch.Generator().manual_seed(seed)

    def shake(t: Tensor) -> Tensor:
        noise = torch.randn(t.shape, generator=generator).to(t)
        return (t.detach() + size * noise).requires_grad_()

    return adapter.map(shake)


def dense_model(model: nn.Module, adapter: Adapter) -> nn.Module:
    """A deep copy of `model` with the adapter in its weights, differentiable in the adapter."""
    dense = copy.deepcopy(model)
    modules = dict(walk(dense))
    for key in sorted(adapter, key=lambda key: key in modules):  # replaced tensors first
        path, name = owner(modules, key)
        module, entry = modules[path], adapter[key]
        if isinstance(entry, Tied):
            entry = adapter[entry.source]
            entry = (
                entry._replace(a=entry.b.T, b=entry.a.T) if isinstance(entry, Factors) else entry
            )
        if isinstance(entry, Replacement):
            _put(module, name, entry.value if entry.trained else entry.value.clone())
        elif isinstance(entry, Tokens):
            weight = torch.clone(getattr(module, "weight"))  # noqa: B009
            weight[entry.ids.long()] = entry.rows.to(weight.dtype)
            _put(module, "weight", weight)
        elif name:
            update = entry.scale * entry.b @ entry.a
            flipped = update.ndim == 3 and getattr(module, "is_transposed", False)
            _put(module, name, getattr(module, name) + (update.mT if flipped else update))
        else:
            _fold(module, entry)
    return dense


def _put(module: Any, name: str, value: Tensor) -> None:
    old = getattr(module, name)
    value = value.as_subclass(Tensor).to(value.dtype if old is None else old.dtype)
    if parametrize.is_parametrized(module, name):  # removing it would edit the original's class too
        module.parametrizations[name].forward = lambda: value
    else:
        delattr(module, name)
        setattr(module, name, value)


def _fold(module: Any, f: Factors) -> None:
    rule, b = rule_of(module), f.b
    assert rule is not None
    weight, groups = getattr(module, rule.weight_name), rule.groups(module)
    if groups > 1:  # the same convolution with one group
        matrix = torch.block_diag(*weight.flatten(1).chunk(groups))
        b, module.groups = torch.block_diag(*b.chunk(groups)), 1
    else:
        matrix = rule.to_matrix(module, weight)
    matrix = matrix + f.scale * b @ f.a
    if f.magnitude is not None:
        matrix = matrix * (f.magnitude / matrix.detach().norm(dim=1))[:, None]
    _put(module, rule.weight_name, rule.from_matrix(module, matrix))
    if f.bias is not None:
        bias = getattr(module, rule.bias_name)
        shifted = f.scale * f.bias + (0 if bias is None else bias)
        _put(module, rule.bias_name, shifted.to(weight.dtype))
