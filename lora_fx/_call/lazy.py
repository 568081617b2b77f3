"""`LazyTensor`: what code sees when it reads `layer.weight` and does not call the layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import functional as F

from .._errors import UnsupportedError
from .._layers.matmul import apply
from .._torch.dynamo import Trace, ask_while_tracing, dispatch_item_access
from .._torch.tensors import is_transformed
from .._view.twins import StandsForTensor

_PROPERTIES = ("dtype", "device", "shape", "ndim", "layout", "requires_grad", "is_cuda", "is_meta")
METADATA = (
    *[getattr(Tensor, name).__get__ for name in _PROPERTIES],
    *[Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.element_size],
)
_DETACHING = (Tensor.data.__get__, Tensor.detach)  # type: ignore[attr-defined]
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_EMPTY = torch.empty(0, device="cpu")


class LazySource(Protocol):
    """What a lazy tensor asks of the adapted layer that it belongs to."""

    def own(self, name: str) -> Tensor | None: ...

    def dense(self, name: str) -> Tensor: ...

    def is_own_product(self, name: str, lookup: bool) -> bool: ...

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    def add_bias(self, name: str, y: Tensor) -> Tensor: ...

    def differentiable(self) -> list[Tensor] | None: ...

    def has_one_matrix(self, name: str) -> bool: ...


class LazyTensor(Tensor, StandsForTensor):
    """An adapted tensor that is only built when its values are needed.

    Asking for its dtype or shape costs nothing, and `F.linear` and `F.embedding` stay low-rank.
    Being a subclass also turns off torch's fused fast paths, which would skip the adapter.
    """

    source: tuple[LazySource | partial[Any], str]  # the layer, or what makes it; and the name
    is_linked = True  # whether a gradient for this very tensor reaches the adapter
    kept: Tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, LazyTensor):
            layer, name = _layer_and_name(first)
            # An offloading hook drops a weight by sending it to the meta device.
            if func in METADATA or (func is Tensor.to and "meta" in map(str, args[1:2])):
                like = layer.own(name)
                return func(layer.dense(name) if like is None else like, *args[1:], **kwargs)
            if not torch.compiler.is_compiling():
                _refuse_writes(func, name)
                if func is Tensor.data_ptr:  # a kernel is about to read it, so it must stay alive
                    first.kept = layer.dense(name)
                    return first.kept.data_ptr()
        if func is F.linear:
            return _linear(*args, **kwargs)
        if func in _MATMULS and isinstance(first, LazyTensor) and _is_batch(args[1:]):
            layer, name = _source(first)  # `weight @ x.mT`, as Mamba's time step has it
            if layer.is_own_product(name, False):
                return layer.product(args[1].mT, None).mT
        if func is F.embedding and len(args) > 1 and isinstance(args[1], LazyTensor):
            layer, name = _source(args[1])
            if layer.is_own_product(name, True):
                return layer.product(args[0], None)
        result = func(*map(_built, args), **{key: _built(value) for key, value in kwargs.items()})
        if func in _DETACHING and not torch.compiler.is_compiling():
            return result.as_subclass(_ReadOnly)
        return result


class _ReadOnly(Tensor):
    """An adapted tensor's `.data`. It is a temporary, so a write to it would be lost."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        if args and isinstance(args[0], _ReadOnly):
            _refuse_writes(func, "a tensor")
        return torch.nn.Parameter.__torch_function__(func, (), tuple(args), kwargs or {})


def _refuse_writes(func: Callable[..., Any], name: str) -> None:
    called = getattr(func, "__name__", "")
    in_place = called.endswith("_") and not called.startswith("_") and called != "requires_grad_"
    if in_place or called in ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__"):
        raise UnsupportedError(
            f"the model writes to {name} of an adapted layer during a call, and the adapter cannot "
            "follow that: leave the layer out of the adapter, or run the model once before"
        )


