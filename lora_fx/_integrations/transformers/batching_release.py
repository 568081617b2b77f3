"""The private methods that lora_fx needs of the batching engine, and how it extends them."""

import functools
from typing import NoReturn, TypeVar, cast

from ... import _libraries

T = TypeVar("T")

_FEATURE = "lx.continuous_batching, which needs the engine of 5.27,"
PACKAGE = "generation.continuous_batching"
# The methods that are overridden or called here, with their arguments after `self`.
METHODS = {
    "cache.PagedAttentionCache.mark_complete_blocks": "state complete_blocks",
    "cache.PagedAttentionCache.search_prefix_match": "request_id prompt_ids",
    "cache.PagedAttentionCache.update": "key_states value_states layer_idx kwargs",
    "continuous_api.ContinuousBatchProcessor._handle_request_error": "error state",
    "continuous_api.ContinuousBatchProcessor._update_tp_group_state": "",
    "continuous_api.ContinuousBatchProcessor.prepare_next_batch": "",
    "continuous_api.ContinuousBatchProcessor.update_batch": "",
    "continuous_api.ContinuousBatchingManager._build_cache_and_batch_processor": (
        "cached_tensor_meta continuous_batching_config"
    ),
    "continuous_api.ContinuousBatchingManager._run_generation_loop": "use_inference_mode",
    "continuous_api.ContinuousBatchingManager.switch_to_cb_friendly_attn": (
        "model auto_switch_to_flash"
    ),
    "continuous_api.OutputRouter.deliver": "output",
    "continuous_api.OutputRouter.deliver_batch": "outputs",
    "continuous_api.OutputRouter.fail_and_deliver": "state error",
    "input_outputs.ContinuousBatchingIOs._get_graph_key": "",
    "input_outputs.ContinuousBatchingIOs.prepare_batch_update": "",
    "model_runner.ModelRunner._forward_process_and_sample": (
        "model batch_data carry_over_ids prev_output_ids output_ids"
    ),
    "model_runner.ModelRunner._get_forward_fn": "is_varlen_batch",
    "model_runner.ModelRunner._sample": "scores output_ids",
    "model_runner.ModelRunner.compute_batch": "model batch_data",
    "model_runner.ModelRunner.warmup": "model",
    "scheduler.Scheduler._get_waiting_candidates": "",
    "scheduler.Scheduler._process_candidates": (
        "candidates token_budget cache_budget request_ids_to_remove_from_waiting"
    ),
    "scheduler.Scheduler.add_waiting_request": "state",
    "scheduler.Scheduler.clear_cancelled_requests": "",
    "scheduler.Scheduler.finish_request": "request_id",
    "scheduler.Scheduler.set_request_cancellation": "request_id",
}


def require_known_engine() -> None:
    api = {f"{PACKAGE}.{path}": f"self {arguments}" for path, arguments in METHODS.items()}
    _libraries.require_api("transformers", _FEATURE, api)


def refuse_release(problem: str) -> NoReturn:
    _libraries.refuse_release("transformers", _FEATURE, problem)


def require_attributes(value: object, paths: str) -> None:
    _libraries.require_names("transformers", _FEATURE, value, paths)


@functools.cache
def _subclass(mixin: type, cls: type) -> type:
    return type(cls.__name__, (mixin, cls), {"__module__": __name__})


def extend(value: object, mixin: type[T], attributes: str) -> T:
    """Give the object the mixin's methods, which need these attributes of it."""
    require_attributes(value, attributes)
    try:
        value.__class__ = _subclass(cast(type, mixin), cast(type, type(value)))
    except TypeError:
        refuse_release(f"its {type(value).__name__} has other base classes")
    return cast(T, value)
