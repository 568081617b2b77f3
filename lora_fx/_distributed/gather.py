"""From an adapter of DTensors to one of plain tensors, and back again in backward.

Tensors travel in a few flat buckets, so a step costs one collective a bucket, not one a tensor.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from .._errors import UnsupportedError
from .._value.adapter import Adapter, as_adapter, assemble

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

T = TypeVar("T")

IS_ALONE = ContextVar("is_alone", default=False)  # in a thread that no other rank keeps step with
BUCKET_BYTES = 25 * 2**20
_PENDING = "_lora_fx_pending"  # on a leaf: its local gradient from steps that skipped the sync


def is_distributed(tensor: object) -> TypeGuard["DTensor"]:
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def whole(tensor: Tensor) -> Tensor:
    """A plain tensor with all of a DTensor's values. Every rank must call this."""
    if not is_distributed(tensor):
        return tensor
    require_in_step(tensor.device_mesh)
    return tensor.full_tensor()


def require_in_step(mesh: "DeviceMesh") -> None:
    if IS_ALONE.get() and mesh.size() > 1:
        raise UnsupportedError(
            "making this adapter needs the other ranks, so a pool cannot do it in the background: "
            "call pool.update(name, lx.load(folder, model)) on every rank"
        )


def from_each_rank(mine: T, group: "dist.ProcessGroup") -> list[T]:
    everyone = [mine] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group=group)
    return everyone


def local_part(tensor: Tensor) -> Tensor:
    """The values that this rank holds."""
    return tensor.to_local() if is_distributed(tensor) else tensor


def gather(adapter: Adapter, *, sync: bool = True) -> Adapter:
    """A distributed adapter as plain tensors, whose backward averages gradients over the mesh.

    Every lora_fx function does this itself. Call it to share one gather among several calls, to
    stay outside a `fullgraph=True` region, or to accumulate gradients. Every rank must call it.

    Args:
        adapter: One from `lx.distribute`, or any other of DTensors. A plain one is returned as is.
        sync: With False, gradients stay on the rank until the next backward that syncs.

    Returns:
        An adapter of whole, plain tensors.

    Example:
        >>> adapter = lx.init(nn.Linear(4, 3).requires_grad_(False))
        >>> lx.gather(adapter) is adapter
        True
    """
    classes = set(map(type, as_adapter(adapter).tensors))  # a loop would be slow to trace
    if not any([hasattr(cls, "device_mesh") for cls in classes]):  # noqa: C419
        return adapter
    gathered: Adapter = _gather(adapter, sync)
    return gathered


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gather(adapter: Adapter, sync: bool) -> Adapter:
    apply: Callable[..., tuple[Tensor, ...]] = _Gather.apply
    tensors = list(adapter.tensors)
    for bucket in buckets(tensors, [i for i, t in enumerate(tensors) if is_distributed(t)]):
        full = apply(sync, *[tensors[i] for i in bucket])
        for index, tensor in zip(bucket, full, strict=True):
            tensors[index] = tensor
    return assemble(adapter.layout, tensors, adapter.origin)


def buckets(tensors: Sequence[Tensor], indices: Sequence[int]) -> Iterator[list[int]]:
    """Split `indices` into runs of tensors that can share one collective."""
    kinds: dict[object, list[int]] = {}
    for i in indices:
        t = tensors[i]
        spread = getattr(t, "device_mesh", None), getattr(t, "placements", None)
        kinds.setdefault((t.dtype, t.requires_grad, spread), []).append(i)
    for alike in kinds.values():
        bucket: list[int] = []
        size = 0
        for i in alike:
            if size >= BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(i)
            size += tensors[i].numel() * tensors[i].element_size()
        yield bucket


def shard_like(full: Tensor, mesh: "DeviceMesh", placements: Sequence["Placement"]) -> Tensor:
    """A DTensor from values that every rank already has, with no communication."""
    from torch.distributed.tensor import distribute_tensor

    spread = distribute_tensor(full.detach(), mesh, placements, src_data_rank=None)
    return _from_local(spread.to_local().clone(), spread)


