"""One step of the batching engine: its model, its cache, its graphs, and the tokens that go wrong.

- A step of base requests alone runs the plain model, in graphs of its own.
- The cache hashes tokens that are marked with the adapter's fingerprint.
- A key, a value or a logit that is not finite is noted, and replaced before it reaches another
  request. When the step's tokens are read, the request that it belonged to fails.
"""

import hashlib
import math
import struct
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch import distributed as dist
from torch.linalg import vector_norm

from ..._call.functional import functional
from ..._errors import MismatchError
from ..._many.bank import Bank
from ..._many.tickets import Sampler, Ticket
from ..._model.tree import is_a
from ..._routing.choice import is_readable
from ..._torch.constant import with_own_code
from .batching_release import extend, refuse_release

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.generation.continuous_batching.cache import PagedAttentionCache
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
    from transformers.generation.continuous_batching.model_runner import ModelRunner
    from transformers.generation.continuous_batching.requests import (
        FutureRequestState,
        RequestState,
    )
else:  # the engine's class comes after each mixin among the bases
    PagedAttentionCache = ContinuousBatchingIOs = ModelRunner = object

# A request's `logit_processor_kwargs` go with it into its forks, and into the request that resumes
# it after an eviction. So the ticket travels among them, under this key.
TICKET = "lora_fx_ticket"
_MARKED = 4  # tokens that make way for a hash of 128 bits; no page of the cache is shorter


def ticket_of(state: "RequestState") -> Ticket:
    ticket = state.logit_processor_kwargs.get(TICKET)
    if not isinstance(ticket, Ticket):
        refuse_release("a request has lost its logit_processor_kwargs")
    return ticket


class RoutedModel:
    """The engine's model. Each token of a call takes the slot that `ids` gives it."""

    def __init__(self, model: "PreTrainedModel", bank: Bank, most_tokens: int) -> None:
        self._model, self._forward = model, functional(model)
        self.bank, self.growths = bank, 0  # the pool's, and how often it has been replaced
        # A CUDA graph's replay runs no Python, so these keep one address and are written to.
        self.ids = torch.full((1, most_tokens), -1, device=model.device)
        # Where the step's keys or values were not finite, by token; and its logits, by row.
        self.faults = torch.zeros((2, most_tokens), dtype=torch.bool, device=model.device)
        self.only_slot: int | None = None  # if all tokens take one; with graphs, only the base's -1
        self.own: Bank | None = None  # if the step is that of an adapter that is kept apart
        self.samplers: list[tuple[int, Sampler]] = []  # by row of the logits
        self.ranks: dist.ProcessGroup | None = None  # those that share the model, if it is split

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def __call__(self, *, input_ids: Tensor, **batch: object) -> object:
        # The engine first runs the model with a stand-in for the cache, to learn its shapes.
        is_trial = is_a(batch.get("cache"), "transformers", "HookedDummyCache")
        if not is_trial and not isinstance(batch.get("cache"), Cache):
            refuse_release("it does not pass its cache to the model as cache=")
        if self.own is not None:
            return self._forward(self.own.select(0), input_ids=input_ids, **batch)
        if is_trial or self.only_slot == -1:
            return self._model(input_ids=input_ids, **batch)
        ids = self.ids[:, : input_ids.shape[1]] if self.only_slot is None else self.only_slot
        return self._forward(self.bank.select(ids), input_ids=input_ids, **batch)


class Cache(PagedAttentionCache):
    """Shares blocks only between requests whose adapters have equal values."""

    fingerprints: dict[str, str]  # by the id of each request that may be scheduled next
    faults: Tensor
    has_marked = False

    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> int:
        marked = _marked(prompt_ids, self.fingerprints[request_id])
        return super().search_prefix_match(request_id, marked)

    def mark_complete_blocks(self, state: "RequestState", complete_blocks: dict[str, int]) -> None:
        if not complete_blocks:
            return
        self.has_marked, claim = True, ticket_of(state).claim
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
        # Attention multiplies other requests' values by zero and their keys by its queries, so one
        # adapter's overflow would make the whole batch NaN. A norm overflows before a product can.
        pair = key_states, value_states  # (1, heads, tokens, width)
        if not (is_readable(pair[0]) and math.isfinite(sum(vector_norm(t).item() for t in pair))):
            wide = torch.promote_types(key_states.dtype, torch.float32)
            of_keys, of_values = [vector_norm(t, dim=(0, 1, 3), dtype=wide) for t in pair]
            faulty = ~(of_keys + of_values < math.inf)
            self.faults[0, : len(faulty)].logical_or_(faulty)
            key_states, value_states = [t.masked_fill(faulty.unsqueeze(1), 0) for t in pair]
        updated: tuple[Tensor, Tensor] = super().update(key_states, value_states, layer_idx, kwargs)
        return updated


