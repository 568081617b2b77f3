"""An adapter spread over a device mesh, and its checkpoint."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from .._errors import MismatchError, OptionError
from .._value.adapter import Adapter, as_adapter, assemble, own_tensors
from .._value.entries import tensor_names
from .gather import buckets, from_each_rank, gather, require_in_step, shard_like

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def distribute(adapter: Adapter, mesh: "DeviceMesh", *, shard: bool = False) -> Adapter:
    """New DTensor leaves that hold the first rank's values. Backward averages over the mesh.

    Every rank must call this, with an adapter of the same layout.

    Args:
        adapter: The adapter to start from.
        mesh: The ranks that train it together, from `init_device_mesh`.
        shard: Whether each rank keeps only a slice of each trained tensor (along the mesh's last
            axis), and so of its gradient and optimizer state.

    Returns:
        An adapter for `lx.functional` and an optimizer.

    Example:
        >>> from torch import distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> mesh = dist.init_device_mesh("cpu", (1,))
        >>> adapter = lx.distribute(lx.init(nn.Linear(4, 3).requires_grad_(False)), mesh)
        >>> adapter[""].a.placements
        (Replicate(),)
        >>> dist.destroy_process_group()
    """
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard

    if not isinstance(mesh, DeviceMesh):
        raise OptionError(f"expected a DeviceMesh from init_device_mesh, got {type(mesh).__name__}")
    trained = {id(t): t.requires_grad for t in as_adapter(adapter).parameters()}
    flags = [trained.get(id(t)) for t in own_tensors(adapter)]
    with torch.no_grad():
        values = [t.detach().to(mesh.device_type, copy=True) for t in gather(adapter).tensors]
    mine = adapter.layout, [(t.shape, t.dtype) for t in values], flags
    for group in mesh.get_all_groups():
        if any(other != mine for other in from_each_rank(mine, group)):
            raise MismatchError("the ranks gave adapters of different layouts: init them alike")
    broadcast(mesh, values)
    tensors = []
    for value, requires_grad in zip(values, flags, strict=True):
        last = Shard(0) if shard and value.ndim else Replicate()
        placements = [*[Replicate()] * (mesh.ndim - 1), last]
        if requires_grad is not None:
            value = shard_like(value, mesh, placements).requires_grad_(requires_grad)
        tensors.append(value)
    return assemble(adapter.layout, tensors, adapter.origin)


@torch.no_grad()
def broadcast(mesh: "DeviceMesh", values: list[Tensor]) -> None:
    """Write the first rank's values to each rank's tensors."""
    require_in_step(mesh)
    for bucket in buckets(values, range(len(values))):
        flat = torch.cat([values[i].flatten() for i in bucket]).to(mesh.device_type)
        for group in mesh.get_all_groups():
            dist.broadcast(flat, group=group, group_src=0)
        for i, piece in zip(bucket, flat.split([values[i].numel() for i in bucket]), strict=True):
            values[i].copy_(piece.view_as(values[i]))


class TrainingState:
    """An adapter and its optimizer, as Distributed Checkpoint saves and restores them in place.

    `dcp.load` takes the same mapping as `dcp.save`, at any world size.

    Args:
        adapter: The adapter that is trained, distributed or not.
        optimizer: The optimizer over its parameters.

    Example:
        >>> adapter = lx.init(nn.Linear(4, 3).requires_grad_(False))
        >>> state = lx.TrainingState(adapter, torch.optim.AdamW(adapter.parameters()))
        >>> list(state.state_dict())  # what dcp.save({"lora": state}, checkpoint_id=...) writes
        ['adapter', 'optimizer']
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
