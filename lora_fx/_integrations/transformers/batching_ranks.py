"""The batching engine on a model that transformers has split by tensor parallelism.

The first rank sends each request to the others, and every rank runs a scheduler of its own. These
must decide alike, though each rank's pool loads at its own pace. So the ranks lease one request's
adapter at a time, in one order, and the request runs once all of them hold the same values.
"""

import threading
from collections import deque
from collections.abc import Iterable

from torch.distributed import ProcessGroup

from ..._distributed.gather import from_each_rank
from ..._errors import MismatchError
from ..._many.pool import Pool
from ..._many.tickets import Claim, Ticket, Tickets
from .batching_internals import Processor
from .batching_steps import ticket_of


class RankTickets(Tickets):
    """A ticket travels with only a name, and gets a lease from `admit`, in the engine's thread."""

    def __init__(self, pool: Pool, wake: threading.Event, ranks: ProcessGroup) -> None:
        super().__init__(pool, wake)
        self._ranks, self._line = ranks, deque[Ticket]()
        self._next: Claim | None = None  # this rank's claim for the first ticket in the line
        mine = len(pool.bank), pool.bank._layout
        if any(other != mine for other in from_each_rank(mine, ranks)):
            raise MismatchError("the ranks' pools have different banks: make them alike")

    def take(self, name: str | None) -> Ticket:
        return Ticket(Claim(name))

    def hand_over(self, ticket: Ticket) -> None:
        """Only the first rank would know, so `admit` notes it."""

    def give_back(self, tickets: Iterable[Ticket]) -> None:
        known = [ticket for ticket in tickets if ticket in self._handed_over]
        for ticket in set(known).intersection(self._line):
            if ticket is self._line[0] and self._next is not None:
                ticket.claim, self._next = self._next, None
            self._line.remove(ticket)
        super().give_back(known)

    def admit(self, waiting: Iterable[Ticket]) -> None:
        """Every rank calls this in each step, with the same tickets."""
        for ticket in waiting:
            if ticket not in self._handed_over:
                self._handed_over.add(ticket)
                if ticket.claim.name is not None:
                    self._line.append(ticket)
        while self._line:
            if self._next is None:
                self._next = Claim(self._line[0].claim.name)
                self._next.requests = 1
                self._lease(self._next)
            if not self._is_decided(self._next):
                return
            self._line.popleft().claim, self._next = self._next, None

    def _is_decided(self, claim: Claim) -> bool:
        held = None if claim.slot is None else (claim.fingerprint, claim.own is None)
        failures, holdings = zip(*from_each_rank((claim.failure, held), self._ranks), strict=True)
        if any(failures):
            self._end(claim, next(filter(None, failures)))
        elif None in holdings:
            return False
        elif len(set(holdings)) > 1:
            self._fail(claim, MismatchError("the ranks hold different versions of it"))
        return True


class RankProcessor(Processor):
    tickets: RankTickets

    def _update_tp_group_state(self) -> bool:
        is_stopping = super()._update_tp_group_state()
        if not is_stopping:
            self.tickets.admit(map(ticket_of, self.scheduler.waiting_requests.values()))
        return is_stopping
