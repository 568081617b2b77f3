"""The errors and the warning that lora_fx raises, and helpers for wording them."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class LoraError(ValueError):
    """Bad input. The message says what was expected, what came, and the way out."""


class OptionError(LoraError):
    """An argument has the wrong type or value."""


class TargetError(LoraError):
    """A target matches no layer, or one that cannot be adapted."""


class MismatchError(LoraError):
    """An adapter does not fit the model, the bank or the other adapters."""


class RowError(LoraError):
    """The rows of a batch cannot be matched with their adapters."""


class FileError(LoraError):
    """An adapter file cannot be read or written exactly."""


class UnsupportedError(LoraError):
    """The request has no exact answer, or needs a package that is not installed."""


class LoraWarning(UserWarning):
    """The call worked, but probably not as intended."""


def listing(title: str, problems: Sequence[str], way_out: str = "") -> str:
    """One message that gives every problem."""
    lines = [f"{title}:", *(f"  - {problem}" for problem in problems)]
    return "\n".join([*lines, way_out] if way_out else lines)


def suggest(name: str, known: Iterable[str]) -> str:
    """A parenthesis with the known names nearest to `name`, or nothing."""
    names = list(dict.fromkeys(known))
    nested = [n for n in names if n and (n.endswith(f".{name}") or name.endswith(f".{n}"))]
    near = nested[:3] or difflib.get_close_matches(name[-200:], names, n=3)
    return f" (did you mean {' or '.join(map(repr, near))}?)" if near else ""


def require(package: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or name the extra that installs it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UnsupportedError(
            f"{purpose} needs {package}, which the '{extra}' extra installs: "
            f'run pip install ".[{extra}]" in a checkout of lora_fx ({error})'
        ) from error
