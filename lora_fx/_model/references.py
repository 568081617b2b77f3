"""Finding everything on a model that leads to some of its modules.

A model reaches a layer through more than its tree of children: through helper objects, lists,
partials, bound methods, closures and hooks. A copy of the model has to copy those too, or they
would lead back to the original. This file finds them, and `copies.py` copies them.
"""

import enum
import functools
import gc
import logging
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, nn

from .._torch.constant import class_constant
from .._torch.modules import STANDARD, is_compiler_state
from .libraries import LIBRARIES
from .placements import PLACEMENTS


class Bookkeeping:
    """A base for lora_fx's own records about a model. The model reaches no layer through them."""


_NEVER_ON_THE_WAY = (Bookkeeping, type, ModuleType, FrameType, CodeType, Tensor, logging.Logger)
_CACHED = type(functools.cache(len))
SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
CONTAINERS = (dict, list, set, deque, tuple, frozenset)
REBUILT = (MethodType, BuiltinMethodType, FunctionType, CellType, MappingProxyType, weakref.ref)


@class_constant
def caches_of(cls: type) -> tuple[str, ...]:
    return tuple(name for library in LIBRARIES for name in library.caches(cls))


@class_constant
def holds_only_its_child(cls: type) -> bool:
    """A wrapper's other references to modules are its own records, and must stay as they are."""
    return any(placement.is_stateful_wrapper(cls) for placement in PLACEMENTS)


def cached_methods(cls: type) -> dict[str, object]:
    """The methods and properties of a class that have a `functools.cache` or an `lru_cache`."""
    members = {name: x for parent in reversed(cls.__mro__) for name, x in vars(parent).items()}
    return {name: x for name, x in members.items() if is_cached(x)}


def is_cached(member: object) -> bool:
    return isinstance(member.fget if isinstance(member, property) else member, _CACHED)


@class_constant
def is_dead_end(cls: type) -> bool:
    return (
        issubclass(cls, _NEVER_ON_THE_WAY)
        or is_compiler_state(cls)
        or any(placement.is_manager(cls) for placement in PLACEMENTS)
    )


@class_constant
def can_copy(cls: type) -> bool:
    """Whether an object of this class can be made again with other contents."""
    if issubclass(cls, nn.Module):
        return True
    if hasattr(cls, "__del__") or issubclass(cls, (threading.Thread, enum.Enum)):
        return False  # there can be only one: a second would release what the first still uses
    if cls in (*REBUILT, *weakref.ProxyTypes):
        return True
    if issubclass(cls, (*CONTAINERS, functools.partial, SimpleNamespace)):
        return True
    try:
        object.__new__(cls)
    except TypeError:  # its contents are kept in C, as a generator's or an lru_cache's are
        return False
    return True


@class_constant
def slot_names(cls: type) -> tuple[str, ...]:
    """The attributes that the objects of a class keep in `__slots__`."""
    slotted = [parent for parent in cls.__mro__ if "__slots__" in vars(parent)]
    members = [item for parent in slotted for item in vars(parent).items()]
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))


def referent(value: object) -> object:
    """What a weak reference or a weak proxy stands for, or None."""
    try:
        # A proxy passes every attribute on, so a method of its object gives that object away.
        return value() if type(value) is weakref.ref else value.__repr__.__self__  # type: ignore[attr-defined]
    except (ReferenceError, AttributeError):
        return None


def held_by(value: object) -> Iterable[object]:
    """The objects that `value` holds directly."""
    cls = type(value)
    if cls in CONTAINERS:
        return gc.get_referents(value)
    if cls is FunctionType:  # not its globals: no copy can redirect those
        assert isinstance(value, FunctionType)
        return (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
    if cls is weakref.ref or cls in weakref.ProxyTypes:
        return (referent(value),)
    if isinstance(value, weakref.ref):
        return (weakref.ref.__call__(value),)
    if isinstance(value, nn.Module):
        if holds_only_its_child(cls):
            return (value._modules,)
        state, caches = vars(value).copy(), caches_of(cls)
        if hasattr(cls, "_lora_fx_real"):  # a twin, whose own attributes hide the real module's
            state.update(value._lora_fx_own, _lora_fx_real=value._lora_fx_real)  # type: ignore[arg-type]
        # Most of it is tables of hooks, and most of those are empty.
        return [v for k, v in state.items() if (k not in STANDARD or v) and k not in caches]
    if cls.__dictoffset__:  # Python makes the dict when first asked, which changes the referents
        with suppress(AttributeError):
            object.__getattribute__(value, "__dict__")
    return gc.get_referents(value)


class References:
    """Who holds whom, among all that can be reached from some starting points."""

    def __init__(
        self, starts: Iterable[object], ends: Callable[[object], bool] | None = None
    ) -> None:
        """The search does not go on through the objects for which `ends` is true."""
        self.objects: dict[int, Any] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)
        self._ends = ends
        self.add(starts)

    def add(self, starts: Iterable[object]) -> None:
        pending = list(starts)
        while pending:
            value = pending.pop()
            key = id(value)
            if key in self.objects:
                continue
            self.objects[key] = value
            if is_dead_end(type(value)) or (self._ends is not None and self._ends(value)):
                continue
            # Python does not track an object that cannot hold others, such as a vocabulary.
            for held in filter(gc.is_tracked, held_by(value)):
                self._holders[id(held)].append(key)
                pending.append(held)

    def holders(self, key: int) -> list[int]:
        """The ids of the objects that hold this one directly."""
        return self._holders.get(key, [])

    def leading_to(self, targets: Iterable[int], *, copyable: bool) -> set[int]:
        """The ids of the targets and of all that leads to one: if told, by copyable steps only."""
        found = set(targets)
        pending = list(found)
        while pending:
            for holder in self._holders.get(pending.pop(), ()):
                if holder not in found and (not copyable or can_copy(type(self.objects[holder]))):
                    found.add(holder)
                    pending.append(holder)
        return found


def leads_to(start: object, target: object) -> bool:
    found = References([start], lambda value: value is target).leading_to(
        [id(target)], copyable=True
    )
    return id(start) in found
