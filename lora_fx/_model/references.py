"""Shallow copies of modules whose methods, closures and compiled calls point at the copies.

A module can hold callables bound to itself: `module.compile()` and accelerate's hooks both leave
one. In a plain copy they would run the original, and so silently skip the adapter.
"""

import copy
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import nn

from .._torch.modules import COMPILED_CALL, COMPILED_ORIGINALS

STANDARD = frozenset(vars(nn.Module()))
# transformers keeps its compiled decode step here; a copy compiles its own.
CACHES = ("_compiled_call", "_last_compile_config")


def shallow(module: nn.Module) -> Any:
    """A module of the same class, sharing everything but its attribute dict."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(vars(module))
    for name in CACHES:
        state.pop(name, None)
    return twin


def _is_record(value: Any) -> bool:
    plain = isinstance(value, SimpleNamespace) or is_dataclass(value)
    return plain and not isinstance(value, (type, nn.Module))


class Rebinder:
    """Replaces modules by their copies wherever a value holds them. `copies` is keyed by id.

    With `deep` it also looks into the rarer holders: ordered dicts, named tuples, namespaces and
    dataclasses. A call does that only for a model that is known to have such references.
    """

    def __init__(self, copies: Mapping[int, Any], deep: bool) -> None:
        self.copies, self.deep = copies, deep
        self.found: set[int] = set()
        self._seen: dict[int, tuple[Any, Any]] = {}

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        """The new values of those of a module's own attributes that change."""
        state, changed = vars(module), {}
        for name in state.keys() - STANDARD:
            old = state[name]
            if self.deep or callable(old) or type(old) in (list, tuple, dict):
                new = self(old)
                if new is old and name in ("forward", COMPILED_CALL):
                    new = self._object(old)
                if new is not old:
                    changed[name] = new
        return changed

    def __call__(self, value: Any) -> Any:
        key = id(value)
        if key in self.copies:
            self.found.add(key)
            return self.copies[key]
        usual = isinstance(value, (MethodType, partial, FunctionType, list, tuple, dict))
        if not usual and not (self.deep and _is_record(value)):
            return value
        if key not in self._seen:
            self._seen[key] = value, value  # a cycle ends here
            self._seen[key] = value, self._rebuild(value)
        return self._seen[key][1]

    def _all(self, values: Any) -> list[Any] | None:
        """The values rebound, or None if none changes."""
        new = [self(value) for value in values]
        return new if any(a is not b for a, b in zip(new, values, strict=True)) else None

    def _rebuild(self, value: Any) -> Any:
        if isinstance(value, MethodType):
            pair = self._all((value.__func__, value.__self__))
            return MethodType(*pair) if pair else value
        if isinstance(value, partial):
            parts = self._all((value.func, *value.args, *value.keywords.values()))
            if parts is None:
                return value
            end = 1 + len(value.args)
            keywords = dict(zip(value.keywords, parts[end:], strict=True))
            return self._with_attributes(partial(parts[0], *parts[1:end], **keywords), value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if not isinstance(value, (list, tuple, dict)):
            return self._object(value)
        if len(value) > 1000:
            return value  # data, such as a vocabulary
        new = self._all(value.values() if isinstance(value, dict) else value)
        if new is None:
            return value
        if isinstance(value, dict):
            twin = copy.copy(value)
            twin.update(zip(value, new, strict=True))
            return twin
        return getattr(type(value), "_make", type(value))(new)

    def _function(self, fn: FunctionType) -> Any:
        cells, changed = list(fn.__closure__ or ()), False
        for i, cell in enumerate(cells):
            try:
                old = cell.cell_contents
            except ValueError:  # not yet assigned
                continue
            if (new := self(old)) is not old:
                cells[i], changed = CellType(new), True
        defaults = self(fn.__defaults__)
        if not changed and defaults is fn.__defaults__:
            return fn
        twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, defaults, tuple(cells))
        twin.__kwdefaults__ = fn.__kwdefaults__
        return self._with_attributes(twin, fn)

    def _with_attributes(self, twin: Any, original: Any) -> Any:
        for name, value in vars(original).items():
            vars(twin)[name] = self(value) if name in COMPILED_ORIGINALS else value
        return twin

    def _object(self, value: Any) -> Any:
        """A record, or a callable that holds a module's method as mixed-precision wrappers do."""
        if isinstance(value, (nn.Module, type, FunctionType, MethodType, partial)):
            return value
        state = getattr(value, "__dict__", {})
        new = self._all(state.values())
        if new is None:
            return value
        twin = copy.copy(value) if _is_record(value) else object.__new__(type(value))
        vars(twin).update(zip(state, new, strict=True))
        return twin
