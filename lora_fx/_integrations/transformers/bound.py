"""What transformers' `Trainer` asks of a bound model: to save and restore only the adapter."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..._bind.bound_call import OUTER
from ..._bind.saving import warn_of_unsaved
from ..._distributed.gather import gather
from ..._errors import FileError, MismatchError, listing
from ..._files.atomic import WEIGHTS
from ..._files.encode import Encoded
from ..._files.save import write
from ..._model.placements import is_spread
from ..._model.tree import bare_key, is_adapters
from ..._model.values import settle
from ..._value.adapter import as_adapter
from ..hub import CARD
from ..mixins import Mixin, write_resume_file
from .checkpoints import INDEX, PICKLED, WHOLE
from .pipelines import follow_pipelines

# Trainer resumes a model that is not a PeftModel only from a file named `WHOLE`. This tells such a
# file of ours from a model's weights.
_MARK = {"format": "pt", "lora_fx": "resume"}


class _HasAdapter:
    """True from outside, because Trainer refuses to train a quantized model without an adapter.

    During a call it is False, as on the base. Granite Speech's `generate` would otherwise try to
    switch PEFT's layers, which are not there.
    """

    def __get__(self, model: object, _: type | None = None) -> bool:
        return id(getattr(model, "_lora_fx_binding", None)) not in OUTER.switches


class Pretrained(Mixin):
    """Mixed into the class of a bound transformers model."""

    _hf_peft_config_loaded = _HasAdapter()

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
                write(Encoded(gather(adapter), adapter.origin), folder / name)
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
        load = super().load_state_dict
        has_scales = any(key.endswith("._extra_state") for key in state_dict)
        is_adapter_alone = 0 < len(state_dict) == len(_adapter_tensors(state_dict))
        if not (is_adapter_alone and (strict or has_scales)):
            return load(state_dict, strict, assign)
        odd = sorted(_adapter_tensors(self.state_dict()).keys() ^ state_dict.keys())
        if odd:
            title = "the checkpoint and the bound adapter differ in"
            way_out = "" if has_scales else "To load parameters alone, pass strict=False."
            raise MismatchError(listing(title, odd, way_out))
        result = load(state_dict, False, assign)
        result.missing_keys.clear()
        return result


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
