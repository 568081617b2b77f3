"""What transformers' `Trainer` asks of a bound model: to save and restore only the adapter."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..._distributed.gather import gather
from ..._errors import FileError, MismatchError, listing
from ..._files.encode import Encoded
from ..._files.save import write
from ..._model.tree import SLOTS
from ..._torch.modules import WRAPPED
from ..._value.adapter import as_adapter

# Trainer resumes a model that is not a PeftModel only from a file of this name.
_RESUME = "model.safetensors"
_MARK = {"format": "pt", "lora_fx": "resume"}


class Pretrained:
    """Mixed into the class of a bound transformers model."""

    # Trainer refuses to train a quantized model unless this says that it has an adapter.
    _hf_peft_config_loaded = True

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Mapping[str, Tensor] | None = None,
        **_: Any,
    ) -> None:
        """Write the adapter in PEFT's format, and again under its own names for `Trainer`."""
        folder = Path(save_directory)
        _require_no_model_in(folder)
        own = _slots_of(self.state_dict() if state_dict is None else state_dict)
        if not is_main_process:
            return
        adapter = as_adapter(
            self.adapter if state_dict is None else self._lora_fx_adapter_from(own)
        )
        with torch.no_grad():
            write(Encoded(gather(adapter), adapter.origin), folder)
        scratch = folder / f".{_RESUME}.partial"
        save_file({k: t.detach().cpu().clone() for k, t in own.items()}, scratch, _MARK)
        scratch.replace(folder / _RESUME)

    def load_state_dict(
        self: Any, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As usual; but given only an adapter's tensors, it needs all of them and no others."""
        load = super().load_state_dict  # type: ignore[misc]
        if not state_dict or len(_slots_of(state_dict)) < len(state_dict):
            return load(state_dict, strict, assign)
        odd = sorted(_slots_of(self.state_dict()).keys() ^ state_dict.keys())
        if odd:
            raise MismatchError(listing("the checkpoint and the bound adapter differ in", odd))
        result = load(state_dict, False, assign)
        result.missing_keys.clear()
        return result


def _slots_of(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    names = {key: [name for name in key.split(".") if name not in WRAPPED] for key in state}
    return {".".join(names[key]): tensor for key, tensor in state.items() if SLOTS in names[key]}


def _require_no_model_in(folder: Path) -> None:
    if (folder / _RESUME).exists():
        try:
            with safe_open(folder / _RESUME, "pt") as file:
                ours = file.metadata() == _MARK
        except SafetensorError:
            ours = False
        if not ours:
            raise FileError(f"{folder} holds a model's weights: choose another, or use lx.save")
