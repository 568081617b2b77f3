"""`lx.save`: an adapter, or a bound model's, as one ordinary PEFT folder."""

import functools
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import distributed as dist
from torch import nn

from .._bind.saving import adapter_of
from .._distributed.gather import gather, is_distributed
from .._errors import FileError, LoraWarning, OptionError, UnsupportedError, listing
from .._libraries import first
from .._model.describe import describe
from .._model.fit import require_fit
from .._model.pipelines import PIPELINES, as_module
from .._model.placements import is_spread
from .._value.adapter import Adapter
from .._value.entries import Tokens
from .._value.origin import Origin
from .atomic import CONFIG, WEIGHTS, copy_config, digest, replace_file, replace_pair, writing_to
from .config import Config
from .encode import Encoded
from .finding import PICKLES, is_ours, kept_config_name
from .formats import FORMATS, OtherFormat
from .keys import is_finite
from .reading import MAX_CONFIG_BYTES
from .uniform import with_one_rank_and_scale

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


_COPY_MARK = "lora_fx_copy"  # in the header of such a file


def save(
    adapter: object,
    folder: str | os.PathLike[str],
    *,
    model: object = None,
    uniform: bool = False,
) -> None:
    """Write `adapter_config.json` and `adapter_model.safetensors`, replacing both or neither.

    For a diffusion pipeline or its denoiser, it also writes `pytorch_lora_weights.safetensors`.
    Other files in the folder stay as they are. It warns if another reader would get it wrong.

    Args:
        adapter: An adapter, a bound pipeline, or a bound model, which may be wrapped or compiled.
            If it is sharded, every rank must make this call. An `AdapterDict`, or a model that is
            bound to one, gives a subfolder for each name.
        folder: Where to write. It is made if need be.
        model: The adapter's model. Needed only for an adapter that was built by hand, on anything
            but linear layers.
        uniform: Give every layer one rank and one alpha, with the same outputs, for readers that
            pass over `rank_pattern` and `alpha_pattern`, such as llama.cpp.

    Returns:
        Nothing. When it returns, the files are on disk.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).requires_grad_(False)
        >>> lx.save(lx.init(model, rank={"0": 1, "1": 2}), "my-adapter", uniform=True)
        >>> lx.load("my-adapter", model)
        Adapter(2 entries, rank 2, 32 parameters)
    """
    if not isinstance(folder, (str, os.PathLike)):
        raise OptionError(f"expected the path of a folder, got {type(folder).__name__}")
    is_model = not isinstance(adapter, Mapping)
    shared = isinstance(adapter, nn.Module) and is_spread(adapter)
    if isinstance(adapter, nn.Module):
        held: object = adapter_of(adapter)
    else:
        bound = first(each.adapter_to_save(adapter) for each in PIPELINES if each.owns(adapter))
        held = adapter if bound is None else bound
    is_named = isinstance(adapter, nn.Module) and isinstance(held, dict)
    for name, each in cast("dict[str, Adapter]", held).items() if is_named else [("", held)]:
        _save(each, Path(folder, name), model, uniform, shared, is_model)


def _save(
    held: object, folder: Path, model: object, uniform: bool, shared: bool, is_model: bool
) -> None:
    if not isinstance(held, Adapter):
        raise OptionError(
            f"expected an lx.Adapter or a model bound to one, got {type(held).__name__}; "
            "for a bank, save bank[i]"
        )
    mesh = next((t.device_mesh for t in held.tensors if is_distributed(t)), None)
    with torch.no_grad():
        adapter = gather(held)
    origin = adapter.origin
    if model is not None:
        model = as_module(model)
        require_fit(model, adapter)
        origin = describe(model, adapter, origin.full)
    if origin.refusal:
        raise UnsupportedError(origin.refusal)
    if origin.unsaved and not is_model:  # a bound model has warned of its base as it is now
        title = "only the adapter is saved, so a reload on the original base will differ"
        warnings.warn(listing(title, origin.unsaved), LoraWarning, stacklevel=3)
    with torch.no_grad():
        encoded = Encoded(with_one_rank_and_scale(adapter) if uniform else adapter, origin)
    if mesh is None and not shared:
        write(encoded, folder)
    else:
        _write_on_one_rank(encoded, folder, mesh)


