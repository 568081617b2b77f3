"""accelerate's device hooks, which wrap a module's forward and may keep its weights elsewhere."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..._libraries import require_api, require_hook_names
from ..._model.placements import Placement
from ..._model.tree import SLOTS


def _hook(module: nn.Module) -> Any:
    require_hook_names("accelerate", module, "_hf_hook _old_forward")
    return vars(module).get("_hf_hook")


def _sent_by_the_first_rank(module: nn.Module, name: str) -> Tensor | None:
    """Zeros, on a rank that leaves its weights on the meta device until accelerate shards them.

    What starts from those, such as a head that is trained whole, is then overwritten with the
    first rank's values. Without this `lx.init` would raise on every rank but the first.
    """
    dist = torch.distributed
    if "transformers" not in sys.modules or not (dist.is_available() and dist.is_initialized()):
        return None
    require_api("transformers", "a sharded load", {"integrations.fsdp.is_fsdp_enabled": ""})
    from transformers.integrations.fsdp import is_fsdp_enabled

    if not is_fsdp_enabled() or dist.get_rank() == 0:
        return None
    tensor: Tensor = getattr(module, name)
    return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


class AccelerateHooks(Placement):
    def inner_forward(self, module: nn.Module) -> str | None:
        return "_old_forward" if "_hf_hook" in module.__dict__ else None

    def execution_device(self, module: nn.Module) -> torch.device | None:
        device = getattr(_hook(module), "execution_device", None)
        return None if device is None else torch.device(device)

    def offloaded(self, module: nn.Module, name: str) -> Tensor | None:
        weights = getattr(_hook(module), "weights_map", None)
        return _sent_by_the_first_rank(module, name) if weights is None else weights[name]

    def settle(self, model: nn.Module) -> None:
        """Take back a bound model's adapter, which offloading has left on the meta device."""
        for module in model.modules():
            slots = module._modules.get(SLOTS)
            if slots is not None and getattr(hook := _hook(slots), "offload", False):
                from accelerate.hooks import remove_hook_from_module

                remove_hook_from_module(slots)
                slots.to(hook.execution_device)
