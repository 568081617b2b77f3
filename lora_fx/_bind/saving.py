"""Reading the adapter out of a bound model, however that is wrapped."""

from torch import Tensor, nn

from .._errors import OptionError
from .._hooks import Hook
from .._value.adapter import Adapter
from .._value.selection import Selection
from .bound import Bound

# If a wrapper keeps the bound model's tensors flat: the whole tensors of its slots, by their names
# in its state dict. Every rank asks.
GATHERED_SLOTS: Hook[[nn.Module, Bound], dict[str, Tensor]] = Hook()


def bound_in(module: nn.Module) -> Bound:
    found = [m for m in module.modules() if isinstance(m, Bound)]
    if len(found) != 1:
        raise OptionError(f"expected a model with one lx.bind module in it, found {len(found)}")
    return found[0]


def adapter_of(module: nn.Module) -> Adapter | Selection | None:
    bound = bound_in(module)
    state = GATHERED_SLOTS.first(module, bound)
    adapter: Adapter | Selection | None
    adapter = bound.adapter if state is None else bound._lora_fx_adapter_from(state)
    return adapter