def write(encoded: Encoded, folder: Path) -> None:
    """Put an encoded adapter in a folder, from this process alone."""
    config = json.dumps(encoded.config, indent=2).encode() + b"\n"
    if problems := _unloadable(encoded, len(config)):
        raise FileError(listing("not saving what lx.load would refuse", problems))
    metadata = {"format": "pt", "lora_fx": json.dumps(encoded.own | {"config": digest(config)})}
    folder = Path(os.path.expanduser(folder))  # Path.expanduser raises for an unknown user
    others = [other for each in FORMATS if (other := each.encode(encoded)) is not None]
    try:
        with writing_to(folder):
            _keep_config_of_older(folder)
            _write_companions(encoded.origin, folder)
            replace_pair(folder, config, lambda path: save_file(encoded.tensors, path, metadata))
            for other in others:
                _write_other(other, folder)
    except (OSError, SafetensorError) as error:
        raise FileError(
            f"cannot save to {folder}; any adapter there is unchanged: {error}"
        ) from error
    for other in others:
        if other.problems:
            title = f"saved, and lx.load opens it; but {other.reader} cannot load this adapter"
            warnings.warn(listing(title, other.problems), LoraWarning, stacklevel=3)
    refused = [*encoded.obstacles, *(p for each in FORMATS for p in each.problems(encoded))]
    if refused:
        title = "saved, and lx.load opens it; but PEFT will refuse this adapter or run it wrongly"
        warnings.warn(listing(title, refused), LoraWarning, stacklevel=3)
    elif misread := [way for each in FORMATS for way in each.misreadings(encoded)]:
        title = "saved, and PEFT reads it; but other readers would silently differ"
        warnings.warn(listing(title, misread), LoraWarning, stacklevel=3)


def _write_other(other: OtherFormat, folder: Path) -> None:
    path, metadata = folder / other.name, {"format": "pt", _COPY_MARK: "", **other.metadata}
    try:
        if not other.problems:
            fill = functools.partial(save_file, other.tensors, metadata=metadata)
            replace_file(path, fill, like=folder / WEIGHTS)
        elif is_ours(path, _COPY_MARK):  # its reader would go on loading the adapter saved before
            path.unlink()
    except (OSError, SafetensorError) as error:
        raise FileError(f"saved the adapter, but not {path}: {error}") from error


def _unloadable(encoded: Encoded, config_size: int) -> list[str]:
    problems = [
        f"{k!r} has non-finite values" for k, t in encoded.tensors.items() if not is_finite(t)
    ]
    problems += [
        f"{key!r} has a token id twice"
        for key, entry in encoded.entries.items()
        if isinstance(entry, Tokens) and len(entry.ids.unique()) < len(entry.ids)
    ]
    if not encoded.tensors:
        problems.append("the adapter is all padding")
    if config_size > MAX_CONFIG_BYTES:
        problems.append(f"its config is over the limit of {MAX_CONFIG_BYTES:,} bytes")
    return problems + Config(encoded.config).problems


def _keep_config_of_older(folder: Path) -> None:
    """Older weights stay in the folder, and without their config their alpha would be lost."""
    names = [*PICKLES, *(name for each in FORMATS for name in each.configured_names)]
    older = [folder / name for name in names if (folder / name).is_file()]
    if older and (folder / CONFIG).is_file() and not is_ours(folder / WEIGHTS):
        for path in older:
            copy_config(folder / kept_config_name(path))


def _write_companions(origin: Origin, folder: Path) -> None:
    for each in FORMATS:
        for name, text in each.companions(origin).items():
            if not os.path.lexists(folder / name):
                write_text = functools.partial(Path.write_text, data=text, encoding="utf-8")
                replace_file(folder / name, write_text, like=folder / CONFIG)


def _write_on_one_rank(encoded: Encoded, folder: Path, mesh: "DeviceMesh | None") -> None:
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
