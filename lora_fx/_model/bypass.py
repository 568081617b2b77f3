"""Parents that would not use an adapted child, though no reference shows it."""

from torch import nn

from .._libraries import first
from .._torch.constant import class_constant
from .libraries import LIBRARIES


@class_constant
def can_bypass(cls: type) -> bool:
    return any(library.can_bypass(cls) for library in LIBRARIES)


def bypass_of(parent: nn.Module | None, name: str) -> str | None:
    """Why the parent computes with a copy of the weight of its child `name`, if it does."""
    if parent is None or not can_bypass(type(parent)):
        return None
    return first([library.bypass(parent, name) for library in LIBRARIES])


def foreign_wrapper(module: nn.Module) -> str | None:
    """If another adapter library has put this module in place of a layer: how to undo that."""
    return first([library.foreign_wrapper(module) for library in LIBRARIES])
