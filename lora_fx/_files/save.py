"""`lx.save`: an adapter, or a bound model's, as one ordinary PEFT folder."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import distributed as dist
from torch import nn

from .._bind.saving import adapter_of
from .._distributed.gather import gather, is_distributed
from .._errors import FileError, LoraWarning, OptionError, listing
from .._model.describe import describe
from .._model.fit import require_fit
from .._model.tree import is_spread
from .._value.adapter import Adapter
from .atomic import replace_pair
from .encode import Encoded


def save(
    adapter: Adapter | nn.Module, folder: str | os.PathLike[str], *, model: nn.Module | None = None
) -> None:
    """Write `adapter_config.json` and `adapter_model.safetensors`, replacing both or neither.

    Takes an adapter, or a bound model, wrapped or compiled. If either is sharded, every rank must
    call this. Pass `model` for an adapter built by hand on anything but linear layers.
    """
    shared = False
    if isinstance(adapter, nn.Module):
        adapter, shared = adapter_of(adapter), is_spread(adapter)
    if not isinstance(adapter, Adapter):
        raise OptionError(
            f"expected an lx.Adapter or a model bound to one, got {type(adapter).__name__}; "
            "for a bank, save bank[i]"
        )
    mesh = next((t.device_mesh for t in adapter.tensors if is_distributed(t)), None)  # type: ignore[attr-defined]
    with torch.no_grad():
        adapter = gather(adapter)
    origin = adapter.origin
    if model is not None:
        require_fit(model, adapter)
        origin = describe(model, adapter, origin.full)
    encoded = Encoded(adapter, origin)
    if mesh is None and not shared:
        write(encoded, Path(folder))
    else:
        _write_on_one_rank(encoded, Path(folder), mesh)


def write(encoded: Encoded, folder: Path) -> None:
    broken = [key for key, tensor in encoded.tensors.items() if not tensor.isfinite().all()]
    if broken:
        raise FileError(listing("not saving, as these have non-finite values", broken))
    metadata = {"format": "pt", "lora_fx": json.dumps(encoded.own)}
    config = json.dumps(encoded.config, indent=2).encode() + b"\n"
    try:
        replace_pair(
            folder.expanduser(), config, lambda path: save_file(encoded.tensors, path, metadata)
        )
    except (OSError, SafetensorError) as error:
        raise FileError(
            f"cannot save to {folder}; any adapter there is unchanged: {error}"
        ) from error
    if encoded.obstacles:
        title = "saved for lx.load only; PEFT will refuse this adapter, as it cannot run it"
        warnings.warn(listing(title, encoded.obstacles), LoraWarning, stacklevel=3)


def _write_on_one_rank(encoded: Encoded, folder: Path, mesh: Any) -> None:
    """The first rank writes. All return once it has, and all raise if it failed."""
    groups = [dist.group.WORLD] if mesh is None else mesh.get_all_groups()
    failure: list[str | None] = [None]
    if all(dist.get_rank(group) == 0 for group in groups):
        try:
            write(encoded, folder)
        except FileError as error:
            failure = [str(error)]
    for group in groups:
        dist.broadcast_object_list(failure, group=group, group_src=0)
    if failure[0] is not None:
        raise FileError(failure[0])
