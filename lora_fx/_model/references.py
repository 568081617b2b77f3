"""Finding everything on a model that leads to some of its modules.

A model reaches a layer through more than its tree of children: through helper objects, lists,
partials, bound methods, closures and hooks. A copy of the model has to copy those too, or they
would lead back to the original. This file finds them, and `copies.py` copies them.
"""

import functools
import gc
import logging
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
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

from torch import Tensor, nn

from .._torch.constant import class_constant
from .._torch.modules import STANDARD, is_compiler_state
from .libraries import LIBRARIES
from .placements import PLACEMENTS


class Bookkeeping:
    """A base for lora_fx's own records about a model. The model reaches no layer through them."""


_NEVER_ON_THE_WAY = (Bookkeeping, type, ModuleType, FrameType, CodeType, Tensor, logging.Logger)
CONTAINERS = (dict, list, set, deque, tuple, frozenset)
_REBUILT = (MethodType, BuiltinMethodType, FunctionType, CellType, MappingProxyType, weakref.ref)


@class_constant
def caches_of(cls: type) -> tuple[str, ...]:
    return tuple(name for library in LIBRARIES for name in library.caches(cls))


@class_constant
def _is_dead_end(cls: type) -> bool:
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
    if hasattr(cls, "__del__") or issubclass(cls, threading.Thread):
        return False  # a second owner would release what the first still uses
    if cls in (*_REBUILT, *weakref.ProxyTypes):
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
    if cls is FunctionType:  # not its globals: no copy can redirect those
        assert isinstance(value, FunctionType)
        return (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
    if cls is weakref.ref or cls in weakref.ProxyTypes:
        return (referent(value),)
    if isinstance(value, weakref.ref):
        return (weakref.ref.__call__(value),)
    if isinstance(value, nn.Module):
        caches = caches_of(cls)
        state = vars(value).items()  # most of it is tables of hooks, and most of those are empty
        return [v for k, v in state if (k not in STANDARD or v) and k not in caches]
    return gc.get_referents(value)


class References:
    """Who holds whom, among all that can be reached from some starting points."""

    def __init__(self, starts: Iterable[object], ends: Collection[int] = ()) -> None:
        """The search does not go on through the objects whose ids are in `ends`."""
        self.objects: dict[int, object] = {}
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
            if key in self._ends or _is_dead_end(type(value)):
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
    found = References([start], {id(target)}).leading_to([id(target)], copyable=True)
    return id(start) in found
