"""Copying the objects that lead to some modules, so that they lead to stand-ins instead."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, Set
from functools import partial
from operator import is_
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    SimpleNamespace,
)
from typing import TypeVar, cast

from torch import nn

from .references import References, caches_of, held_by, referent, slot_names

T = TypeVar("T")
_ABSENT = object()


class Copier:
    """`copier(value)` is the copy of a value whose id is in `leading`, or else the value itself.

    Copies are shallow: whatever leads to no stand-in is shared. `copies` maps the id of each
    original to its copy, and the caller may fill in stand-ins beforehand.
    """

    def __init__(self, leading: Set[int], copies: dict[int, object] | None = None) -> None:
        self.leading, self.copies = leading, {} if copies is None else copies
        # What can change has an empty copy made first and filled later, which is how cycles end.
        self._unfilled: deque[tuple[object, object]] = deque()

    def __call__(self, value: T) -> T:
        result = self.follow(value)
        while self._unfilled:
            self.fill(*self._unfilled.popleft())
        return result

    def follow(self, value: T) -> T:
        key = id(value)
        if key not in self.copies:
            if key not in self.leading:
                return value
            self.copies[key] = self.make(value)
        return cast(T, self.copies[key])

    def make(self, value: object) -> object:
        """A copy that is whole already, or that waits for `fill`."""
        rebuild = _REBUILDERS.get(type(value))
        if rebuild is not None:
            return rebuild(value, self.follow)
        if isinstance(value, tuple):  # not through its class, which may take fields
            return tuple.__new__(type(value), [self.follow(item) for item in value])
        if isinstance(value, frozenset):
            return frozenset.__new__(type(value), [self.follow(item) for item in value])
        blank = self.blank(value)
        self._unfilled.append((value, blank))
        return blank

    def blank(self, value: object) -> object:
        if type(value) is dict:
            return value.copy()
        if isinstance(value, nn.Module):
            return shallow(value)
        if isinstance(value, FunctionType):
            cells = self.follow(value.__closure__)
            return FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
        if isinstance(value, CellType):
            return CellType()
        if isinstance(value, (dict, list, set, deque, SimpleNamespace, partial)):
            return copy.copy(value)
        return object.__new__(type(value))

    def fill(self, original: object, twin: object) -> None:
        follow = self.follow
        if isinstance(twin, nn.Module):
            state, leading = vars(twin), self.leading
            state.update({k: follow(v) for k, v in state.items() if id(v) in leading})
            return
        if type(twin) is dict and self.leading.isdisjoint(map(id, twin)):  # most, so made quick
            twin.update({key: follow(value) for key, value in twin.items()})
        elif isinstance(twin, (dict, list, set, deque)):
            _refill(twin, original, follow)
        elif isinstance(original, CellType) and isinstance(twin, CellType):
            twin.cell_contents = follow(original.cell_contents)
        elif isinstance(original, FunctionType) and isinstance(twin, FunctionType):
            twin.__defaults__ = follow(original.__defaults__)
            twin.__kwdefaults__ = follow(original.__kwdefaults__)
        elif isinstance(original, partial) and isinstance(twin, partial):
            keywords = {name: follow(value) for name, value in original.keywords.items()}
            twin.__setstate__((follow(original.func), follow(original.args), keywords, {}))  # type: ignore[attr-defined]
        if type(twin) is not dict:
            for name, value in attributes(original).items():
                set_attribute(twin, name, follow(value))


Follow = Callable[[object], object]


def _method(value: MethodType, follow: Follow) -> object:
    return MethodType(cast(Callable[..., object], follow(value.__func__)), follow(value.__self__))


def _builtin_method(value: BuiltinMethodType, follow: Follow) -> object:
    return getattr(follow(value.__self__), value.__name__)


def _mapping_proxy(value: object, follow: Follow) -> object:
    (mapping,) = held_by(value)
    return MappingProxyType(cast(Mapping[object, object], follow(mapping)))


def _weak(kind: Callable[[object], object], value: object, follow: Follow) -> object:
    return kind(follow(referent(value)))


_REBUILDERS: dict[type, Callable[..., object]] = {
    MethodType: _method,
    BuiltinMethodType: _builtin_method,
    MappingProxyType: _mapping_proxy,
    weakref.ref: partial(_weak, weakref.ref),
    **dict.fromkeys(weakref.ProxyTypes, partial(_weak, weakref.proxy)),
}


def shallow(module: nn.Module) -> nn.Module:
    """A module of the same class that shares everything but its attribute dict and its caches."""
    cls, state = type(module), vars(module).copy()
    for name in caches_of(cls):
        state.pop(name, None)
    twin = object.__new__(cls)
    object.__setattr__(twin, "__dict__", state)
    return twin


def attributes(value: object) -> dict[str, object]:
    found = dict(getattr(value, "__dict__", ()))
    for name in slot_names(type(value)):
        if (held := getattr(value, name, _ABSENT)) is not _ABSENT:
            found[name] = held
    return found


def set_attribute(target: object, name: str, value: object) -> None:
    """Set it without running the class's own `__setattr__`, which a frozen dataclass blocks."""
    if name in slot_names(type(target)):
        object.__setattr__(target, name, value)
    else:
        vars(target)[name] = value


def _refill(target: object, source: object, follow: Follow) -> None:
    """Give a container the items of another of its kind, each passed through `follow`."""
    if isinstance(target, MutableMapping) and isinstance(source, Mapping):
        items = [(follow(key), follow(value)) for key, value in source.items()]
        if not all(map(is_, target, [key for key, _ in items])) or len(target) != len(items):
            target.clear()
        for key, value in items:
            target[key] = value
    elif isinstance(target, (list, deque, set)) and isinstance(source, (list, deque, set)):
        values = [follow(item) for item in source]
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(values)


class _InPlace(Copier):
    def blank(self, value: object) -> object:
        # Functions share their cells with others, which must keep what they have.
        return super().blank(value) if isinstance(value, (FunctionType, CellType)) else value


def redirect(value: T, stand_ins: Mapping[int, object], *, in_place: bool) -> T:
    """`value` with the stand-ins, which are by id, wherever it leads to what they stand for."""
    leading = References([value], lambda x: id(x) in stand_ins).leading_to(stand_ins, copyable=True)
    return (_InPlace if in_place else Copier)(leading, dict(stand_ins))(value)
