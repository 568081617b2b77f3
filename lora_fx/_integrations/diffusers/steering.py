"""What one call asks of an adapter: `attention_kwargs={"scale": s}`, and a choice for each prompt.

Nothing is stored on a model. While a bound pipeline runs, it sees each adapted component through
a `Steered` stand-in, which adds the call's settings to the component's arguments as tensors.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._bind.entrance import Entrance
from ..._call.apart import method_at
from ..._call.arguments import is_off
from ..._call.conventions import Kwargs, Method, main_input
from ..._call.functional import Functional
from ..._errors import OptionError, RowError
from ..._model.tree import is_under, unwrap, walk
from ..._value.selection import Selection, Value
from ..._value.validate import is_number
from .components import is_model_class

# The arguments in which diffusers' models and pipelines take {"scale": s}.
SCALE_HOLDERS = ("attention_kwargs", "cross_attention_kwargs", "joint_attention_kwargs")
# The keyword by which a stand-in gives "scale", and the "ids", "strength" and "weights" by row.
_SETTINGS = "lora_fx_settings"


def scale_in(kwargs: Mapping[str, object]) -> object:
    """The scale among a call's keyword arguments, or None."""
    for name in SCALE_HOLDERS:
        holder = kwargs.get(name)
        if isinstance(holder, dict) and holder.get("scale") is not None:
            return holder["scale"]
    return None


def has_peft_layers(model: nn.Module) -> bool:
    """Whether diffusers has loaded an adapter of its own into the base, which takes a scale too."""
    return "peft_config" in unwrap(model).__dict__


def _take_scale(model: nn.Module, kwargs: Kwargs) -> object:
    """diffusers compares the scale with 1, which would compile a graph for each value."""
    scale = scale_in(kwargs)
    for name in () if has_peft_layers(model) else SCALE_HOLDERS:
        holder = kwargs.get(name)
        if isinstance(holder, dict):
            kwargs[name] = {key: value for key, value in holder.items() if key != "scale"}
    return scale


def _as_strength(scale: object) -> Tensor:
    if isinstance(scale, Tensor) and scale.numel() == 1:
        return scale.reshape(()).float()
    if isinstance(scale, (int, float)) and (torch.compiler.is_compiling() or is_number(scale)):
        return torch.ones(()) * scale  # torch.tensor(scale) would compile a graph for each value
    raise OptionError(
        f'"scale" must be one finite number, got {scale!r:.80}; for a strength by prompt or by '
        "block, bind the result of lx.scale"
    )


def _is_one(scale: object) -> bool:
    return not isinstance(scale, Tensor) and is_number(scale) and scale == 1


def steered(
    model: nn.Module, selection: Selection | None, kwargs: Kwargs
) -> tuple[Selection | None, Tensor | None] | None:
    if _SETTINGS in kwargs:
        settings: dict[str, Tensor] = kwargs.pop(_SETTINGS)
    elif scale_in(kwargs) is not None and is_model_class(type(model)):
        scale = _take_scale(model, kwargs)
        if not torch.compiler.is_compiling() and _is_one(scale):
            return None
        settings = {"scale": _as_strength(scale)}
    else:
        return None
    factor = settings.get("scale")
    if selection is None:
        return None, factor
    ids = settings.get("ids", selection.ids)
    weights = settings.get("weights", selection.weights)
    strength = settings.get("strength", selection.strength)
    if factor is not None:
        strength = factor if strength is None else strength * factor.to(strength.device)
    return Selection(selection.layout, selection.tensors, ids, strength, weights), None


def by_prompt(selection: Selection | None, enabled: bool | Tensor) -> dict[str, Tensor]:
    """The parts of a choice that differ from prompt to prompt, by name."""
    parts: dict[str, object] = {"enabled": enabled}
    mixed = selection is not None and selection.weights is not None
    if selection is not None:
        ids = torch.arange(len(selection.tensors[0])) if selection.ids is None else selection.ids
        parts |= {"ids": ids, "weights": selection.weights, "strength": selection.strength}
    found = {}
    for name, values in parts.items():
        if isinstance(values, Tensor):
            axes = values.ndim - (mixed and name in ("ids", "weights"))
            if axes > 1:
                raise RowError(
                    f"a pipeline takes a choice for each prompt, not for each token, and {name} "
                    f"has shape {tuple(values.shape)}"
                )
            if axes and len(values) > 1:
                found[name] = values
    return found


