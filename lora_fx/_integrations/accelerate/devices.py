"""accelerate's device hooks, which wrap a module's forward and may keep its weights elsewhere."""

import torch
from torch import Tensor, nn

from ..._call.traced import INNER_FORWARD
from ..._model.values import EXECUTION_DEVICE, OFFLOADED


@INNER_FORWARD.register
def _inner_forward(module: nn.Module) -> str | None:
    return "_old_forward" if "_hf_hook" in module.__dict__ else None


@EXECUTION_DEVICE.register
def _execution_device(module: nn.Module) -> torch.device | None:
    device = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    return None if device is None else torch.device(device)


@OFFLOADED.register
def _offloaded(module: nn.Module, name: str) -> Tensor | None:
    weights = getattr(vars(module).get("_hf_hook"), "weights_map", None)
    return None if weights is None else weights[name]
