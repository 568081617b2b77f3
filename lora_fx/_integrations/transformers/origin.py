"""What an adapter's files record of a transformers model: its name, class, task and heads."""

import sys
from typing import TYPE_CHECKING, cast

from torch import nn

from ..._libraries import OLDEST, is_older, refuse_release
from ..._model.tree import is_subclass
from ..._value.origin import Origin

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_HEADS = ("pre_classifier", "classifier", "score", "qa_outputs")
_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}


def require_supported_release() -> None:
    if is_older("transformers", oldest := OLDEST["transformers"]):
        refuse_release("transformers", "lora_fx", f"it needs transformers {oldest} or later")


def is_pretrained_class(cls: type) -> bool:
    return is_subclass(cls, "transformers", "PreTrainedModel")


def as_pretrained(module: nn.Module) -> "PreTrainedModel | None":
    """Whatever reads a model asks this first, so a release that is too old is refused here."""
    if not is_pretrained_class(type(module)):
        return None
    require_supported_release()
    return cast("PreTrainedModel", module)


def identity_of(root: nn.Module) -> Origin | None:
    if (model := as_pretrained(root)) is None:
        return None
    # FSDP2 and lx.bind give a model a new class, which a reader could not import.
    cls = next(
        cls
        for cls in type(model).__mro__
        if issubclass(cls, nn.Module)
        and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
        and hasattr(cls, "from_pretrained")
    )
    return Origin(
        base=str(model.name_or_path or "") or None,
        task=_task(model),
        heads=tuple(name for name in _HEADS if name in model._modules),
        base_class=(cls.__module__, cls.__name__),
        family=model.config.model_type,
    )


def _task(model: "PreTrainedModel") -> str | None:
    name = type(model).__name__
    if name.endswith("ForConditionalGeneration") and model.main_input_name == "input_ids":
        return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else None
    return next((task for ending, task in _TASKS.items() if name.endswith(ending)), None)
