"""Dropout on an update's input, which keeps one bit for each value until backward.

Autograd would keep the mask and the dropped copy of the input. The input itself is kept in any
case, and often shared by several layers, so backward makes the copy again from the two.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .._distributed.split import Split
from .._layers.matmul import per_span
from .._torch.tensors import in_function_transform

_PLACES = 8  # in a byte


class Dropped:
    """One draw of the mask for `x`. `rate` is a number, or a tensor with one for each span."""

    def __init__(self, x: Tensor, rate: float | Tensor, split: Split | None = None) -> None:
        self.x, self.rate = x, rate
        if split is not None:  # ranks that are seeded alike then share out one process's mask
            x = x.new_empty((*x.shape[:-1], split.size), dtype=torch.bool)
        if isinstance(rate, Tensor):
            self.mask = torch.rand_like(x, dtype=torch.float32) >= per_span(rate, x)
        else:
            self.mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate)
        self.mask = self.mask if split is None else split.mine(self.mask)
        # A `torch.func` transform allows no checkpoint.
        self.is_packed = torch.is_grad_enabled() and not in_function_transform()
        self.mask = _packed(self.mask) if self.is_packed else self.mask

    def through(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of the dropped input. Backward runs it again, so it is kept until then."""
        rate = self.rate
        if not self.is_packed:
            return function(_dropped(self.x, self.mask, rate))

        def run(x: Tensor, bits: Tensor) -> Tensor:
            return function(_dropped(x, _unpacked(bits, x.shape[-1]), rate))

        y: Tensor = checkpoint(
            run, self.x, self.mask, use_reentrant=False, preserve_rng_state=False
        )
        return y


def _dropped(x: Tensor, mask: Tensor, rate: float | Tensor) -> Tensor:
    if isinstance(rate, Tensor):
        return torch.where(mask, x * per_span(1 / (1 - rate), x).to(x.dtype), 0)
    return x * mask * (1 / (1 - rate) if rate < 1 else 0.0)


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(_PLACES, dtype=torch.uint8, device=like.device).unsqueeze(-1)


def _packed(mask: Tensor) -> Tensor:
    """Each eighth of the last axis takes one bit of the bytes, so loops run along that axis."""
    padded = F.pad(mask.to(torch.uint8), (0, -mask.shape[-1] % _PLACES))
    return torch.sum(padded.unflatten(-1, (_PLACES, -1)) << _shifts(mask), -2, dtype=torch.uint8)


def _unpacked(bits: Tensor, width: int) -> Tensor:
    return ((bits.unsqueeze(-2) >> _shifts(bits)) & 1).flatten(-2)[..., :width].bool()
