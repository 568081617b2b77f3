"""The ways into a bound model. The outermost call applies the adapter, and inner calls reuse it.

A bound model can be entered at its root, at any module above an adapted layer, or by a method.
"""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._call.conventions import Args, Kwargs, Method
from .._call.engine import run
from .._call.scoring import score
from .._call.traced import ADAPTED
from .._errors import UnsupportedError
from .._model.exposure import globals_in, names_in, steps_of
from .._model.tree import locate
from .._torch.constant import with_own_code
from .._torch.dynamo import never_a_graph
from .._torch.modules import COMPILED_CALL, has_forward_hooks
from .._torch.tensors import pytree
from .._view.twins import Twin
from .binding import Binding
from .bound_call import OUTER, BoundCall, as_given, with_switch
from .tenant_call import TenantCall

When = Callable[["Entrance", bool | Tensor, Args, Kwargs], bool]

_SAVED_FORWARD = "_lora_fx_inner"  # in a pickle: a forward that was set on the instance
_NUMBERS = itertools.count()
_TENSORS = ("weight", "bias", "data")
_WRITES = re.compile("(copy|fill|zero|add|sub|mul|div|clamp|normal|uniform)_")
_CODE_NAME = "lora_fx_entrance"


class Entrance(nn.Module):
    """Mixed into the class of each adapted module of a bound model, and of each one above."""

    _lora_fx_class: type[nn.Module]  # the class that this is mixed into
    _lora_fx_binding: Binding
    _lora_fx_path: str
    _lora_fx_below: tuple[str, ...] = ()  # the paths, from here, of the adapted modules
    _lora_fx_adapted = _lora_fx_in_view = False

    def __setattr__(self, name: str, value: object) -> None:
        if name == "forward" and callable(value):  # it would hide the class's, which enters
            value = _entering_forward(self, value)
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, object]:
        state = dict(cast(Mapping[str, object], super().__getstate__()))  # type: ignore[no-untyped-call]
        if "forward" in state:
            state[_SAVED_FORWARD] = as_given(cast(Method, state.pop("forward")))
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if _SAVED_FORWARD in state:
            self.forward = vars(self).pop(_SAVED_FORWARD)


@never_a_graph(callees=False)
def enter(
    module: Entrance, method: Method, enabled: bool | Tensor, args: Args, kwargs: Kwargs
) -> Any:
    """Return `method(module, *args, **kwargs)` with the adapter applied exactly once."""
    if method is not score and _is_inside(module, enabled):
        return method(module, *args, **kwargs)
    binding, path, below = module._lora_fx_binding, module._lora_fx_path, module._lora_fx_below
    generating = method is getattr(module._lora_fx_class, "generate", None)
    is_eager = not torch.compiler.is_dynamo_compiling()
    if is_eager and id(binding) in OUTER.switches:
        enabled = OUTER.switches[id(binding)] if enabled is True else enabled
        binding.plan.warned = True  # the outer call cannot see which layers this one reaches
    kind = BoundCall if binding.home is None else TenantCall
    call = kind(module, binding, path, below, enabled, (args, kwargs), generating)
    start, given = (score, (args, kwargs)) if method is score else (run, (method, args, kwargs))
    return with_switch(binding, enabled, start, call, *given) if is_eager else start(call, *given)


def log_probs(
    self: Entrance,
    input_ids: Tensor,
    *,
    labels: Tensor | None = None,
    temperature: float = 1.0,
    enabled: bool | Tensor = True,
    **kwargs: Any,
) -> Any:
    """As `lx.functional(model).log_probs`, with the adapter that is bound."""
    return enter(self, score, enabled, (input_ids, labels, temperature), kwargs)


@never_a_graph(callees=True)
def _is_inside(module: Entrance, enabled: bool | Tensor) -> bool:
    """Whether there is nothing to apply, or a call from further out has applied it already."""
    below = module._lora_fx_below
    if not below:
        if enabled is not True and "_lora_fx_binding" not in module.__dict__:
            raise UnsupportedError("a slice of a bound model takes no enabled=: bind the slice")
        return True
    layer = locate(module, below[0])
    inside = isinstance(layer, Twin) or bool(getattr(layer, ADAPTED, False))
    if inside and enabled is not True:
        raise UnsupportedError("enabled= cannot change inside a call: give it to the outermost one")
    return inside


