"""How lora_fx gets requests through the scheduler of transformers' continuous batching.

The engine has no hook for adapters. So its manager, batch processor, scheduler and so on each get
a subclass with a mixin from the `batching_` files. Only the objects that we made are changed.

- A request carries a `Ticket`, and is offered to the scheduler once the ticket has a slot.
- Before each step, every token of the batch is given its request's slot.
- An adapter that the pool keeps apart from its bank gets steps of its own.
"""

import abc
import weakref
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..._errors import OptionError
from ..._many.bank import Bank
from ..._many.pool import Pool
from ..._many.tickets import Claim, Tickets
from .batching_release import extend, refuse_release, require_attributes
from .batching_steps import TICKET, Buffers, Cache, RoutedModel, Runner, extend_runner, ticket_of

if TYPE_CHECKING:
    from transformers.generation.continuous_batching.continuous_api import (
        ContinuousBatchProcessor,
        OutputRouter,
    )
    from transformers.generation.continuous_batching.requests import (
        FutureRequestState,
        GenerationOutput,
        RequestState,
    )
    from transformers.generation.continuous_batching.scheduler import FIFOScheduler
else:  # the engine's class comes after each mixin among the bases
    ContinuousBatchProcessor = OutputRouter = object
    FIFOScheduler = abc.ABC  # Python changes an object's class only to one with the same root

FORK = "__child#"  # in the id that the engine gives a fork
_SHARED_STEPS = 3  # for the bank's tenants and the base, to each one for an adapter that is apart


class Router(OutputRouter):
    """Gives each result its `fingerprint` and its `exception`."""

    claims: dict[str, Claim]  # by the id of each request that may have been in the last step
    _failure: tuple[str | None, BaseException | None] = None, None

    def deliver_batch(self, outputs: list["GenerationOutput"]) -> None:
        for output in outputs:
            fingerprint = self.claims[output.request_id].fingerprint or None
            vars(output).update(fingerprint=fingerprint, exception=None)
        super().deliver_batch(outputs)

    def fail_and_deliver(self, state: "RequestState", error: Exception) -> None:
        ticket = state.logit_processor_kwargs.get(TICKET)
        claim = Claim(None) if ticket is None else ticket.claim
        self._failure = claim.fingerprint or None, claim.exception or error
        super().fail_and_deliver(state, error)

    def deliver(self, output: "GenerationOutput") -> None:
        (fingerprint, exception), self._failure = self._failure, (None, None)
        vars(output).update(fingerprint=fingerprint, exception=exception)
        super().deliver(output)


class Scheduler(FIFOScheduler):
    """Leaves a request waiting until its adapter has a slot."""

    cache: Cache
    duplicates: list["RequestState"]
    turns: weakref.WeakKeyDictionary[Bank, int]  # the last step of each adapter that is apart
    steps = 0

    def add_waiting_request(self, state: "RequestState") -> None:
        # The cache files blocks by id, so two requests with one id would read each other's.
        forks = [f"{state.request_id}{FORK}{i}" for i in range(state.num_children)]
        taken = self.active_requests, self.waiting_requests
        if any(name in names for name in (state.request_id, *forks) for names in taken):
            self.duplicates.append(state)
        else:
            super().add_waiting_request(state)

    def _get_waiting_candidates(self) -> list["RequestState"]:
        ready = [
            s for s in super()._get_waiting_candidates() if ticket_of(s).claim.slot is not None
        ]
        self.cache.fingerprints = {s.request_id: ticket_of(s).claim.fingerprint for s in ready}
        return ready

    def _process_candidates(
        self, candidates: list["RequestState"], *args: Any, **kwargs: Any
    ) -> tuple[list["FutureRequestState"], bool, bool, int, int]:
        """Schedule one bank's requests: the first bank, in turn, that has any that can run."""
        groups: dict[Bank | None, list[RequestState]] = {None: []}
        for state in candidates:
            groups.setdefault(ticket_of(state).claim.own, []).append(state)
        apart = sorted(filter(None, groups), key=lambda own: self.turns.get(own, 0))
        self.steps += 1
        starved, is_full = [], False
        for own in [None, *apart] if self.steps % (_SHARED_STEPS + 1) else [*apart, None]:
            batch = super()._process_candidates(groups[own], *args, **kwargs)
            if batch[0]:
                if own is not None:
                    self.turns[own] = self.steps
                return batch
            starved += self.starved_requests
            is_full |= batch[1]
        self.starved_requests = starved
        return [], is_full, *batch[2:]


