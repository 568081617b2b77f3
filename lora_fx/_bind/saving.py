"""Reading the adapter out of a bound model, however that is wrapped."""

from typing import Any

from torch import nn

from .._errors import OptionError
from .._integrations.fsdp import fsdp1_adapter
from .bound import Bound


def adapter_of(module: nn.Module) -> Any:
    found = [m for m in module.modules() if isinstance(m, Bound)]
    if len(found) != 1:
        raise OptionError(f"expected a model with one lx.bind module in it, found {len(found)}")
    return fsdp1_adapter(module, found[0]) or found[0].adapter
