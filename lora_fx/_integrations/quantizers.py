"""Weights packed by bitsandbytes or torchao. Neither package is imported unless it is in use."""

from torch import Tensor

from .._errors import require
from .._layers.quantized import IS_PACKED, SAVES_UNPACKED, UNPACKED
from .._layers.rules import LIBRARY_RULE, Rule
from .._torch.tensors import is_torchao

_LINEAR = Rule()


@LIBRARY_RULE.register
def _rule(cls: type) -> Rule | None:
    """These have a forward of their own, which computes what `nn.Linear`'s does."""
    is_theirs = cls.__module__.partition(".")[0] == "bitsandbytes"
    return _LINEAR if is_theirs and cls.__name__ in ("Linear4bit", "Linear8bitLt") else None


@IS_PACKED.register
def _is_packed(weight: Tensor) -> bool | None:
    return True if hasattr(weight, "quant_state") or is_torchao(weight) else None


@SAVES_UNPACKED.register
def _saves_unpacked(weight: Tensor) -> bool | None:
    return True if is_torchao(weight) else None


@UNPACKED.register
def _unpacked(weight: Tensor) -> Tensor | None:
    if is_torchao(weight):
        return weight.dequantize()
    state = getattr(weight, "quant_state", None)
    if state is None:
        return None
    bitsandbytes = require("bitsandbytes.functional", "quantized", "reading a 4-bit weight")
    values: Tensor = bitsandbytes.dequantize_4bit(weight.data, state)
    return values
