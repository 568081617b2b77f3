"""The two kernels of `embedding_bag` on a CPU, without autograd. A bag is a list of a table's rows.

`rows` holds all the bags' rows, one bag after another, and `starts` says where each bag begins.
"""

import torch
from torch import Tensor

_SUM = 0  # the mode, as against a mean or a maximum


def bag_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each bag's rows."""
    forward = torch._embedding_bag_forward_only
    return forward(table.contiguous(), rows, starts, False, _SUM, False, weights.contiguous())[0]


def bag_dots(table: Tensor, rows: Tensor, starts: Tensor, bags: Tensor, vectors: Tensor) -> Tensor:
    """Each of `rows` dotted with its bag's vector. `bags` says which bag each is in.

    This is the gradient of `bag_sums` in its weights, which torch has under no public name.
    """
    dots: Tensor = _DOTS(vectors, table, rows, starts, bags, _SUM)
    return dots


_DOTS = torch.ops.aten._embedding_bag_per_sample_weights_backward.default