class Processor(ContinuousBatchProcessor):
    cache: Cache
    scheduler: Scheduler
    model_runner: Runner
    output_router: Router
    inputs_and_outputs: Any  # one set of buffers or, with asynchronous batching, two pairs
    routed: RoutedModel
    pool: Pool
    tickets: Tickets
    positions: float  # how many the model has

    def extend_parts(self) -> None:
        extend_runner(self.model_runner, self.routed)
        io, me = self.inputs_and_outputs, weakref.proxy(self)  # no cycle may keep the cache alive
        pairs = io.io_pairs if self.use_async_batching else ()
        for each in [b for pair in pairs for b in (pair.host_io, pair.device_io)] or [io]:
            buffers = extend(each, Buffers, "")
            buffers.routed, buffers.fail = self.routed, partial(Processor._fail_active, me)
        needed = "active_requests waiting_requests block_new_requests starved_requests"
        scheduler = extend(self.scheduler, Scheduler, f"{needed} _requests_to_fork")
        scheduler.duplicates, scheduler.turns = [], weakref.WeakKeyDictionary()
        extend(self.cache, Cache, "cache_allocators").faults = self.routed.faults
        for allocator in self.cache.cache_allocators.values():
            require_attributes(allocator, "ledger.hash_to_block")

    def update_batch(self) -> None:
        active = self.scheduler.active_requests
        self.output_router.claims = {key: ticket_of(state).claim for key, state in active.items()}
        super().update_batch()
        self.output_router.claims = {}

    def _fail_active(self, state: "RequestState", error: Exception) -> None:
        scheduler = self.scheduler
        if scheduler.active_requests.get(state.request_id) is state:
            self._handle_request_error(error, state)
            scheduler.finish_request(state.request_id)
            scheduler._requests_to_fork = [s for s in scheduler._requests_to_fork if s is not state]
            scheduler.block_new_requests = False

    def prepare_next_batch(self) -> bool:
        self.cache.require_marked_blocks()
        scheduler, sent = self.scheduler, self.tickets.poll()
        for state in list(scheduler.active_requests.values()):
            if state.current_len() >= self.positions:
                message = f"the request has used all {self.positions} positions of the model"
                self._fail_active(state, OptionError(f"{message}: ask for fewer new tokens"))
        # An eviction blocks new requests until one finishes, and none does if all were cancelled.
        if not scheduler.active_requests:
            scheduler.block_new_requests = False
        has_batch = super().prepare_next_batch()
        self._fail_unservable()
        # All that was sent before has now left the queue. So a ticket that the scheduler does not
        # hold belongs to a request that has ended, in whichever way, with all of its forks.
        states = [*scheduler.active_requests.values(), *scheduler.waiting_requests.values()]
        self.tickets.give_back(sent.difference(map(ticket_of, states)))
        if has_batch:
            self._route_tokens()
        return has_batch

    def _fail_unservable(self) -> None:
        scheduler = self.scheduler
        while scheduler.duplicates:
            state = scheduler.duplicates.pop()
            message = f"another request with the id {state.request_id!r:.200} has not yet ended"
            self.output_router.fail_and_deliver(state, OptionError(message))
        failed = [s for s in scheduler.waiting_requests.values() if ticket_of(s).claim.failure]
        for state in failed:
            scheduler.set_request_cancellation(state.request_id)
        scheduler.clear_cancelled_requests()
        for state in failed:
            self._handle_request_error(OptionError(ticket_of(state).claim.failure), state)

    def _route_tokens(self) -> None:
        io = self.inputs_and_outputs
        host = io.io_pairs[io.current_pair].host_io if self.use_async_batching else io
        require_attributes(host, "requests_in_batch total_seqlen_q num_q_tokens")
        routed, ids = self.routed, list[int]()
        tickets = [(ticket_of(request.state), request) for request in host.requests_in_batch]
        for ticket, request in tickets:
            if ticket.claim.slot is None:
                refuse_release("it scheduled a request that _get_waiting_candidates left out")
            ids += [ticket.claim.slot] * request.query_length
        routed.own, *others = {ticket.claim.own for ticket, _ in tickets}
        if others:
            refuse_release("it scheduled requests without _process_candidates")
        answered = [ticket for ticket, request in tickets if request.has_new_token]
        routed.samplers = [(row, t.sampler) for row, t in enumerate(answered) if t.sampler]
        if routed.bank is not self.pool.bank:
            routed.bank, routed.growths = self.pool.bank, routed.growths + 1
        self.model_runner.host = host
        if len(ids) != host.total_seqlen_q:
            refuse_release("a batch has tokens that are not those of its requests_in_batch")
        is_uniform = len(set(ids)) == 1 and (ids[0] == -1 or not self.model_runner.pad_inputs)
        routed.only_slot = ids[0] if is_uniform else None
        ids += [-1] * (host.num_q_tokens - len(ids))
        stream = io.compute_stream
        if stream is not None:  # the pool writes its slots on the default stream
            stream.wait_stream(torch.accelerator.current_stream(stream.device))
        with nullcontext() if stream is None else stream:
            values = torch.tensor(ids, dtype=torch.long)
            routed.ids[0, : len(ids)].copy_(values, non_blocking=True)
            routed.faults.zero_()
