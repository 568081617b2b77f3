"""Leases for a stream of single requests, taken by a scheduler that must never wait.

Requests that wait for the same name share one lease, so they run together and their adapter is
loaded once. A request that comes after the lease was granted queues for a new one, so a popular
adapter cannot keep its slot from others for ever.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from torch import Tensor

from .._errors import MismatchError, printable
from .bank import Bank
from .lease import Lease
from .pool import Pool

# A waiting lease keeps its adapter in host memory. So only this many more than the bank has slots
# are taken ahead, however long the queue of requests is.
_AHEAD = 32

Sampler = Callable[[Tensor], Tensor]  # from the logits of a request's next token to that token


class Claim:
    """The lease that some requests share. It has a `slot` once they may run, or a `failure`."""

    def __init__(self, name: str | None) -> None:
        self.name, self.requests = name, 0
        self.lease: Lease | None = None
        self.slot: int | None = -1 if name is None else None
        self.fingerprint = ""
        self.own: Bank | None = None  # if the pool keeps the adapter apart from its bank
        self.failure: str | None = None
        self.exception: BaseException | None = None


class Ticket:
    """One request's share of a claim. A copy of the request, such as a fork, has the same one."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.sampler: Sampler | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> "Ticket":
        return self


def refused(error: Exception) -> Ticket:
    """A ticket for a request that has failed already."""
    claim = Claim(None)
    claim.slot, claim.failure, claim.exception = None, str(error), error
    return Ticket(claim)


class Tickets:
    """Hands out tickets for a pool's adapters. Any thread may call any method.

    `wake` is set whenever a call of `poll` may have something to do.
    """

    def __init__(self, pool: Pool, wake: threading.Event) -> None:
        self._pool, self._lock = pool, threading.Lock()
        self._joinable: dict[str, Claim] = {}  # the last claim on each name
        self._unleased: deque[Claim] = deque()
        self._pending: dict[Claim, Lease] = {}
        self._handed_over: set[Ticket] = set()
        pool._wake_on_change(wake)

    def take(self, name: str | None) -> Ticket:
        """A ticket for one request. Pass it to `hand_over` or to `give_back`."""
        if name is None:
            return Ticket(Claim(None))
        self._pool._refresh(name)  # it may join a claim whose files have been replaced since
        with self._lock:
            claim = self._joinable.get(name)
            if claim is None or not _is_waiting(claim):
                claim = self._joinable[name] = Claim(name)
                self._unleased.append(claim)
            claim.requests += 1
            self._advance()
            return Ticket(claim)

    def hand_over(self, ticket: Ticket) -> None:
        """Note that the scheduler has been sent this ticket's request."""
        with self._lock:
            self._handed_over.add(ticket)

    def poll(self) -> set[Ticket]:
        """Bring the claims up to date, and return the tickets that the scheduler has been sent."""
        with self._lock:
            self._advance()
            return set(self._handed_over)

    def give_back(self, tickets: Iterable[Ticket]) -> None:
        """End these requests' claims. A lease is released with the last of its tickets."""
        with self._lock:
            for ticket in tickets:
                self._handed_over.discard(ticket)
                claim, ticket.claim = ticket.claim, _ENDED
                if claim.name is not None:
                    claim.requests -= 1
                    if not claim.requests:
                        self._end(claim, _ENDED.failure)

    # The methods below are called with the lock held.

    def _advance(self) -> None:
        for claim, lease in list(self._pending.items()):
            self._look_at(claim, lease)
        while self._unleased and len(self._pending) < len(self._pool.bank) + _AHEAD:
            claim = self._unleased.popleft()
            if claim.failure is None:
                self._lease(claim)

    def _lease(self, claim: Claim) -> None:
        try:
            claim.lease = self._pending[claim] = self._pool.lease(claim.name)
        except Exception as error:
            self._fail(claim, error)
        else:
            self._look_at(claim, claim.lease)

    def _look_at(self, claim: Claim, lease: Lease) -> None:
        error = lease._error
        if error is not None:
            self._fail(claim, error)
        elif (versions := lease._versions_if_ready()) is not None:
            (version,) = versions
            if version.is_finite:
                del self._pending[claim]
                claim.fingerprint, claim.own = version.fingerprint, version.own
                claim.slot = version.slot
            else:
                self._fail(claim, MismatchError("it holds a NaN or an infinity"))

    def _fail(self, claim: Claim, error: BaseException) -> None:
        claim.exception = error
        cause = printable(f"{type(error).__name__}: {error!s:.2000}")
        self._end(claim, f"cannot serve the adapter {claim.name!r:.200}: {cause}")

    def _end(self, claim: Claim, failure: str | None) -> None:
        assert claim.name is not None
        claim.slot, claim.failure = None, failure
        self._pending.pop(claim, None)
        if self._joinable.get(claim.name) is claim:
            del self._joinable[claim.name]
        if claim.lease is not None:
            claim.lease.release()
            claim.lease = None


def _is_waiting(claim: Claim) -> bool:
    """Until then its version is open, so a request that joins it misses no `pool.update`."""
    return claim.lease is None or claim.lease._is_queued()


_ENDED = Claim(None)
_ENDED.slot, _ENDED.failure = None, "the request gave up its adapter when the manager stopped"
