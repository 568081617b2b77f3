"""`Fingerprint`: a quick look at a model, which says whether it has to be searched again."""

from collections.abc import Iterable, Sequence, Set
from gc import is_tracked
from itertools import chain, islice, repeat
from operator import itemgetter
from types import FunctionType
from typing import Any

from torch import nn

from .._model.exposure import Variables
from .._model.references import CONTAINERS, SCALARS, held_by, holds_only_its_child, is_dead_end
from .._torch.modules import GLOBAL_HOOKS, HOOK_TABLES, STANDARD
from .twins import Twin

MOST_OBJECTS = 1000  # that are looked at behind one attribute, nearest first
Link = tuple[int, str, object]  # the id of a holder, an attribute's name or "", and what is held
_HOOKS = itemgetter(*HOOK_TABLES)


class Fingerprint:
    """It leaves out numbers and tensors, so what a forward counts or stores does not change it.

    Attributes:
        links: Who holds which module, or which of the objects that lead to an adapted layer.
        code: The functions' code, and the ids of the classes and Parameters, that the model holds.
    """

    def __init__(
        self, modules: Sequence[nn.Module], variables: Variables, leading: Set[int]
    ) -> None:
        states = self._states = list(map(vars, modules))
        self._sizes = list(map(len, states))
        children = self._children = list(map(itemgetter("_modules"), states))
        self.links: list[object] = [
            *map(len, children),
            *chain.from_iterable(children),
            *map(id, chain.from_iterable(map(dict.values, children))),
        ]
        classes = set(map(type, modules))
        self.code: set[object] = set(map(id, classes))
        wrappers = set(filter(holds_only_its_child, classes))
        found: list[Link] = []
        for module, state in zip(modules, states, strict=True):
            if any(_HOOKS(state)):
                found += [(id(module), name, state[name]) for name in HOOK_TABLES if state[name]]
            for name in () if type(module) in wrappers else state.keys() - STANDARD:
                if type(value := state.get(name)) not in SCALARS:
                    found.append((id(module), name, value))
        found += [(0, name, space.get(name)) for (_, name), space in variables.items()]
        found += [(0, "", hooks) for hooks in GLOBAL_HOOKS if hooks]
        self._values = list({id(value): value for _, _, value in found}.values())
        held = set()
        for holder, name, value in reachable(found):
            cls = type(value)
            if id(value) in leading or issubclass(cls, nn.Module):
                held.add((holder, name, id(value)))
            if isinstance(value, FunctionType):
                # torch's own functions name none of the user's globals, and some are made late.
                is_torchs = value.__globals__.get("__name__", "").startswith("torch.")
                self.code.update(() if is_torchs else [value.__code__])
            elif issubclass(cls, nn.Parameter):
                self.code.add(id(value))
            elif not is_dead_end(cls):
                self.code.add(id(cls))
        self.links.append(held)

    def places(self) -> list[object]:
        """Where a twin may have been put since, other than through a twin.

        That is in what was looked into, in a table of hooks, in a new attribute, or as a child.
        """
        states = self._states
        found = [*self._values, *filter(None, chain.from_iterable(map(_HOOKS, states)))]
        if list(map(len, states)) != self._sizes:
            found += [x for state in states for name, x in [*state.items()] if name not in STANDARD]
        children = list(chain.from_iterable(map(dict.values, self._children)))
        has_twins = any(issubclass(cls, Twin) for cls in set(map(type, children)))
        return [*found, *(children if has_twins else ())]


def reachable(starts: Iterable[Link]) -> list[Link]:
    """The starts and what they hold, as far as the first modules.

    What Python does not track is left out, since it cannot hold a module or a function.
    """
    found: list[Link] = []
    seen = set()  # such as a config, which all blocks hold
    for start in starts:
        links = [start]
        for _, _, value in islice(links, MOST_OBJECTS):  # which grows meanwhile
            if (key := id(value)) in seen or not is_tracked(value):
                continue
            seen.add(key)
            if _is_looked_into(value):
                links += zip(repeat(key), repeat(""), filter(is_tracked, held_by(value)))
        found += links[:MOST_OBJECTS]
    return found


def _is_looked_into(value: Any) -> bool:
    cls = type(value)
    if cls not in CONTAINERS and (issubclass(cls, nn.Module) or is_dead_end(cls)):
        return False
    return not isinstance(value, CONTAINERS) or len(value) <= MOST_OBJECTS
