"""All that lora_fx uses of the insides of transformers' continuous batching.

The engine has no hook for adapters. So its manager, batch processor, scheduler and so on each get
a subclass with one of the mixins below. Only the objects that we made are changed.

- A request carries a `Ticket`, and is offered to the scheduler once the ticket has a slot.
- Before each step, every token of the batch is given its request's slot.
- A step of base requests alone runs the plain model, in graphs of its own.
- The cache hashes tokens that are marked with the adapter's fingerprint.
"""

import abc
import hashlib
import struct
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ..._call.functional import functional
from ..._errors import OptionError, UnsupportedError
from ..._many.bank import Bank
from ..._many.pool import Pool
from ..._many.tickets import Ticket, Tickets
from ..._model.tree import is_a
from ..._torch.constant import with_own_code
from .batching_release import extend, refuse_release, require_attributes

if TYPE_CHECKING:
    from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
    from transformers.generation.continuous_batching.cache import PagedAttentionCache
    from transformers.generation.continuous_batching.continuous_api import (
        ContinuousBatchingManager,
        ContinuousBatchProcessor,
    )
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
    from transformers.generation.continuous_batching.model_runner import ModelRunner
    from transformers.generation.continuous_batching.requests import RequestState
    from transformers.generation.continuous_batching.scheduler import FIFOScheduler
    from transformers.generation.continuous_batching.utils import WorkloadHints
else:  # the engine's class comes after each mixin among the bases
    ContinuousBatchingManager = ContinuousBatchProcessor = PagedAttentionCache = object
    ContinuousBatchingIOs = ModelRunner = object
    FIFOScheduler = abc.ABC  # Python changes an object's class only to one with the same root

# A request's `logit_processor_kwargs` go with it into its forks, and into the request that resumes
# it after an eviction. So the ticket travels among them, under this key.
_TICKET = "lora_fx_ticket"
_FORK = "__child#"  # in the id that the engine gives a fork
_MARKED = 4  # tokens that make way for a hash of 128 bits; no page of the cache is shorter


def _ticket(state: "RequestState") -> Ticket:
    ticket = state.logit_processor_kwargs.get(_TICKET)
    if not isinstance(ticket, Ticket):
        refuse_release("a request has lost its logit_processor_kwargs")
    return ticket


class _RoutedModel:
    """The engine's model. Each token of a call takes the slot that `ids` gives it."""

    def __init__(self, model: "PreTrainedModel", bank: Bank, most_tokens: int) -> None:
        self._model, self._bank, self._forward = model, bank, functional(model)
        # A CUDA graph's replay runs no Python, so the ids keep one address and are written to it.
        self.ids = torch.full((1, most_tokens), -1, device=model.device)
        self.only_slot: int | None = None  # if all tokens take one; with graphs, only the base's -1

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def __call__(self, *, input_ids: Tensor, **batch: object) -> object:
        # The engine first runs the model with a stand-in for the cache, to learn its shapes.
        is_trial = is_a(batch.get("cache"), "transformers", "HookedDummyCache")
        if not is_trial and not isinstance(batch.get("cache"), _Cache):
            refuse_release("it does not pass its cache to the model as cache=")
        if is_trial or self.only_slot == -1:
            return self._model(input_ids=input_ids, **batch)
        ids = self.ids[:, : input_ids.shape[1]] if self.only_slot is None else self.only_slot
        return self._forward(self._bank.select(ids), input_ids=input_ids, **batch)


class _Cache(PagedAttentionCache):
    """Shares blocks only between requests whose adapters have equal values."""

    fingerprints: dict[str, str]  # by the id of each request that may be scheduled next
    has_marked = False

    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> int:
        marked = _marked(prompt_ids, self.fingerprints[request_id])
        return super().search_prefix_match(request_id, marked)

    def mark_complete_blocks(self, state: "RequestState", complete_blocks: dict[str, int]) -> None:
        if not complete_blocks:
            return
        self.has_marked, claim = True, _ticket(state).claim
        if claim.slot is None:  # it was cancelled in mid-step, so its slot may have been refilled
            return
        tokens = _marked(state.initial_tokens + state.generated_tokens, claim.fingerprint)
        # Not a copy of the state: a release that hashes another of its fields has to fail.
        marked = SimpleNamespace(request_id=state.request_id, status=state.status)
        marked.initial_tokens, marked.generated_tokens = tokens, []
        super().mark_complete_blocks(cast("RequestState", marked), complete_blocks)

    def require_marked_blocks(self) -> None:
        allocators = self.cache_allocators.values()
        if not self.has_marked and any(each.ledger.hash_to_block for each in allocators):
            refuse_release("it shares blocks without PagedAttentionCache.mark_complete_blocks")

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, object]
    ) -> tuple[Tensor, Tensor]:
        # Attention multiplies other requests' values by zero. If one adapter overflows, that
        # would make the whole batch NaN.
        keys, values = key_states.nan_to_num(0, 0, 0), value_states.nan_to_num(0, 0, 0)
        return cast(tuple[Tensor, Tensor], super().update(keys, values, layer_idx, kwargs))


