"""accelerate's device hooks, which wrap a module's forward and may keep its weights elsewhere."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._libraries import require_hook_names
from ..._model.placements import Placement
from ..._model.tree import SLOTS
from .loading import sent_by_the_first_rank


def _hook(module: nn.Module) -> Any:
    require_hook_names("accelerate", module, "_hf_hook _old_forward")
    return vars(module).get("_hf_hook")


class AccelerateHooks(Placement):
    def inner_forward(self, module: nn.Module) -> str | None:
        return "_old_forward" if "_hf_hook" in module.__dict__ else None

    def execution_device(self, module: nn.Module) -> torch.device | None:
        device = getattr(_hook(module), "execution_device", None)
        return None if device is None else torch.device(device)

    def offloaded(self, module: nn.Module, name: str) -> Tensor | None:
        weights = getattr(_hook(module), "weights_map", None)
        return sent_by_the_first_rank(module, name) if weights is None else weights[name]

    def settle(self, model: nn.Module) -> None:
        """Take back a bound model's adapter, which offloading has left on the meta device."""
        for module in model.modules():
            slots = module._modules.get(SLOTS)
            hook = None if slots is None else _hook(slots)
            if slots is not None and hook is not None and getattr(hook, "offload", False):
                from accelerate.hooks import remove_hook_from_module

                remove_hook_from_module(slots)
                slots.to(hook.execution_device)
