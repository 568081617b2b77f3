"""`Lease`: a claim on a pool's slots, from its place in the queue until its release."""

import asyncio
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import torch

from .._errors import LoraError, UnsupportedError
from .._value.selection import RELEASED, Selection
from .residents import Version
from .room import Room


class LeaseTimeoutError(LoraError, TimeoutError):
    """A lease did not get its slots in time."""


class Waker(Protocol):
    def set(self) -> None: ...


class _TaskWaker:
    """An asyncio event that any thread may set."""

    def __init__(self) -> None:
        self.event, self._loop = asyncio.Event(), asyncio.get_running_loop()

    def set(self) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self.event.set)


class Lender(Protocol):
    """What a lease needs of its pool. The methods are called with the lock `_changed` held."""

    _room: Room
    _changed: threading.Condition
    _in_blocks: set["Lease"]

    def _advance(self) -> None: ...
    def _end(self, lease: "Lease", reason: BaseException) -> None: ...
    def _expire(self, lease: "Lease") -> None: ...
    def _untangle(self, lease: "Lease", waiter: Hashable) -> bool: ...
    def _wake_on_change(self, waker: Waker) -> None: ...


class Lease:
    """What `pool.lease` returns. `with` waits for it, gives its selection, and releases it.

    `async with` does the same, and lets other tasks run meanwhile. Outside a block, poll `ready()`
    or call `wait()`, and always call `release()`. Any thread may do each of these.

    Args:
        pool: The pool that makes it.
        names: The names that were asked for, in a flat list.
        shape: The shape that they came in.
        timeout: How many seconds it may wait.

    Example:
        >>> layer = nn.Linear(4, 3).requires_grad_(False)
        >>> pool = lx.Pool(lx.Bank.empty(layer, slots=2, rank=8), {"legal": lx.init(layer)})
        >>> lease = pool.lease("legal")
        >>> selection = lease.wait()
        >>> lease.ready(), lease.slots
        (True, {'legal': 0})
        >>> lease.release()
    """

    def __init__(
        self, pool: Lender, names: list[str | None], shape: tuple[int, ...], timeout: float | None
    ) -> None:
        self._pool, self._asked, self._shape, self._timeout = pool, names, shape, timeout
        self._names = [name for name in dict.fromkeys(names) if name is not None]
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._versions: list[Version] | None = None  # once it has its slots
        self._error: BaseException | None = None  # once it has ended, for whatever reason
        self._maker, self._ended = threading.get_ident(), list[bool]()
        self._users: tuple[Hashable, ...] = ()  # the thread and any task whose block holds it

    def __repr__(self) -> str:
        state = "ended" if self._error else "waiting" if self._versions is None else "held"
        return f"Lease({self._names!r}, {state})"

    def ready(self) -> bool:
        """Whether all of its adapters are in their slots. It never waits for a load or a slot.

        A lease that has failed or timed out raises that error here, and then holds nothing.
        """
        with self._pool._changed:
            if self._error is None and self._versions is None and self._seconds_left() == 0:
                self._pool._expire(self)
                self._pool._advance()
            self._require_live()
            return self._versions_if_ready() is not None

    def wait(self) -> Selection:
        """Block until the lease is ready.

        Returns:
            The selection of its names, in their shape. It must not be used after the release.
        """
        with self._pool._changed:
            while not self.ready():
                if not self._pool._untangle(self, threading.get_ident()):
                    self._pool._changed.wait(self._patience())
            versions = self._held()
        places = torch.tensor([-1 if n is None else self._names.index(n) for n in self._asked])
        selection = self._pool._room.select(versions, places.view(self._shape))
        return replace(selection, check=self._require_live, ended=self._ended)

    def release(self) -> None:
        """Give back the slots, or leave the queue. A second call does nothing."""
        with self._pool._changed:
            self._pool._end(self, UnsupportedError(RELEASED))
            self._pool._advance()

    @property
    def slots(self) -> dict[str, int]:
        """The number of the bank's slot that holds each name, once the lease is ready."""
        with self._pool._changed:
            if apart := [v.name for v in self._held() if v.own is not None]:
                raise UnsupportedError(
                    f"{apart!r:.200} is kept apart from the bank: use the selection of wait()"
                )
            return {v.name: v.slot for v in self._held() if v.slot is not None}

    @property
    def fingerprints(self) -> dict[str, str]:
        """The `fingerprint()` of the adapter that each name stands for in this lease."""
        with self._pool._changed:
            return {v.name: v.fingerprint for v in self._held()}

    def __enter__(self) -> Selection:
        if self._users:
            raise UnsupportedError("a lease serves one `with` block: take another from the pool")
        try:
            selection = self.wait()
        except BaseException:
            self.release()
            raise
        with self._pool._changed:
            self._require_live()
            self._users = (threading.get_ident(),)
            self._pool._in_blocks.add(self)
        return selection

    def __exit__(self, *exception: object) -> None:
        self.release()

    async def __aenter__(self) -> Selection:
        task, waker = asyncio.current_task(), _TaskWaker()
        self._pool._wake_on_change(waker)
        try:
            while not self.ready():
                with self._pool._changed:
                    self._pool._untangle(self, task)  # any change sets the waker
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._patience()):
                        await waker.event.wait()
                waker.event.clear()
        except BaseException:
            self.release()
            raise
        selection = self.__enter__()
        self._users += (task,)
        return selection

    async def __aexit__(self, *exception: object) -> None:
        self.release()

    def _patience(self) -> float | None:
        return self._seconds_left() if self._versions is None else None

    def _is_queued(self) -> bool:
        with self._pool._changed:
            return self._versions is None and self._error is None

    def _versions_if_ready(self) -> list[Version] | None:
        with self._pool._changed:
            return None if any(v.writing for v in self._versions or ()) else self._versions

    def _held(self) -> list[Version]:
        if not self.ready() or self._versions is None:
            raise UnsupportedError("the lease has no slots yet: poll ready(), or call wait()")
        return self._versions

    def _require_live(self) -> None:
        if self._error is not None:
            raise self._error

    def _seconds_left(self) -> float | None:
        if self._deadline is None:
            return None
        return min(max(0.0, self._deadline - time.monotonic()), threading.TIMEOUT_MAX)