def of_rows(weight: "DTensor") -> list["Placement"]:
    """The placements of a vector with a value for each row of the weight, such as a bias."""
    from torch.distributed.tensor import Replicate

    return [Replicate() if p.is_shard(1) or p.is_shard(-1) else p for p in weight.placements]


def _from_local(local: Tensor, like: "DTensor") -> Tensor:
    made: Tensor = type(like).from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return made


def _row_split(tensor: "DTensor") -> int | None:
    """The mesh axis along which the tensor's rows are split, if that is all that is done to it."""
    from torch.distributed.tensor import Shard

    spread = [(axis, p) for axis, p in enumerate(tensor.placements) if not p.is_replicate()]
    simple = len(spread) == 1 and type(spread[0][1]) is Shard and spread[0][1] == Shard(0)
    return spread[0][0] if simple else None


def _share_of(full: Tensor, leaf: "DTensor", axis: int | None) -> Tensor:
    """This rank's share of a leaf's gradient. `axis` is the leaf's `_row_split`."""
    mesh = leaf.device_mesh
    if axis is not None:
        rows = -(-leaf.shape[0] // mesh.size(axis))
        return _from_local(full[rows * mesh.get_local_rank(axis) :][:rows].clone(), leaf)
    if all(placement.is_replicate() for placement in leaf.placements):
        return _from_local(full.clone(), leaf)
    return shard_like(full, mesh, leaf.placements)


def _padded(tensor: Tensor, rows: int) -> Tensor:
    flat = tensor.reshape(tensor.shape[0], tensor.shape[1:].numel())
    return F.pad(flat, (0, 0, 0, rows - tensor.shape[0]))


def _all_gather(leaves: Sequence["DTensor"], axis: int) -> list[Tensor]:
    mesh = leaves[0].device_mesh
    ranks = mesh.size(axis)
    shards = [_padded(t.to_local(), -(-t.shape[0] // ranks)).flatten() for t in leaves]
    mine = torch.cat(shards)
    everyone = mine.new_empty(ranks, mine.numel())
    dist.all_gather(list(everyone), mine, group=mesh.get_group(axis))
    pieces = everyone.split([shard.numel() for shard in shards], dim=1)
    return [
        piece.reshape(-1, *t.shape[1:])[: t.shape[0]].clone()
        for piece, t in zip(pieces, leaves, strict=True)
    ]


def _average(leaves: Sequence["DTensor"], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Mean gradients, spread as their leaves are. One that no rank computed stays None."""
    mesh, axis = leaves[0].device_mesh, _row_split(leaves[0])
    like = leaves[0].to_local()
    pairs = zip(leaves, grads, strict=True)
    flats = [like.new_zeros(t.numel()) if g is None else g.flatten() for t, g in pairs]
    flat = torch.cat([*flats, like.new_tensor([g is not None for g in grads])]) / mesh.size()
    for mesh_axis in range(mesh.ndim):
        dist.all_reduce(flat, group=mesh.get_group(mesh_axis))
    *means, flags = flat.split([*(t.numel() for t in leaves), len(leaves)])
    used = flags.tolist() if any(g is None for g in grads) else [True] * len(leaves)
    return [
        _share_of(mean.view(leaf.shape), leaf, axis) if was_used else None
        for leaf, mean, was_used in zip(leaves, means, used, strict=True)
    ]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sync: bool, *leaves: "DTensor") -> tuple[Tensor, ...]:
        ctx.sync, ctx.leaves = sync, leaves
        ctx.set_materialize_grads(False)
        axis = _row_split(leaves[0])
        if axis is not None:
            return tuple(_all_gather(leaves, axis))
        if all(placement.is_replicate() for placement in leaves[0].placements):
            return tuple(t.to_local().clone() for t in leaves)
        return tuple(t.full_tensor().clone() for t in leaves)  # a collective for each tensor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        totals = []
        for leaf, grad in zip(ctx.leaves, grads, strict=True):
            pending = vars(leaf).pop(_PENDING, None)
            total = grad if pending is None else pending if grad is None else grad + pending
            totals.append(total)
            if not ctx.sync:
                setattr(leaf, _PENDING, total)
        return None, *(_average(ctx.leaves, totals) if ctx.sync else [None] * len(totals))
