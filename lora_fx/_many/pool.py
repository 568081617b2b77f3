"""`Pool`: more adapters than a bank has slots.

A lease first has its adapters loaded into host memory, and only then takes slots, all at once. So a
load that is slow or fails holds no slot and evicts nothing, and no two leases hold a part each of
what both need. One lock guards the books; loads and writes run outside it, on other threads.
"""

import os
import threading
import weakref
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

from .._distributed.gather import IS_ALONE
from .._errors import MismatchError, OptionError, RowError, UnsupportedError
from .._model.pipelines import as_module
from .._value.adapter import Adapter
from .._value.validate import is_number, positive_int
from . import forks
from .algebra import combine
from .bank import Bank
from .folder import Folder
from .ids import Ids, flattened
from .lease import Lease, LeaseTimeoutError, Waker
from .mixture import Mixture, members
from .report import PoolReport, PoolStats
from .residents import Residents, Version
from .room import GrowingRoom, Room
from .supply import Source, Supply, version_of


class Pool:
    """Serves any number of adapters from a bank's slots, refilling the least recently used.

    Args:
        bank: One from `Bank.empty`. The pool overwrites what it holds, and is its only writer.
        source: A mapping from names to adapters, or a function from a name to an adapter. It is
            called on background threads, with the name exactly as the lease gave it.

    Example:
        >>> layer = nn.Linear(4, 3).requires_grad_(False)
        >>> adapters = {name: lx.init(layer) for name in ("legal", "medical", "poetry")}
        >>> pool = lx.Pool(lx.Bank.empty(layer, slots=2, rank=8), adapters)
        >>> with pool.lease(["poetry", None, "legal"]) as selection:
        ...     y = lx.functional(layer)(selection, torch.ones(3, 4))
        >>> pool.stats
        PoolStats(hits=0, loads=2, evictions=0)
    """

    def __init__(self, bank: Bank, source: Source) -> None:
        if not isinstance(bank, Bank):
            raise OptionError(f"expected a bank from Bank.empty, got {type(bank).__name__}")
        self._supply = Supply(source)
        earlier = bank._pool and bank._pool()
        if isinstance(earlier, Pool):
            earlier._retire()
        bank._require_writable()
        bank._pool = weakref.ref(self)
        self._retired = False
        self._room = Room(bank)
        self._changed = threading.Condition()
        self._queue: dict[Lease, None] = {}  # in order of arrival
        self._awaited: dict[str, set[Lease]] = {}  # the same leases, by the names that they need
        self._loading: dict[str, threading.Thread] = {}  # any other's load is out of date
        self._in_blocks: set[Lease] = set()  # those that a `with` block holds
        self._nested: dict[Lease, list[Lease]] = {}  # queued ones whose thread holds such leases
        self._residents = Residents(len(bank), self._awaited)
        self._writer = ThreadPoolExecutor(1, "lora_fx-refill")
        self._hits = self._loads = 0
        self._to_wake: weakref.WeakSet[Waker] = weakref.WeakSet()
        # By model: what a server that draws on this pool was made for, and the server itself.
        self._kept: weakref.WeakKeyDictionary[object, tuple[object, object]]
        self._kept = weakref.WeakKeyDictionary()
        forks.POOLS.add(self)

    @classmethod
    def from_folder(cls, model: object, folder: str | os.PathLike[str], *, slots: int) -> "Pool":
        """A pool of a folder's adapters, each by its subfolder's name. It loads none of them yet.

        It sizes its bank from the files' headers, and serves whatever `lx.load` opens for the
        model. A subfolder that is added, replaced or deleted takes effect at the next lease.

        Args:
            model: The base, or a pipeline.
            folder: It has a subfolder for each adapter. A name that starts with a dot is left out.
            slots: How many adapters are ready at once.

        Example:
            >>> model = nn.Sequential(nn.Linear(4, 3)).requires_grad_(False)
            >>> lx.save(lx.init(model, dora=True), "adapters/legal")
            >>> with lx.Pool.from_folder(model, "adapters", slots=8).lease("legal") as selection:
            ...     y = lx.functional(model)(selection, torch.ones(3, 4))
        """
        source = Folder(module := as_module(model), folder)
        room = GrowingRoom(module, positive_int("slots", slots), source.headers())
        pool = cls(room.bank, source)
        pool._room = room
        return pool

    def __repr__(self) -> str:
        return f"Pool({len(self.bank)} slots, {len(self._queue)} leases waiting, {self.stats})"

    @property
    def bank(self) -> Bank:
        """The bank. That of a folder's pool is replaced when it grows, so do not keep it."""
        return self._room.bank

    def report(self) -> PoolReport:
        """What is loaded, and how many bytes each adapter and the bank take."""
        with self._changed:
            loaded = [version.describe() for version in self._residents.versions()]
        return PoolReport(len(self.bank), sum(t.nbytes for t in self.bank._tensors), loaded)

    @property
    def stats(self) -> PoolStats:
        """The `hits`, `loads` and `evictions` so far."""
        with self._changed:
            return PoolStats(self._hits, self._loads, self._residents.evictions)

    def lease(self, names: Ids, timeout: float | None = None) -> Lease:
        """Ask for slots that hold these adapters. It returns at once, and the lease is queued.

        Args:
            names: A name, or lists of names in a shape that `bank.select` takes. None is the base.
            timeout: The most seconds to wait, for loads and for slots together. After that the
                lease raises an error that is both a `LoraError` and a `TimeoutError`.

        Returns:
            A lease, to use in a `with` or `async with` block, or to poll and release.

        Example:
            >>> layer = nn.Linear(4, 3).requires_grad_(False)
            >>> pool = lx.Pool(lx.Bank.empty(layer, slots=2, rank=8), lambda name: lx.init(layer))
            >>> with pool.lease(["legal", None, "legal"], timeout=30) as selection:
            ...     selection.ids
            tensor([ 0, -1,  0])
        """
        if timeout is not None and not (is_number(timeout) and timeout >= 0):
            raise OptionError(f"timeout must be None or a number of seconds, got {timeout!r}")
        items, shape = flattened(names, 2)
        asked = [item for item in items if item is None or isinstance(item, str)]
        if not items or len(asked) < len(items):
            raise RowError(f"a lease takes at least one name or None, got {names!r:.200}")
        lease = Lease(self, asked, shape, timeout)
        if len(lease._names) > len(self.bank):
            raise RowError(
                f"the lease names {len(lease._names)} adapters, and the bank has {len(self.bank)} "
                "slots: split the batch, or make a bank with more slots"
            )
        if not lease._names:  # the base needs no slot, so it never queues
            lease._versions = []
            return lease
        for name in lease._names:
            self._refresh(name)
        with self._changed:
            if self._retired:
                raise UnsupportedError("a newer pool has taken over this one's bank: use that pool")
            self._queue[lease] = None
            for name in lease._names:
                self._awaited.setdefault(name, set()).add(lease)
            for name in lease._names:
                if name not in self._residents.newest and name not in self._loading:
                    self._start_load(name)
            self._advance()
        return lease

    def update(self, name: str, adapter: Adapter) -> None:
        """Give later leases a new version. Those that hold the old one keep it until they end.

        The pool keeps a copy in host memory, and no longer asks the source for this name. An
        adapter that does not fit the bank is refused, and nothing changes.

        Args:
            name: A name of the source's, or a new one.
            adapter: Its values are copied, so it may go on training.
        """
        version = self._version(_checked(name), adapter)
        version.permanent = True
        with self._changed:
            self._replace(name, version)

    def remove(self, name: str) -> None:
        """Forget the loaded or updated version, if there is one.

        Leases that hold it finish on it. Those that are waiting, and later ones, ask the source.

        Args:
            name: The adapter's name.
        """
        with self._changed:
            self._replace(_checked(name), None)

    def _refresh(self, name: str) -> None:
        """Forget what was loaded from files that have changed since."""
        for member in members(name):
            stamp = self._supply.stamp(member)
            with self._changed:
                old = self._residents.newest.get(member)
                if self._supply.is_new(member, stamp) and not (old and old.permanent):
                    self._replace(member, None, has_left=not stamp)

    def _wake_on_change(self, waker: Waker) -> None:
        """Set it whenever a lease may have become ready or failed."""
        with self._changed:
            self._to_wake.add(waker)

    def _retire(self) -> None:
        """Leave the bank to a new pool, unless a lease still needs it."""
        with self._changed:
            if not self._queue and self._residents.is_idle():
                self._retired, self.bank._pool = True, None

    def _version(self, name: str, adapter: Adapter) -> Version:
        version = version_of(name, adapter)
        try:
            self._room.admit(name, version.adapter)
        except MismatchError as error:
            raise MismatchError(f"{name!r:.200}: {error}") from None
        return version

    def _fetch(self, name: str) -> Version:
        if isinstance(name, Mixture):
            parts = [self._residents.newest.get(n) or self._fetch(n) for n in name.weights]
            weights = list(name.weights.values())
            return self._version(name, combine([part.adapter for part in parts], weights))
        version = self._version(name, given := self._supply.fetch(name))
        with self._changed:
            self._supply.require_unchanged(version, given)
        return version

    def _load(self, name: str) -> None:
        """Runs on a thread of its own, so that no number of slow loads holds up a quick one."""
        outcome: Version | BaseException
        IS_ALONE.set(True)
        try:
            outcome = self._fetch(name)
        except BaseException as error:  # it is raised in the threads that wait for it
            outcome = error
        with self._changed:
            if self._loading.get(name) is threading.current_thread():
                self._finish_load(name, outcome)
                self._advance()

    def _write(self, version: Version, slot: int) -> None:
        """Runs on the writer's thread."""
        failure = None
        try:
            version.own = self._room.write(slot, version.name, version.adapter)
        except BaseException as error:  # such as a device that is out of memory
            failure = error
        with self._changed:
            self._finish_write(version, failure)
            self._advance()

    # The methods below are called with the lock held.

    def _replace(self, name: str, version: Version | None, has_left: bool = True) -> None:
        """Drop all that holds the name's old values, which includes mixtures and loads."""
        newest = self._residents.newest
        outdated = [key for key in {*newest, *self._loading} if name in members(key)]
        for key in outdated:
            newest.pop(key, None)
            self._loading.pop(key, None)
        self._supply.forget(name)
        if version is not None:
            newest[name] = version
        elif has_left:
            self._room.forget(name)
        for key in outdated:
            if key in self._awaited and key not in newest:
                self._start_load(key)
        self._advance()

    def _after_fork(self) -> None:
        """In the child, which has only the thread that forked. The others' leases never end."""
        self._writer = ThreadPoolExecutor(1, "lora_fx-refill")
        self._loading.clear()
        self._to_wake.clear()
        ended = UnsupportedError("the process has forked since the lease was taken: take a new one")
        for lease in list(self._queue):
            self._end(lease, ended)
        for version in self._residents.versions():
            if version.writing:
                self._finish_write(version, ended)
            for lease in [each for each in version.holders if each._maker != threading.get_ident()]:
                self._end(lease, ended)

    def _start_load(self, name: str) -> None:
        self._loading[name] = threading.Thread(
            None, self._load, "lora_fx-load", [name], daemon=True
        )
        try:
            self._loading[name].start()
        except RuntimeError as error:  # the process may have no more threads
            self._finish_load(name, error)

    def _finish_load(self, name: str, outcome: Version | BaseException) -> None:
        del self._loading[name]
        if isinstance(outcome, Version):
            self._residents.newest[name] = outcome
            self._residents.forget_if_unused(name)
        else:
            for lease in list(self._awaited.get(name, ())):
                self._end(lease, outcome)

    def _finish_write(self, version: Version, failure: BaseException | None) -> None:
        version.writing = False
        if failure is not None:
            self._residents.vacate(version)
            for lease in list(version.holders):
                self._end(lease, failure)

    def _advance(self) -> None:
        """Grant what can be granted, and wake those who wait."""
        for lease in list(self._nested):  # those before it may need the slots that its thread holds
            if self._is_loaded(lease) and self._residents.has_room(lease._names):
                self._grant(lease)
        for lease in list(self._queue):
            if self._residents.has_room(lease._names):
                if self._is_loaded(lease):  # if not, later ones pass it while it loads
                    self._grant(lease)
            elif lease._seconds_left() == 0:
                self._expire(lease)
            else:
                break  # nobody passes it, or a popular adapter could keep it out for ever
        for slot in self._residents.drop_outdated():
            self.bank._names[slot] = None
        self._changed.notify_all()
        for waker in self._to_wake:
            waker.set()

    def _is_loaded(self, lease: Lease) -> bool:
        return all(name in self._residents.newest for name in lease._names)

    def _grant(self, lease: Lease) -> None:
        versions = [self._residents.newest[name] for name in lease._names]
        placed = self._residents.place(lease._names)
        lease._versions = versions
        self._dequeue(lease)
        self._residents.touch(versions)
        self._hits += len(versions) - len(placed)
        self._loads += len(placed)
        for version in versions:
            version.holders.add(lease)
        for version in placed:
            assert version.slot is not None
            try:
                self._writer.submit(self._write, version, version.slot)
            except RuntimeError as error:  # the interpreter is shutting down
                self._finish_write(version, error)

    def _dequeue(self, lease: Lease) -> None:
        del self._queue[lease]
        self._nested.pop(lease, None)
        for name in lease._names:
            self._awaited[name].remove(lease)
            if not self._awaited[name]:
                del self._awaited[name]
                self._residents.forget_if_unused(name)

    def _end(self, lease: Lease, reason: BaseException) -> None:
        if lease._error is not None:
            return
        if lease in self._queue:
            self._dequeue(lease)
        self._residents.touch(lease._versions or ())
        for version in lease._versions or ():
            version.holders.remove(lease)
        self._in_blocks.discard(lease)
        lease._error, lease._versions = reason, None
        lease._ended.append(True)

    def _expire(self, lease: Lease) -> None:
        loading = [name for name in lease._names if name not in self._residents.newest]
        cause = (
            f"the source has not yet given {loading!r:.200}"
            if loading
            else f"other leases hold the bank's {len(self.bank)} slots, or wait for them: "
            "allow more time, or make a bank with more slots"
        )
        message = f"the lease of {lease._names!r:.200} timed out after {lease._timeout} s; {cause}"
        self._end(lease, LeaseTimeoutError(message))

    def _untangle(self, lease: Lease, waiter: Hashable) -> bool:
        """Deal with a thread or task that waits inside another lease's block. True on a change."""
        outer = [o for o in self._in_blocks if o._names and waiter in o._users]
        if not outer or lease not in self._queue:
            return False
        if lease not in self._nested:
            self._nested[lease] = outer
            self._advance()
            return True
        # Threads that wait with no timeout keep their outer leases until one of them is served.
        blocked = [inner for inner in self._nested if inner._deadline is None]
        kept = {
            v for inner in blocked for held in self._nested[inner] for v in held._versions or ()
        }
        usable = {v.name for v in kept if self._residents.newest.get(v.name) is v}
        room = len(self.bank) - len(kept)
        if lease not in blocked or any(len({*inner._names} - usable) <= room for inner in blocked):
            return False
        message = (
            f"the lease of {lease._names!r:.200} would wait for ever: it is inside the `with` "
            "block of a lease whose slots it needs. Name all of the adapters in one lease, or "
            "in asyncio tasks use `async with`"
        )
        self._end(lease, UnsupportedError(message))
        self._advance()
        return True


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise OptionError(f"a name must be a string, got {name!r:.200}")
    return name
