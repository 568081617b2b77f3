"""The two kernels of `embedding_bag` on a CPU, without autograd. A bag is a list of a table's rows.

`rows` holds all the bags' rows, one bag after another, and `starts` says where each bag begins.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._errors import LoraWarning
from .._libraries import release_message

_SUM = 0  # the mode, as against a mean or a maximum
_NAMES = "_embedding_bag_forward_only", "_embedding_bag_per_sample_weights_backward"
_SUMS: Any = getattr(torch, _NAMES[0], None)
_DOTS: Any = getattr(getattr(torch.ops.aten, _NAMES[1], None), "default", None)


def has_bags() -> bool:
    """Whether torch still has both kernels. Other forms give the same results, so this warns."""
    if _SUMS is not None and _DOTS is not None:
        return True
    problem = f"it has no {_NAMES[_SUMS is not None]}, and a slower form takes over"
    message = release_message("torch", "The fastest routed product on a CPU", problem)
    warnings.warn(message, LoraWarning, stacklevel=1)
    return False


def bag_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each bag's rows."""
    table, weights = table.contiguous(), weights.contiguous()
    sums: Tensor = _SUMS(table, rows, starts, False, _SUM, False, weights)[0]
    return sums


def bag_dots(table: Tensor, rows: Tensor, starts: Tensor, bags: Tensor, vectors: Tensor) -> Tensor:
    """Each of `rows` dotted with its bag's vector. `bags` says which bag each is in.

    This is the gradient of `bag_sums` in its weights, which torch has under no public name.
    """
    dots: Tensor = _DOTS(vectors, table, rows, starts, bags, _SUM)
    return dots
