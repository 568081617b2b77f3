"""`lx.continuous_batching`: transformers' batching engine, with an adapter for each request."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from ..._call.functional import functional
from ..._errors import OptionError, UnsupportedError
from ..._many.pool import Pool
from ..._model.owned import owned_copy
from ..._model.placements import is_spread
from ..._model.tree import is_bound, unwrap
from ..._value.selection import Selection
from .batching_manager import Manager, make_manager
from .batching_release import require_known_engine
from .origin import is_pretrained_class

if TYPE_CHECKING:
    from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
    from transformers.generation.continuous_batching.utils import WorkloadHints


@contextmanager
def continuous_batching(
    model: nn.Module,
    pool: Pool,
    *,
    generation_config: "GenerationConfig | None" = None,
    continuous_batching_config: "ContinuousBatchingConfig | None" = None,
    workload_hints: "WorkloadHints | None" = None,
    block: bool = True,
    timeout: float | None = None,
    persistent_manager: bool = False,
    warmup: bool = True,
) -> Iterator[Manager]:
    """Serve requests for different adapters, and for the base, in the same steps.

    The options are those of transformers' `continuous_batching_context_manager`.

    Args:
        model: A transformers decoder. It is not changed, and other threads may go on using it.
        pool: Where the adapters come from. A request holds its adapter's slot until it ends.
        generation_config: How to choose tokens; by default the model's.
        continuous_batching_config: The size of the cache and of a batch, and so on.
        workload_hints: What transformers may assume about the requests when it picks defaults.
        block: Whether leaving the `with` block waits for the requests that are left.
        timeout: The most seconds that it waits for them.
        persistent_manager: Keep the manager and its cache with the pool, for the next call with
            the same model and configs.
        warmup: Compile and capture graphs before the first request, if the config asks for any.

    Returns:
        A context manager that gives transformers' running `ContinuousBatchingManager`. Its
        `add_request` and `add_requests` also take `adapter=`, a name, None for the base, or a
        mapping from names to weights. Each result also has the `fingerprint` of the weights that
        made it, and any `exception`.

    Example:
        >>> import transformers
        >>> sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        >>> config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)
        >>> model = transformers.LlamaForCausalLM(config).requires_grad_(False)
        >>> pool = lx.Pool(lx.Bank.empty(model, slots=4, rank=8), {"legal": lx.init(model)})
        >>> small = transformers.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=64)
        >>> with lx.continuous_batching(model, pool, continuous_batching_config=small) as manager:
        ...     request = manager.add_request([5, 6, 7], adapter="legal", max_new_tokens=1)
        ...     len(manager.get_result(timeout=60).generated_tokens)
        1
    """
    decoder = _as_decoder(model)
    if not isinstance(pool, Pool):
        raise OptionError(f"expected an lx.Pool, got {type(pool).__name__}")
    require_known_engine()
    if generation_config is None:
        generation_config = decoder.generation_config
    configs = copy.deepcopy((generation_config, continuous_batching_config, workload_hints))
    made_for = configs, [(id(p), p.dtype, p.device) for p in decoder.parameters()]
    kept_for, kept = pool._kept.pop(decoder, (None, None))
    if isinstance(kept, Manager) and kept_for == made_for and not kept.is_running():
        manager = kept
    else:
        del kept  # its cache may take most of the device's memory
        pool._writer.submit(pool._room.try_with, partial(_try, decoder)).result()
        # The engine switches its model to eval mode and to another attention, and edits configs.
        own = owned_copy(decoder, lambda _: False)
        manager = make_manager(own, pool, *copy.deepcopy(configs))
    manager._begin(warmup)
    try:
        yield manager
    finally:
        manager.stop(block=block, timeout=timeout, keep_for_next_session=persistent_manager)
        if persistent_manager:
            pool._kept[decoder] = made_for, manager
        else:
            manager.destroy()


def _as_decoder(model: nn.Module) -> "PreTrainedModel":
    inner = unwrap(model) if isinstance(model, nn.Module) else model
    decoder = cast("PreTrainedModel", inner)
    is_stock = is_pretrained_class(type(inner))
    if not is_stock or not decoder.can_generate() or decoder.config.is_encoder_decoder:
        raise OptionError(
            "continuous batching takes a transformers decoder with its head, such as one from "
            f"AutoModelForCausalLM, got {type(model).__name__}"
        )
    if is_bound(decoder):
        raise UnsupportedError(
            "the model already has an adapter: give continuous batching the unbound model, and "
            "put that adapter in the pool"
        )
    if is_spread(model):
        raise UnsupportedError(
            "the engine cannot gather a sharded model: load it whole, or with tp_size"
        )
    return decoder


@torch.no_grad()
def _try(model: "PreTrainedModel", selection: Selection) -> None:
    """Raise here what would otherwise end the engine's thread at the first request.

    It runs the caller's own model, so the audit also sees any way that leads back to its layers.
    """
    tokens = torch.zeros((1, 2), dtype=torch.long, device=model.device)
    functional(model)(selection, input_ids=tokens, use_cache=False)
