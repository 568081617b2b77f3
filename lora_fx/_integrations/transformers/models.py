"""What lora_fx knows of a transformers model, other than how it is called."""

import inspect
from typing import TYPE_CHECKING

from torch import nn

from ..._libraries import require_names
from ..._model.libraries import Fresh, ModelLibrary
from ..._model.tree import Modules, assign, is_a
from ..._value.origin import Origin
from .bound import Pretrained
from .experts import folded_experts
from .fresh import made_up_tensors
from .methods import InnerMethods, RootMethods
from .origin import as_pretrained, identity_of, is_pretrained_class
from .pipelines import follow_pipelines
from .rows import known_rows, known_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TASK_HEADS = ("score", "classifier", "qa_outputs")
_MANAGER = "ContinuousBatchingManager"


class Transformers(ModelLibrary):
    def identity(self, model: nn.Module) -> Origin | None:
        return identity_of(model)

    def heads(self, module: nn.Module) -> list[nn.Module | None]:
        if (model := as_pretrained(module)) is None:
            return []
        return [model.get_output_embeddings(), *map(module._modules.get, _TASK_HEADS)]

    def input_embedding(self, model: nn.Module) -> nn.Module | None:
        """Other libraries' models copy this method's name, so any model that has it is asked."""
        try:
            embedding: nn.Module | None = getattr(model, "get_input_embeddings", lambda: None)()
        except NotImplementedError:  # it takes pixels or sound, or has several towers
            return None
        return embedding

    def output_head(self, model: nn.Module) -> nn.Module | None:
        head: nn.Module | None = getattr(model, "get_output_embeddings", lambda: None)()
        return head

    def fresh_tensors(self, model: nn.Module) -> Fresh | None:
        return made_up_tensors(model)

    def row_arrangements(self, modules: Modules) -> dict[str, str]:
        known = known_rows(modules)
        return known | folded_experts(modules, known)

    def token_sources(self, modules: Modules) -> dict[str, str]:
        return known_tokens(modules)

    def root_mixins(self, cls: type) -> list[type]:
        return [RootMethods, Pretrained] if is_pretrained_class(cls) else []

    def inner_mixins(self, cls: type) -> list[type]:
        return [InnerMethods] if is_pretrained_class(cls) else []

    def caches(self, cls: type) -> tuple[str, ...]:
        """The compiled decode step, and the manager whose cache has the base's keys."""
        names = ("_compiled_call", "_last_compile_config", "_cached_continuous_batching_manager")
        return names if is_pretrained_class(cls) else ()

    def is_settings(self, name: str, value: object) -> bool:
        """`Trainer` and `generate` edit these."""
        return name in ("config", "generation_config") and hasattr(value, "to_json_string")

    def after_copy(self, model: nn.Module) -> None:
        for state in [vars(m) for m in model.modules() if as_pretrained(m) is not None]:
            for name, value in state.items():  # in case `caches` has the manager's name wrong
                if name.startswith("_") and is_a(value, "transformers", _MANAGER):
                    state[name] = None

    def after_bind(self, model: nn.Module) -> None:
        follow_pipelines(model)  # it may be put in a pipeline that is there already

    def after_untying(self, modules: Modules, split: set[str]) -> None:
        models = {p: own for p, m in modules.items() if (own := as_pretrained(m)) is not None}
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
    names = "get_expanded_tied_weights_keys all_tied_weights_keys _tied_weights_keys"
    require_names("transformers", "a merge that unties weights", model, names)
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
