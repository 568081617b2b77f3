"""A pipeline as a module, whose children are the components that an adapter may change."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeGuard

from torch import nn

from ..._model.describe import IDENTITY
from ..._model.row_axes import KNOWN_ROWS
from ..._model.targets import HEADS
from ..._model.tree import AS_MODULE, is_a, is_under, plain_class
from ..._routing.spans import FIRST
from ..._value.origin import Origin

if TYPE_CHECKING:
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline

# An adapter's `origin.family`. For a bare denoiser it ends in the prefix of its keys in a file.
PIPELINE, UNET, TRANSFORMER = "diffusers.pipeline", "diffusers.unet", "diffusers.transformer"

_ADAPTABLE = re.compile(r"(unet|transformer|text_encoder)(_\d+)?")
# Denoisers in which the input of every layer has the batch on its first axis.
_BATCH_FIRST = (
    "UNet2DConditionModel",
    "SD3Transformer2DModel",
    "FluxTransformer2DModel",
    "WanTransformer3DModel",
    "QwenImageTransformer2DModel",
)


def is_pipeline(value: object) -> "TypeGuard[DiffusionPipeline]":
    return is_a(value, "diffusers", "DiffusionPipeline")


def is_text_encoder(name: str) -> bool:
    return name.startswith("text_encoder")


def models_of(pipeline: "DiffusionPipeline") -> dict[str, nn.Module]:
    """Every component that is a module."""
    found = {name: vars(pipeline).get(name) for name in pipeline.config}
    return {name: model for name, model in found.items() if isinstance(model, nn.Module)}


def loadable(cls: type) -> list[str]:
    """The components into which a class of pipeline loads LoRA files."""
    return list(getattr(cls, "_lora_loadable_modules", ()))


def kind_of(model: nn.Module) -> str | None:
    """`UNET` or `TRANSFORMER`, if this is a denoiser."""
    if not is_a(model, "diffusers", "ModelMixin"):
        return None
    names = " ".join(cls.__name__ for cls in type(model).__mro__)
    return UNET if "UNet" in names else TRANSFORMER if "Transformer" in names else None


class Components(nn.Module):
    """The denoisers and text encoders of a pipeline.

    The autoencoder is left out. Its layers have the names of a denoiser's, so targets such as
    "to_q" would take them, and diffusers loads no adapter into it.
    """

    def __init__(
        self, pipeline: "DiffusionPipeline", models: Mapping[str, nn.Module] | None = None
    ) -> None:
        super().__init__()
        self.pipeline_class: type = getattr(type(pipeline), "_lora_fx_class", type(pipeline))
        for name, model in (models or models_of(pipeline)).items():
            if _ADAPTABLE.fullmatch(name) or name in loadable(self.pipeline_class):
                self.add_module(name, model)


@AS_MODULE.register
def _as_module(model: object) -> nn.Module | None:
    return Components(model) if is_pipeline(model) else None


@HEADS.register
def _left_out_by_default(module: nn.Module) -> list[nn.Module] | None:
    """The default targets are those that diffusers can load, which Flux's T5 is not among."""
    if not isinstance(module, Components):
        return None
    known = loadable(module.pipeline_class)
    return [m for name, m in module.named_children() if is_text_encoder(name) and name not in known]


@IDENTITY.register
def _identity(model: nn.Module) -> Origin | None:
    if isinstance(model, Components):
        cls = model.pipeline_class
        return Origin(base_class=(cls.__module__, cls.__name__), family=PIPELINE)
    return None if (kind := kind_of(model)) is None else Origin(family=kind)


@KNOWN_ROWS.register
def _known_rows(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    roots = [path for path, module in modules.items() if _is_batch_first(module)]
    return {path: FIRST for path in modules if any(is_under(path, root) for root in roots)}


def _is_batch_first(module: nn.Module) -> bool:
    """A subclass may have a forward of its own, so it does not count."""
    cls = plain_class(module)
    return cls.__name__ in _BATCH_FIRST and cls.__module__.startswith("diffusers.")
