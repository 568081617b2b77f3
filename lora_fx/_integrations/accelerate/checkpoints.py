"""The checkpoints that `Trainer` writes under FSDP hold the adapter and not the base.

`Trainer` asks accelerate for them with `adapter_only=True`. accelerate honours that for PEFT's own
class alone, and does not pass it on: any other model just sees `state_dict()` called. So a bound
model looks up the call stack for that request, and in every other call its state dict is whole.
"""

import inspect
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor, nn

from ..._libraries import require_api
from ..._model.tree import bare_key, is_adapters
from ..._torch.modules import COMPILED
from ..mixins import Mixin

_SAVING, _LOADING = "_get_model_state_dict", "_set_model_state_dict"
_ARGUMENTS = {
    _SAVING: "model adapter_only sd_options",
    _LOADING: "model state_dict adapter_only sd_options",
}


def fsdp_version() -> int | None:
    """Which FSDP accelerate is set up to use, if any."""
    if "accelerate" not in sys.modules:
        return None
    from accelerate.state import AcceleratorState, is_initialized

    plugin = getattr(AcceleratorState(), "fsdp_plugin", None) if is_initialized() else None
    return None if plugin is None else int(plugin.fsdp_version)


def _asked_for_adapter_only(function: str) -> nn.Module | None:
    """The model that this function of accelerate's is running on, if it may leave the base out."""
    if fsdp_version() is not None:
        api = {f"utils.fsdp_utils.{function}": _ARGUMENTS[function]}
        require_api("accelerate", "a bound model's checkpoint under FSDP", api)
    library = sys.modules.get("accelerate.utils.fsdp_utils")
    code = getattr(getattr(library, function, None), "__code__", None)
    frame = None if code is None else inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is None or not frame.f_locals.get("adapter_only"):
        return None
    model: nn.Module = frame.f_locals["model"]
    if any(p.requires_grad and not is_adapters(name) for name, p in model.named_parameters()):
        return None  # part of the base is trained too
    # With FSDP2 torch refuses a state dict that lacks a key of a compiled module.
    is_compiled = any(COMPILED in module._modules for module in model.modules())
    return None if is_compiled and frame.f_locals.get("sd_options") else model


def _is_frozen_weight(model: nn.Module) -> Callable[[str], bool]:
    """A test of keys. Buffers are kept, as training changes them."""
    buffers = {bare_key(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    return lambda key: not is_adapters(key) and bare_key(key) not in buffers


def _drop_the_base(model: nn.Module, state: MutableMapping[str, Tensor], *_: object) -> None:
    if _asked_for_adapter_only(_SAVING) is model:
        for key in list(filter(_is_frozen_weight(model), state)):
            del state[key]


def _excuse_the_base(model: nn.Module, keys: Any) -> None:
    if _asked_for_adapter_only(_LOADING) is model:
        is_frozen = _is_frozen_weight(model)
        keys.missing_keys[:] = [key for key in keys.missing_keys if not is_frozen(key)]


class SavesAdapterOnly(Mixin):
    """Mixed into every bound model. Its hooks go last on the outermost wrapper, when first needed.

    An FSDP wrapper's own hook, which runs after the model's part, fails if a key has gone.
    """

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        outer = _asked_for_adapter_only(_SAVING)
        if outer is not None and _drop_the_base not in outer._state_dict_hooks.values():
            outer.register_state_dict_post_hook(_drop_the_base)
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        outer = _asked_for_adapter_only(_LOADING)
        if outer is not None and _excuse_the_base not in outer._load_state_dict_post_hooks.values():
            outer.register_load_state_dict_post_hook(_excuse_the_base)
        super()._load_from_state_dict(*args, **kwargs)
