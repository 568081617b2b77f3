"""The ways to a layer that can be seen without a call, and that no copy can redirect.

There are two: a global or a class attribute that the model's code names, and an object on the
model that cannot be copied, such as a generator or an `lru_cache`.
"""

import builtins
import dis
import functools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType

import torch
from torch import nn

from .._libraries import TESTED
from .references import References, can_copy, held_by, is_cached

# Globals and class attributes, each by the id of the namespace and its name: that namespace.
Variables = dict[tuple[int, str], Mapping[str, object]]

_TRUSTED = frozenset({"torch", "lora_fx", *sys.stdlib_module_names})


def _package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def steps_of(code: CodeType) -> tuple[tuple[str, str], ...]:
    """Each instruction, with the global or attribute that it names, or "". Inner functions too."""
    own = [
        (i.opname, i.argval if i.opcode in dis.hasname else "") for i in dis.get_instructions(code)
    ]
    inner = [const for const in code.co_consts if isinstance(const, CodeType)]
    return (*own, *(step for const in inner for step in steps_of(const)))


def names_in(code: CodeType) -> set[str]:
    return {name for _, name in steps_of(code) if name}


def globals_in(code: CodeType) -> set[str]:
    return {
        name
        for operation, name in steps_of(code)
        if operation in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME")
    }


def _functions(value: object) -> Iterator[FunctionType]:
    """The function that a class attribute is, and those that its decorators have wrapped."""
    value = value.fget if isinstance(value, property) else value
    while isinstance(value, (FunctionType, staticmethod, classmethod)):
        if isinstance(value, FunctionType):
            yield value
        value = getattr(value, "__wrapped__", None)


def _without_cache(member: object) -> object:
    """A cached method's own function, since a copy or a twin never gets the model's entries.

    The cache is the member itself, or lies in the closure of a decorator.
    """
    method = member.fget if isinstance(member, property) else member
    if is_cached(method):
        return getattr(method, "__wrapped__", None)
    if type(method) is FunctionType and (own := vars(method).get("__wrapped__")) is not None:
        held = [value for cell in method.__closure__ or () for value in held_by(cell)]
        if any(is_cached(v) and own in (v, getattr(v, "__wrapped__", None)) for v in held):
            return _without_cache(own)
    return member


class _Reading:
    """The globals and class attributes that a call of the model may read.

    The search starts at each `forward` and `__call__`, and at the functions that the model holds.
    It goes on through the methods that those name, and the functions of the same package.
    """

    def __init__(self, references: References) -> None:
        self.found: dict[int, str] = {}  # the name of each value, by id
        self.variables: Variables = {}  # those of the user's own code, set or not
        self.beside_weights: set[str] = set()  # the names in code that also names a weight
        self._references, self._names = references, {"forward", "__call__"}
        self._read: set[CodeType] = set()
        self._classes: set[type] = set()
        self._pending: list[FunctionType] = []
        known = 0
        while known < len(references.objects) or self._pending:
            values = list(references.objects.values())
            for value in values[known:]:
                if type(value) is FunctionType:
                    self._pending.append(value)
            classes = {c for cls in set(map(type, values[known:])) for c in cls.__mro__}
            self._classes.update(cls for cls in classes if not _is_trusted(cls))
            known = len(values)
            while self._pending:
                self._read_function(self._pending.pop())
            for cls in self._classes:
                self._take(vars(cls), self._names, None)
                self._watch(cls, vars(cls), vars(cls).keys() & self._names)

    def _read_function(self, fn: FunctionType) -> None:
        package = fn.__globals__.get("__name__", "").partition(".")[0]
        if fn.__code__ not in self._read and package not in _TRUSTED:
            self._read.add(fn.__code__)
            self._names |= (names := names_in(fn.__code__))
            self.beside_weights |= names if "weight" in names else set()
            used = {n: fn.__globals__[n] for n in globals_in(fn.__code__) if n in fn.__globals__}
            self._take(used, names, package)
            self._watch(fn, fn.__globals__, globals_in(fn.__code__) - vars(builtins).keys())

    def _watch(self, owner: object, space: Mapping[str, object], names: set[str]) -> None:
        """The variables of the libraries that lora_fx knows hold no layers, and are many."""
        is_global = isinstance(owner, FunctionType)
        package = str(space.get("__name__")).partition(".")[0] if is_global else _package(owner)
        if package not in TESTED:
            self.variables |= {(id(space if is_global else owner), name): space for name in names}

    def _take(self, space: Mapping[str, object], names: set[str], package: str | None) -> None:
        for name in space.keys() & names:
            value = _without_cache(space[name]) if package is None else space[name]
            if id(value) in self.found:
                continue
            self.found[id(value)] = name
            if functions := list(_functions(value)):
                self._pending += [f for f in functions if package in (None, _package(f))]
                if package not in (None, _package(value)):
                    continue
            self._references.add([value])
            if issubclass(type(value), (ModuleType, type)) and not _is_trusted(value):
                self._take(vars(value), names, package)


def _is_trusted(value: object) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else _package(value)
    return name.partition(".")[0] in _TRUSTED


def weight_holders(references: References, layers: Mapping[str, nn.Module]) -> dict[int, str]:
    """The ids of what keeps a weight of one of the layers, other than a module's own table."""
    modules = [value for value in references.objects.values() if isinstance(value, nn.Module)]
    tables = {id(module._parameters) for module in modules}
    found: dict[int, str] = {}
    for path, layer in layers.items():
        for weight in [p for p in layer._parameters.values() if p is not None and p.ndim > 1]:
            for holder in set(references.holders(id(weight))) - tables:
                value = references.objects[holder]  # perhaps only the attribute dict of its owner
                owners = [references.objects[key] for key in references.holders(holder)]
                above = [id(owner) for owner in owners if getattr(owner, "__dict__", None) is value]
                found |= dict.fromkeys([holder, *above], path)
    return found


class Exposure:
    """`ways` describes each way to one of `layers` that a copy of the model would not follow."""

    def __init__(self, references: References, layers: Mapping[str, nn.Module]) -> None:
        stuck = [value for value in references.objects.values() if not can_copy(type(value))]
        self.holds_weights = bool(weight_holders(references, layers))
        reading = _Reading(references)
        named, self.variables = reading.found, reading.variables
        starts = {key: f"the global or class attribute {name!r}" for key, name in named.items()}
        starts |= {id(value): f"a {type(value).__name__} on the model" for value in stuck}
        self.ways: list[str] = []
        if starts.keys() & references.leading_to(map(id, layers.values()), copyable=False):
            for path, layer in layers.items():
                found = starts.keys() & references.leading_to([id(layer)], copyable=False)
                self.ways += [f"{path!r} is reached through {starts[key]}" for key in found]
        classes = [value for value in references.objects.values() if issubclass(type(value), type)]
        is_custom = any(issubclass(cls, torch.autograd.Function) for cls in classes)
        # The names of the layers whose weight the model may hand to a custom autograd function.
        self.given_to_custom_functions = frozenset(reading.beside_weights if is_custom else ())
