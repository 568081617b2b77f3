"""The ways to a layer that can be seen without a call, and that no copy can redirect.

There are two: a global or a class attribute that the model's code names, and an object on the
model that cannot be copied, such as a generator or an `lru_cache`.
"""

import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType

import torch
from torch import nn

from .references import References, can_copy

_TRUSTED = frozenset({"torch", "lora_fx", *sys.stdlib_module_names})


def _package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that some code names, with those of the functions inside it."""
    inner = [names_in(const) for const in code.co_consts if isinstance(const, CodeType)]
    return set(code.co_names).union(*inner)


def _functions(value: object) -> Iterator[FunctionType]:
    """The function that a class attribute is, and those that its decorators have wrapped."""
    value = value.fget if isinstance(value, property) else value
    while isinstance(value, (FunctionType, staticmethod, classmethod)):
        if isinstance(value, FunctionType):
            yield value
        value = getattr(value, "__wrapped__", None)


def named_values(references: References) -> dict[int, tuple[str, object]]:
    """The globals and class attributes that a call of the model may read: by id, with their names.

    The search starts at each module's `forward` and `__call__`, and at the functions that the model
    holds. It goes on through the methods that those name, and the functions of the same package.
    """
    classes = {type(value) for value in references.objects.values()}
    pending: list[tuple[FunctionType, type | None]] = [
        (value, None) for value in references.objects.values() if type(value) is FunctionType
    ]
    for cls in classes:
        members = [getattr(cls, name, None) for name in ("forward", "__call__")]
        pending += [(fn, cls) for member in members for fn in _functions(member)]
    found: dict[int, tuple[str, object]] = {}
    seen = set()
    while pending:
        fn, owner = pending.pop()
        if (fn.__code__, owner) in seen or fn.__globals__.get("__name__", "").split(".")[
            0
        ] in _TRUSTED:
            continue
        seen.add((fn.__code__, owner))
        names = names_in(fn.__code__)
        spaces: list[tuple[Mapping[str, object], type | None]] = [(fn.__globals__, None)]
        spaces += [(vars(cls), owner) for cls in getattr(owner, "__mro__", ())]
        for space, cls in spaces:  # grows, by the modules and classes that the code names
            for name in names & space.keys():
                value = space[name]
                is_new = id(value) not in found
                found[id(value)] = name, value
                if issubclass(type(value), (ModuleType, type)) and is_new:
                    spaces += [] if _is_trusted(value) else [(vars(value), None)]
                pending += [(f, cls) for f in _functions(value) if _package(f) == _package(fn)]
    return found


def _is_trusted(value: object) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else _package(value)
    return name.partition(".")[0] in _TRUSTED


class Exposure:
    """`ways` describes each way to one of `layers` that a copy of the model would not follow."""

    def __init__(self, references: References, layers: Mapping[str, nn.Module]) -> None:
        stuck = [value for value in references.objects.values() if not can_copy(type(value))]
        named = named_values(references)
        references.add([value for _, value in named.values()])
        starts = {
            key: f"the global or class attribute {name!r}" for key, (name, _) in named.items()
        }
        starts |= {id(value): f"a {type(value).__name__} on the model" for value in stuck}
        self.ways: list[str] = []
        if starts.keys() & references.leading_to(map(id, layers.values()), copyable=False):
            for path, layer in layers.items():
                found = starts.keys() & references.leading_to([id(layer)], copyable=False)
                self.ways += [f"{path!r} is reached through {starts[key]}" for key in found]
        # Code that hands a weight to one of these needs a tensor that autograd knows.
        self.has_autograd_functions = any(
            issubclass(type(value), type) and issubclass(value, torch.autograd.Function)  # type: ignore[arg-type]
            for value in references.objects.values()
        )
