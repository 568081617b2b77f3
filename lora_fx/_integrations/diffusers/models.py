"""Layers that diffusers has fused, so that an adapter on the originals would not run."""

from collections.abc import Callable

from torch import nn

from ..._model.bypass import BYPASS_CHECK
from ..._model.tree import is_subclass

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
