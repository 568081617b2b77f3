"""Layers that diffusers has fused, so that an adapter on the originals would not run."""

from collections.abc import Callable

from torch import nn

from ..._model.bypass import BYPASS_CHECK
from ..._model.tree import is_subclass
from ..._torch.constant import class_constant

# The layers that `fuse_qkv_projections` makes, and those whose weights it copies into each.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


@class_constant  # Dynamo cannot trace a walk over these classes' bases
def _is_attention(cls: type) -> tuple[bool, bool]:
    """Whether it is of diffusers' newer kind of attention, and whether of the older."""
    is_newer = is_subclass(cls, "diffusers", "AttentionModuleMixin")
    return is_newer, is_subclass(cls, "diffusers", "Attention")


@BYPASS_CHECK.register
def _check_for(cls: type) -> Callable[[nn.Module, str], str | None] | None:
    is_newer, is_older = _is_attention(cls)
    return _fused_away if is_newer else _fused_away_by_processor if is_older else None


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