def _marked(tokens: list[int], fingerprint: str) -> list[int]:
    """Tokens whose first block is this adapter's alone. Each later block's hash includes its."""
    digest = hashlib.blake2b(f"{fingerprint}{tokens[:_MARKED]}".encode(), digest_size=4 * _MARKED)
    return [*struct.unpack(f"{_MARKED}i", digest.digest())[: len(tokens)], *tokens[_MARKED:]]


class _Scheduler(FIFOScheduler):
    """Leaves a request waiting until its adapter has a slot."""

    cache: _Cache
    duplicates: list["RequestState"]

    def add_waiting_request(self, state: "RequestState") -> None:
        # The cache files blocks by id, so two requests with one id would read each other's.
        forks = [f"{state.request_id}{_FORK}{i}" for i in range(state.num_children)]
        taken = self.active_requests, self.waiting_requests
        if any(name in names for name in (state.request_id, *forks) for names in taken):
            self.duplicates.append(state)
        else:
            super().add_waiting_request(state)

    def _get_waiting_candidates(self) -> list["RequestState"]:
        ready = [s for s in super()._get_waiting_candidates() if _ticket(s).claim.slot is not None]
        self.cache.fingerprints = {s.request_id: _ticket(s).claim.fingerprint for s in ready}
        return ready


class _Runner(ModelRunner):
    """Compiles a step of base requests apart, so that it runs none of the adapters' code.

    A copy of the engine's function has a recompile limit of its own, so the two kinds of step do
    not use up each other's.
    """

    routed: _RoutedModel
    for_base: dict[bool, Callable[..., None]]  # by whether the step has prompts in it

    def _get_forward_fn(self, is_varlen_batch: bool) -> tuple[Callable[..., None], bool]:
        forward, is_captured = super()._get_forward_fn(is_varlen_batch)
        is_base = self.routed.only_slot == -1
        return self.for_base.get(is_varlen_batch, forward) if is_base else forward, is_captured

    def warmup(self, model: torch.nn.Module) -> None:
        for self.routed.only_slot in (None, -1):
            super().warmup(model)


class _Buffers(ContinuousBatchingIOs):
    """Keeps the CUDA graph of a step of base requests apart from others of its shape."""

    routed: _RoutedModel

    def _get_graph_key(self) -> tuple[int, ...]:
        return (*super()._get_graph_key(), self.routed.only_slot == -1)


def _give_the_base_its_own_graphs(processor: "_Processor", routed: _RoutedModel) -> None:
    needed = "cb_config.varlen_compile_config cb_config.decode_compile_config"
    runner, io = extend(processor.model_runner, _Runner, needed), processor.inputs_and_outputs
    runner.routed, runner.for_base, config = routed, {}, runner.cb_config
    own = with_own_code(type(runner)._forward_process_and_sample, "_base_step")
    for is_varlen, how in enumerate((config.decode_compile_config, config.varlen_compile_config)):
        if how is not None:
            step = MethodType(own, runner)
            runner.for_base[bool(is_varlen)] = torch.compile(step, **how.to_dict())
    pairs = io.io_pairs if processor.use_async_batching else None
    for buffers in [io] if pairs is None else [pair.device_io for pair in pairs]:
        extend(buffers, _Buffers, "").routed = routed


