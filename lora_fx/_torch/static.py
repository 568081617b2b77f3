"""Telling CUDA graphs which inputs stay at one address."""

from collections.abc import Sequence

from torch import Tensor

from .private import MISSING, private

_static_kind = private("torch._dynamo.utils:get_static_address_type")
_mark_static = private("torch._dynamo:mark_static_address")
_inductor = private("torch._inductor.config")


def keep_static(tensors: Sequence[Tensor]) -> None:
    """Have a CUDA graph read these tensors where they are, and not copy them before each replay.

    There is no guard on the address, so other tensors of their shapes share the compiled graph.
    Inductor's `freezing` turns static inputs into constants, which would miss later writes, so
    while that is on the marks are taken off. A call that has nothing to change is cheap.
    """
    if MISSING or (_static_kind(tensors[0]) is None) == bool(_inductor.freezing):
        return
    for tensor in tensors:
        if _inductor.freezing:
            vars(tensor).pop("_dynamo_static_input_type", None)
        else:
            _mark_static(tensor, guard=False)
