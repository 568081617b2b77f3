"""What lora_fx knows of a diffusers model, such as the layers that it has fused."""

from collections.abc import Mapping

from torch import Tensor, nn

from ..._call.conventions import CallConvention, Kwargs
from ..._model.libraries import ModelLibrary
from ..._model.tree import Modules, is_subclass, is_under, plain_class
from ..._routing.spans import FIRST
from ..._torch.constant import class_constant
from ..._value.origin import Origin
from ..._value.selection import Selection
from ..transformers.origin import is_pretrained_class
from .bound import model_mixin
from .caches import KnownBlock, give_own_hooks
from .components import PIPELINE, Components, is_model_class, is_text_encoder, kind_of, loadable
from .memory import hooks_in
from .steering import scale_in, steered
from .text_encoders import TextEncoder, refuse_a_lost_scale

# The layers that `fuse_qkv_projections` makes, and those whose weights it copies into each.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
# Denoisers in which the input of every layer has the batch on its first axis.
_BATCH_FIRST = (
    "UNet2DConditionModel",
    "SD3Transformer2DModel",
    "FluxTransformer2DModel",
    "WanTransformer3DModel",
    "QwenImageTransformer2DModel",
)


class Diffusers(ModelLibrary):
    def identity(self, model: nn.Module) -> Origin | None:
        if isinstance(model, Components):
            cls = model.pipeline_class
            return Origin(base_class=(cls.__module__, cls.__name__), family=PIPELINE)
        return None if (kind := kind_of(model)) is None else Origin(family=kind)

    def heads(self, module: nn.Module) -> list[nn.Module]:
        """The default targets are those that diffusers can load, which Flux's T5 is not among."""
        if not isinstance(module, Components):
            return []
        known = loadable(module.pipeline_class)
        return [
            m for name, m in module.named_children() if is_text_encoder(name) and name not in known
        ]

    def row_arrangements(self, modules: Modules) -> dict[str, str]:
        roots = [path for path, module in modules.items() if _is_batch_first(module)]
        return {path: FIRST for path in modules if any(is_under(path, root) for root in roots)}

    def can_bypass(self, cls: type) -> bool:
        return any(_is_attention(cls))

    def bypass(self, parent: nn.Module, name: str) -> str | None:
        is_newer, is_older = _is_attention(type(parent))
        # The older class keeps its flag and its fused layers when it is unfused.
        if not (is_newer or (is_older and "Fused" in type(parent.processor).__name__)):
            return None
        # A fused layer counts unless the flag says otherwise, so a release that renames it refuses.
        if not getattr(parent, "fused_projections", True):
            return None
        for fused, parts in _FUSED.items():
            if name in parts and fused in parent._modules:
                return (
                    f"fuse_qkv_projections() has copied its weight into {fused!r}, which runs in "
                    "its place. Call unfuse_qkv_projections(), or lx.merge the adapter before "
                    "fusing"
                )
        return None

    def after_copy(self, model: nn.Module) -> None:
        give_own_hooks(model)

    def root_mixins(self, cls: type) -> list[type]:
        mixins = [model_mixin(cls)] if is_model_class(cls) else []
        is_encoder = is_pretrained_class(cls) and not hasattr(cls, "generate")
        return [*mixins, TextEncoder] if is_encoder else mixins

    def inner_mixins(self, cls: type) -> list[type]:
        is_block = cls.__module__.startswith("diffusers.") and "Block" in cls.__name__
        return [KnownBlock] if is_block else []


class DiffusersCalls(CallConvention):
    def steer(
        self, model: nn.Module, selection: Selection | None, kwargs: Kwargs
    ) -> tuple[Selection | None, Tensor | None] | None:
        return steered(model, selection, kwargs)

    def takes_steering(self, cls: type) -> bool:
        return is_model_class(cls)

    def steering_argument(self, kwargs: Mapping[str, object]) -> str | None:
        scale = scale_in(kwargs)
        return '"scale"' if scale is not None and scale != 1 else None

    def before_call(self, model: nn.Module) -> None:
        refuse_a_lost_scale(model)

    def reuses_outputs(self, model: nn.Module) -> bool:
        return any(hook._is_stateful for hook in hooks_in(model))


def _is_batch_first(module: nn.Module) -> bool:
    """A subclass may have a forward of its own, so it does not count."""
    cls = plain_class(module)
    return cls.__name__ in _BATCH_FIRST and cls.__module__.startswith("diffusers.")


@class_constant  # Dynamo cannot trace a walk over these classes' bases
def _is_attention(cls: type) -> tuple[bool, bool]:
    """Whether it is of diffusers' newer kind of attention, and whether of the older."""
    is_older = is_subclass(cls, "diffusers", "Attention")
    is_theirs = any(parent.__module__.startswith("diffusers.") for parent in cls.__mro__)
    return is_theirs and hasattr(cls, "fuse_projections") and not is_older, is_older
