"""Modules inside a model whose own arguments can ask something of an adapter, such as a strength.

A call settles its `Route` as it begins, so such a request comes too late. It is refused.
"""

import functools
from collections.abc import Callable
from typing import cast

from torch import nn

from .._errors import UnsupportedError
from .._libraries import first
from .conventions import CONVENTIONS


def refusing_forward(forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    if (name := first([each.steering_argument(kwargs) for each in CONVENTIONS])) is not None:
        raise UnsupportedError(
            f"{name} cannot change inside a call: adapt the model that takes it alone, or use the "
            "result of lx.scale"
        )
    return forward(*args, **kwargs)


def refuse_requests(twin: nn.Module) -> None:
    """For a view's copy. Its own bound method among its attributes would be a reference cycle."""
    state = vars(twin)
    if "forward" in state:
        refusing = functools.partial(refusing_forward, state["forward"])
        state["forward"] = functools.update_wrapper(refusing, state["forward"])
    else:
        object.__setattr__(twin, "__class__", _refusing_class(cast(type, type(twin))))


@functools.cache
def _refusing_class(cls: type[nn.Module]) -> type:
    @functools.wraps(cls.forward)
    def forward(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        return refusing_forward(cls.forward, self, *args, **kwargs)

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls,), {"forward": forward, **names})
