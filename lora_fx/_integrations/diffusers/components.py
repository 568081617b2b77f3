"""A pipeline as a module, whose children are the components that an adapter may change."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeGuard

from torch import nn

from ..._errors import FileError
from ..._libraries import require_api
from ..._model.tree import is_a, is_subclass
from ..._torch.constant import class_constant

if TYPE_CHECKING:
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline

# An adapter's `origin.family`. For a bare denoiser it ends in the prefix of its keys in a file.
PIPELINE, UNET, TRANSFORMER = "diffusers.pipeline", "diffusers.unet", "diffusers.transformer"

_ADAPTABLE = re.compile(r"(unet|transformer|text_encoder)(_\d+)?")


def is_pipeline(value: object) -> "TypeGuard[DiffusionPipeline]":
    return is_a(value, "diffusers", "DiffusionPipeline")


@class_constant
def is_model_class(cls: type) -> bool:
    return is_subclass(cls, "diffusers", "ModelMixin")


def is_text_encoder(name: str) -> bool:
    return name.startswith("text_encoder")


def models_of(pipeline: "DiffusionPipeline") -> dict[str, nn.Module]:
    """Every component that is a module."""
    found = {name: vars(pipeline).get(name) for name in pipeline.config}
    return {name: model for name, model in found.items() if isinstance(model, nn.Module)}


def load_pipeline(name: str) -> "DiffusionPipeline | None":
    """The pipeline in a folder or a repository, or None if that holds some other model."""
    from transformers.utils.hub import has_file

    try:
        if not has_file(name, "model_index.json"):
            return None
        from diffusers.pipelines.pipeline_utils import DiffusionPipeline

        pipeline: DiffusionPipeline = DiffusionPipeline.from_pretrained(name)
    except Exception as error:  # diffusers and the hub raise many kinds
        reason = str(error).strip().partition("\n")[0]
        raise FileError(f"cannot load the model {name!r}: {reason}") from error
    return pipeline


def loadable(cls: type) -> list[str]:
    """The components into which a class of pipeline loads LoRA files."""
    if hasattr(cls, "lora_state_dict"):
        api = {"loaders.lora_base.LoraBaseMixin._lora_loadable_modules": None}
        require_api("diffusers", "an adapter for a pipeline", api)
    return list(getattr(cls, "_lora_loadable_modules", ()))


def kind_of(model: nn.Module) -> str | None:
    """`UNET` or `TRANSFORMER`, if this is a denoiser."""
    if not is_model_class(type(model)):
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
