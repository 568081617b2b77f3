"""An adapter that accelerate has offloaded along with the bound model that holds it."""

from torch import nn

from ..._model.tree import SLOTS
from ..._model.values import SETTLE


@SETTLE.register
def _take_back_adapter(model: nn.Module) -> None:
    """Offloading a bound model leaves its adapter on the meta device, where it cannot be read."""
    for module in model.modules():
        slots = module._modules.get(SLOTS)
        hook = None if slots is None else vars(slots).get("_hf_hook")
        if slots is not None and hook is not None and getattr(hook, "offload", False):
            from accelerate.hooks import remove_hook_from_module

            remove_hook_from_module(slots)
            slots.to(hook.execution_device)