def _is_batch(operands: Sequence[Any]) -> bool:
    x = operands[0] if operands else None
    return isinstance(x, Tensor) and not isinstance(x, LazyTensor) and x.ndim > 2


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x = _built(input)
    if isinstance(bias, LazyTensor):
        layer, name = _source(bias)
        return layer.add_bias(name, _linear(x, weight))
    if isinstance(weight, LazyTensor):
        layer, name = _source(weight)
        if layer.is_own_product(name, False):
            return layer.product(x, bias)
    return F.linear(x, _built(weight), bias)


def _built(value: Any) -> Any:
    if isinstance(value, LazyTensor):
        layer, name = _source(value)
        return layer.dense(name)
    if isinstance(value, (list, tuple)) and type(value) in (list, tuple):
        return type(value)([_built(item) for item in value])
    return value


def _source(tensor: LazyTensor) -> tuple[LazySource, str]:
    tracing = torch.compiler.is_dynamo_compiling()
    if tracing and not tensor.is_linked and ask_while_tracing(Trace.is_in_autograd_function):
        raise UnsupportedError(
            "an adapted weight goes into a custom autograd.Function that was not found before "
            "tracing, so this call has to run uncompiled; for one graph, pass weight.clone() to it"
        )
    return _layer_and_name(tensor)


def _layer_and_name(tensor: LazyTensor) -> tuple[LazySource, str]:
    layer, name = tensor.source
    return layer() if isinstance(layer, partial) else layer, name


# A custom `autograd.Function` is the one consumer that `__torch_function__` never sees: autograd
# hands the weight's gradient to the lazy tensor itself, which therefore has to pass it on.


def eager_lazy(layer: LazySource, name: str) -> Tensor:
    sources = layer.differentiable()
    like = None if sources is None or is_transformed() else layer.own(name)
    if sources is None or like is None or not like.is_floating_point():
        tensor = Tensor._make_subclass(LazyTensor, _EMPTY)
    else:
        # With no tensors to hand the gradient to, backward must still come here, to say so.
        sources = [*sources, like] if sources else [torch.empty(0, requires_grad=True)]
        tensor = apply(_Link, layer, name, like.shape, like.dtype, *sources).as_subclass(LazyTensor)
    tensor.source = layer, name
    return tensor


def traced_lazy(layer: LazySource, name: str, empty: Tensor, needs_values: bool) -> Tensor:
    """With `needs_values` it wraps the dense tensor, which the compiler drops if it is unused."""
    is_linked = needs_values and layer.has_one_matrix(name)
    tensor = (layer.dense(name) if is_linked else empty).as_subclass(LazyTensor)
    tensor.source, tensor.is_linked = (layer, name), is_linked or not torch.is_grad_enabled()
    dispatch_item_access(tensor)
    return tensor


class _LinkContext(FunctionCtx):
    needs_input_grad: tuple[bool, ...]
    source: tuple[LazySource, str]
    tensors: tuple[Tensor, ...]


class _Link(torch.autograd.Function):
    """Stands for a dense tensor in autograd's graph, without building it until backward does."""

    @staticmethod
    def forward(
        ctx: _LinkContext,
        layer: LazySource,
        name: str,
        shape: torch.Size,
        dtype: torch.dtype,
        *tensors: Tensor,
    ) -> Tensor:
        ctx.source, ctx.tensors = (layer, name), tensors
        # NaN, so that an extension that reads the memory directly cannot pass for right.
        return torch.full((), torch.nan, dtype=dtype, device=tensors[0].device).expand(shape)

    @staticmethod
    def backward(ctx: _LinkContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        (layer, name), needed = ctx.source, ctx.needs_input_grad[4:]
        if not layer.differentiable():
            raise UnsupportedError(
                f"the {name} of an adapted layer went into a custom autograd.Function, which a "
                "sharded bound model cannot follow: pass it a clone, or use lx.functional"
            )
        inputs = [tensor for tensor, wanted in zip(ctx.tensors, needed, strict=True) if wanted]
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            dense = layer.dense(name)
        found = iter(
            torch.autograd.grad(dense, inputs, grad, create_graph=higher_order, allow_unused=True)
            if dense.requires_grad
            else ()
        )
        return None, None, None, None, *(next(found, None) if wanted else None for wanted in needed)
