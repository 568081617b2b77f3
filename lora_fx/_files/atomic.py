"""Replacing an adapter's two files so that a reader, or a crash, never meets a mixed pair.

Both new files are written in full first. Then the config is replaced, and last the weights. In
between, the old config is kept under a name that `current_config` finds. Writers take a lock.
Readers take none, since they may have no right to write: they check that nothing moved meanwhile.
"""

import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_LOCK = ".lora_fx.lock"
_SCRATCH = re.compile(r"\.lora_fx\.[0-9a-f]{16}\.(weights|new|old|partial)")

Writer = Callable[[Path], object]  # fills the file at a path


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _scratch(folder: Path, about: bytes, role: str) -> Path:
    return folder / f".lora_fx.{digest(about)}.{role}"


def current_config(folder: Path) -> Path:
    """The config that goes with the folder's weights."""
    path = folder / CONFIG
    if any(folder.glob(".lora_fx.*.old")) and path.is_file():
        old, weights = [_scratch(folder, path.read_bytes(), role) for role in ("old", "weights")]
        if old.exists() and weights.exists():
            return old
    return path


def versions(folder: Path) -> list[tuple[int, int] | None]:
    """A value that differs once a save has replaced either of the folder's two files."""

    def version(path: Path) -> tuple[int, int] | None:
        with suppress(OSError):
            status = path.stat()
            return status.st_ino, status.st_ctime_ns
        return None

    return [version(folder / WEIGHTS), version(folder / CONFIG)]


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Make the folder and be its only writer: under DDP, every rank may be saving to it."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        try:
            _settle(folder)
            yield
        finally:
            _settle(folder)
            # Left behind, the file would be uploaded with the adapter and could keep another user
            # from saving. A waiter sees that its file has gone, and locks a new one. Windows
            # refuses to remove an open file, but there filelock removes it on release.
            with suppress(OSError):
                (folder / _LOCK).unlink()


def _settle(folder: Path) -> None:
    """Undo an unfinished save, and remove what any save left behind."""
    if (config := current_config(folder)).name != CONFIG:
        os.replace(config, folder / CONFIG)
    for leftover in folder.glob(".lora_fx.*"):
        if _SCRATCH.fullmatch(leftover.name):
            leftover.unlink()


def copy_access(original: Path, new: Path) -> None:
    """Let nobody read `new` who cannot read `original`."""
    status = original.stat()
    mode = stat.S_IMODE(status.st_mode)
    if new.stat().st_gid != status.st_gid:
        try:
            os.chown(new, -1, status.st_gid)
        except OSError:  # the group's rights would pass to another group
            mode &= ~stat.S_IRWXG
    with suppress(PermissionError):  # FAT and some network mounts have no modes
        new.chmod(mode)


def _stage(scratch: Path, write: Writer, *like: Path) -> None:
    """Fill a scratch file, as open to others as the first of `like` that exists."""
    original = next((path for path in like if path.is_file()), None)
    scratch.touch(0o666 if original is None else 0o600)
    usual = stat.S_IMODE(scratch.stat().st_mode)  # what the umask allows
    write(scratch)
    with scratch.open("r+b") as file:
        os.fsync(file.fileno())
    if original is not None:
        copy_access(original, scratch)
    elif stat.S_IMODE(scratch.stat().st_mode) != usual:  # safetensors makes its files private
        scratch.chmod(usual)


def replace_file(path: Path, write: Writer, like: Path) -> None:
    """Write one file whole, inside `writing_to`. If new, it is as open to others as `like`."""
    scratch = _scratch(path.parent, os.fsencode(path.name), "partial")
    _stage(scratch, write, path, like)
    os.replace(scratch, path)


def replace_pair(folder: Path, config: bytes, write_weights: Writer) -> None:
    """Replace the config and the weights together, inside `writing_to`."""
    weights, new, old = [_scratch(folder, config, role) for role in ("weights", "new", "old")]
    _stage(weights, write_weights, folder / WEIGHTS, folder / CONFIG)
    _stage(new, lambda path: path.write_bytes(config), folder / CONFIG, folder / WEIGHTS)
    if (folder / CONFIG).is_file():
        copy_config(old)
    os.replace(new, folder / CONFIG)
    os.replace(weights, folder / WEIGHTS)


def copy_config(to: Path) -> None:
    """Copy the config that lies beside `to`, inside `writing_to`."""
    config = to.with_name(CONFIG)
    replace_file(to, lambda path: path.write_bytes(config.read_bytes()), like=config)
