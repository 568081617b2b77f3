"""TRL's trainers treat a model that is not PEFT's as fully fine-tuned. A bound model is neither.

They load the untuned base as the reference, and send vLLM the base's weights. TRL has no hook for
either, so the two methods of the model that it calls at those points look at who is calling.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from .._bind.bound import Bound
from .._bind.reference import reference
from .._bind.weights import merged_parameters
from .._errors import UnsupportedError
from .._model.libraries import ModelLibrary
from .._model.tree import is_subclass

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer

    _Base = PreTrainedModel
else:  # the class of the model comes after this one among the bases
    _Base = object

# The trainers that load a reference by the model's name when they are given none.
_LOADING_A_REFERENCE = {f"trl.trainer.{name}_trainer" for name in ("dpo", "kto", "grpo", "rloo")}


class InTrl(_Base):  # type: ignore[no-untyped-call]
    """Mixed into the class of a bound transformers model."""

    def add_model_tags(self, tags: list[str] | str) -> None:
        """A trainer calls this once it has its reference, and before it prepares or uses that."""
        caller = _caller_in_trl()
        if caller is not None and caller.f_code.co_name == "__init__":
            trainer = caller.f_locals["self"]
            _require_usable_options(trainer)
            loads = caller.f_globals["__name__"] in _LOADING_A_REFERENCE
            if loads and caller.f_locals.get("ref_model") is None and trainer.ref_model is not None:
                # The copy has what TRL has done to the model so far, such as its fused head.
                trainer.ref_model = reference(self)
        super().add_model_tags(tags)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """As usual, except that TRL's weight syncs to vLLM get the merged weights."""
        caller = None if torch.compiler.is_compiling() else _caller_in_trl()
        if caller is not None and "vllm" in caller.f_globals["__name__"] + caller.f_code.co_name:
            return cast(Iterator[tuple[str, nn.Parameter]], merged_parameters(cast(Bound, self)))
        return super().named_parameters(prefix, recurse, remove_duplicate)


def _caller_in_trl() -> FrameType | None:
    """The frame that called the method that calls this, if it is TRL's."""
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    is_theirs = frame is not None and str(frame.f_globals.get("__name__")).startswith("trl.")
    return frame if is_theirs else None


def _require_usable_options(trainer: "Trainer") -> None:
    if getattr(trainer.args, "sync_ref_model", False):
        raise UnsupportedError(
            "sync_ref_model=True would blend every weight of the reference in place, and so ruin "
            "the base that it shares with the bound model: leave it off, as with PEFT"
        )
    if getattr(trainer.args, "use_vllm", False) and trainer.is_fsdp_enabled:
        raise UnsupportedError(
            "under FSDP, TRL would send vLLM the base's weights without the adapter: train with "
            "DDP, or pass use_vllm=False"
        )


class Trl(ModelLibrary):
    def root_mixins(self, cls: type) -> list[type]:
        return [InTrl] if is_subclass(cls, "transformers", "PreTrainedModel") else []
