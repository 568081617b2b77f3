"""The class of a bound pipeline: its calls take `enabled=`, and honour the scale."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from torch import Tensor, nn

from ..._bind.merge import merge
from ..._bind.saving import bound_in
from ..._call.arguments import is_off
from ..._call.conventions import Kwargs, Method
from ..._errors import RowError
from ..._libraries import load_integrations
from ..._model.parts import entries_of_whole
from ..._model.pipelines import as_module
from ..._model.tree import is_bound
from ..._value.adapter import as_adapter, assemble
from ..._value.entries import pack
from ..._value.origin import Origin
from ..._value.selection import Selection
from .bound import refusals
from .components import is_text_encoder, models_of
from .memory import reclaim_adapter, without_slots
from .steering import Run, Steered, Steering, by_prompt, has_peft_layers, scale_in

if TYPE_CHECKING:
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline

_RUNNING: ContextVar[Run | None] = ContextVar("lora_fx_pipeline_call", default=None)
_PROMPTS = re.compile(r"(negative_)?prompt(_\d)?")
_OFFLOADS = ("enable_model_cpu_offload", "enable_sequential_cpu_offload", "enable_group_offload")
# The families that put the images of one prompt side by side. Some others repeat the whole batch.
_SIDE_BY_SIDE = tuple(
    f"diffusers.pipelines.{family}."
    for family in (
        *("stable_diffusion", "stable_diffusion_xl", "stable_diffusion_3"),
        *("flux", "wan", "qwenimage"),
    )
)


class Held(NamedTuple):
    """What a bound pipeline knows besides its components."""

    is_linear: dict[str, bool]  # for each adapted component: whether it can take a strength
    selection: Selection | None
    origin: Origin
    # In a call of `lx.functional` the components are not bound, and these apply the adapter.
    stand_ins: Mapping[str, Callable[[nn.Module, Steering], Steered]] = {}


class BoundPipeline:
    """Mixed into the class of what `lx.bind` returns for a pipeline."""

    _lora_fx_class: type
    _lora_fx_held: Held

    @property
    def adapter(self) -> Any:  # whichever kind was bound
        """The current value of the adapter or selection, on the components' own storage."""
        held = self._lora_fx_held
        if held.selection is not None or not held.is_linear:
            return held.selection
        parts = {name: as_adapter(bound_in(vars(self)[name]).adapter) for name in held.is_linear}
        return assemble(*pack(entries_of_whole(parts)), held.origin)

    def __getattribute__(self, name: str) -> object:
        value, run = super().__getattribute__(name), _RUNNING.get()
        if run is None or run.pipeline is not self:
            return value
        held: Held = super().__getattribute__("_lora_fx_held")
        if name not in held.is_linear:
            return value
        repeats = 1 if is_text_encoder(name) else run.images
        steering = Steering(run, repeats, held.is_linear[name])
        return held.stand_ins.get(name, Steered)(value, steering)

    def __reduce_ex__(self, _: object) -> tuple[object, ...]:
        return _blank, (self._lora_fx_class,), vars(self)


def _blank(cls: type) -> object:
    load_integrations()
    return object.__new__(bound_class(cls))


@functools.cache
def bound_class(cls: type) -> type:
    wrappers: dict[str, Callable[[Method], Method]] = {
        "__call__": _steering,
        "encode_prompt": _steering,
        "save_pretrained": _saving_merged,
        **dict.fromkeys(_OFFLOADS, _offloading_the_base),
    }
    methods = {
        name: functools.wraps(method)(wrap(method))
        for name, wrap in wrappers.items()
        if inspect.isfunction(method := inspect.getattr_static(cls, name, None))
    }
    # diffusers looks a pipeline up by the name of its class.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_lora_fx_class": cls}
    return type(cls.__name__, (BoundPipeline, cls), refusals(cls) | methods | names)


@contextmanager
def _running(run: Run | None) -> Iterator[None]:
    token = _RUNNING.set(run)
    try:
        yield
    finally:
        _RUNNING.reset(token)


