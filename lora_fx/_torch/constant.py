"""Two ways of telling Dynamo what it may keep."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def constant(fn: F) -> F:
    """Cache a pure function of constants. Dynamo runs it while tracing, not through it."""
    cached = functools.lru_cache(maxsize=1024)(fn)

    def call(*args: Any) -> Any:
        return cached(*args)

    call.__name__ = fn.__name__
    call.__doc__ = fn.__doc__
    vars(call)["cache_clear"] = cached.cache_clear
    return cast(F, torch.compiler.assume_constant_result(call))


def with_own_code(fn: Any, name: str) -> Any:
    """A copy of a function that has a compile cache, and so a recompile limit, to itself."""
    code = fn.__code__.replace(co_name=name)
    copy = FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__, copy.__doc__ = fn.__kwdefaults__, fn.__doc__
    return copy
