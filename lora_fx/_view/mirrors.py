"""A mirror: what stands for a list, dict, set or deque that holds a layer.

A container has no dict to share, so a mirror holds the twins of its items. The real container
stays the truth: each write goes to it, and each read first takes over whatever has changed in it.
"""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from operator import is_
from typing import Any

from torch.compiler import is_dynamo_compiling

MIRRORED = (OrderedDict, dict, list, set, deque)
_READS = """__getitem__ __iter__ __reversed__ __len__ __contains__ __eq__ __add__ __or__ get keys
    values items index count copy"""
_WRITES = """__setitem__ __delitem__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__ append
    appendleft extend extendleft insert add update setdefault pop popleft popitem remove discard
    clear sort reverse rotate move_to_end difference_update intersection_update
    symmetric_difference_update"""


class Mirror:
    """The first base of every mirror's class."""

    _lora_fx_kind: Any  # the one of `MIRRORED` that it is
    _lora_fx_real: Any
    _lora_fx_seen: list[object]  # the real container's contents when it was last read
    _lora_fx_twins: dict[int, tuple[object, object]]  # by id: each item that has a twin, and that
    _lora_fx_stored: list[object]  # as for a `Twin`

    def __init_subclass__(cls) -> None:
        """As for a `Twin`."""


def make_mirror(real: Any, stored: list[object]) -> Mirror:
    """An empty mirror. It is filled apart, since its items may lead back to it."""
    real_class: type = type(real._lora_fx_real if isinstance(real, Mirror) else real)
    cls = _mirror_class(real_class)
    mirror: Any = cls._lora_fx_kind.__new__(cls)
    mirror._lora_fx_real, mirror._lora_fx_stored = real, stored
    if isinstance(real, defaultdict):
        mirror.default_factory = real.default_factory
    return mirror  # type: ignore[no-any-return]


def fill_mirror(mirror: Mirror, follow: Callable[[object], object]) -> None:
    """`follow` gives the twin of an item, or the item itself if it has none."""
    seen = _contents(mirror._lora_fx_real)
    mirror._lora_fx_twins = {id(x): (x, twin) for x in seen if (twin := follow(x)) is not x}
    _take_over(mirror, seen)


def _contents(real: Any) -> list[object]:
    return [*real, *real.values()] if isinstance(real, dict) else [*real]


def _twin_of(mirror: Mirror, item: object) -> object:
    if item is mirror._lora_fx_real:
        return mirror
    return mirror._lora_fx_twins.get(id(item), (item, item))[1]


def _take_over(mirror: Mirror, seen: list[object]) -> None:
    kind, twins = mirror._lora_fx_kind, mirror._lora_fx_twins
    items = [twins[id(x)][1] if id(x) in twins else x for x in seen]
    if issubclass(kind, dict):
        keys, values = items[: len(items) // 2], items[len(items) // 2 :]
        if [*kind.keys(mirror)] != keys:  # else a loop over the mirror may be setting its values
            kind.clear(mirror)
        for key, value in zip(keys, values, strict=True):
            kind.__setitem__(mirror, key, value)
    else:
        kind.clear(mirror)
        (kind.update if hasattr(kind, "update") else kind.extend)(mirror, items)
    mirror._lora_fx_seen = seen


def _refresh(mirror: Mirror) -> None:
    now, before = _contents(mirror._lora_fx_real), mirror._lora_fx_seen
    if len(now) != len(before) or not all(map(is_, now, before)):
        _take_over(mirror, now)


def _reading(name: str) -> Callable[..., Any]:
    def read(mirror: Mirror, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            _refresh(mirror)
        return getattr(super(Mirror, mirror), name)(*args, **kwargs)

    return read


def _writing(name: str) -> Callable[..., Any]:
    def write(mirror: Mirror, /, *args: Any, **kwargs: Any) -> Any:
        # An argument that is one of the mirror's own items, as in `remove`, means the real one.
        reals = {id(twin): item for item, twin in mirror._lora_fx_twins.values()}
        given = [reals.get(id(arg), arg) for arg in args]
        result = getattr(mirror._lora_fx_real, name)(*given, **kwargs)
        mirror._lora_fx_stored.extend((*given, *kwargs.values()))
        _refresh(mirror)
        if name == "popitem":
            return tuple([_twin_of(mirror, item) for item in result])
        return _twin_of(mirror, result)

    return write


@functools.cache
def _mirror_class(cls: type) -> type[Mirror]:
    members = {
        **{name: _reading(name) for name in _READS.split() if hasattr(cls, name)},
        **{name: _writing(name) for name in _WRITES.split() if hasattr(cls, name)},
        # Whatever is made from a mirror is an ordinary container.
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "__reduce_ex__": lambda mirror, protocol: mirror.copy().__reduce_ex__(protocol),
        "_lora_fx_kind": next(kind for kind in MIRRORED if issubclass(cls, kind)),
    }
    return type(cls.__name__, (Mirror, cls), members)
