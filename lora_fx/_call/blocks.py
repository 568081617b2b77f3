"""`lx.compile_blocks`: compile a deep or sharded model one block at a time."""

from typing import Any

from torch import nn

from .._errors import TargetError
from .._model.targets import Targets, matching
from .._model.tree import is_under, walk


def compile_blocks(model: nn.Module, blocks: Targets | None = None, **options: Any) -> list[str]:
    """Call `block.compile(**options)` on each repeated block, and return their paths.

    Blocks that are alike share their graphs, so compile time stops growing with depth. By default
    the blocks are the members of the outermost `ModuleList`s that repeat one class. This changes
    `model` just as `Module.compile` does; then call `lx.functional(model)` uncompiled.
    """
    modules = dict(walk(model))
    paths = _repeated(modules) if blocks is None else matching(modules, blocks, "blocks")
    if not paths:
        raise TargetError("found no list of repeated blocks: name them, as in blocks=['encoder']")
    for path in paths:
        modules[path].compile(**options)
    return paths


def _repeated(modules: dict[str, Any]) -> list[str]:
    members: dict[str, list[str]] = {}
    for path in filter(None, modules):
        members.setdefault(path.rpartition(".")[0], []).append(path)
    found: list[str] = []
    for path, children in members.items():
        is_list = isinstance(modules[path], (nn.ModuleList, nn.Sequential))
        alike = len({type(modules[child]).__name__ for child in children}) == 1
        if (
            is_list
            and alike
            and children[0] in members
            and not any(is_under(path, f) for f in found)
        ):
            found += children
    return found
