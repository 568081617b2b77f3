"""The facts about a model's structure that are worked out once, not in every call."""

from typing import Any

from torch import nn

from .._errors import MismatchError
from .._layers.quantized import has_torchao_weight
from .._model.references import Rebinder
from .._model.row_axes import RowAxis, row_layouts, table_lengths
from .._model.tree import join, unwrap, walk
from .._torch.constant import constant
from .._torch.modules import BatchNorm

# A node of paths: the adapter's key that ends here, if one does, and the nodes below by name.
Trie = tuple[str | None, tuple[tuple[str, Any], ...]]


class Plan:
    """Holds paths only, never modules, so it stays true when modules are wrapped or moved."""

    def __init__(self, model: nn.Module, row_axis: RowAxis = None) -> None:
        modules = dict(walk(model))
        paths: dict[int, list[str]] = {}
        for path, module in modules.items():
            paths.setdefault(id(module), []).append(path)
        self.layouts = row_layouts(modules, row_axis)
        self.batch_norms = tuple(p for p, m in modules.items() if isinstance(m, BatchNorm))
        self.tables = table_lengths(modules)
        self.torchao = tuple(p for p, m in modules.items() if has_torchao_weight(m))
        self.shared = tuple(tuple(names) for names in paths.values() if len(names) > 1)
        # Modules that reach another through a list or a closure, and those that they reach.
        holders, held = set(), set()
        everything = {id(module): module for module in modules.values()}
        for path, module in modules.items():
            rebinder = Rebinder(everything, deep=True)
            rebinder.attributes(module)
            for key in rebinder.found - {id(unwrap(module))}:
                holders.add(path)
                held.update(paths[key])
        self.holders, self.held = tuple(sorted(holders)), tuple(sorted(held))


@constant
def trie(keys: tuple[str, ...], shared: tuple[tuple[str, ...], ...], also: tuple[str, ...]) -> Trie:
    """The paths to copy for a call: each key under every name it has, and the paths in `also`."""
    names = {path: group for group in shared for path in group}
    ends: dict[str, str | None] = dict.fromkeys(also)
    for key in keys:
        above, _, last = key.rpartition(".")
        for path in names.get(key) or [join(alias, last) for alias in names.get(above, (above,))]:
            if ends.get(path) not in (None, key):
                raise MismatchError(f"{key!r} and {ends[path]!r} are one shared layer; keep one")
            ends[path] = key
    return _node({tuple(path.split(".")) if path else (): key for path, key in ends.items()})


def _node(ends: dict[tuple[str, ...], str | None]) -> Trie:
    below: dict[str, dict[tuple[str, ...], str | None]] = {}
    for path, key in ends.items():
        if path:
            below.setdefault(path[0], {})[path[1:]] = key
    return ends.get(()), tuple((name, _node(rest)) for name, rest in below.items())
