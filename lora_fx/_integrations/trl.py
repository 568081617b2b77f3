"""TRL's trainers treat a model that is not PEFT's as fully fine-tuned. A bound model is neither.

They load the untuned base as the reference, and send vLLM the base's weights. TRL has no hook for
either, so the two methods of the model that it calls at those points look at who is calling. The
load itself asks the model nothing, so its two functions are wrapped, for bound models alone.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, cast

import torch

from .._bind.reference import reference
from .._bind.weights import merged_parameters
from .._errors import UnsupportedError
from .._libraries import refuse_release, require_api, require_names
from .._model.libraries import ModelLibrary
from .._model.tree import is_a
from .mixins import Mixin
from .transformers.bound import REFERENCES, Pretrained
from .transformers.origin import is_pretrained_class

# The trainers that load a reference by the model's name when they are given none.
_LOADING_A_REFERENCE = ("DPO", "KTO", "GRPO", "RLOO")
_LOADERS = "get_config_model_id", "create_model_from_path"
_TRAINING, _VLLM = "training a bound model", "sending a bound model to vLLM"
_SYNC = "generation.vllm_generation.VLLMGeneration"
# The functions, and the modules, in which TRL lists a model's parameters for other ends than vLLM.
_NOT_SYNCS = {"__init__", "callbacks", "teacher_sync", "utils"}


class InTrl(Mixin):
    """Mixed into the class of a bound transformers model."""

    _lora_fx_feeds_vllm = False

    @property
    def dtype(self) -> Any:
        """A trainer reads this just before it loads a reference."""
        if not torch.compiler.is_compiling() and not self._lora_fx_in_view:
            for name in _LOADING_A_REFERENCE:
                module = sys.modules.get(f"trl.trainer.{name.lower()}_trainer")
                # Without these, a second base is loaded, and then replaced.
                if all(hasattr(module, function) for function in _LOADERS):
                    _BY_CONFIG[id(self.config)] = self
                    _spare_the_load(module)
        return super().dtype  # type: ignore[misc]

    def add_model_tags(self, tags: list[str] | str) -> None:
        """A trainer calls this once it has its reference, and before it prepares or uses that."""
        if (caller := _caller_in_trl()) is not None:
            trainer: Any = caller.f_locals.get("self")
            if caller.f_code.co_name != "__init__":
                refuse_release("trl", _TRAINING, "it calls add_model_tags outside a constructor")
            self._lora_fx_feeds_vllm = _uses_vllm(trainer)
            _require_usable_options(trainer)
            if _has_loaded_a_reference(trainer, caller):
                # The copy has what TRL has done to the model so far, such as its fused head.
                trainer.ref_model = reference(self)
            REFERENCES.pop(self, None)
            if isinstance(frozen := getattr(trainer, "ref_model", None), Pretrained):
                REFERENCES[self] = weakref.ref(frozen)  # so that checkpoints have it
            elif frozen is None and getattr(trainer.args, "precompute_ref_log_probs", False):
                REFERENCES[self] = None
        cast(Any, super()).add_model_tags(tags)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """As usual, except that TRL's weight syncs to vLLM get the merged weights."""
        if not torch.compiler.is_compiling() and (caller := _caller_in_trl()) is not None:
            name = f"{caller.f_globals['__name__']}.{caller.f_code.co_name}"
            if "vllm" in name:
                return merged_parameters(self)
            if self._lora_fx_feeds_vllm and _NOT_SYNCS.isdisjoint(name.split(".")):
                refuse_release("trl", _VLLM, f"{name} reads the weights, and may send them to vLLM")
        return super().named_parameters(prefix, recurse, remove_duplicate)


_BY_CONFIG = weakref.WeakValueDictionary[int, InTrl]()


class _Name(str):
    """The name of a bound model's base."""

    model: InTrl


@functools.cache
def _spare_the_load(module: Any) -> None:
    name_of, create = module.get_config_model_id, module.create_model_from_path

    def get_config_model_id(config: object) -> str:
        model = _BY_CONFIG.get(id(config))
        if model is None or model.config is not config:
            return cast(str, name_of(config))
        name = _Name(name_of(config))
        name.model = model
        return name

    def create_model_from_path(name: str, *args: Any, **kwargs: Any) -> Any:
        return reference(name.model) if isinstance(name, _Name) else create(name, *args, **kwargs)

    module.get_config_model_id = get_config_model_id
    module.create_model_from_path = create_model_from_path


def _caller_in_trl() -> FrameType | None:
    """The frame that called the method that calls this, if it is TRL's."""
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    is_theirs = frame is not None and str(frame.f_globals.get("__name__")).startswith("trl.")
    return frame if is_theirs else None


def _has_loaded_a_reference(trainer: Any, caller: FrameType) -> bool:
    for name in [f"{stage}Trainer" for stage in _LOADING_A_REFERENCE]:
        if is_a(trainer, "trl", name):
            require_names("trl", _TRAINING, trainer, "ref_model")
            if caller.f_code.co_qualname != f"{name}.__init__":  # which has the caller's ref_model
                refuse_release("trl", _TRAINING, f"{name} does not call add_model_tags itself")
            return caller.f_locals.get("ref_model") is None and trainer.ref_model is not None
    return False


def _uses_vllm(trainer: Any) -> bool:
    """The asynchronous trainers have options for vLLM, but none to turn it off."""
    options = vars(trainer.args)
    return bool(options.get("use_vllm", any("vllm" in name for name in options)))


def _require_usable_options(trainer: Any) -> None:
    if _uses_vllm(trainer):
        require_api(
            "trl", _VLLM, {f"{_SYNC}.sync_weights": None, f"{_SYNC}._iter_named_params": None}
        )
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
        return [InTrl] if is_pretrained_class(cls) else []
