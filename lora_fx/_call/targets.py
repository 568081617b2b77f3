"""Finding the modules that an adapter's keys name. The result is plain data, for Dynamo to keep."""

from typing import Any

from torch import nn

from .._errors import MismatchError
from .._model.bypass import can_bypass
from .._model.tree import unwrap

# A module's number is its place in the list that `modules_along` makes. The model's is 0.
Step = tuple[int, str]  # a parent's number, and its child's name or "" for the module it wraps
# For each part of a module, "" for the module itself or else a tensor's name: the adapter's key.
Keys = tuple[tuple[str, str], ...]
Target = tuple[int, str, Keys]  # a module's number, its path and its keys
# The steps; the targets; and the step and the path of each target that its parent may pass over.
Outline = tuple[tuple[Step, ...], tuple[Target, ...], tuple[tuple[int, str, str], ...]]


def modules_along(model: nn.Module, steps: tuple[Step, ...]) -> list[nn.Module]:
    modules = [model]
    for parent, name in steps:
        above: Any = modules[parent]  # Dynamo has already seen through a compiled wrapper
        modules.append(above._modules[name] if name else unwrap(above))
    return modules


def find_targets(model: nn.Module, keys: tuple[str, ...], extra: tuple[str, ...]) -> Outline:
    """Each module comes once. Those at the `extra` paths, if the model has them, have no keys."""
    modules, steps = [model], list[Step]()
    numbers: dict[str, int | None] = {}
    targets: dict[int, tuple[int, str, dict[str, str]]] = {}
    watched = []

    def step(parent: int, name: str) -> int | None:
        child = modules[parent]._modules.get(name) if name else unwrap(modules[parent])
        if child is None:
            return None
        steps.append((parent, name))
        modules.append(child)
        return len(steps) if unwrap(child) is child else step(len(steps), "")

    def find(path: str) -> int | None:
        if path not in numbers:
            above, _, name = path.rpartition(".")
            parent = find(above)
            numbers[path] = None if parent is None or not name else step(parent, name)
        return numbers[path]

    def parts_of(number: int, path: str) -> dict[str, str]:
        return targets.setdefault(id(modules[number]), (number, path, {}))[2]

    numbers[""] = step(0, "")
    for key in keys:
        path, name = (key, "") if find(key) is not None else key.rpartition(".")[::2]
        above, _, last = path.rpartition(".")
        if (number := find(path)) is None or (parent := find(above)) is None:
            raise MismatchError(f"the model has no {key}")
        if (other := parts_of(number, path).setdefault(name, key)) != key:
            raise MismatchError(f"{key!r} and {other!r} are one shared layer; keep one")
        if path and can_bypass(type(modules[parent])):
            watched.append((parent, last, path))
        # This parent hands its child's weight to a fused function, so it is rewritten too.
        if last == "out_proj" and isinstance(modules[parent], nn.MultiheadAttention):
            parts_of(parent, above)
    for path in extra:
        if (number := find(path)) is not None:
            parts_of(number, path)
    found = [(number, path, tuple(parts.items())) for number, path, parts in targets.values()]
    return tuple(steps), tuple(found), tuple(watched)