def _steering(method: Method) -> Method:
    signature = inspect.signature(method)

    def call(
        self: BoundPipeline, /, *args: object, enabled: bool | Tensor = True, **kwargs: object
    ) -> object:
        given = signature.bind(self, *args, **kwargs)
        given.apply_defaults()
        arguments, run = given.arguments | kwargs, _RUNNING.get()
        if run is None or run.pipeline is not self:
            run = _new_run(self, enabled, arguments)
            for values in list(run.by_prompt.values())[:1]:  # one text for all would be one row
                for name, text in given.arguments.items():
                    if isinstance(text, str) and _PROMPTS.fullmatch(name):
                        given.arguments[name] = [text] * len(values)
                args, kwargs = given.args[1:], given.kwargs
        elif enabled is not True:  # from a callback
            run = replace(run, enabled=enabled, by_prompt=_choice(self, enabled, arguments))
        if arguments.get("lora_scale") is not None:
            run = replace(run, scale=lambda: arguments["lora_scale"])
            if "lora_scale" in given.arguments and not _others_take_a_scale(self):
                given.arguments["lora_scale"] = None
                args, kwargs = given.args[1:], given.kwargs
        with _running(run):
            return method(self, *args, **kwargs)

    return call


def _others_take_a_scale(pipeline: BoundPipeline) -> bool:
    """If not, diffusers is spared it. Without PEFT, its own scaling fails on transformers 5."""
    ours = pipeline._lora_fx_held.is_linear
    models = models_of(cast("DiffusionPipeline", pipeline))
    return any(
        has_peft_layers(model) or (is_text_encoder(name) and name not in ours and is_bound(model))
        for name, model in models.items()
    )


def _choice(
    pipeline: BoundPipeline, enabled: bool | Tensor, arguments: Kwargs
) -> dict[str, Tensor]:
    choice = {} if is_off(enabled) else by_prompt(pipeline._lora_fx_held.selection, enabled)
    prompts = arguments.get("prompt")
    prompts = arguments.get("prompt_embeds") if prompts is None else prompts
    count = len(prompts) if isinstance(prompts, Sized) and not isinstance(prompts, str) else 1
    for name, values in choice.items():
        if len(values) != count:
            raise RowError(
                f"expected {name} for each of the call's {count} prompt(s), got {len(values)}. "
                "Do not repeat them for guidance or for several images"
            )
    return choice


def _new_run(pipeline: BoundPipeline, enabled: bool | Tensor, arguments: Kwargs) -> Run:
    choice = _choice(pipeline, enabled, arguments)
    counts = [n for name, n in arguments.items() if name.endswith("_per_prompt")]
    images = next((n for n in counts if isinstance(n, int)), 1)
    family = pipeline._lora_fx_class.__call__.__module__
    if choice and images > 1 and not family.startswith(_SIDE_BY_SIDE):
        raise RowError(
            f"cannot tell in which order {type(pipeline).__name__} puts the {images} images of "
            "each prompt: repeat the prompts and their ids instead"
        )
    for name in pipeline._lora_fx_held.is_linear:
        reclaim_adapter(vars(pipeline)[name])
    return Run(pipeline, enabled, choice, images, lambda: scale_in(arguments))


def _offloading_the_base(method: Method) -> Method:
    def call(self: "DiffusionPipeline", /, *args: object, **kwargs: object) -> None:
        with _running(None):  # a pipeline sets model offload up again at the end of each call
            with without_slots(models_of(self).values()) as slots:
                method(self, *args, **kwargs)
            device = self._execution_device
        for own in slots:
            own.to(device)

    return call


def _saving_merged(method: Method) -> Method:
    """`from_pretrained` builds plain models, so only merged weights can reload with the adapter."""

    def call(self: BoundPipeline, /, *args: object, **kwargs: object) -> None:
        if self.adapter is None:
            method(self, *args, **kwargs)
            return
        merged = merge(self)
        vars(merged).update({name: as_module(m) for name, m in models_of(merged).items()})
        method(merged, *args, **kwargs)

    return call
