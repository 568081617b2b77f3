"""Keeping a view's copies and the model's own objects in step, though the model changes itself."""

import functools
from collections import deque
from collections.abc import Callable, Collection
from operator import is_
from types import CellType, FunctionType, SimpleNamespace
from typing import TypeVar, cast

from torch import Tensor, nn

from .._model.copies import attributes, redirect, refill, set_attribute
from .._model.references import References, slot_names
from .._torch.dynamo import never_a_graph
from .lazy import LazyTensor

T = TypeVar("T")
State = dict[str, object]
# The contents of an object, those of its copy, and the copy's as the call began.
Mirror = tuple[State, State, State]

_ORIGINAL = "_lora_fx_original"
_PLAIN_VALUES = (Tensor, bool, int, float, str, type(None))


class Mirrors:
    """It holds the attribute dicts of modules and not the modules, whose references are counted."""

    def __init__(self) -> None:
        self.modules: dict[int, Mirror] = {}  # by the id of the copy
        self.replacing: set[int] = set()  # the copies in which the adapter replaces tensors
        self._dicts: list[Mirror] = []
        self._objects: list[tuple[object, object]] = []
        self._others: list[tuple[object, object, list[object]]] = []

    def add(self, original: object, twin: object) -> None:
        """Note what the copy of something other than a module holds now."""
        if isinstance(twin, dict):
            self._dicts.append((cast(State, original), twin, dict(twin)))
        elif isinstance(twin, (CellType, FunctionType, functools.partial)):
            return
        elif isinstance(twin, (list, set, deque)) or slot_names(type(twin)):
            self._others.append((original, twin, _items(twin)))
        else:
            self._dicts.append((vars(original), vars(twin), vars(twin).copy()))
            self._objects.append((original, twin))

    def write_through(self) -> None:
        """From now on, set attributes on the originals too, as hooks do that run in backward."""
        for original, twin in self._objects:
            if not isinstance(twin, (SimpleNamespace, nn.Module)):
                vars(twin)[_ORIGINAL] = original
                object.__setattr__(twin, "__class__", _writing_through(cast(type, type(twin))))

    def write_back(
        self, ways_back: Callable[[], dict[int, object]], skipped: Collection[str]
    ) -> bool:
        """What the model's own code stored on a copy, or deleted from it, belongs to the model.

        `ways_back` gives the original of each copy, by the copy's id. Returns whether any changed.
        """
        # A module's last key is one of ours, so a change of its keys also moves its values.
        changed = [
            ((original, copy, before), key in self.replacing)
            for key, (original, copy, before) in self.modules.items()
            if len(copy) != len(before) or not all(map(is_, copy.values(), before.values()))
        ]
        changed += [
            ((original, copy, before), False)
            for original, copy, before in self._dicts
            if (copy or before) and not same([*copy, *copy.values()], [*before, *before.values()])
        ]
        others = [pair for *pair, items in self._others if not same(_items(pair[1]), items)]
        if not changed and not others:
            return False
        restore = functools.partial(unadapted, ways_back=ways_back())
        for (original, copy, before), is_replacing in changed:
            for name, value in copy.items():
                # Tensors derived from the adapter's, such as an LSTM's, stay with the call.
                is_derived = is_replacing and isinstance(value, (Tensor, list, tuple))
                is_new = name not in before or before[name] is not value
                if is_new and not is_derived and name not in skipped:
                    original[restore(name)] = restore(value)
            for name in before.keys() - copy.keys():
                original.pop(restore(name), None)
        for holder, twin in others:
            refill(holder, twin, restore)
            for name, value in attributes(twin).items():
                set_attribute(holder, name, restore(value))
        return True


def unadapted(value: T, ways_back: dict[int, object]) -> T:
    """The value with the model's own objects in place of the view's, which hold the adapter."""
    if isinstance(value, _PLAIN_VALUES) and not isinstance(value, LazyTensor):
        return value
    found = References([value], ways_back).objects
    lazy = {key: t.source for key, t in found.items() if type(t) is LazyTensor}
    tensors = {key: layer.own(name) for key, (layer, name) in lazy.items()}
    if not tensors and found.keys().isdisjoint(ways_back):
        return value
    return redirect(value, ways_back | tensors, in_place=True)


class Refreshed:
    """Gives a wrapper's stand-in the copy of the module inside it.

    A sharding wrapper sets tensors on the original modules as it is entered, after the view was
    made. So each time, the copies inside it take those tensors over.
    """

    twin: nn.Module

    def __init__(self) -> None:
        self._inside: list[Mirror] = []

    def connect(self, mirrors: Mirrors) -> None:
        pending: list[nn.Module | None] = [self.twin]
        while pending:
            if (module := pending.pop()) is not None and id(module) in mirrors.modules:
                self._inside.append(mirrors.modules[id(module)])
                pending += module._modules.values()

    @never_a_graph(callees=True)
    def __call__(self) -> nn.Module:
        for original, copy, before in self._inside:
            for name, value in original.items():
                if isinstance(value, Tensor):
                    copy[name] = before[name] = value
        return self.twin


@functools.cache
def _writing_through(cls: type) -> type:
    def set_both(twin: object, name: str, value: object) -> None:
        setattr(vars(twin)[_ORIGINAL], name, value)
        vars(twin)[name] = value

    return type(cls.__name__, (cls,), {"__slots__": (), "__setattr__": set_both})


def same(first: Collection[object], second: Collection[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _items(value: object) -> list[object]:
    return [*(value if isinstance(value, (list, set, deque)) else ()), *attributes(value).values()]
