"""`Pool`: more adapters than a bank has slots.

A lease first has its adapters loaded into host memory, and only then takes slots, all at once. So a
load that is slow or fails holds no slot and evicts nothing, and no two leases hold a part each of
what both need. One lock guards the books; loads and writes run outside it, on other threads.
"""

import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .._distributed.gather import is_distributed
from .._errors import MismatchError, OptionError, RowError, UnsupportedError
from .._value.adapter import Adapter, as_adapter, assemble
from .._value.transfer import on_host
from .._value.validate import is_number
from .bank import Bank
from .ids import Ids, flattened
from .lease import Lease, LeaseTimeoutError
from .residents import Residents, Version


class PoolStats(NamedTuple):
    """Counts since the pool was made. Each adapter of a granted lease is a hit or a load."""

    hits: int  # it had a slot already
    loads: int  # it was written into a slot
    evictions: int  # loads that took the slot of another adapter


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

    def __init__(
        self, bank: Bank, source: Mapping[str, Adapter] | Callable[[str], Adapter]
    ) -> None:
        if not isinstance(bank, Bank):
            raise OptionError(f"expected a bank from Bank.empty, got {type(bank).__name__}")
        if isinstance(source, Adapter) or not (isinstance(source, Mapping) or callable(source)):
            raise OptionError(
                "the source must be a mapping or a function from names to adapters, "
                f"got {type(source).__name__}"
            )
        earlier = bank._pool and bank._pool()
        if isinstance(earlier, Pool):
            earlier._retire()
        bank._require_writable()
        bank._pool = weakref.ref(self)
        self._retired = False
        self.bank, self._source = bank, source
        self._changed = threading.Condition()
        self._queue: dict[Lease, None] = {}  # in order of arrival
        self._awaited: dict[str, set[Lease]] = {}  # the same leases, by the names that they need
        self._loading: set[str] = set()
        self._in_blocks: set[Lease] = set()  # those that a `with` block holds
        self._nested: dict[Lease, list[Lease]] = {}  # queued ones whose thread holds such leases
        self._residents = Residents(len(bank), self._awaited)
        self._writer = ThreadPoolExecutor(1, "lora_fx-refill")
        self._hits = self._loads = 0
        self._to_wake: weakref.WeakSet[threading.Event] = weakref.WeakSet()
        # By model: what a server that draws on this pool was made for, and the server itself.
        self._kept: weakref.WeakKeyDictionary[object, tuple[object, object]]
        self._kept = weakref.WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"Pool({len(self.bank)} slots, {len(self._queue)} leases waiting, {self.stats})"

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
            A lease, to use in a `with` block or to poll and release.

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
        if not isinstance(name, str):
            raise OptionError(f"a name must be a string, got {name!r:.200}")
        version = self._version(name, adapter, permanent=True)
        with self._changed:
            self._residents.newest[name] = version
            self._advance()

    def _wake_on_change(self, event: threading.Event) -> None:
        """Set the event whenever a lease may have become ready or failed."""
        with self._changed:
            self._to_wake.add(event)

    def _retire(self) -> None:
        """Leave the bank to a new pool, unless a lease still needs it."""
        with self._changed:
            if not self._queue and self._residents.is_idle():
                self._retired, self.bank._pool = True, None

    def _version(self, name: str, adapter: Adapter, permanent: bool) -> Version:
        if any(map(is_distributed, as_adapter(adapter).tensors)):
            raise UnsupportedError(
                f"{name!r:.200} is distributed: give the pool lx.gather(adapter)"
            )
        pairs = zip(on_host(adapter.tensors), adapter.tensors, strict=True)
        tensors = [host.clone() if host.device == given.device else host for host, given in pairs]
        copy = assemble(adapter.layout, tensors, adapter.origin)
        is_finite = all(tensor.float().isfinite().all() for tensor in tensors)
        try:
            return Version(name, self.bank._filling(copy), copy.fingerprint(), is_finite, permanent)
        except MismatchError as error:
            raise MismatchError(f"{name!r:.200}: {error}") from None

    def _fetch(self, name: str) -> Adapter:
        if not isinstance(self._source, Mapping):
            return self._source(name)
        try:
            return self._source[name]
        except KeyError as error:  # no suggestions: the other names may be other tenants'
            raise RowError(f"the pool's source has no adapter named {name!r:.200}") from error

    def _load(self, name: str) -> None:
        """Runs on a thread of its own, so that no number of slow loads holds up a quick one."""
        outcome: Version | BaseException
        try:
            outcome = self._version(name, self._fetch(name), permanent=False)
        except BaseException as error:  # it is raised in the threads that wait for it
            outcome = error
        with self._changed:
            self._finish_load(name, outcome)
            self._advance()

    def _write(self, version: Version, slot: int) -> None:
        """Runs on the writer's thread."""
        failure = None
        try:
            self.bank._write(slot, version.filling, version.name)
        except BaseException as error:  # such as a device that is out of memory
            failure = error
        with self._changed:
            self._finish_write(version, failure)
            self._advance()

    # The methods below are called with the lock held.

    def _start_load(self, name: str) -> None:
        self._loading.add(name)
        try:
            threading.Thread(None, self._load, "lora_fx-load", [name], daemon=True).start()
        except RuntimeError as error:  # the process may have no more threads
            self._finish_load(name, error)

    def _finish_load(self, name: str, outcome: Version | BaseException) -> None:
        self._loading.discard(name)
        if name in self._residents.newest:  # an update came first
            return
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
        self._changed.notify_all()
        for event in self._to_wake:
            event.set()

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

    def _untangle(self, lease: Lease) -> bool:
        """Deal with a thread that waits inside another lease's `with`. True if anything changed."""
        outer = [o for o in self._in_blocks if o._names and o._thread == threading.get_ident()]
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
            "block of a lease whose slots it needs. Name all of the adapters in one lease"
        )
        self._end(lease, UnsupportedError(message))
        self._advance()
        return True
