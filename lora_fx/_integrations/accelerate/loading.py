"""How accelerate shards a model: by the names of classes, and by way of the meta device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from torch import Tensor, nn

from ..._bind.slots import Slots
from ..._model.libraries import ModelLibrary
from ..mixins import Mixin
from ..transformers.origin import is_pretrained_class
from .checkpoints import SavesAdapterOnly, fsdp_version

_UNITS = "_no_split_modules"


class KeepsTies(Mixin):
    """Mixed into every bound model: tied parts of the adapter stay one Parameter.

    `.to("meta")` and `load_state_dict(assign=True)` give each module a new Parameter. accelerate
    ties the base again afterwards, but a head would then keep a stale copy of its embedding's rows.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with _keeping_ties(self):
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> Any:
        with _keeping_ties(self):
            return super().load_state_dict(state_dict, strict, assign)


def _ties(model: nn.Module) -> list[list[tuple[Slots, str]]]:
    """For each of the adapter's Parameters that several layers hold: where they hold it."""
    places: dict[int, list[tuple[Slots, str]]] = {}
    for slots in (module for module in model.modules() if isinstance(module, Slots)):
        for name, parameter in slots.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((slots, name))
    return [group for group in places.values() if len(group) > 1]


@contextmanager
def _keeping_ties(model: nn.Module) -> Iterator[None]:
    ties = _ties(model)
    yield
    for (source, source_name), *others in ties:
        for slots, name in others:
            slots._parameters[name] = source._parameters[source_name]


class NamesItsUnits(Mixin):
    """Mixed into a bound transformers model: under FSDP 1, each layer's adapter is a unit.

    accelerate makes a unit of each class named here. One unit takes one dtype and, by default, one
    `requires_grad`, so it cannot hold both a frozen bf16 layer and its fp32 factors.
    """

    @property
    def _no_split_modules(self) -> Any:
        names = vars(self).get(_UNITS, getattr(super(), _UNITS, None))
        if not names or fsdp_version() != 1 or _ties(self):  # units cannot share a Parameter
            return names
        return type(names)([*names, Slots.__name__])

    @_no_split_modules.setter
    def _no_split_modules(self, names: Any) -> None:
        vars(self)[_UNITS] = names


class Accelerate(ModelLibrary):
    def root_mixins(self, cls: type) -> list[type]:
        return [SavesAdapterOnly, KeepsTies, *([NamesItsUnits] if is_pretrained_class(cls) else [])]
