"""An adapter spread over a device mesh, and its checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from .._errors import MismatchError, OptionError
from .._value.adapter import Adapter, as_adapter, assemble
from .._value.entries import tensor_names
from .gather import buckets, gather, shard_like


def distribute(adapter: Adapter, mesh: Any, *, shard: bool = False) -> Adapter:
    """New DTensor leaves that hold the first rank's values. Backward averages over the mesh.

    With `shard`, each rank keeps a slice of each trained tensor (along the mesh's last axis), and
    so of its gradient and optimizer state. Every rank must call this.
    """
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard

    if not isinstance(mesh, DeviceMesh):
        raise OptionError(f"expected a DeviceMesh from init_device_mesh, got {type(mesh).__name__}")
    trained = {id(t): t.requires_grad for t in as_adapter(adapter).parameters()}
    flags = [trained.get(id(t)) for t in adapter.tensors]
    with torch.no_grad():
        values = [t.detach().to(mesh.device_type, copy=True) for t in gather(adapter).tensors]
    _require_one_layout(mesh, [adapter.layout, [(t.shape, t.dtype) for t in values], flags])
    _broadcast(mesh, values)
    tensors = []
    for value, requires_grad in zip(values, flags, strict=True):
        placements = [
            *[Replicate()] * (mesh.ndim - 1),
            Shard(0) if shard and value.ndim else Replicate(),
        ]
        if requires_grad is not None:
            value = shard_like(value, mesh, placements).requires_grad_(requires_grad)
        tensors.append(value)
    return assemble(adapter.layout, tensors, adapter.origin)


def _require_one_layout(mesh: Any, mine: object) -> None:
    for group in mesh.get_all_groups():
        everyone: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(everyone, mine, group=group)
        if any(other != mine for other in everyone):
            raise MismatchError("the ranks gave adapters of different layouts: init them alike")


def _broadcast(mesh: Any, values: list[Tensor]) -> None:
    for bucket in buckets(values, range(len(values))):
        flat = torch.cat([values[i].flatten() for i in bucket])
        for group in mesh.get_all_groups():
            dist.broadcast(flat, group=group, group_src=0)
        for i, piece in zip(bucket, flat.split([values[i].numel() for i in bucket]), strict=True):
            values[i].copy_(piece.view_as(values[i]))


class TrainingState:
    """An adapter and its optimizer, as Distributed Checkpoint saves and restores them in place.

    `dcp.save({"lora": lx.TrainingState(adapter, optimizer)}, checkpoint_id=folder)`, and likewise
    `dcp.load`, at any world size.
    """

    def __init__(self, adapter: Adapter, optimizer: torch.optim.Optimizer) -> None:
        self.adapter, self.optimizer = as_adapter(adapter), optimizer
        # torch names optimizer state after a module's parameters, so give it a module.
        self._holder = nn.Module()
        named: Any = {name.replace(".", "/"): t for name, t in adapter.named_parameters()}
        self._holder._parameters.update(named)

    def _tensors(self) -> dict[str, Tensor]:
        names = tensor_names(self.adapter.layout)
        return {name: t.detach() for name, t in zip(names, self.adapter.tensors, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        state = get_optimizer_state_dict(self._holder, self.optimizer)
        return {"adapter": self._tensors(), "optimizer": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

        for name, tensor in self._tensors().items():
            tensor.copy_(state["adapter"][name])
        set_optimizer_state_dict(self._holder, self.optimizer, state["optimizer"])
