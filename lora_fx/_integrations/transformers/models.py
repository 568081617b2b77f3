"""What copying, binding and merging need to know of a transformers model."""

from typing import TYPE_CHECKING, cast

from torch import nn

from ..._bind.bind import INNER_MIXIN, ROOT_MIXIN
from ..._model.merge import UNTIED
from ..._model.owned import IS_SETTINGS
from ..._model.references import CACHES
from ..._model.tree import Modules, assign, is_a, is_subclass
from .bound import Pretrained
from .methods import InnerMethods, RootMethods

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _is_model_class(cls: type) -> bool:
    return is_subclass(cls, "transformers", "PreTrainedModel")


@CACHES.register
def _caches(cls: type) -> tuple[str, ...] | None:
    """The compiled decode step, and the manager whose cache holds the base's keys and values."""
    names = ("_compiled_call", "_last_compile_config", "_cached_continuous_batching_manager")
    return names if _is_model_class(cls) else None


@IS_SETTINGS.register
def _is_config(name: str, value: object) -> bool | None:
    """`Trainer` and `generate` edit these."""
    return (name in ("config", "generation_config") and hasattr(value, "to_json_string")) or None


class BoundPretrained(RootMethods, Pretrained):
    pass


@ROOT_MIXIN.register
def _mixin(cls: type) -> type | None:
    return BoundPretrained if _is_model_class(cls) else None


@INNER_MIXIN.register
def _inner_mixin(cls: type) -> type | None:
    return InnerMethods if _is_model_class(cls) else None


@UNTIED.register
def _untie_configs(modules: Modules, split: set[str]) -> None:
    for path, module in modules.items():
        if is_a(module, "transformers", "PreTrainedModel"):
            names = {key.removeprefix(f"{path}.") for key in split}
            _untie_config(cast("PreTrainedModel", module), names)


def _untie_config(model: "PreTrainedModel", split: set[str]) -> None:
    """Make a reload agree. With the flag off every tie is gone, so each needs its own copy."""
    ties = {**model.get_expanded_tied_weights_keys(), **model.all_tied_weights_keys}
    if not split & ties.keys():
        return
    # T5 reads the flag as "scale the decoder's output"; it unties on reload where values differ.
    has_flag = not hasattr(model.config, "scale_decoder_outputs")
    for config in (model.config, model.config.get_text_config()) if has_flag else ():
        config.tie_word_embeddings = False
    for target, source in list(ties.items()):
        value = model.get_parameter(target)
        if has_flag or value is not model.get_parameter(source):
            assign(model, target, nn.Parameter(value.clone(), value.requires_grad))
            del ties[target]
    model.all_tied_weights_keys, model._tied_weights_keys = ties, dict(ties)
