"""diffusers' block caches. A bound or merged copy fills its own, and follows its own pipeline."""

import copy
import functools
from contextlib import suppress
from types import CellType, FunctionType

from torch import nn

from ..._libraries import require_names
from ..._model.exposure import globals_in
from ..._model.tree import is_a
from .components import is_pipeline
from .memory import hooks_in, registries


def give_own_hooks(model: nn.Module) -> None:
    """Else a hook that is added to a copy, or a cache that it fills, would show in the original."""
    copies: dict[int, object] = {}
    for registry in registries(model):
        registry._hook_order = list(registry._hook_order)
        for hook in registry.hooks.values():
            for name, value in vars(hook).items():
                if is_a(value, "diffusers", "StateManager"):
                    require_names("diffusers", "a block cache", value, "_state_cache")
                    fresh = copy.copy(value)
                    fresh._state_cache = {}
                    vars(hook)[name] = copies.setdefault(id(value), fresh)
                elif name in ("state", "shared_state") or type(value).__name__.endswith("State"):
                    vars(hook)[name] = copies.setdefault(id(value), copy.copy(value))


def follow_timesteps_of(pipeline: object, model: nn.Module) -> None:
    """Some caches are given `lambda: pipe.current_timestep`, which reads the original pipeline."""
    for hook in hooks_in(model):
        vars(hook).update(_callbacks_for(pipeline, hook, ()))


def _callbacks_for(pipeline: object, holder: object, above: tuple[int, ...]) -> dict[str, object]:
    callbacks = {name: f for name, f in vars(holder).items() if name.endswith("_callback")}
    return {name: _reading(pipeline, f, above) for name, f in callbacks.items()}


def _reading(pipeline: object, value: object, above: tuple[int, ...]) -> object:
    """A callback, or what it holds, with `pipeline` in place of any other. `above` ends cycles."""
    if is_pipeline(value):
        return pipeline
    if id(value) in above:
        return value
    above = (*above, id(value))
    if is_a(value, "diffusers", "FasterCacheConfig"):  # its default callbacks read the timestep
        config = copy.copy(value)
        vars(config).update(_callbacks_for(pipeline, value, above))
        return config
    if isinstance(value, functools.partial):
        args = [_reading(pipeline, arg, above) for arg in value.args]
        return functools.partial(value.func, *args, **value.keywords)
    if not isinstance(value, FunctionType):
        return value
    scope = {k: value.__globals__[k] for k in globals_in(value.__code__) & value.__globals__.keys()}
    others = {name: pipeline for name, held in scope.items() if is_pipeline(held)}
    scope = scope | others if others else value.__globals__
    cells = [_cell_reading(pipeline, cell, above) for cell in value.__closure__ or ()]
    defaults = tuple(_reading(pipeline, default, above) for default in value.__defaults__ or ())
    twin = FunctionType(value.__code__, scope, value.__name__, defaults, tuple(cells))
    twin.__kwdefaults__ = value.__kwdefaults__
    return twin


def _cell_reading(pipeline: object, cell: CellType, above: tuple[int, ...]) -> CellType:
    if cell == CellType():  # the variable has no value yet
        return cell
    held = _reading(pipeline, cell.cell_contents, above)
    return cell if held is cell.cell_contents else CellType(held)


class KnownBlock:
    """The caches look a block up by its exact class, and `lx.bind` gives it a new one."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        with suppress(ImportError, AttributeError, ValueError):  # a cache refuses unknown blocks
            from diffusers.hooks._helpers import TransformerBlockRegistry as Blocks

            Blocks.register(cls, copy.copy(Blocks.get(vars(cls).get("_lora_fx_class", cls))))
