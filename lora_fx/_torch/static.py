"""Telling CUDA graphs which inputs stay at one address."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._dynamo.utils import get_static_address_type
from torch._inductor import config as inductor


def keep_static(tensors: Sequence[Tensor]) -> None:
    """Have a CUDA graph read these tensors where they are, and not copy them before each replay.

    There is no guard on the address, so other tensors of their shapes share the compiled graph.
    Inductor's `freezing` turns static inputs into constants, which would miss later writes, so
    while that is on the marks are taken off. A call that has nothing to change is cheap.
    """
    if (get_static_address_type(tensors[0]) is None) == bool(inductor.freezing):
        return
    for tensor in tensors:
        if inductor.freezing:
            vars(tensor).pop("_dynamo_static_input_type", None)
        else:
            torch._dynamo.mark_static_address(tensor, guard=False)
