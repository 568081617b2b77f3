"""`LazyTensor`: what code sees when it reads `layer.weight` and does not call the layer."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

_PROPERTIES = ("dtype", "device", "shape", "ndim", "layout", "requires_grad", "is_cuda", "is_meta")
_METADATA = (
    *[getattr(Tensor, name).__get__ for name in _PROPERTIES],
    *[Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point],
)


class Owner(Protocol):
    module: Any

    def dense(self, name: str) -> Tensor: ...

    def takes(self, name: str, lookup: bool) -> bool: ...

    def product(self, x: Tensor, bias: Any) -> Tensor: ...

    def add_bias(self, name: str, y: Tensor) -> Tensor: ...


class LazyTensor(Tensor):
    """An adapted tensor that is only built when its values are needed.

    Asking for its dtype or shape costs nothing, and `F.linear` and `F.embedding` stay low-rank.
    Being a subclass also turns off torch's fused fast paths, which would skip the adapter.
    """

    source: tuple[Owner, str]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            owner, name = args[0].source
            like = getattr(owner.module, name)
            return func(owner.dense(name) if like is None else like, *args[1:], **kwargs)
        if func is F.linear:
            return _linear(*args, **kwargs)
        if func is F.embedding and len(args) > 1 and isinstance(args[1], LazyTensor):
            owner, name = args[1].source
            if owner.takes(name, True):
                return owner.product(args[0], None)
        return func(*_built(args), **{key: _built(value) for key, value in kwargs.items()})


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    x = _built(input)
    if isinstance(bias, LazyTensor):
        y = _linear(x, weight)
        return bias.source[0].add_bias(bias.source[1], y)
    if isinstance(weight, LazyTensor) and weight.source[0].takes(weight.source[1], False):
        return weight.source[0].product(x, bias)
    return F.linear(x, _built(weight), bias)


def lazy(owner: Owner, name: str, requires_grad: bool) -> Tensor:
    # A custom autograd function sees this empty tensor: its backward then fails on the shape,
    # where without requires_grad the adapter would silently get no gradient.
    empty = torch.empty(0, requires_grad=requires_grad and not torch.compiler.is_compiling())
    tensor = empty.as_subclass(LazyTensor)
    tensor.source = owner, name
    return tensor


def _built(value: Any) -> Any:
    if isinstance(value, LazyTensor):
        owner, name = value.source
        return owner.dense(name)
    return type(value)([_built(v) for v in value]) if type(value) in (list, tuple) else value
