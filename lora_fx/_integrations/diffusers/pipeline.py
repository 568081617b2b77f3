"""`lx.bind` and `lx.merge` for a pipeline. Each gives a new one with components of its own."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from torch import nn

from ..._bind.bind import bind
from ..._bind.merge import merge
from ..._bind.saving import adapter_of
from ..._bind.unbind import unbind
from ..._errors import UnsupportedError
from ..._libraries import require_names
from ..._model.describe import describe
from ..._model.fit import require_fit
from ..._model.owned import owned_copy
from ..._model.parts import entries_of_part, origin_of_part
from ..._model.pipelines import PipelineLibrary
from ..._model.row_axes import RowAxis, row_arrangements
from ..._model.tree import is_a, is_bound, walk
from ..._value.adapter import Adapter
from ..._value.origin import Origin
from ..._value.selection import Selection, Value
from .bound_pipeline import BoundPipeline, Held, bound_class
from .caches import follow_timesteps_of
from .components import Components, is_pipeline, models_of
from .control import fitted_models
from .function import PipelineFunction, axes_in, entries_of, share_of, takes_a_strength
from .steering import by_prompt

if TYPE_CHECKING:
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline


class DiffusersPipelines(PipelineLibrary):
    def owns(self, value: object) -> bool:
        return is_pipeline(value)

    def as_module(self, pipeline: "DiffusionPipeline") -> nn.Module:
        return Components(pipeline)

    def bind(self, pipeline: "DiffusionPipeline", adapter: Value, row_axis: RowAxis) -> object:
        if isinstance(pipeline, BoundPipeline) or is_bound(Components(pipeline)):
            raise UnsupportedError(
                "the pipeline is already bound: bind the original pipeline instead"
            )
        selection = adapter if isinstance(adapter, Selection) else None
        entries = entries_of(adapter)
        models = fitted_models(type(pipeline), models_of(pipeline), entries)
        components = Components(pipeline, models)
        require_fit(components, entries, int(selection is not None))
        by_prompt(selection, True)  # these two raise for what no call could run
        row_arrangements(dict(walk(components)), row_axis)
        is_linear, origin = {}, adapter.origin if isinstance(adapter, Adapter) else Origin()
        for name, model in models.items():
            if own := entries_of_part(entries, name):
                full = origin_of_part(origin, name).full
                share = share_of(adapter, own, describe(model, own, full))
                models[name] = bind(model, share, row_axis=axes_in(model, name, row_axis))
                is_linear[name] = takes_a_strength(own)
            else:
                models[name] = owned_copy(model, requires_grad=lambda _: False)
        held = Held(is_linear, selection, describe(components, entries, origin.full))
        return _rebuilt(pipeline, bound_class(cast(type, type(pipeline))), models, held)

    def functional(self, pipeline: "DiffusionPipeline", row_axis: RowAxis, synced: bool) -> object:
        return PipelineFunction(pipeline, row_axis, synced)

    def merge(
        self, pipeline: "DiffusionPipeline", adapter: Adapter | None, copy: bool, dequantize: bool
    ) -> object:
        models, cls = models_of(pipeline), type(pipeline)
        if isinstance(pipeline, BoundPipeline):
            if adapter is not None:
                raise UnsupportedError(
                    "a bound pipeline has an adapter already: call lx.merge(bound), or merge "
                    "into the plain pipeline"
                )
            adapter, cls = pipeline.adapter, pipeline._lora_fx_class
            models |= {name: unbind(models[name])[0] for name in pipeline._lora_fx_held.is_linear}
        if isinstance(adapter, Adapter):
            models = fitted_models(cls, models, adapter)
        merged = merge(nn.ModuleDict(models), adapter, copy=copy, dequantize=dequantize)
        return _rebuilt(pipeline, cls, dict(merged.items()), None)

    def adapter_to_save(self, pipeline: object) -> Value:
        if not isinstance(pipeline, BoundPipeline):
            return None
        for name in pipeline._lora_fx_held.is_linear:
            adapter_of(vars(pipeline)[name])  # warns of changes to the base, which are not saved
        adapter: Value = pipeline.adapter
        return adapter


def _rebuilt(
    pipeline: "DiffusionPipeline", cls: type, models: Mapping[str, nn.Module], held: Held | None
) -> object:
    """The pipeline with other models. A new call of `__init__` would lose its settings."""
    new: DiffusionPipeline = object.__new__(cls)
    state = vars(new)
    state.update(vars(pipeline), **models)
    state.pop("_lora_fx_held", None)
    if held is not None:
        state["_lora_fx_held"] = held
    # A scheduler keeps the step that a call has reached, and a textual inversion adds tokens.
    adds_tokens = hasattr(cls, "load_textual_inversion")
    for name in pipeline.config:
        if name in state and ("scheduler" in name or (adds_tokens and "tokenizer" in name)):
            state[name] = copy.deepcopy(state[name])
    for model in models.values():
        follow_timesteps_of(new, model)
    held_lists = [value for value in state.values() if isinstance(value, list)]
    # Each of these hooks offloads a model of the original pipeline.
    if any(is_a(item, "accelerate", "UserCpuOffloadHook") for own in held_lists for item in own):
        require_names("diffusers", "model offload", pipeline, "_all_hooks _offload_device")
    if state.get("_all_hooks"):
        new.enable_model_cpu_offload(device=state["_offload_device"])
    return new
