"""Modules inside a model whose own arguments can steer an adapter, as by a strength.

A call settles its `Route` as it begins, so such an argument comes too late. It is refused.
"""

from collections.abc import Callable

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
