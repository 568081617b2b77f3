"""What transformers' `Trainer` asks of a bound model: to save and restore only the adapter."""

import functools
import os
import sys
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..._bind.bind import bind
from ..._bind.bound_call import OUTER
from ..._bind.saving import warn_of_unsaved
from ..._bind.unbind import unbind
from ..._distributed.gather import gather
from ..._errors import FileError, LoraWarning, MismatchError, listing
from ..._files.atomic import CONFIG, WEIGHTS
from ..._files.encode import PREFIX, Encoded
from ..._files.load import load
from ..._files.save import write
from ..._model.placements import is_spread
from ..._model.tree import bare_key, is_adapters, unwrap
from ..._model.values import settle
from ..._value.adapter import as_adapter
from ..hub import CARD
from ..mixins import Mixin, write_resume_file
from ..peft_runs import as_in_peft_model, from_injected
from .checkpoints import INDEX, PICKLED, WHOLE
from .pipelines import follow_pipelines

# Trainer resumes a model that is not a PeftModel only from a file named `WHOLE`. This tells such a
# file of ours from a model's weights.
_MARK = {"format": "pt", "lora_fx": "resume"}
_OF_REFERENCE = "lora_fx_reference."  # starts the keys there of the reference's adapter
# For a model that a trainer has been made for: the frozen bound model that it is compared with, or
# None if the trainer has kept only that one's scores.
REFERENCES: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Pretrained] | None]" = (
    weakref.WeakKeyDictionary()
)


class _HasAdapter:
    """True from outside, because Trainer refuses to train a quantized model without an adapter.

    During a call it is False, as on the base. Granite Speech's `generate` would otherwise try to
    switch PEFT's layers, which are not there.
    """

    def __get__(self, model: object, _: type | None = None) -> bool:
        return id(getattr(model, "_lora_fx_binding", None)) not in OUTER.switches


class _MeetsTrainer:
    """Stands for an attribute that each `Trainer` looks for as it is made. It is not changed."""

    def __get__(self, model: Any, owner: Any = None) -> Any:
        module = sys.modules.get("transformers.trainer")
        if model is not None and hasattr(module, "load_sharded_checkpoint"):
            _resume_from_peft(module)
        return super(Pretrained, owner if model is None else model).accepts_loss_kwargs  # type: ignore[misc]


@functools.cache
def _resume_from_peft(module: Any) -> None:
    """For a checkpoint of PEFT's, `Trainer` looks for shards and asks the model nothing."""
    load_shards = module.load_sharded_checkpoint

    @functools.wraps(load_shards)
    def load_sharded_checkpoint(model: Any, folder: str, *args: Any, **kwargs: Any) -> Any:
        bound = unwrap(model)
        if not isinstance(bound, Pretrained) or not Path(folder, CONFIG).is_file():
            return load_shards(model, folder, *args, **kwargs)
        base = unbind(bound)[0]
        return bound.load_state_dict(_adapter_tensors(bind(base, load(folder, base)).state_dict()))

    module.load_sharded_checkpoint = load_sharded_checkpoint