class _Processor(ContinuousBatchProcessor):
    cache: _Cache
    scheduler: _Scheduler
    inputs_and_outputs: Any  # one set of buffers or, with asynchronous batching, two pairs
    routed: _RoutedModel
    tickets: Tickets

    def prepare_next_batch(self) -> bool:
        self.cache.require_marked_blocks()
        scheduler, sent = self.scheduler, self.tickets.poll()
        # An eviction blocks new requests until one finishes, and none does if all were cancelled.
        if not scheduler.active_requests:
            scheduler.block_new_requests = False
        has_batch = super().prepare_next_batch()
        self._fail_unservable()
        # All that was sent before has now left the queue. So a ticket that the scheduler does not
        # hold belongs to a request that has ended, in whichever way, with all of its forks.
        states = [*scheduler.active_requests.values(), *scheduler.waiting_requests.values()]
        self.tickets.give_back(sent.difference(map(_ticket, states)))
        if has_batch:
            self._route_tokens()
        return has_batch

    def _fail_unservable(self) -> None:
        scheduler = self.scheduler
        while scheduler.duplicates:
            state = scheduler.duplicates.pop()
            message = f"another request with the id {state.request_id!r:.200} has not yet ended"
            self.output_router.fail_and_deliver(state, OptionError(message))
        failed = [s for s in scheduler.waiting_requests.values() if _ticket(s).claim.failure]
        for state in failed:
            scheduler.set_request_cancellation(state.request_id)
        scheduler.clear_cancelled_requests()
        for state in failed:
            self._handle_request_error(OptionError(_ticket(state).claim.failure), state)

    def _route_tokens(self) -> None:
        io = self.inputs_and_outputs
        host = io.io_pairs[io.current_pair].host_io if self.use_async_batching else io
        require_attributes(host, "requests_in_batch total_seqlen_q num_q_tokens")
        ids: list[int] = []
        for request in host.requests_in_batch:
            slot = _ticket(request.state).claim.slot
            if slot is None:
                refuse_release("it scheduled a request that _get_waiting_candidates left out")
            ids += [slot] * request.query_length
        if len(ids) != host.total_seqlen_q:
            refuse_release("a batch has tokens that are not those of its requests_in_batch")
        is_uniform = len(set(ids)) == 1 and (ids[0] == -1 or not self.model_runner.pad_inputs)
        self.routed.only_slot = ids[0] if is_uniform else None
        ids += [-1] * (host.num_q_tokens - len(ids))
        stream = io.compute_stream
        if stream is not None:  # the pool writes its slots on the default stream
            stream.wait_stream(torch.accelerator.current_stream(stream.device))
        with nullcontext() if stream is None else stream:
            values = torch.tensor(ids, dtype=torch.long)
            self.routed.ids[0, : len(ids)].copy_(values, non_blocking=True)


