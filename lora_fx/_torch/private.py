"""Looking up Dynamo's private names so that one that has moved takes only compiling with it."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from .._libraries import refuse_release

MISSING: list[str] = []  # the names that this release of torch should have, and lacks


def private(name: str, since: str = "2.0") -> Any:
    """The object that "module:attribute" names, or None. Releases before `since` do without it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.extend([name.replace(":", ".")] if torch.__version__ >= since else [])
        return None


def at_trace_time(callback: Callable[[Any], None]) -> Callable[[Any], None]:
    """Make a callback for `comptime` of one that takes Dynamo's record of the traced frame."""

    @functools.wraps(callback)
    def run(context: Any) -> None:
        try:
            callback(context._i_will_not_complain_if_bc_breaks_InstructionTranslator())
        except AttributeError as error:
            refuse_release("torch", "Compiling with an adapter", str(error))

    return run
