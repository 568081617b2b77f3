"""What diffusers does to a model that no reference shows: fused layers, and weights on disk."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, cast

from torch import Tensor, nn

from ..._model.bypass import BYPASS_CHECK
from ..._model.merge import WHILE_MERGING
from ..._model.references import References
from ..._model.tree import is_a, is_subclass

if TYPE_CHECKING:
    from diffusers.hooks.group_offloading import ModuleGroup

# The layers that `fuse_qkv_projections` makes, and those whose weights it copies into each.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


@BYPASS_CHECK.register
def _check_for(cls: type) -> Callable[[nn.Module, str], str | None] | None:
    if is_subclass(cls, "diffusers", "AttentionModuleMixin"):
        return _fused_away
    return _fused_away_by_processor if is_subclass(cls, "diffusers", "Attention") else None


def _fused_away(attention: nn.Module, name: str) -> str | None:
    for fused, parts in _FUSED.items() if getattr(attention, "fused_projections", False) else ():
        if name in parts and fused in attention._modules:
            return (
                f"fuse_qkv_projections() has copied its weight into {fused!r}, which runs in its "
                "place. Call unfuse_qkv_projections(), or lx.merge the adapter before fusing"
            )
    return None


def _fused_away_by_processor(attention: nn.Module, name: str) -> str | None:
    """The older class keeps its flag and its fused layers when it is unfused."""
    return _fused_away(attention, name) if "Fused" in type(attention.processor).__name__ else None


@WHILE_MERGING.register
def _merging(
    _: nn.Module, merged: nn.Module, changed: list[Tensor]
) -> AbstractContextManager[None] | None:
    if not any("_diffusers_hook" in vars(module) for module in merged.modules()):
        return None
    found = [
        v for v in References([merged]).objects.values() if is_a(v, "diffusers", "ModuleGroup")
    ]
    ids = {id(tensor) for tensor in changed}
    groups = [g for g in cast("list[ModuleGroup]", found) if ids & set(map(id, _tensors_of(g)))]
    return _onloaded(groups)


def _tensors_of(group: "ModuleGroup") -> list[Tensor]:
    own = [t for module in group.modules for t in (*module.parameters(), *module.buffers())]
    return [*own, *group.parameters, *group.buffers]


@contextmanager
def _onloaded(groups: "list[ModuleGroup]") -> Iterator[None]:
    """A group on disk has garbage in its tensors, and its file is the base's.

    So each group that the merge changes is read, and from then on offloaded to memory.
    """
    for group in groups:
        if group.offload_to_disk_path is not None:
            group.onload_()
            group.offload_to_disk_path = None
            for tensor in _tensors_of(group):
                tensor.data = tensor.data.to(group.offload_device)
    yield
    for group in groups:  # with a stream, it onloads from these pinned copies
        group.cpu_param_dict = group._init_cpu_param_dict()
