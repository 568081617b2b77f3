"""A folder of adapters: its names, what its files' headers say, and when one has changed."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import nn

from .._errors import FileError, OptionError, RowError
from .._files.load import load
from .._value.adapter import Adapter

_SUFFIXES = (".safetensors", ".bin", ".pt", ".json")
_MOST_HEADERS = 256  # so many tell what is usual in a folder of any size

Stamp = frozenset[tuple[str, int, int, int]]  # each file's name, inode, size and time of change


class UnknownNameError(RowError):
    """A pool's source has no such adapter."""

    def __init__(self, name: str) -> None:  # no suggestions: other names may be other tenants'
        super().__init__(f"the pool's source has no adapter named {name!r:.200}")


class Header(NamedTuple):
    ranks: dict[str, int]  # by the layer's path
    size: int  # in values


class Folder:
    """The source of `Pool.from_folder`."""

    def __init__(self, model: nn.Module, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"the folder must be a path, got {type(path).__name__}")
        self._model, self.path = model, Path(os.path.abspath(os.path.expanduser(path)))
        if not os.path.isdir(self.path):
            raise FileError(f"there is no folder {path}: give one with a subfolder per adapter")

    def __call__(self, name: str) -> Adapter:
        if not self.stamp(name):
            raise UnknownNameError(name)
        return load(self.path / name, self._model)

    def names(self) -> list[str]:
        return sorted(filter(self.stamp, os.listdir(self.path)))

    def stamp(self, name: str) -> Stamp:
        """It differs once the adapter's files do, and is empty if there is no such adapter."""
        found = set()
        if name and not name.startswith(".") and Path(name).name == name:
            with suppress(OSError, ValueError), os.scandir(self.path / name) as files:
                for file in files:
                    if file.name.endswith(_SUFFIXES) and file.is_file():
                        status = file.stat()
                        found.add((file.name, status.st_ino, status.st_size, status.st_ctime_ns))
        return frozenset(found)

    def headers(self) -> dict[str, Header]:
        """Of an even sample. A pickle has none, and a damaged file is reported when asked for."""
        names, found = self.names(), {}
        for name in names[:: math.ceil(len(names) / _MOST_HEADERS) or 1]:
            path = self.path / name / "adapter_model.safetensors"
            if os.path.isfile(path):
                with suppress(SafetensorError, OSError):
                    found[name] = _header(path)
        return found


def _header(path: Path) -> Header:
    with safe_open(path, "pt", backend="pread") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    ranks = {
        key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"): shape[0]
        for key, shape in shapes.items()
        if key.endswith(".lora_A.weight") and len(shape) == 2
    }
    return Header(ranks, sum(map(math.prod, shapes.values())))
