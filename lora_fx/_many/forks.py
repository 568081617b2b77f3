"""Pools across a fork. No other thread may hold a lock then: in the child it would never let go."""

import os
import threading
import weakref
from contextlib import ExitStack
from typing import Protocol

from .bank import _NAMES, _WRITING


class _Pool(Protocol):
    _changed: threading.Condition

    def _after_fork(self) -> None: ...


POOLS = weakref.WeakSet[_Pool]()
_HELD = ExitStack()


def _before() -> None:
    _HELD.enter_context(_WRITING)
    _HELD.enter_context(_NAMES)
    for pool in list(POOLS):
        _HELD.enter_context(pool._changed)


def _in_parent() -> None:
    _HELD.pop_all().close()


def _in_child() -> None:
    with _HELD.pop_all():
        for pool in POOLS:
            pool._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
