"""`lx.functional` for a pipeline. It copies no model, so a change of adapter costs little."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from ..._call.functional import Functional, functional
from ..._errors import MismatchError, UnsupportedError, listing
from ..._model.parts import entries_of_part, part_names
from ..._model.row_axes import RowAxis, row_arrangements
from ..._model.tree import ends_with, is_bound, walk
from ..._value.adapter import assemble
from ..._value.entries import Entry, Factors, pack, unpack, untied
from ..._value.origin import Origin
from ..._value.selection import Selection, Value, require_value
from .bound_pipeline import BoundPipeline, Held, bound_class
from .components import Components
from .control import WAY_OUT, is_too_wide
from .steering import Applied, Share

if TYPE_CHECKING:
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline

# A pipeline and its scheduler keep the step that a call has reached, so its calls take turns.
_TURNS = weakref.WeakKeyDictionary[Any, Any]()


class PipelineFunction:
    """It runs the pipeline as it is at the time of the call, with its own scheduler and hooks."""

    def __init__(self, pipeline: "DiffusionPipeline", row_axis: RowAxis, synced: bool) -> None:
        components = Components(pipeline)
        if isinstance(pipeline, BoundPipeline) or is_bound(components):
            raise UnsupportedError("the pipeline is bound: pass the original to lx.functional")
        row_arrangements(dict(walk(components)), row_axis)  # raises for a name that is no module's
        self.pipeline, self.row_axis, self.synced = pipeline, row_axis, synced
        self._functions: dict[str, Functional] = {}

    def __call__(
        self, adapter: Value, /, *args: Any, enabled: bool | Tensor = True, **kwargs: Any
    ) -> Any:
        """The pipeline's output on `args` and `kwargs`, with the adapter."""
        require_value(adapter)
        pipeline, entries = self.pipeline, entries_of(adapter)
        models: dict[str, Any] = Components(pipeline)._modules
        if odd := [name for name in part_names(entries) if name not in models]:
            title = f"the adapter is for parts that this {type(pipeline).__name__} does not have"
            raise MismatchError(listing(title, odd))
        if is_too_wide(models, entries):
            raise MismatchError(f"lx.functional cannot take this adapter, as {WAY_OUT}")
        linear, stand_ins = {}, dict[str, Callable[..., Applied]]()
        for name in part_names(entries):
            own, function = entries_of_part(entries, name), self._of(name, models[name])
            share = Share(function, share_of(adapter, own, Origin()), tuple(own))
            linear[name], stand_ins[name] = takes_a_strength(own), functools.partial(Applied, share)
        twin: Any = object.__new__(_twin_class(cast(type, type(pipeline))))
        selection = adapter if isinstance(adapter, Selection) else None
        object.__setattr__(twin, "__dict__", vars(pipeline))
        object.__setattr__(twin, "_lora_fx_held", Held(linear, selection, Origin(), stand_ins))
        with _TURNS.setdefault(pipeline, threading.RLock()):
            return twin(*args, enabled=enabled, **kwargs)

    def _of(self, name: str, model: nn.Module) -> Functional:
        known = self._functions.get(name)
        if known is None or known.model is not model:
            axes = axes_in(model, name, self.row_axis)
            known = self._functions[name] = functional(model, row_axis=axes, synced=self.synced)
        return known


def entries_of(adapter: Value) -> dict[str, Entry]:
    return {} if adapter is None else unpack(adapter.layout, adapter.tensors)


def share_of(adapter: Value, entries: Mapping[str, Entry], origin: Origin) -> Value:
    """One component's entries, on the same tensors, as a value of the adapter's kind."""
    layout, tensors = pack(entries)
    if isinstance(adapter, Selection):
        return dataclasses.replace(adapter, layout=layout, tensors=tensors)
    return assemble(layout, tensors, origin)


def takes_a_strength(entries: dict[str, Entry]) -> bool:
    return all(isinstance(f, Factors) and f.magnitude is None for f in untied(entries).values())


def axes_in(model: nn.Module, name: str, row_axis: RowAxis) -> RowAxis:
    """The declarations that concern one component, with paths that start there."""
    if not isinstance(row_axis, Mapping):
        return row_axis
    paths = [path for path, _ in walk(model)]
    axes = {"" if k == name else k.removeprefix(f"{name}."): axis for k, axis in row_axis.items()}
    return {k: axis for k, axis in axes.items() if any(ends_with(path, k) for path in paths)}


@functools.cache
def _twin_class(cls: type) -> type:
    """A bound pipeline's class, for an object that has the real one's attribute dict."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (bound_class(cls),), {"__slots__": ("_lora_fx_held",), **names})
