"""`FileFormat`: what lora_fx asks about another tool's adapters, and the places they are kept."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from .._libraries import first
from .._model.tree import Modules
from .._value.origin import Origin
from .encode import Encoded
from .reading import Json
from .source import Source


class Found(NamedTuple):
    """A weights file, and a way to get a file of the same folder and version if there is one."""

    weights: Path
    beside: Callable[[str], Path | None]


class OtherFormat(NamedTuple):
    """The adapter as one safetensors file, for a library that does not read PEFT's."""

    reader: str
    name: str
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    problems: list[str]  # why that library could not run it. With any, no file is written


class Part(NamedTuple):
    """Where a stored layer lies in one of the model's layers or stacks of experts."""

    key: str  # the path of that layer or stack
    expert: int | None = None  # if the stored layer is one expert's
    number: int = 0  # its place among the parts that share the rows, as gate and up do
    among: int = 1


class Stack(NamedTuple):
    """How a module lays out its stacks of experts, where their shapes do not show it."""

    interleaved: bool = False  # the rows of the parts alternate
    flipped: bool = False  # they are (experts, in, out), and the module does not say so


class History(Protocol):
    """How the model's own library has renamed its layers and tensors."""

    def paths(self, old: str) -> Iterable[str]:
        """What an old path may be called now, the likeliest first."""

    def paths_in_other_models(self, old: str) -> Iterable[str]:
        """The same, for a path in a model that holds this one or is a part of it."""

    def parts(self, old: str) -> Iterable[Part]:
        """Where the layer may lie, if the model holds it joined with others."""

    def pieces(self, old: str) -> list[str]:
        """The layers that now hold its rows, in order, if it has been cut up."""


class FileFormat:
    """An integration overrides what applies to it."""

    weights_names: tuple[str, ...] = ()  # of the weights in a folder, tried after PEFT's
    configured_names: tuple[str, ...] = ()  # tried last. These have an adapter_config.json

    # Reading.

    def download(
        self, name: str, files: Sequence[str], revision: str | None, token: str | bool | None
    ) -> Found | None:
        """The first of these files that the remote repository `name` has."""
        return None

    def has_config(self, keys: Iterable[str]) -> bool:
        """Whether weights with these keys go with the adapter_config.json beside them."""
        return False

    def peft_config(self, config: Json, label: str) -> Json | None:
        """The tool's own adapter_config.json, in PEFT's fields."""
        return None

    def from_live_model(
        self, source: nn.Module, model: nn.Module | None, name: str | None
    ) -> tuple[Source, nn.Module] | None:
        """The adapter `name` inside the tool's own model, and the plain model to fit it to."""
        return None

    def respelled(
        self, source: Source, modules: Modules | None, component: str | None
    ) -> Source | None:
        """The tool's file in PEFT's spelling. Without `modules`, paths and components all stay."""
        return None

    def by_component(
        self, source: Source, model: nn.Module, component: str | None
    ) -> dict[str, Source] | None:
        """For a module that stands for a pipeline: each child's share, in PEFT's spelling."""
        return None

    def history(self, modules: Modules) -> History | None:
        """How the tool has renamed this model's layers since older files were written."""
        return None

    def moves(self, modules: Modules, paths: Iterable[str]) -> Iterable[tuple[str, str]]:
        """Each start of the paths that only wraps a model, with each model it may stand for."""
        return ()

    def stack(self, module: nn.Module) -> Stack | None:
        """The layout of one of the tool's modules of experts."""
        return None

    # Writing.

    def encode(self, encoded: Encoded) -> OtherFormat | None:
        """The adapter in the tool's own format, to be saved beside PEFT's."""
        return None

    def companions(self, origin: Origin) -> Mapping[str, str]:
        """Text files to put beside an adapter, by name, where the folder has none of that name."""
        return {}

    def misreadings(self, encoded: Encoded) -> Sequence[str]:
        """How the tool would run these files differently from PEFT, with no error."""
        return ()

    def problems(self, encoded: Encoded) -> Sequence[str]:
        """Why PEFT would not run these files, though they are in its format."""
        return ()


FORMATS: list[FileFormat] = []  # filled by _integrations/__init__.py


def in_peft_spelling(source: Source, modules: Modules | None, component: str | None) -> Source:
    return first(each.respelled(source, modules, component) for each in FORMATS) or source
