"""The usual case: one adapter's bare factors on a plain `nn.Linear`."""

from torch import Tensor, nn

from .._value.entries import Factors
from .lowrank import has_dropout
from .products import Linear, product


def applies(module: nn.Module, f: Factors) -> bool:
    if f.magnitude is not None or f.bias is not None or f.compute_dtype is not None:
        return False
    own = module._parameters
    plain = type(own.get("weight")) is nn.Parameter and "bias" in own
    return plain and not has_dropout(module, f)


def adapted(module: nn.Module, f: Factors, x: Tensor) -> Tensor:
    own = module._parameters
    return product(x, f, None, Linear(own["weight"], own["bias"]))  # type: ignore[arg-type]