class Pretrained(Mixin):
    """Mixed into the class of a bound transformers model."""

    _hf_peft_config_loaded = _HasAdapter()
    accepts_loss_kwargs = _MeetsTrainer()

    @property
    def device(self) -> Any:
        """A pipeline reads this when it is made. Its module may not have been imported before."""
        if not torch.compiler.is_compiling():
            follow_pipelines(self)
        return super().device  # type: ignore[misc]

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Mapping[str, Tensor] | None = None,
        **_: object,
    ) -> None:
        """Write the adapter in PEFT's format, and again under its own names for `Trainer`.

        Each adapter of an `AdapterDict` goes in a subfolder of its name.
        """
        folder = Path(os.path.expanduser(save_directory))
        _require_no_model_in(folder)
        own = _adapter_tensors(self.state_dict() if state_dict is None else state_dict)
        if not is_main_process:
            return
        settle(self)
        held = self._lora_fx_adapter_from({} if state_dict is None else own)
        named = held if isinstance(held, dict) else {"": as_adapter(held)}
        # `Trainer` passes a state dict only if it had to gather one.
        is_sharded = state_dict is not None or is_spread(self)
        for name, adapter in named.items():
            warn_of_unsaved(self, adapter, is_sharded=is_sharded)
            with torch.no_grad():
                write(encoded := Encoded(gather(adapter), adapter.origin), folder / name)
            own |= {} if name else as_in_peft_model(encoded)  # a run of PEFT's reads this file too
        if (frozen := _reference_of(self)) is not None:
            own |= {_OF_REFERENCE + k: t for k, t in _adapter_tensors(frozen.state_dict()).items()}
        write_resume_file(folder / WHOLE, own, beside=WEIGHTS, saved="the adapter", metadata=_MARK)

    def create_or_update_model_card(self, output_dir: str | os.PathLike[str]) -> None:
        """`Trainer` calls this after it has written its own card over one for an adapter."""
        from huggingface_hub import ModelCard

        card = ModelCard.load(path := Path(output_dir, CARD))
        card.data["library_name"] = "peft"
        card.data["tags"] = sorted({*(card.data.get("tags") or ()), "lora"})
        card.save(path)

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> Any:
        """As usual; but a checkpoint of an adapter alone must match the bound one in full.

        `Trainer` resumes with `strict=False`, and would go on from half an adapter. The scales tell
        its checkpoints from a dict of parameters, which `strict=False` loads as far as it goes.
        """
        load_as_usual = super().load_state_dict
        has_scales = any(key.endswith("._extra_state") for key in state_dict)
        if has_scales:
            state_dict = self._lora_fx_take_the_rest(state_dict)
        is_adapter_alone = 0 < len(state_dict) == len(_adapter_tensors(state_dict))
        if not (is_adapter_alone and (strict or has_scales)):
            return load_as_usual(state_dict, strict, assign)
        odd = sorted(_adapter_tensors(self.state_dict()).keys() ^ state_dict.keys())
        if odd:
            title = "the checkpoint and the bound adapter differ in"
            way_out = "" if has_scales else "To load parameters alone, pass strict=False."
            raise MismatchError(listing(title, odd, way_out))
        result = load_as_usual(state_dict, False, assign)
        result.missing_keys.clear()
        return result

    def _lora_fx_take_the_rest(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """A resume file also has the run's reference, and the adapter again under PEFT's names."""
        if not all(is_adapters(key) or key.startswith(f"{PREFIX}.") for key in state):
            return state
        theirs = {
            k.removeprefix(_OF_REFERENCE): state[k] for k in state if k.startswith(_OF_REFERENCE)
        }
        if theirs and (frozen := _reference_of(self)) is not None:
            frozen.load_state_dict(theirs)
        elif self in REFERENCES:
            warnings.warn(
                "this checkpoint does not restore the run's reference, which stays the adapter "
                "that was bound when the trainer was made. To resume, that must be the adapter "
                "that the run began with",
                LoraWarning,
                stacklevel=2,
            )
        return {
            k: t for k, t in state.items() if is_adapters(k) and not k.startswith(_OF_REFERENCE)
        }

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """A library round this model opens its checkpoint with PEFT, and loads that one's state."""
        given = {k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)}
        if prefix and any(".base_layer." in k for k in given) and not any(map(is_adapters, given)):
            for key in given:
                del state_dict[prefix + key]
            state_dict.update({prefix + k: t for k, t in from_injected(self, given).items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _reference_of(policy: nn.Module) -> Pretrained | None:
    """A sharded one is left out, as every rank would have to gather it."""
    frozen = None if (held := REFERENCES.get(policy)) is None else held()
    return None if frozen is None or is_spread(frozen) else frozen


def _adapter_tensors(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {bare_key(key): tensor for key, tensor in state.items() if is_adapters(key)}


def _require_no_model_in(folder: Path) -> None:
    """from_pretrained would take our file in place of a model's, and so find no weights."""
    found = [name for name in (INDEX, *PICKLED) if (folder / name).exists()]
    if (folder / WHOLE).exists() and not _is_resume_file(folder / WHOLE):
        found.append(WHOLE)
    if found:
        raise FileError(
            f"{folder} holds a model's weights ({found[0]}): choose another, or use lx.save"
        )


def _is_resume_file(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return bool(file.metadata() == _MARK)
    except (OSError, SafetensorError):
        return False