def _marked(tokens: list[int], fingerprint: str) -> list[int]:
    """Tokens whose first block is this adapter's alone. Each later block's hash includes its."""
    digest = hashlib.blake2b(f"{fingerprint}{tokens[:_MARKED]}".encode(), digest_size=4 * _MARKED)
    return [*struct.unpack(f"{_MARKED}i", digest.digest())[: len(tokens)], *tokens[_MARKED:]]


class Runner(ModelRunner):
    """Compiles a step of base requests apart, so that it runs none of the adapters' code.

    A copy of the engine's function has a recompile limit of its own, so the two kinds of step do
    not use up each other's. Adapters that are kept apart differ in layout, so they get no graphs.
    """

    routed: RoutedModel
    host: "Buffers"  # those of the step that is about to run
    for_base: dict[bool, Callable[..., None]]  # by whether the step has prompts in it

    def compute_batch(self, model: torch.nn.Module, batch_data: dict[str, Any]) -> None:
        try:
            super().compute_batch(model, batch_data)
        except Exception as error:
            if self.routed.own is None:
                raise
            self.host.error = error  # the step had one tenant
        stream: Any = self.inputs_and_outputs.compute_stream
        with stream or nullcontext():  # the engine waits for this stream before it reads tokens
            self.host.faults = self.routed.faults.to("cpu", non_blocking=True, copy=True)

    def _get_forward_fn(self, is_varlen_batch: bool) -> tuple[Callable[..., None], bool]:
        if self.routed.own is not None or self.routed.samplers:
            return self._forward_process_and_sample, False
        forward, is_captured = super()._get_forward_fn(is_varlen_batch)
        is_base = self.routed.only_slot == -1
        return self.for_base.get(is_varlen_batch, forward) if is_base else forward, is_captured

    def _sample(self, scores: Tensor, output_ids: Tensor) -> None:
        faulty = ~scores[0].amax(-1).isfinite()
        if not is_readable(scores) or faulty.any():
            self.routed.faults[1, : len(faulty)].copy_(faulty)
            scores = scores.masked_fill(faulty.unsqueeze(1), 0)
        super()._sample(scores, output_ids)
        for row, sampler in self.routed.samplers:
            output_ids[0, row] = token = sampler(scores[0, row])
            if self.return_logprobs:  # the engine keeps their bits in a row of integers
                output_ids[1, row] = scores[0, row].float().log_softmax(0)[token].view(torch.int32)

    def warmup(self, model: torch.nn.Module) -> None:
        for self.routed.only_slot in (None, -1):
            super().warmup(model)


class Buffers(ContinuousBatchingIOs):
    """Keeps each bank's CUDA graphs, and the base's, apart. Fails a step's faulty requests."""

    routed: RoutedModel
    fail: Callable[["RequestState", Exception], None]
    faults: Tensor | None = None
    error: Exception | None = None

    def _get_graph_key(self) -> tuple[int, ...]:
        return (*super()._get_graph_key(), self.routed.growths, self.routed.only_slot == -1)

    def prepare_batch_update(
        self,
    ) -> tuple[list["FutureRequestState"], list[int], list[float] | None]:
        """The engine then sees nothing of a faulty request, so it shares none of its blocks."""
        requests, tokens, logprobs = super().prepare_batch_update()
        faults, error, self.faults, self.error = self.faults, self.error, None, None
        if faults is not None and self.routed.ranks is not None:  # each has only its own heads
            dist.all_reduce(faults.view(torch.uint8), dist.ReduceOp.MAX, self.routed.ranks)
        if faults is None or (error is None and not faults.any()):
            return requests, tokens, logprobs
        by_token, by_row = faults.tolist()
        kept, rows, start, row = [], [], 0, 0
        for request in requests:
            end, is_answered = start + request.query_length, request.has_new_token
            if error or any(by_token[start:end]) or (is_answered and by_row[row]):
                self.fail(request.state, error or _overflow(ticket_of(request.state).claim.name))
            else:
                kept.append(request)
                rows += [row] * is_answered
            start, row = end, row + is_answered
        return kept, [tokens[i] for i in rows], logprobs and [logprobs[i] for i in rows]


def _overflow(name: str | None) -> MismatchError:
    who = "the base" if name is None else f"the adapter {name!r:.200}"
    return MismatchError(
        f"{who} gave activations or logits that are not finite: if its training diverged, serve "
        "an earlier checkpoint; in float16, try bfloat16"
    )


def extend_runner(runner: object, routed: RoutedModel) -> Runner:
    needed = "pad_inputs cb_config.varlen_compile_config cb_config.decode_compile_config"
    ours = extend(runner, Runner, f"{needed} inputs_and_outputs.compute_stream")
    ours.routed, ours.for_base, config = routed, {}, ours.cb_config
    own = with_own_code(type(ours)._forward_process_and_sample, "_base_step")
    for is_varlen, how in enumerate((config.decode_compile_config, config.varlen_compile_config)):
        if how is not None:
            step = MethodType(own, ours)
            ours.for_base[bool(is_varlen)] = torch.compile(step, **how.to_dict())
    return ours
