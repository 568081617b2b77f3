"""What copying, binding and merging need to know of a transformers model."""

import inspect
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
    found = {p: m for p, m in modules.items() if is_a(m, "transformers", "PreTrainedModel")}
    models = cast("dict[str, PreTrainedModel]", found)
    scaled = {id(model.config) for model in models.values() if _flag_scales_output(model)}
    for path, model in models.items():
        names = {key.removeprefix(f"{path}.") for key in split}
        _untie_config(model, names, has_flag=id(model.config) not in scaled)


def _flag_scales_output(model: "PreTrainedModel") -> bool:
    """T5 and its kin read `tie_word_embeddings` as "scale the decoder's output", so it must stay.

    Some read it when the config loads, and some in forward. They untie where saved values differ.
    """
    codes = [
        getattr(inspect.unwrap(vars(cls).get("forward", object)), "__code__", None)
        for cls in type(model).__mro__
    ]
    is_read = any("tie_word_embeddings" in code.co_names for code in codes if code is not None)
    return is_read or hasattr(model.config, "scale_decoder_outputs")


def _untie_config(model: "PreTrainedModel", split: set[str], has_flag: bool) -> None:
    """Make a reload agree. With the flag off every tie is gone, so each needs its own copy."""
    ties = {**model.get_expanded_tied_weights_keys(), **model.all_tied_weights_keys}
    if not split & ties.keys():
        return
    for config in (model.config, model.config.get_text_config()) if has_flag else ():
        config.tie_word_embeddings = False
    for target, source in list(ties.items()):
        value = model.get_parameter(target)
        if has_flag or value is not model.get_parameter(source):
            assign(model, target, nn.Parameter(value.clone(), value.requires_grad))
            del ties[target]
    model.all_tied_weights_keys = ties
    # DEIMv2 computes this one, and it is then not read, because the flag is off.
    if not isinstance(getattr(type(model), "_tied_weights_keys", None), property):
        model._tied_weights_keys = dict(ties)
