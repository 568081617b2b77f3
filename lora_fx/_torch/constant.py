"""Telling Dynamo what it may keep: the results of pure functions, and a cache to itself."""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import ParamSpec, TypeVar, cast

import torch

P = ParamSpec("P")
R = TypeVar("R")


def constant(fn: Callable[P, R]) -> Callable[P, R]:
    """Cache a pure function of strings and tuples. Dynamo runs it while tracing, not through it."""
    cached = cast(Callable[P, R], functools.lru_cache(maxsize=1024)(fn))

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return cached(*args, **kwargs)

    call.__name__, call.__doc__ = fn.__name__, fn.__doc__
    vars(call)["cache_clear"] = getattr(cached, "cache_clear")  # noqa: B009
    return cast(Callable[P, R], torch.compiler.assume_constant_result(call))


def class_constant(fn: Callable[[type], R]) -> Callable[[type], R]:
    """`constant` for a function of a class, which it does not keep alive.

    A parametrized layer has a class of its own, and that class holds the layer.
    """
    known: dict[int, R] = {}  # by id, as a WeakKeyDictionary is too slow for a call's every layer

    def call(cls: type) -> R:
        try:
            return known[id(cls)]
        except KeyError:
            pass
        result = known[id(cls)] = fn(cls)
        weakref.finalize(cls, known.pop, id(cls), None).atexit = False
        return result

    call.__name__, call.__doc__ = fn.__name__, fn.__doc__
    vars(call)["cache_clear"] = known.clear
    return cast(Callable[[type], R], torch.compiler.assume_constant_result(call))


def with_own_code(fn: Callable[P, R], name: str) -> Callable[P, R]:
    """A copy of a function that has a compile cache, and so a recompile limit, to itself."""
    code = fn.__code__.replace(co_name=name)
    copy = FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__, copy.__doc__ = fn.__kwdefaults__, fn.__doc__
    return copy
