"""From a path in a file to the same layer's path in this model."""

import re
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from .._errors import OptionError
from .._libraries import first
from .._model.fit import Missing
from .._model.tree import Modules, is_under, owner
from .._torch.modules import WRAPPED
from .formats import FORMATS, Expert

Rename = Mapping[str, str] | Callable[[str], str] | None


def without_wrappers(key: str) -> str:
    """A stored key without the segments that PEFT's and torch's wrappers put in it."""
    key = ".".join(name for name in key.split(".") if name not in WRAPPED)
    return re.sub(r"^(module\.)*base_model\.model\.", "", key)


class Names:
    """Call it with a path of the file. `stored` gives all of those, to tell the file's age by."""

    def __init__(
        self, modules: Modules, rename: Rename, stored: Iterable[str], root: str = ""
    ) -> None:
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
            raise OptionError(f"rename must map old names to new, or be a function: {rename!r}")
        self.modules, self.rename, self.root = modules, rename, root
        self.missing = Missing(modules)
        self.renamed = False
        paths = sorted(map(self._unwrapped, map(self._asked, stored)))
        is_current = all(map(self.exists, paths))
        self.history = None if is_current else first(each.history(modules) for each in FORMATS)
        for path in paths if self.history else ():  # some renames start once they have seen a key
            self._candidates(path)

    def exists(self, key: str) -> bool:
        path, name = owner(self.modules, key)
        module = self.modules.get(path)
        return module is not None and (not name or isinstance(getattr(module, name, None), Tensor))

    def __call__(self, stored: str) -> str:
        """The path in the model. If there is none, the path to name in the error."""
        path = self._unwrapped(self._asked(stored))
        found = next(filter(self.exists, self._candidates(path)), path)
        self.renamed |= found != stored
        return found

    def expert(self, path: str) -> Expert | None:
        """The place of a path that the model lacks, if it has become part of a stack of experts."""
        found = self.history.expert(path) if self.history and not self.exists(path) else None
        return found if found and self.exists(found.key) else None

    def pieces(self, path: str) -> list[str]:
        """The layers that now stand for a fused one that the model lacks, such as q, k and v."""
        found = self.history.pieces(path) if self.history and not self.exists(path) else []
        return found if all(piece in self.modules for piece in found) else []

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

    def _candidates(self, path: str) -> list[str]:
        if self.history is None:
            return [path]
        # The file is an old one, and one layer's old name may be another's new name.
        return [*self.history.paths(path), path, *self.history.paths_in_other_models(path)]
