"""The batching engine's manager, with an adapter for each request, and checks of each request.

What is wrong with a request must show here: in the engine's thread it would end all requests.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._errors import OptionError, UnsupportedError
from ..._many.mixture import as_name
from ..._many.pool import Pool
from ..._many.tickets import Sampler, Ticket, Tickets, refused
from ..._model.splits import find_splits
from ..._value.validate import is_number
from .batching_internals import FORK, Processor, Router
from .batching_ranks import RankProcessor, RankTickets
from .batching_release import extend, refuse_release
from .batching_steps import TICKET, RoutedModel

if TYPE_CHECKING:
    from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
    from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager
    from transformers.generation.continuous_batching.utils import WorkloadHints
else:
    ContinuousBatchingManager = object

Wanted = str | Mapping[str, float] | None

# The least and the most of each option.
_RANGES = {
    "max_new_tokens": (0, math.inf),
    "temperature": (1e-20, 1e20),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
}


class Manager(ContinuousBatchingManager):
    """transformers' `ContinuousBatchingManager`, whose requests may name an adapter."""

    _routed: RoutedModel
    _tickets: Tickets
    _pool: Pool
    _vocabulary: int
    _positions: float

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        *args: Any,
        adapter: Wanted = None,
        seed: int | None = None,
        _sampler: Sampler | None = None,
        **kwargs: Any,
    ) -> str | None:
        """Queue a request. If its adapter or its options are bad, its result has an `error`.

        Args:
            input_ids: The prompt.
            request_id: As in transformers.
            max_new_tokens: As in transformers.
            *args: As in transformers.
            adapter: A name for the pool, None for the base, or a weight for each of some names.
            seed: If the engine samples, this request draws from a generator of its own, so its
                tokens do not depend on what else runs.
            **kwargs: As in transformers, such as `streaming`.

        Returns:
            The request's id, or None if the manager is stopping or this is not the first rank.
        """
        name, tokens = as_name(adapter), self._prompt(input_ids)
        if not isinstance(request_id, str | int | None) or FORK in str(request_id):
            raise OptionError(
                f"a request's id must be a string without {FORK!r}, which marks a fork"
            )
        if seed is not None and (type(seed) is not int or not 0 <= seed < 2**32):
            raise OptionError(f"seed must be an integer from 0 to 2**32 - 1, got {seed!r:.200}")
        if seed is not None and self.generation_config.do_sample:
            _sampler = functools.partial(_draw, torch.Generator().manual_seed(seed))
        problem = self._problem(tokens, {**kwargs, "max_new_tokens": max_new_tokens})
        ticket = self._tickets.take(name) if problem is None else refused(OptionError(problem))
        ticket.sampler, kwargs[TICKET], added = _sampler, ticket, None
        try:
            added = super().add_request(tokens, request_id, max_new_tokens, *args, **kwargs)
        finally:
            self._tickets.hand_over(ticket)
            status = self.background_thread_status
            if added is None or status.local_status == status.STOPPED:
                self._tickets.give_back([ticket])
        return added

    def _problem(self, tokens: list[int], options: Mapping[str, object]) -> str | None:
        for name, (least, most) in _RANGES.items():
            value = options.get(name)
            if value is not None and not (is_number(value) and least <= value <= most):
                return f"{name} must be a number from {least} to {most}, got {value!r:.200}"
        if len(tokens) > self._positions:
            return f"the prompt has {len(tokens)} tokens, and the model takes {self._positions}"
        return None

    def add_requests(
        self,
        inputs: list[list[int]],
        *args: Any,
        adapter: Wanted | Sequence[Wanted] = None,
        **kwargs: Any,
    ) -> list[str]:
        """Queue several requests.

        Args:
            inputs: The prompts.
            *args: As in transformers.
            adapter: As for `add_request`: one for all of them, or a list with one for each.
            **kwargs: As in transformers.

        Returns:
            The requests' ids, in the order of the prompts.
        """
        names = adapter if isinstance(adapter, (list, tuple)) else [adapter] * len(inputs)
        if len(names) != len(inputs):
            raise OptionError(f"got {len(names)} adapters for {len(inputs)} prompts")
        if kwargs.get("seed") is not None:
            raise OptionError("a seed is for one request: give each its own, with add_request")
        prompts = list(map(self._prompt, inputs))
        places: dict[str | None, list[int]] = {}
        for place, name in enumerate(names):
            places.setdefault(as_name(name), []).append(place)
        ids: dict[int, str] = {}
        for name, own in places.items():
            added = super().add_requests([prompts[i] for i in own], *args, adapter=name, **kwargs)
            ids.update(zip(own, added, strict=True))
        return [ids[place] for place in range(len(inputs))]

    def _prompt(self, input_ids: object) -> list[int]:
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
        if not isinstance(self.batch_processor, Processor):
            refuse_release("it makes its processor without _build_cache_and_batch_processor")
        if warmup and not self.warmed_up:
            self.warmup()
        self.start()

    def _build_cache_and_batch_processor(self, *args: Any, **kwargs: Any) -> Processor:
        built = super()._build_cache_and_batch_processor(*args, **kwargs)
        needed = "inputs_and_outputs.compute_stream model_runner.pad_inputs use_async_batching"
        mixin = Processor if self._routed.ranks is None else RankProcessor
        processor = extend(built, mixin, f"{needed} cache scheduler.cache output_router")
        processor.routed, processor.tickets = self._routed, self._tickets
        processor.pool, processor.positions = self._pool, self._positions
        processor.extend_parts()
        return processor

    def _run_generation_loop(self, use_inference_mode: bool) -> None:
        try:
            super()._run_generation_loop(use_inference_mode)
        finally:
            self._tickets.give_back(self._tickets.poll())


