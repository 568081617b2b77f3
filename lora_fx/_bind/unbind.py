"""From a bound model back to a plain one, for `lx.merge(bound)`."""

from types import MethodType

from torch import nn

from .._errors import UnsupportedError
from .._model.copies import redirect
from .._model.owned import copy_with_methods
from .._model.placements import is_spread
from .._model.tree import SLOTS, unwrap
from .._value.selection import Value
from .bound import Bound
from .bound_call import as_given
from .entrance import Entrance


def unbind(model: nn.Module) -> tuple[nn.Module, Value]:
    """A plain copy of the bound model's base as it is now, and its adapter."""
    bound = unwrap(model)
    if not isinstance(bound, Bound) or is_spread(model):
        raise UnsupportedError(
            "only a whole bound model that is not sharded can be merged: lx.save its adapter, "
            "and merge that into the plain model"
        )
    if bound._lora_fx_binding.home is not None:
        raise UnsupportedError(
            "this needs a model with one adapter, and not an AdapterDict: use the base with "
            "adapters[name]"
        )
    plain, methods_held = copy_with_methods(bound, requires_grad=lambda _: False)
    held = [m for m in methods_held if _is_from_its_class(m)]
    for module in [m for m in plain.modules() if isinstance(m, Entrance)]:
        state = vars(module)
        module._modules.pop(SLOTS, None)
        for name in [name for name in state if name.startswith("_lora_fx_")]:
            del state[name]
        if "forward" in state:
            state["forward"] = as_given(state["forward"])
        module.__class__ = module._lora_fx_class  # type: ignore[assignment]
    methods = {id(m): MethodType(getattr(type(m.__self__), m.__name__), m.__self__) for m in held}
    return redirect(plain, methods, in_place=True), bound.adapter


def _is_from_its_class(method: MethodType) -> bool:
    module, name = method.__self__, getattr(method, "__name__", "")
    is_ours = isinstance(module, Entrance) and hasattr(module._lora_fx_class, name)
    return is_ours and method.__func__ is getattr(type(module), name)
