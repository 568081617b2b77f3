"""Replacing an adapter's two files so that a crash at any point leaves the old pair readable.

Both new files are written in full first. Then the config is replaced, and last the weights. In
between, the old config is kept under a name that `current_config` finds.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def _scratch(folder: Path, config: bytes, role: str) -> Path:
    return folder / f".lora_fx.{hashlib.sha256(config).hexdigest()[:16]}.{role}"


def current_config(folder: Path) -> Path:
    """The config that goes with the folder's weights."""
    path = folder / CONFIG
    if any(folder.glob(".lora_fx.*.old")) and path.is_file():
        old, weights = [_scratch(folder, path.read_bytes(), role) for role in ("old", "weights")]
        if old.exists() and weights.exists():
            return old
    return path


def _settle(folder: Path) -> None:
    """Undo an unfinished save, and remove what any save left behind."""
    if (config := current_config(folder)).name != CONFIG:
        os.replace(config, folder / CONFIG)
    for leftover in folder.glob(".lora_fx.*"):
        leftover.unlink()


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def replace_pair(folder: Path, config: bytes, write_weights: Callable[[Path], None]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with _one_at_a_time(folder):
        _replace_pair(folder, config, write_weights)


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Lock the folder where the system can: under DDP, every rank may be saving to it."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace_pair(folder: Path, config: bytes, write_weights: Callable[[Path], None]) -> None:
    _settle(folder)
    weights, new, old = [_scratch(folder, config, role) for role in ("weights", "new", "old")]
    try:
        write_weights(weights)
        new.write_bytes(config)
        shutil.copymode(new, weights)  # safetensors makes its files private
        _flush(weights)
        _flush(new)
        if (folder / CONFIG).is_file():
            partial = _scratch(folder, config, "partial")
            shutil.copyfile(folder / CONFIG, partial)
            _flush(partial)
            os.replace(partial, old)
        os.replace(new, folder / CONFIG)
        os.replace(weights, folder / WEIGHTS)
    finally:
        _settle(folder)
