"""Bytes to a config and tensors. Nothing in a file is imported or executed."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._errors import FileError

MAX_CONFIG_BYTES = 2**20
MAX_NESTING = 16
_LFS = b"version https://git-lfs"
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)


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


def read_config(path: Path) -> dict[str, Any]:
    data = _head(path, MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise FileError(f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes for a config")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:  # saved by a Windows editor; only free text can be affected
        text = data.decode("cp1252", errors="replace")
    return parse_object(text, str(path))


def parse_object(text: str, where: str) -> dict[str, Any]:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token[0], 0)
        if depth > MAX_NESTING:
            raise FileError(f"{where} is nested more than the limit of {MAX_NESTING} levels deep")
    try:
        value = json.loads(text, object_pairs_hook=_without_conflicts)
    except ValueError as error:
        raise FileError(
            f"{where} is not valid JSON (truncated, or edited by hand?): {error}"
        ) from error
    if not isinstance(value, dict):
        raise FileError(f"{where} must hold a JSON object, got {type(value).__name__}")
    return value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"{key!r} is given twice, as {result[key]!r} and {value!r}")
        result[key] = value
    return result


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and its header's metadata. The content decides the format, not the name."""
    head = _head(path, 64)
    if head[8:9] != b"{" and head.startswith((b"PK", b"\x80")):
        return _read_pickle(path), {}
    try:
        with safe_open(path, "pt") as file:
            names = list(file.keys())
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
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
        isinstance(k, str) and _is_dense(t) for k, t in state.items()
    ):
        raise FileError(f"{path} must hold a flat dict of names to tensors")
    return state


def _is_dense(value: object) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        return False
    return not value.is_quantized and value.numel() <= value.untyped_storage().nbytes()
