"""`PipelineLibrary`: what lora_fx asks about an object that holds models and is no module."""

from typing import Any, Protocol

from torch import nn

from .._errors import OptionError
from .._libraries import first
from .._value.adapter import Adapter
from .._value.selection import Value
from .placements import PLACEMENTS
from .row_axes import RowAxis

Pipeline = Any  # of a class that only its own library's integration can name


class PipelineLibrary(Protocol):
    def owns(self, value: object) -> bool:
        """Whether this is one of the library's pipelines. The other methods get only those."""

    def as_module(self, pipeline: Pipeline) -> nn.Module:
        """A module whose children are the pipeline's models that an adapter may change."""

    def bind(self, pipeline: Pipeline, adapter: Value, row_axis: RowAxis) -> Pipeline:
        """A new pipeline whose models are bound."""

    def functional(self, pipeline: Pipeline, row_axis: RowAxis, synced: bool) -> Any:
        """The pipeline's call as a function of its adapter."""

    def merge(
        self, pipeline: Pipeline, adapter: Adapter | None, copy: bool, dequantize: bool
    ) -> Pipeline:
        """A new pipeline whose models are merged."""

    def adapter_to_save(self, pipeline: Pipeline) -> Value:
        """The adapter of a bound pipeline, or None."""


PIPELINES: list[PipelineLibrary] = []  # filled by _integrations/__init__.py


def pipeline_library(pipeline: object) -> PipelineLibrary:
    """The library of a model that is no module."""
    for library in PIPELINES:
        if library.owns(pipeline):
            return library
    raise OptionError(f"the model must be a torch.nn.Module, got {type(pipeline).__name__}")


def as_module(model: object) -> nn.Module:
    """The model as a module whose tensors can be read. For a pipeline, the parent of its models."""
    module = model if isinstance(model, nn.Module) else pipeline_library(model).as_module(model)
    readable = first(placement.readable_copy(module) for placement in PLACEMENTS)
    return module if readable is None else readable