def _draw(generator: torch.Generator, logits: Tensor) -> Tensor:
    """The largest of the logits plus Gumbel noise, which the rounding of a batch seldom changes."""
    waits = torch.empty(logits.shape, dtype=torch.float64).exponential_(generator=generator)
    return (logits - waits.log().float().to(logits.device)).argmax()


def context_length(model: "PreTrainedModel") -> float:
    """The most tokens in a sequence that the model was made for."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf


def position_limit(model: "PreTrainedModel") -> float:
    """The most tokens that a request can have without harm to the others in its step.

    A lookup past the end of a table of positions would raise. Rotary positions go on for ever, but
    two kinds change their frequencies, for the whole batch, once its longest sequence is too long.
    """
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    limits = [math.inf if rope else context_length(model)]
    for each in [rope, *(of_layers for of_layers in rope.values() if isinstance(of_layers, dict))]:
        if each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
        elif "dynamic" in each.get("rope_type", ""):
            limits.append(context_length(model))
    return min(limits)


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
        "output_router _wake_up_loop _get_batch_processor background_thread_status.STOPPED model "
        "logit_processor.supported_keys distributed_helper.cpu_comm_group",
    )
    ranks = manager.distributed_helper.cpu_comm_group
    if ranks is None and any(split.ranks > 1 for split in find_splits(model).values()):
        raise UnsupportedError("the engine runs a split model only if it was loaded with tp_size")
    manager.logit_processor.supported_keys[TICKET] = Ticket
    most_tokens = manager.continuous_batching_config.max_batch_tokens
    assert most_tokens is not None
    manager._routed = manager.model = RoutedModel(model, pool.bank, most_tokens)  # type: ignore[assignment]
    manager._routed.ranks, wake = ranks, manager._wake_up_loop
    manager._tickets = Tickets(pool, wake) if ranks is None else RankTickets(pool, wake, ranks)
    manager._vocabulary = model.get_input_embeddings().num_embeddings
    manager._pool, manager._positions = pool, position_limit(model)
    extend(manager.output_router, Router, "")
    return manager
