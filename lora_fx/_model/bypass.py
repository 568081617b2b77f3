"""Parents that compute with a copy of a child's weight, which no reference shows."""

from collections.abc import Callable

from torch import nn

from .._hooks import Hook
from .._torch.constant import class_constant

# For a class of parent that can do so: a function of the parent and a child's name. It says why
# that child is passed over at present, and the way out, or gives None.
BYPASS_CHECK: Hook[[type], Callable[[nn.Module, str], str | None]] = Hook()


@class_constant
def _has_check(cls: type) -> bool:
    return BYPASS_CHECK.first(cls) is not None


def bypass_of(parent: nn.Module | None, name: str) -> str | None:
    """Why the parent would not use its child `name`, if that is known."""
    if parent is None or not _has_check(type(parent)):
        return None
    check = BYPASS_CHECK.first(type(parent))
    return None if check is None else check(parent, name)