@dataclass
class Run:
    """One call of a bound pipeline."""

    pipeline: object
    enabled: bool | Tensor
    by_prompt: dict[str, Tensor]
    images: int  # for each prompt
    scale: Callable[[], object]  # read at each step, because a callback may change it


@dataclass
class Steering:
    """What that call asks of one adapted component."""

    run: Run
    repeats: int  # how many rows in a row belong to one prompt
    is_linear: bool

    def call(self, function: Method, module: nn.Module, /, *args: object, **kwargs: object) -> Any:
        run, own = self.run, _take_scale(module, kwargs)
        if is_off(run.enabled):
            return function(*args, **kwargs, enabled=False)
        batch = main_input(args, kwargs)
        settings = {name: _by_row(v, self.repeats, batch) for name, v in run.by_prompt.items()}
        enabled = settings.pop("enabled", run.enabled)
        scale = run.scale() if own is None else own
        # A scale of 1 is passed on too, to share the others' graph, if the adapter can take one.
        if scale is not None and (self.is_linear or not _is_one(scale)):
            settings["scale"] = _as_strength(scale)
        if settings:
            kwargs[_SETTINGS] = settings
        return function(*args, **kwargs, enabled=enabled)


class Steered:
    """Acts as an adapted module of a pipeline, and passes for one in `isinstance`."""

    def __init__(self, module: nn.Module, steering: Steering) -> None:
        vars(self)["_steered"] = module, steering

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._steered[0])

    def __getattr__(self, name: str) -> Any:
        module, steering = vars(self)["_steered"]
        value = getattr(module, name)
        if name in ("forward", "generate"):
            return partial(steering.call, value, module)
        return Steered(value, steering) if isinstance(value, Entrance) else value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._steered[0], name, value)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        module, steering = self._steered
        return steering.call(module, module, *args, **kwargs)


class Share(NamedTuple):
    """A component that is not bound, as a function, and its part of the call's adapter."""

    function: Functional
    adapter: Value
    keys: tuple[str, ...]


class Applied(Steered):
    """The same for a module of such a component. Its methods that get tensors take the adapter."""

    def __init__(self, share: Share, module: nn.Module, steering: Steering, path: str = "") -> None:
        vars(self).update(_steered=(module, steering), _share=share, _path=path)

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self)["_steered"][0], name)
        if name == "forward" or (isinstance(value, MethodType) and not hasattr(nn.Module, name)):
            return update_wrapper(partial(self._run, name), value)
        return self._inner(value)

    def __getitem__(self, index: Any) -> Any:
        found = self._steered[0][index]
        return [*map(self._inner, found)] if isinstance(index, slice) else self._inner(found)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._run("__call__", *args, **kwargs)

    def _inner(self, value: object) -> Any:
        """A stand-in for a module inside the component, if it leads to an adapted layer."""
        share: Share = self._share
        modules = walk(share.function.model) if isinstance(value, nn.Module) else ()
        for path, module in modules:
            if module is value and any(is_under(key, path) for key in share.keys):
                return Applied(share, module, self._steered[1], path)
        return value

    def _run(self, name: str, /, *args: object, **kwargs: object) -> Any:
        (module, steering), (function, adapter, _) = self._steered, self._share
        if name != "__call__" and main_input(args, kwargs) is None:
            return self._inner(getattr(module, name)(*args, **kwargs))
        if not self._path and name in ("__call__", "generate"):
            method = function if name == "__call__" else function.generate
            return steering.call(partial(method, adapter), module, *args, **kwargs)

        def apply(*args: object, enabled: bool | Tensor, **kwargs: object) -> Any:
            function.plan.warned = True  # a helper method may well reach no layer
            method = partial(method_at, self._path, name)
            return function._apply_adapter(adapter, enabled, method, args, kwargs)

        return steering.call(apply, module, *args, **kwargs)


def _by_row(values: Tensor, repeats: int, batch: Tensor | None) -> Tensor:
    """A prompt's images lie side by side, and guidance then repeats the batch as a whole."""
    rows = len(values) * repeats
    if batch is None or len(batch) % rows:
        got = "no batch" if batch is None else f"a batch of {len(batch)}"
        raise RowError(
            f"cannot tell which rows belong to which of the {len(values)} prompts: expected a "
            f"multiple of {rows} rows, got {got}. Give each adapter a call of its own"
        )
    return torch.cat([values.repeat_interleave(repeats, 0)] * (len(batch) // rows))
