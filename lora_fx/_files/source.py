"""Finding an adapter: in a folder, in one file, or on the hub."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from .._errors import FileError, require
from .atomic import CONFIG, WEIGHTS, current_config
from .config import type_problem
from .reading import parse_object, read_config, read_tensors

FORMAT = 1  # of the "lora_fx" entry in the weights' header
_WEIGHTS = (
    WEIGHTS,
    "adapter_model.bin",
    "adapter_model.pt",
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
)


@dataclass
class Source:
    """An adapter as it was stored, before it meets a model."""

    label: str
    tensors: dict[str, Tensor]
    config: dict[str, Any] | None
    metadata: Mapping[str, str] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)  # by layer, where no config decides

    @property
    def own(self) -> dict[str, Any]:
        """What `lx.save` recorded beyond PEFT's format."""
        if "lora_fx" not in self.metadata:
            return {}
        own = parse_object(self.metadata["lora_fx"], f"the header of {self.label}")
        if own.get("format") != FORMAT:
            raise FileError(
                f"{self.label} is in lora_fx format {own.get('format')!r}, and this release reads "
                f"format {FORMAT}: upgrade lora_fx"
            )
        return own


def open_source(
    name: str | os.PathLike[str], revision: str | None, subfolder: str | None
) -> Source:
    path = Path(name).expanduser()
    if not os.path.exists(path):
        path = _download(name, revision, subfolder)
    if subfolder:
        path /= subfolder
    weights = (
        path
        if path.is_file() and path.name != CONFIG
        else _weights_in(path.parent if path.is_file() else path)
    )
    tensors, metadata = read_tensors(weights)
    config_path, config = current_config(weights.parent), None
    # A single-file LoRA may lie beside some other adapter's config.
    is_peft = weights.stem == "adapter_model" or any("base_model.model." in key for key in tensors)
    if is_peft and config_path.exists():
        config = read_config(config_path)
        if problem := type_problem(config):
            raise FileError(f"{config_path} {problem}")
    return Source(str(weights), tensors, config, metadata)


def _weights_in(folder: Path) -> Path:
    if not folder.is_dir():
        raise FileError(f"there is no folder {folder}")
    for name in _WEIGHTS:
        if (folder / name).exists():
            return folder / name
    if (folder / CONFIG).exists() and (problem := type_problem(read_config(folder / CONFIG))):
        raise FileError(f"{folder / CONFIG} {problem}")
    nested = sorted(p.parent.name for p in folder.glob(f"*/{CONFIG}"))
    loose = sorted(p.name for p in folder.glob("*.safetensors"))
    hint = (
        f"; pass subfolder= one of {nested}"
        if nested
        else f"; name one of {loose}"
        if loose
        else ""
    )
    raise FileError(f"{folder} holds no {WEIGHTS} or other adapter weights{hint}")


def _download(name: object, revision: str | None, subfolder: str | None) -> Path:
    is_file_name = str(name).endswith((".safetensors", ".bin", ".pt"))
    if not isinstance(name, str) or is_file_name or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise FileError(f"there is no file or folder {name}, and it is not a hub name (owner/name)")
    hub = require(
        "huggingface_hub", "hub", f"{name!r} is not a folder, and loading it from the hub"
    )

    def fetch(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(name, file, revision=revision, subfolder=subfolder))
        except hub.errors.EntryNotFoundError:
            return None
        except Exception as error:  # the hub's errors have no common base
            raise FileError(
                f"{name!r} is not a folder, and the hub did not give it: {error}"
            ) from error

    weights = next(filter(None, map(fetch, _WEIGHTS)), None)
    if weights is None:
        raise FileError(
            f"{name!r} is not a folder, and the hub is out of reach or has no {WEIGHTS} for it"
        )
    fetch(CONFIG)
    return weights.parents[len(Path(subfolder or "").parts)]
