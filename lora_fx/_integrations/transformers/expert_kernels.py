"""The frozen half of transformers' experts, under each of its `experts_implementation`s.

Each class lays out the (token, expert) pairs, multiplies them by a stack and sums them for each
token. It does so with the kernels and in the order of the implementation that it stands for, so a
token whose adapter is off keeps the base's output.
"""

import sys
from collections.abc import Callable
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._layers.matmul import Context, apply
from ..._torch.tensors import in_function_transform

GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]
# `pairs_for` has loaded it. torch 2.11 cannot trace an import from its lazy parent package.
_MOE = "transformers.integrations.moe"


class Pairs(Protocol):
    tokens: Tensor  # of each pair
    experts: Tensor

    def linear(self, x: Tensor, stack: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        """Each pair through its expert. `bias` has a row for each pair."""

    def summed(self, y: Tensor, weights: Tensor, like: Tensor) -> Tensor:
        """Each token's weighted sum of its pairs, in the shape and dtype of `like`."""


def pairs_for(implementation: str | None, module: Any, x: Tensor, chosen: Tensor) -> Pairs:
    """`chosen` has the experts of each token of `x`."""
    from transformers.integrations.moe import _grouped_mm

    if implementation == "auto":
        from transformers.integrations.moe import get_best_experts_implementation

        implementation = get_best_experts_implementation(module, x, chosen)
    if implementation == "batched_mm":
        return Batched(chosen)
    if implementation not in (None, "eager"):  # a fused kernel has no place for the first update
        return Grouped(chosen, module.num_experts, _grouped_mm)
    if torch.compiler.is_compiling():  # the same loop, as an operator that breaks no graph
        return Grouped(chosen, module.num_experts, _looped_mm)
    return Looped(chosen, module.num_experts)


def _looped_mm(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    return cast(Tensor, torch.ops.transformers.grouped_mm_fallback(x.to(stack.dtype), stack, ends))


def _sum_by_token(y: Tensor, weights: Tensor, like: Tensor) -> Tensor:
    y, moe = y.reshape(*weights.shape, -1), sys.modules[_MOE]
    if hasattr(moe, "_weighted_sum"):  # the same sum with less memory, which 5.17 lacks
        return cast(Tensor, moe._weighted_sum(y, weights)).to(like.dtype)
    return (y * weights.unsqueeze(-1)).sum(1).to(like.dtype)


class Batched:
    """The pairs stay in the tokens' order, and each gets a copy of its expert."""

    def __init__(self, chosen: Tensor) -> None:
        self.experts = chosen.flatten()
        self.tokens = torch.arange(chosen.numel(), device=chosen.device) // chosen.shape[1]

    def linear(self, x: Tensor, stack: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        from transformers.integrations.moe import _batched_linear

        return _batched_linear(x, stack[self.experts], bias=bias, is_transposed=transposed)

    def summed(self, y: Tensor, weights: Tensor, like: Tensor) -> Tensor:
        return _sum_by_token(y, weights, like)


class Grouped:
    """The pairs are sorted by expert, and one call multiplies every group."""

    def __init__(self, chosen: Tensor, count: int, multiply: GroupedProduct) -> None:
        self.experts, self._order = chosen.flatten().sort()
        self.tokens, self._multiply = self._order // chosen.shape[1], multiply
        every = torch.arange(count, dtype=chosen.dtype, device=chosen.device)
        self._ends = torch.searchsorted(self.experts, every, right=True, out_int32=True)

    def linear(self, x: Tensor, stack: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        stack = stack if transposed else stack.mT
        if torch.compiler.is_compiling() and not (stack.requires_grad or in_function_transform()):
            y = apply(_Frozen, x, stack, self._ends, self._multiply)
        else:
            y = self._multiply(x, stack, self._ends)
        return y if bias is None else (y + bias).to(y.dtype)

    def summed(self, y: Tensor, weights: Tensor, like: Tensor) -> Tensor:
        moe = sys.modules[_MOE]
        if hasattr(moe, "_unsort"):  # 5.17 lacks it
            return _sum_by_token(moe._unsort(y, self._order), weights, like)
        return _sum_by_token(torch.empty_like(y).index_copy(0, self._order, y), weights, like)


class _FrozenContext(Context, Protocol):
    multiply: GroupedProduct


class _Frozen(torch.autograd.Function):
    """The operator that transformers compiles would compute a frozen stack's gradient too."""

    @staticmethod
    def forward(
        ctx: _FrozenContext, x: Tensor, stack: Tensor, ends: Tensor, multiply: GroupedProduct
    ) -> Tensor:
        ctx.save_for_backward(stack, ends)
        ctx.multiply = multiply
        return multiply(x, stack, ends)

    @staticmethod
    def backward(ctx: _FrozenContext, grad: Tensor) -> tuple[Tensor, None, None, None]:
        stack, ends = ctx.saved_tensors
        return ctx.multiply(grad.contiguous(), stack.mT, ends), None, None, None


class Looped:
    """One product for each expert that has tokens. It waits for the device, as "eager" does."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        self.experts, self._order = chosen.T.flatten().sort(stable=True)
        self.tokens = self._order % len(chosen)
        sizes = self.experts.bincount(minlength=count).tolist()
        self._used = [expert for expert, size in enumerate(sizes) if size]
        self._sizes = [sizes[expert] for expert in self._used]

    def linear(self, x: Tensor, stack: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        groups = zip(torch.split(x, self._sizes), self._used, strict=True)
        y = torch.cat(
            [F.linear(part, stack[e].T if transposed else stack[e]) for part, e in groups]
        )
        return y if bias is None else y + bias

    def summed(self, y: Tensor, weights: Tensor, like: Tensor) -> Tensor:
        y = (y * weights.T.flatten()[self._order, None]).to(like.dtype)
        total = y.new_zeros(like.shape)
        # One call would add to a token several times at once, in no fixed order on a GPU.
        groups = zip(
            torch.split(self.tokens, self._sizes), torch.split(y, self._sizes), strict=True
        )
        for tokens, part in groups:
            total.index_add_(0, tokens, part)
        return total
