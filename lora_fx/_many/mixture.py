"""A request's strength or mixture, as a name: the pool serves it like any other adapter."""

from collections.abc import Mapping

from .._errors import OptionError
from .._value.validate import is_number

MOST_MEMBERS = 16


class Mixture(str):
    """The name of `lx.combine` of some named adapters. No tenant's own name equals it."""

    weights: dict[str, float]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mixture) and str.__eq__(self, other)

    __hash__ = str.__hash__


def members(name: str) -> list[str]:
    return list(name.weights) if isinstance(name, Mixture) else [name]


def as_name(adapter: object) -> str | None:
    """The pool's name for what a request gave as `adapter=`."""
    if adapter is None or isinstance(adapter, str):
        return adapter
    items = adapter.items() if isinstance(adapter, Mapping) else ()
    weights = {k: float(w) for k, w in items if isinstance(k, str) and is_number(w)}
    if not 0 < len(weights) == len(items) <= MOST_MEMBERS:
        raise OptionError(
            "adapter must be a name in the pool, None for the base, or a mapping from 1 to "
            f"{MOST_MEMBERS} names to finite numbers, got {adapter!r:.200}; "
            "pool.update(name, adapter) gives an adapter a name"
        )
    if list(weights.values()) == [1.0]:
        return next(iter(weights))
    mixture = Mixture(weights)
    mixture.weights = weights
    return mixture
