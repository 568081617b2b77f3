"""Copying a tensor so that an optimizer can still be given the copy."""

import copy

from torch import Tensor, nn

from .._torch.tensors import is_transformed, viewed


def stands_for_leaf(tensor: Tensor) -> bool:
    """Whether the tensor is a leaf, or a plain view of a whole Parameter, as in `bound.adapter`.

    Any other tensor with a history was computed, and gradients must keep flowing through it.
    """
    if tensor.is_leaf:
        return True
    base = viewed(tensor)
    if not isinstance(base, nn.Parameter):
        return False
    return base.shape == tensor.shape and base.stride() == tensor.stride()


def keeping_leaf(old: Tensor, new: Tensor) -> Tensor:
    """`new`, a copy of `old`, as a leaf if `old` stands for one."""
    if new is old or is_transformed() or not stands_for_leaf(old):
        return new
    return new.detach().contiguous().requires_grad_(old.requires_grad)


def deep_copy(tensor: Tensor, memo: dict[int, object]) -> Tensor:
    """As `copy.deepcopy`, which refuses a tensor that has a history. Here it becomes a leaf."""
    if isinstance(tensor, Tensor) and not tensor.is_leaf and id(tensor) not in memo:
        memo[id(tensor)] = tensor.detach().clone().requires_grad_()
    return copy.deepcopy(tensor, memo)
