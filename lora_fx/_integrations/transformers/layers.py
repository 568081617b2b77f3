"""The kinds of layer that transformers adds, and which of a model's layers are its ends."""

from typing import TYPE_CHECKING, cast

from torch import nn

from ..._layers.dense import HAS_TRANSPOSED_EXPERTS
from ..._layers.rules import LIBRARY_RULE, Module, Rule, Transposed
from ..._model.init import INPUT_EMBEDDING
from ..._model.targets import HEADS
from ..._model.tree import is_a

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Conv1DRule(Transposed):
    """`Conv1D` is a linear layer, whatever its name says."""

    def shape(self, module: Module) -> tuple[int, int]:
        return module.nf, module.nx


_RULES = {"Conv1D": Conv1DRule(), "FalconLinear": Rule()}
_TASK_HEADS = ("score", "classifier", "qa_outputs")


@LIBRARY_RULE.register
def _rule(cls: type) -> Rule | None:
    return _RULES.get(cls.__name__) if cls.__module__.startswith("transformers.") else None


@HAS_TRANSPOSED_EXPERTS.register
def _has_transposed_experts(module: nn.Module) -> bool | None:
    """gpt-oss, among others, marks its experts so."""
    return True if getattr(module, "is_transposed", False) else None


@HEADS.register
def _heads(module: nn.Module) -> list[nn.Module | None] | None:
    if not is_a(module, "transformers", "PreTrainedModel"):
        return None
    output = cast("PreTrainedModel", module).get_output_embeddings()  # type: ignore[no-untyped-call]
    return [output, *(module._modules.get(name) for name in _TASK_HEADS)]


@INPUT_EMBEDDING.register
def _input_embedding(model: nn.Module) -> nn.Module | None:
    """Other libraries' models copy this method's name, so any model that has it is asked."""
    find = getattr(model, "get_input_embeddings", None)
    return None if find is None else cast(nn.Module, find())
