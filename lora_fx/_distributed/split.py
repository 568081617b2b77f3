"""`Split`: how tensor parallelism has divided one layer, and this rank's part in it.

Every rank holds the whole adapter, and a layer uses the slice that goes with its own slice of the
weight. All communication is DTensor's own, and `total` is the only one in forward.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .gather import is_distributed

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Split:
    """With no `dim`, the layer is whole on each rank, in a model whose other layers are split.

    Args:
        mesh: The ranks that divide the model, along one axis.
        dim: The axis of the weight that is divided.
        size: The whole length of that axis.
        is_partial: For a whole layer: whether each rank runs it on its own part of the input.
        unknown: Describes a style of splitting that lora_fx cannot follow.
    """

    def __init__(
        self,
        mesh: "DeviceMesh",
        dim: int | None = None,
        size: int = 0,
        *,
        is_partial: bool = False,
        unknown: str | None = None,
    ) -> None:
        self.mesh, self.dim, self.size, self.ranks = mesh, dim, size, mesh.size()
        self.is_partial, self.unknown = is_partial or dim is not None, unknown
        step = -(-size // self.ranks)  # as in `torch.chunk`, so the last slices may be shorter
        self.start = 0 if dim is None else min(step * mesh.get_local_rank(), size)
        self.length = min(step, size - self.start)

    def mine(self, whole: Tensor, dim: int = -1) -> Tensor:
        return whole.narrow(dim, self.start, self.length)

    def own_ids(self, ids: Tensor) -> Tensor:
        """Places in this rank's slice of a vocabulary, and -1 for the tokens of other ranks."""
        ids = ids - self.start
        return torch.where((ids >= 0) & (ids < self.length), ids, -1)

    def shared(self, tensor: Tensor) -> Tensor:
        """A tensor that all ranks hold. Backward gives each of them the same, whole gradient."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        from torch.distributed.tensor import DTensor, Replicate

        used = summing_gradients(DTensor.from_local(tensor, self.mesh, [Replicate()]))
        if self.is_partial:
            return used
        # Each rank has a whole gradient. They take the mean, since dropout can make them differ.
        return used.detach() + (used - used.detach()) / self.ranks

    def total(self, partial: Tensor) -> Tensor:
        """The sum over the ranks."""
        whole: Tensor = self.as_partial(partial).full_tensor()
        return whole

    def as_partial(self, y: Tensor) -> Any:
        from torch.distributed.tensor import DTensor, Partial

        return DTensor.from_local(y, self.mesh, [Partial()])

    def as_slice(self, y: Tensor) -> Tensor:
        """The DTensor of which `y` is this rank's slice of the last axis."""
        from torch.distributed.tensor import DTensor, Shard

        like = torch.empty((*y.shape[:-1], self.size), device="meta")
        return DTensor.from_local(
            y.contiguous(), self.mesh, [Shard(y.ndim - 1)], shape=like.shape, stride=like.stride()
        )


def summing_gradients(replicated: Tensor) -> Tensor:
    """A replicated DTensor's values, for a use that gives each rank a part of the gradient."""
    from torch.distributed.tensor import Partial

    assert is_distributed(replicated)
    return replicated.to_local(grad_placements=[Partial()])