class Manager(ContinuousBatchingManager):
    """transformers' `ContinuousBatchingManager`, whose requests may name an adapter."""

    _routed: _RoutedModel
    _tickets: Tickets
    _vocabulary: int

    def add_request(
        self, input_ids: list[int], *args: Any, adapter: str | None = None, **kwargs: Any
    ) -> str | None:
        """Queue a request. If its adapter cannot be loaded, its result has an `error`.

        Args:
            input_ids: The prompt.
            *args: As in transformers.
            adapter: A name for the pool, or None for the base.
            **kwargs: As in transformers, such as `request_id`, `max_new_tokens` and `streaming`.

        Returns:
            The request's id, or None if the manager is stopping.
        """
        _require_name(adapter)
        tokens = self._prompt(input_ids)
        if _FORK in str(args[0] if args else kwargs.get("request_id")):
            raise OptionError(f"a request's id must not hold {_FORK!r}, which marks a fork")
        ticket, request_id = self._tickets.take(adapter), None
        try:
            kwargs[_TICKET] = ticket
            request_id = super().add_request(tokens, *args, **kwargs)
        finally:
            self._tickets.hand_over(ticket)
            status = self.background_thread_status
            if request_id is None or status.local_status == status.STOPPED:
                self._tickets.give_back([ticket])
        return request_id

    def add_requests(
        self,
        inputs: list[list[int]],
        *args: Any,
        adapter: str | Sequence[str | None] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """Queue several requests.

        Args:
            inputs: The prompts.
            *args: As in transformers.
            adapter: One name or None for all of them, or a list with one for each.
            **kwargs: As in transformers.

        Returns:
            The requests' ids, in the order of the prompts.
        """
        names = adapter if isinstance(adapter, (list, tuple)) else [adapter] * len(inputs)
        if len(names) != len(inputs):
            raise OptionError(f"got {len(names)} adapters for {len(inputs)} prompts")
        prompts = list(map(self._prompt, inputs))
        places: dict[str | None, list[int]] = {}
        for place, name in enumerate(names):
            places.setdefault(_require_name(name), []).append(place)
        ids: dict[int, str] = {}
        for name, own in places.items():
            added = super().add_requests([prompts[i] for i in own], *args, adapter=name, **kwargs)
            ids.update(zip(own, added, strict=True))
        return [ids[place] for place in range(len(inputs))]

    def _prompt(self, input_ids: object) -> list[int]:
        """A bad prompt would raise in the engine's thread, and end all requests."""
        tokens = input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids
        if isinstance(tokens, Sequence) and len(tokens):
            numbers = [token.__index__() if hasattr(token, "__index__") else -1 for token in tokens]
            if min(numbers) >= 0 and max(numbers) < self._vocabulary:
                return numbers
        raise OptionError(
            f"a prompt must be a list of at least one token from 0 to {self._vocabulary - 1}, "
            f"got {input_ids!r:.200}"
        )

    def _begin(self, warmup: bool) -> None:
        """Start the engine's thread. The cache is built first, so that the caller sees errors."""
        config = self.continuous_batching_config
        self.switch_to_cb_friendly_attn(self.model, config.auto_switch_to_flash)
        if self.batch_processor is None:
            self.batch_processor = self._get_batch_processor()
        if not isinstance(self.batch_processor, _Processor):
            refuse_release("it makes its processor without _build_cache_and_batch_processor")
        if warmup and not self.warmed_up:
            self.warmup()
        self.start()

    def _build_cache_and_batch_processor(self, *args: Any, **kwargs: Any) -> _Processor:
        built = super()._build_cache_and_batch_processor(*args, **kwargs)
        needed = "inputs_and_outputs.compute_stream model_runner.pad_inputs use_async_batching"
        processor = extend(built, _Processor, f"{needed} cache scheduler.cache output_router")
        processor.routed, processor.tickets = self._routed, self._tickets
        if processor.model_runner.pad_inputs:
            _give_the_base_its_own_graphs(processor, self._routed)
        needed = "active_requests waiting_requests block_new_requests"
        extend(processor.scheduler, _Scheduler, needed).duplicates = []
        cache = extend(processor.cache, _Cache, "cache_allocators")
        for allocator in cache.cache_allocators.values():
            require_attributes(allocator, "ledger.hash_to_block")
        return processor

    def _run_generation_loop(self, use_inference_mode: bool) -> None:
        try:
            super()._run_generation_loop(use_inference_mode)
        finally:
            self._tickets.give_back(self._tickets.poll())


def _require_name(adapter: object) -> str | None:
    if adapter is not None and not isinstance(adapter, str):
        raise OptionError(
            f"adapter must be a name in the pool, or None for the base, got {adapter!r:.200}; "
            "pool.update(name, adapter) gives an adapter a name"
        )
    return adapter


def make_manager(
    model: Any,
    pool: Pool,
    generation_config: "GenerationConfig",
    config: "ContinuousBatchingConfig | None",
    hints: "WorkloadHints | None",
) -> Manager:
    """A manager that has not started. It changes the model and the configs."""
    made = model.init_continuous_batching(generation_config, config, hints)
    manager = extend(
        made,
        Manager,
        "_wake_up_loop _get_batch_processor background_thread_status.STOPPED model "
        "logit_processor.supported_keys distributed_helper.tp_size",
    )
    if manager.distributed_helper.tp_size > 1:
        raise UnsupportedError("a pool serves one process: load the model without tp_plan")
    manager.logit_processor.supported_keys[_TICKET] = Ticket
    most_tokens = manager.continuous_batching_config.max_batch_tokens
    assert most_tokens is not None
    manager._routed = manager.model = _RoutedModel(model, pool.bank, most_tokens)  # type: ignore[assignment]
    manager._tickets = Tickets(pool, manager._wake_up_loop)
    manager._vocabulary = model.get_input_embeddings().num_embeddings
    return manager
