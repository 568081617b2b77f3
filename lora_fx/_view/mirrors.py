"""A mirror: the twin of a list, dict, set or deque that holds a layer.

Items cannot be shared as attributes are, so a mirror holds the twins of its items. The real
container stays the truth: each write goes to it, and each read takes over what has changed in it.
"""

import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any, ClassVar

from torch.compiler import is_dynamo_compiling

MIRRORED = (OrderedDict, dict, list, set, deque)
_LOOKUPS = "__getitem__ __len__ __contains__ get"  # these read one item, so they skip the refresh
_READS = "__iter__ __reversed__ __eq__ __add__ __or__ keys values items index count copy"
_WRITES = """__setitem__ __delitem__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__ append
    appendleft extend extendleft insert add update setdefault pop popleft popitem remove discard
    clear sort reverse rotate move_to_end difference_update intersection_update
    symmetric_difference_update"""


class Mirror:
    """A base of every mirror's class. It has a twin's slots, and the two below."""

    __slots__ = ()
    _lora_fx_kind: ClassVar[Any]  # the one of `MIRRORED` that it is
    _lora_fx_real: Any
    _lora_fx_stores: Any
    _lora_fx_seen: list[object]  # the real container's contents when it was last read
    _lora_fx_twins: dict[int, tuple[object, object]]  # by id: each item that has a twin, and that


def fill_mirror(mirror: Mirror, follow: Callable[[object], object]) -> None:
    """`follow` gives the twin of an item, or the item itself if it has none."""
    seen = _contents(mirror)
    twins = {id(x): (x, twin) for x in seen if (twin := follow(x)) is not x}
    object.__setattr__(mirror, "_lora_fx_twins", twins)
    _take_over(mirror, seen)


def _contents(mirror: Mirror) -> list[object]:
    kind, real = mirror._lora_fx_kind, mirror._lora_fx_real
    values: Iterable[object] = kind.values(real) if isinstance(real, dict) else ()
    return [*kind.__iter__(real), *values]


def _twin_of(mirror: Mirror, item: object) -> object:
    if item is mirror._lora_fx_real:
        return mirror
    return mirror._lora_fx_twins.get(id(item), (item, item))[1]


def _take_over(mirror: Mirror, seen: list[object]) -> None:
    kind, twins = mirror._lora_fx_kind, mirror._lora_fx_twins
    items = [twins[id(x)][1] if id(x) in twins else x for x in seen]
    if isinstance(mirror, dict):
        keys, values = items[: len(items) // 2], items[len(items) // 2 :]
        if [*kind.keys(mirror)] != keys:  # else a loop over the mirror may be setting its values
            kind.clear(mirror)
        for key, value in zip(keys, values, strict=True):
            kind.__setitem__(mirror, key, value)
    else:
        kind.clear(mirror)
        (kind.update if isinstance(mirror, set) else kind.extend)(mirror, items)
    object.__setattr__(mirror, "_lora_fx_seen", seen)


def refresh(mirror: Mirror) -> None:
    now, before = _contents(mirror), mirror._lora_fx_seen
    if len(now) != len(before) or not all(map(is_, now, before)):
        _take_over(mirror, now)


def _reading(name: str) -> Callable[..., Any]:
    def read(mirror: Mirror, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            refresh(mirror)
        return getattr(super(Mirror, mirror), name)(*args, **kwargs)

    return read


def _looking_up(name: str) -> Callable[..., Any]:
    read = _reading(name)

    def look_up(mirror: Mirror, /, *args: Any) -> Any:
        if is_dynamo_compiling() or (args and not isinstance(args[0], (int, str))):
            return read(mirror, *args)
        return _twin_of(mirror, getattr(mirror._lora_fx_kind, name)(mirror._lora_fx_real, *args))

    return look_up


def _writing(name: str) -> Callable[..., Any]:
    def write(mirror: Mirror, /, *args: Any, **kwargs: Any) -> Any:
        stores, twins = mirror._lora_fx_stores, mirror._lora_fx_twins
        reals = {id(twin): item for item, twin in twins.values()}
        given = [reals[id(arg)] if id(arg) in reals else stores.real(arg) for arg in args]
        twins |= {id(x): (x, arg) for x, arg in zip(given, args, strict=True) if x is not arg}
        stores.values.extend((*given, *kwargs.values()))
        result = getattr(mirror._lora_fx_kind, name)(mirror._lora_fx_real, *given, **kwargs)
        refresh(mirror)
        if name == "popitem":
            return tuple([_twin_of(mirror, item) for item in result])
        return _twin_of(mirror, result)

    return write


@functools.cache
def mirror_of(kind: type) -> type:
    """It goes between a built-in container and its subclass, so that `super()` finds it too."""
    makers = {_LOOKUPS: _looking_up, _READS: _reading, _WRITES: _writing}
    methods = {
        n: make(n) for names, make in makers.items() for n in names.split() if n in dir(kind)
    }
    return type(kind.__name__, (Mirror, kind), {**methods, "_lora_fx_kind": kind, "__slots__": ()})
