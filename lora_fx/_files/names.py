"""From a path in a file to the same layer's path in this model."""

import re
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from .._errors import FileError, OptionError, listing
from .._layers.rules import rule_of
from .._libraries import first
from .._model.fit import Missing
from .._model.tree import Modules, is_under, join, owner, walk
from .._torch.modules import WRAPPED
from .formats import FORMATS, History, Part

Sizes = Mapping[str, tuple[int, int] | None]  # by path: the (out, in) of the factors, if any
Rename = Mapping[str, str] | Callable[[str], str] | None
_Place = str | Part | list[str]  # a path of the model, a part of one, or several; [] for none


def without_wrappers(key: str) -> str:
    """A stored key without the segments that PEFT's and torch's wrappers put in it."""
    key = ".".join(name for name in key.split(".") if name not in WRAPPED)
    return re.sub(r"^(module\.)*base_model\.model\.", "", key)


class Names:
    """Call it with a path of the file. `stored` gives all of those, to tell the file's age by."""

    def __init__(self, modules: Modules, rename: Rename, stored: Sizes, root: str = "") -> None:
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
            raise OptionError(f"rename must map old names to new, or be a function: {rename!r}")
        self.modules, self.rename, self.root = modules, rename, root
        self.missing = Missing(modules)
        self.move = "", ""  # a start of the file's paths, and the inner model that it stands for
        self.renamed = False  # by more than that
        self._sizes = {self._unwrapped(self._asked(path)): stored[path] for path in sorted(stored)}
        is_current = all(map(self.exists, self._sizes))
        self._histories: dict[str, History | None] = {"": None} if is_current else {}
        self._places: dict[tuple[tuple[str, str], str], _Place] = {}  # by move and path
        if not all(map(self._layer_of, self._sizes)):
            self._choose_move()

    def exists(self, key: str) -> bool:
        path, name = owner(self.modules, key)
        if (module := self.modules.get(path)) is None or not name:
            return module is not None
        return is_parametrized(module, name) or isinstance(getattr(module, name, None), Tensor)

    def __call__(self, stored: str) -> str:
        """The path in the model. If there is none, the path for `part`, `pieces` or an error."""
        path = self._unwrapped(self._asked(stored))
        place = self._place(path)
        found = place if isinstance(place, str) else path
        self.renamed |= found != join(*self._split(stored))
        return found

    def as_stored(self, path: str) -> str | None:
        """Unless `renamed`: the file's name for a layer, or None if it is outside its model."""
        old, new = self.move
        return join(old, path.removeprefix(new).lstrip(".")) if is_under(path, new) else None

    def part(self, path: str) -> Part | None:
        """The place of a path that the model lacks, if it holds that layer joined with others."""
        place = [] if self.exists(path) else self._place(path)
        return place if isinstance(place, Part) else None

    def pieces(self, path: str) -> list[str]:
        """The layers that now stand for a fused one that the model lacks, such as q, k and v."""
        place = [] if self.exists(path) else self._place(path)
        return place if isinstance(place, list) else []

    def _place(self, path: str) -> _Place:
        if (self.move, path) not in self._places:
            self._places[self.move, path] = next(self._search(path), [])
        return self._places[self.move, path]

    def _search(self, path: str) -> Iterator[_Place]:
        yield from filter(self.exists, self._candidates(path))
        inner, rest = self._split(path)
        if history := self._history(inner):
            parts = (part._replace(key=join(inner, part.key)) for part in history.parts(rest))
            yield from (part for part in parts if self.exists(part.key))
            pieces = [join(inner, piece) for piece in history.pieces(rest)]
            yield pieces if all(piece in self.modules for piece in pieces) else []

    def _layer_of(self, path: str) -> str | None:
        place = self._place(path)
        if isinstance(place, list):
            return place[0] if place else None
        return place.key if isinstance(place, Part) else place

    def _choose_move(self) -> None:
        """Take the one way through the libraries' wrappers that fits best, if there is just one."""
        moves = [move for each in FORMATS for move in each.moves(self.modules, self._sizes)]
        outcomes: dict[tuple[str | None, ...], tuple[str, str]] = {}
        for move in [("", ""), *moves]:
            self.move = move
            outcomes.setdefault(tuple(map(self._layer_of, self._sizes)), move)
        scores = {move: self._score(keys) for keys, move in outcomes.items()}
        top = max(scores.values())
        best = [move for move, score in scores.items() if score == top]
        if len(best) > 1 and top[0] == len(self._sizes):
            ways = [f"rename={{{old!r}: {new!r}}}" for old, new in best]
            raise FileError(listing("the adapter fits several parts of the model; pass one", ways))
        self.move = best[0] if len(best) == 1 else ("", "")

    def _score(self, keys: tuple[str | None, ...]) -> tuple[int, int]:
        """How many paths fit in name and shape, and how many in name."""
        found = [(k, size) for k, size in zip(keys, self._sizes.values(), strict=True) if k]
        rules = [(m, rule_of(m), size) for k, size in found if size and (m := self.modules.get(k))]
        misfits = sum(rule.shape(m) != size for m, rule, size in rules if rule)
        return len(found) - misfits, len(found)

    def _split(self, path: str) -> tuple[str, str]:
        """The inner model that a path of the file lies in, and its path in there."""
        old, new = self.move
        return (new, path.removeprefix(old).lstrip(".")) if is_under(path, old) else ("", path)

    def _history(self, inner: str) -> History | None:
        if inner not in self._histories:
            modules = dict(walk(self.modules[inner]))
            self._histories[inner] = history = first(each.history(modules) for each in FORMATS)
            for path in self._sizes if history else ():  # some renames start once they see a key
                list(self._candidates(path))
        return self._histories[inner]

    def _unwrapped(self, path: str) -> str:
        """Without DDP's prefix, unless the model has a child of that name."""
        return path if self.exists(path) else re.sub(r"^(module\.)+", "", path)

    def _asked(self, path: str) -> str:
        if self.root and is_under(path, self.root):
            path = path[len(self.root) + 1 :]
        if callable(self.rename):
            return self.rename(path)
        for old, new in (self.rename or {}).items():
            old, new = old.strip("."), new.strip(".")
            if not old or f".{old}." in f".{path}.":
                changed = f".{path}.".replace(f".{old}.", f".{new}.", 1) if old else f"{new}.{path}"
                return ".".join(filter(None, changed.split(".")))
        return path

    def _candidates(self, path: str) -> Iterator[str]:
        inner, rest = self._split(path)
        found = [rest]
        if history := self._history(inner):  # one layer's old name may be another's new name
            found = [*history.paths(rest), rest, *history.paths_in_other_models(rest)]
        return (join(inner, each) for each in found)