def entering(method: Method, when: When | None = None) -> Method:
    """`method`, taking `enabled=` and running with the adapter: always, or `when` that says so."""

    def call(self: Entrance, /, *args: Any, enabled: bool | Tensor = True, **kwargs: Any) -> Any:
        if self._lora_fx_in_view and enabled is True:  # as for every module but the first
            return method(self, *args, **kwargs)
        if when is None or when(self, enabled, args, kwargs):
            return enter(self, method, enabled, args, kwargs)
        return method(
            self, *args, **(kwargs if enabled is True else {**kwargs, "enabled": enabled})
        )

    return functools.wraps(method)(with_own_code(call, f"{_CODE_NAME}_{next(_NUMBERS)}"))


def is_entering(function: object) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_name.startswith(_CODE_NAME)


def _call_alone(function: Method, _: Entrance, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _entering_forward(module: Entrance, forward: Method) -> Method:
    """Keeps a method a method: mixed-precision wrappers take one apart and bind it again."""
    if is_entering(getattr(forward, "__func__", getattr(forward, "func", forward))):
        return forward
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return MethodType(entering(forward.__func__), module)
    method = entering(functools.partial(_call_alone, forward))
    if not isinstance(forward, FunctionType):
        return functools.update_wrapper(functools.partial(method, module), forward)

    # A function stays one too: each view has a copy, and Dynamo would guard a partial by its id.
    def function(*args: Any, **kwargs: Any) -> Any:
        return method(module, *args, **kwargs)

    return functools.wraps(forward)(with_own_code(function, f"{_CODE_NAME}_{next(_NUMBERS)}"))


def entering_methods(cls: type[nn.Module], is_root: bool) -> dict[str, Method]:
    """The methods of `cls` that have to enter, each in the form that does."""
    methods = {"forward": entering(cls.forward)}
    if cls.__call__ is not nn.Module.__call__:
        methods["__call__"] = entering(cls.__call__)
    elif is_root:
        methods["__call__"] = entering(nn.Module.__call__, _has_hooks_to_run)
    if is_root and not hasattr(cls, "log_probs"):
        methods["log_probs"] = with_own_code(log_probs, f"log_probs_{next(_NUMBERS)}")
    for name in set(dir(cls)) - set(dir(nn.Module)):
        method = inspect.getattr_static(cls, name)
        if not isinstance(method, FunctionType) or name.startswith("__"):
            continue
        code = inspect.unwrap(method).__code__
        if "enabled" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            continue
        if name == "generate":  # one view for all of its steps
            methods[name] = entering(method)
        elif _only_reads_weights(cls, method):
            methods[name] = entering(method, _is_given_a_tensor)
        elif code.co_flags & inspect.CO_VARKEYWORDS:  # it would swallow enabled=
            methods[name] = entering(method, _is_switched)
    return methods


def _only_reads_weights(cls: type, method: FunctionType) -> bool:
    """Other methods reach the adapter by calling modules, or manage the base's own tensors.

    The methods and functions that it names count as a part of it.
    """
    method = inspect.unwrap(method)
    code = method.__code__
    named = [
        inspect.getattr_static(cls, n, None) for n in names_in(code) if not hasattr(nn.Module, n)
    ]
    named += [method.__globals__.get(name) for name in globals_in(code)]
    helpers = [inspect.unwrap(f).__code__ for f in named if isinstance(f, FunctionType)]
    steps = [step for part in (code, *helpers) for step in steps_of(part)]
    if any(
        name in ("Parameter", "init") or (step.startswith("STORE") and name in _TENSORS)
        for step, name in steps
    ):
        return False
    names = [name for _, name in steps if name != "data"]
    after = [
        later for name, later in itertools.pairwise([*names, ""]) if name.endswith(_TENSORS[:2])
    ]
    return bool(after) and not any(map(_WRITES.fullmatch, after))


def _is_given_a_tensor(_: Entrance, enabled: bool | Tensor, args: Args, kwargs: Kwargs) -> bool:
    """That tells a method that computes from one that ties or resizes weights."""
    return enabled is not True or any(
        isinstance(value, Tensor) for value in pytree.tree_leaves((args, kwargs))
    )


def _has_hooks_to_run(module: Entrance, *_: object) -> bool:
    """Hooks may call layers too. A compiled call enters at `forward`, inside its graph."""
    return has_forward_hooks(module) and getattr(module, COMPILED_CALL) is None


def _is_switched(_: Entrance, enabled: bool | Tensor, *__: object) -> bool:
    return enabled is not True
