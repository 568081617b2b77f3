"""Reading from a model's DTensors how tensor parallelism has divided it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import distributed as dist
from torch import nn

from .._distributed.gather import is_distributed
from .._distributed.split import Split
from .placements import PLACEMENTS
from .tree import Modules, walk

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def find_splits(model: nn.Module) -> dict[str, Split]:
    """By path, the modules whose own parameters are divided in a way that lasts through forward."""
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    modules = dict(walk(model))
    gathered = {
        str(group.group_name)
        for module in modules.values()
        for placement in PLACEMENTS
        for mesh in placement.gathering_meshes(module)
        for group in mesh.get_all_groups()
    }
    found = {path: _split_of(module, gathered) for path, module in modules.items()}
    return {path: split for path, split in found.items() if split is not None}


def _split_of(module: nn.Module, gathered: set[str]) -> Split | None:
    from torch.distributed.tensor import Shard

    for name, tensor in module._parameters.items():
        if not is_distributed(tensor):
            continue
        mesh = tensor.device_mesh
        axes = [i for i in range(mesh.ndim) if mesh.get_group(i).group_name not in gathered]
        if not axes:
            continue
        placements = [tensor.placements[i] for i in axes]
        last = placements[-1]
        if len(axes) > 1 or name != "weight" or tensor.ndim != 2 or type(last) is not Shard:
            return Split(mesh, unknown=f"its {name} has the placements {placements}")
        if mesh.ndim > 1:
            mesh = mesh[(mesh.mesh_dim_names or ())[axes[0]]]
        return Split(mesh, last.dim % 2, tensor.shape[last.dim])
    return None


def mesh_of(splits: Mapping[str, Split]) -> "DeviceMesh | None":
    """The ranks that run the model together, on the same input."""
    return next((split.mesh for split in splits.values() if split.unknown is None), None)


def splits_of_layers(model: nn.Module, layers: Modules) -> dict[str, Split]:
    """In a model that is split, each layer has one, also if it is whole itself."""
    splits = find_splits(model)
    if (mesh := mesh_of(splits)) is not None:
        for path in layers.keys() - splits.keys():
            is_partial = any(each.sees_own_part(layers[path]) for each in PLACEMENTS)
            splits[path] = Split(mesh, is_partial=is_partial)
    return splits
