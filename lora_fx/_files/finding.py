"""Finding an adapter's weights, and the config that belongs to them: on disk or on the hub."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath

from torch import Tensor

from .._errors import FileError, OptionError, few
from .._libraries import first
from .atomic import CONFIG, WEIGHTS, current_config, digest, versions
from .config import type_problem
from .formats import FORMATS, Found
from .reading import Json, Weights, config_bytes, is_dense, open_weights, parse_config
from .source import Source, own_header

PICKLES = ("adapter_model.bin", "adapter_model.pt")


def from_state_dict(state: Mapping[str, Tensor]) -> Source:
    odd = [key for key, value in state.items() if not (isinstance(key, str) and is_dense(value))]
    if odd:
        raise OptionError(f"a state dict must map names to dense tensors, unlike {few(odd)}")
    tensors = {key: tensor.detach().clone() for key, tensor in state.items()}
    return Source("the state dict", tensors, None, why_no_config="a state dict has no config")


def open_source(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    filename: str | None = None,
    token: str | bool | None = None,
) -> Source:
    """Read the adapter in a folder, a file or a repository."""
    others = [other for each in FORMATS for other in each.weights_names]
    others += [other for each in FORMATS for other in each.configured_names]
    names = [filename] if filename else [WEIGHTS, *PICKLES, *others]
    path = Path(os.path.expanduser(name))  # Path.expanduser raises for an unknown user
    try:
        if os.path.exists(path):
            return _read(_on_disk(path / (subfolder or ""), filename, names))
        files = [str(PurePosixPath(subfolder or "", file)) for file in names]
        for each in FORMATS if isinstance(name, str) else ():
            if (found := each.download(str(name), files, revision, token)) is not None:
                return _read(found)
    except OSError as error:
        raise FileError(f"cannot read {error.filename or name}: {error.strerror}") from error
    raise FileError(f"there is no file or folder {name}, and it is not a hub name (owner/name)")


def _on_disk(path: Path, filename: str | None, names: Sequence[str]) -> Found:
    if path.is_file() and filename:
        raise OptionError(f"filename= names a file in a folder or a repository; {path} is a file")
    if not path.is_file() or path.name == CONFIG:
        path = _weights_in(path.parent if path.is_file() else path, names)

    def beside(name: str) -> Path | None:
        other = current_config(path.parent) if name == CONFIG else path.with_name(name)
        return other if other.exists() else None

    return Found(path, beside)


def _weights_in(folder: Path, names: Sequence[str]) -> Path:
    if not folder.is_dir():
        raise FileError(f"there is no folder {folder}")
    for name in names:
        if os.path.exists(folder / name):
            return folder / name
    if (folder / CONFIG).exists():
        _lora_config(folder / CONFIG, config_bytes(folder / CONFIG))
    hint = ""
    if nested := sorted(path.parent.name for path in folder.glob(f"*/{CONFIG}")):
        hint = f"; pass subfolder= one of {few(nested)}"
    elif loose := sorted(path.name for path in folder.glob("*.safetensors")):
        hint = f"; pass filename= one of {few(loose)}"
    wanted = names[0] if len(names) == 1 else f"{WEIGHTS} or other adapter weights"
    raise FileError(f"{folder} holds no {wanted}{hint}")


def _lora_config(path: Path, data: bytes) -> Json:
    config = parse_config(data, path)
    config = first(each.peft_config(config, str(path)) for each in FORMATS) or config
    if problem := type_problem(config):
        raise FileError(f"{path} {problem}")
    return config


def _read(found: Found) -> Source:
    """Start again whenever a save replaced a file between opening the weights and the config.

    The tensors are read afterwards, from the open file, so a slow load is not overtaken for ever.
    """
    folder = found.weights.parent
    while True:
        before = versions(folder)
        with ExitStack() as stack:
            try:
                weights = stack.enter_context(open_weights(found.weights))
                source = _with_config(found, weights)
            except (FileError, OSError):
                if versions(folder) == before:
                    raise
            if versions(folder) == before:
                source.tensors = weights.read()
                return source


def _with_config(found: Found, weights: Weights) -> Source:
    """The source, all but its tensors."""
    path = found.weights
    source = Source(str(path), {}, None, weights.metadata)
    # A single-file LoRA may lie beside some other adapter's config.
    is_peft = path.stem == "adapter_model" or any("base_model.model." in k for k in weights.names)
    has_config = is_peft or any(each.has_config(weights.names) for each in FORMATS)
    config = found.beside(CONFIG) if has_config else None
    if config is None:
        return source
    data = config_bytes(config)
    saved_with = own_header(weights.metadata, source.label).get("config")
    if path.name != WEIGHTS and saved_with != digest(data) and is_ours(found.beside(WEIGHTS)):
        config = found.beside(kept_config_name(path))
        if config is None:
            source.why_no_config = f"the {CONFIG} beside it was saved with {WEIGHTS}"
            return source
        data = config_bytes(config)
    source.config = _lora_config(config, data)
    return source


def is_ours(path: Path | None, mark: str = "lora_fx") -> bool:
    """Whether `lx.save` wrote these weights."""
    if path is not None:
        with suppress(FileError), open_weights(path) as weights:
            return mark in weights.metadata
    return False


def kept_config_name(weights: Path) -> str:
    """Where a save keeps the config of older weights, when it puts its own in that one's place.

    The name follows from the weights' content, so other weights of that name do not inherit it.
    """
    with weights.open("rb") as file:
        return f"{weights.name}.{hashlib.file_digest(file, 'sha256').hexdigest()[:8]}.json"
