"""Bytes to a config and tensors. Nothing in a file is imported or executed."""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._errors import FileError

MAX_CONFIG_BYTES = 2**25  # 20,000 layers with a rank and an alpha each take about 4 MB
_LFS = b"version https://git-lfs"

Json = dict[str, object]


class Weights(NamedTuple):
    """An open weights file. `read` gives tensors that share no memory with it or each other."""

    names: Sequence[str]
    metadata: Mapping[str, str]
    read: Callable[[], dict[str, Tensor]]


def _head(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    if not data.strip():
        raise FileError(f"{path} is empty: download or save it again")
    if data.startswith(_LFS):
        raise FileError(f"{path} is a Git LFS pointer, not the file itself: run git lfs pull")
    if data.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise FileError(f"{path} is a web page: download the raw file, not the page that shows it")
    return data


def config_bytes(path: Path) -> bytes:
    data = _head(path, MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise FileError(f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes for a config")
    return data


def parse_config(data: bytes, path: Path) -> Json:
    return parse_object(data.decode(json.detect_encoding(data), errors="replace"), str(path))


def parse_object(text: str, where: str) -> Json:
    try:
        value = json.loads(text, object_pairs_hook=_without_conflicts)
    except RecursionError:
        raise FileError(f"{where} is nested too deeply to be an adapter's config") from None
    except ValueError as error:
        raise FileError(
            f"{where} is not valid JSON (truncated, or edited by hand?): {error}"
        ) from error
    if not isinstance(value, dict):
        raise FileError(f"{where} must hold a JSON object, got {type(value).__name__}")
    return value


def _without_conflicts(pairs: list[tuple[str, object]]) -> Json:
    result: Json = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            both = f"{reprlib.repr(result[key])} and {reprlib.repr(value)}"
            raise ValueError(f"{key!r:.60} is given twice, as {both}")
        result[key] = value
    return result


@contextmanager
def open_weights(path: Path) -> Iterator[Weights]:
    """The content decides the format, not the name."""
    head = _head(path, 64)
    if head[8:9] != b"{" and head.startswith((b"PK", b"\x80")):
        state = _read_pickle(path)
        yield Weights(list(state), {}, lambda: state)
        return
    # Mapped tensors would change with the file, and copies of them would double the memory.
    with _damage_reported(path):
        file = safe_open(path, "pt", backend="pread")

    def read() -> dict[str, Tensor]:
        with _damage_reported(path):
            return {name: file.get_tensor(name) for name in names}

    with file:
        names = list(file.keys())
        yield Weights(names, file.metadata() or {}, read)


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, RuntimeError, ValueError) as error:
        raise FileError(
            f"{path} is truncated, damaged or not a weights file ({error}): fetch it again"
        ) from error


def _read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can fail in any way at all
        if "Unsupported global" in str(error):
            raise FileError(
                f"{path} holds Python objects besides tensors, and loading those would run code: "
                "save a plain state dict, or safetensors"
            ) from error
        raise FileError(f"{path} is truncated or damaged: download or save it again") from error
    if not isinstance(state, dict) or not all(
        isinstance(k, str) and is_dense(t) for k, t in state.items()
    ):
        raise FileError(f"{path} must hold a flat dict of names to tensors")
    for name, tensor in state.items():  # a pickle keeps views and shared storage as they were
        state[name] = tensor.detach().clone()
    return state


def is_dense(value: object) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        return False
    return not value.is_quantized and value.numel() <= value.untyped_storage().nbytes()
