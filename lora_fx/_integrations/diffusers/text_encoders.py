"""Refusing a scale for a bound text encoder in a pipeline that `lx.bind` did not make.

`encode_prompt` gives its `lora_scale` to no call of the encoder. It searches the encoder's modules
for PEFT's layers, or does nothing where PEFT is not installed. So the only place that shows the
scale is that method's frame. It is read in order to refuse, and never changes a result.
"""

import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from ..._bind.bound import Bound
from ..._errors import UnsupportedError
from ..._model.tree import unwrap
from ..mixins import Mixin
from .bound_pipeline import BoundPipeline
from .components import is_pipeline, kind_of


def refuse_a_lost_scale(model: nn.Module) -> None:
    if "diffusers" not in sys.modules or not isinstance(model, Bound) or not model._lora_fx_below:
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "encode_prompt":
        frame = frame.f_back
    if frame is None or kind_of(model):
        return
    scale, pipeline = frame.f_locals.get("lora_scale"), frame.f_locals.get("self")
    # A modular pipeline's method is static. Any other function may have dealt with its scale.
    home = frame.f_globals.get("__name__", "")
    is_theirs = is_pipeline(pipeline) or home.startswith("diffusers.")
    if is_theirs and scale is not None and scale != 1 and not _is_steered(model, pipeline):
        raise UnsupportedError(
            f"the scale {scale} would not reach this {type(model).__name__}, which was bound apart "
            "from the pipeline: bind the pipeline itself, after any from_pipe, or pass no scale "
            "and bind the result of lx.scale"
        )


def _is_steered(model: nn.Module, pipeline: object) -> bool:
    names = pipeline._lora_fx_held.is_linear if isinstance(pipeline, BoundPipeline) else ()
    return any(unwrap(vars(pipeline)[name]) is model for name in names)


class TextEncoder(Mixin):
    """A compiled call runs none of our Python, but the search for PEFT's layers does."""

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            refuse_a_lost_scale(self)
        return super().named_modules(*args, **kwargs)
