"""The adapters behind a differentiable bank, which is a copy: noticing that they have moved on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .._distributed.gather import local_part
from .._errors import MismatchError
from .._torch.tensors import assert_in_graph, backward_number, version
from .._value.adapter import Adapter, assemble

STALE = (
    "an adapter has changed since lx.stack copied it, or an AdapterDict did: stack the adapters "
    "and select from them again in each step"
)
_SMALL = 1024  # a tensor of at most this many values is watched whole
_THOROUGH = 8  # how many of an adapter's factors have their first column watched
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Watch:
    """Remembers the state of some adapters' trained tensors, and raises once it has changed.

    Version counters tell of most writes, but not of a fused optimizer's or of one through `.data`,
    so values are compared too. Comparing them all in each call would cost more than the call. The
    first row and column of each matrix are enough for an optimizer's step, even a sparse one that
    moves only some tokens' rows or columns. A column is slow to read, so in a large adapter most
    factors have only their leading values watched: a step that moves one of them moves many.
    """

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._tensors: list[Tensor] = []
        self._views: dict[torch.device, list[Tensor]] = defaultdict(list)
        for adapter in adapters:
            factors = 0
            for name, tensor in adapter.named_parameters():
                self._tensors.append(tensor)
                is_factor = name.endswith((".a", ".b")) and tensor.ndim == 2
                factors += is_factor and tensor.requires_grad
                if not tensor.is_meta:
                    brief = is_factor and factors > _THOROUGH
                    self._views[tensor.device] += _watched(local_part(tensor.detach()), brief)
        self._stamps = self._current_stamps()
        self._values = self._current_values()
        self._checked_backward: int | None = None

    def _current_stamps(self) -> list[tuple[int, torch.UntypedStorage]]:
        # After `tensor.data = ...` the views would go on showing the old storage.
        return [(version(t), t.untyped_storage()) for t in self._tensors]

    def _current_values(self) -> list[Tensor]:
        flats = [torch.cat(views) for views in self._views.values()]
        return [flat.view(_BITS[flat.itemsize]) for flat in flats]  # so that a NaN equals itself

    def require_fresh(self) -> None:
        if self._current_stamps() != self._stamps:
            raise MismatchError(STALE)
        for now, then in zip(self._current_values(), self._values, strict=True):
            if now.device.type != "cpu":
                assert_in_graph((now == then).all(), f"lora_fx: {STALE}")
            elif not torch.equal(now, then):
                raise MismatchError(STALE)

    def guard_backward(self, stacked: Iterable[Tensor]) -> None:
        """Check again whenever gradients reach the stack: a compiled call cannot check."""
        for tensor in stacked:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._before_backward)

    def _before_backward(self, _grads: object) -> None:
        if not torch.compiler.is_compiling() and self._checked_backward != backward_number():
            self._checked_backward = backward_number()
            self.require_fresh()


def _watched(tensor: Tensor, brief: bool = False) -> list[Tensor]:
    """One-dimensional views of the values that are compared."""
    if tensor.ndim < 2 or not tensor.numel():
        return [tensor.reshape(-1)]
    if tensor.is_contiguous() and tensor.numel() <= _SMALL:
        return [tensor.view(-1)]
    if brief and tensor.is_contiguous():
        return [tensor.view(-1)[: max(_SMALL, tensor.shape[1])]]
    if tensor.ndim > 2 and not tensor.is_contiguous():
        return [view for part in tensor for view in _watched(part)]
    matrix = tensor.flatten(0, -2)
    return [matrix[0], matrix[:, 0]]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(t.view_as(t) for t in tensors)

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * len(grads)


def without_gradient(adapter: Adapter) -> Adapter:
    """An adapter that no row takes gets no gradient: one of zero would move it under AdamW.

    It is not detached, because backward must reach a distributed adapter on every rank.
    """
    apply: Callable[..., tuple[Tensor, ...]] = _NoGradient.apply
    tensors = apply(*adapter.tensors)
    kept = [
        new if old.requires_grad else old for new, old in zip(tensors, adapter.tensors, strict=True)
    ]
    return assemble(adapter.layout, kept, adapter.origin)
