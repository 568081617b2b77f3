"""The errors and the warning that lora_fx raises, and helpers for wording them."""

import difflib
import heapq
import importlib
import itertools
import re
from collections.abc import Iterable, Sequence
from types import ModuleType

MAX_LISTED = 10  # problems in one message, so that it fits a screen
_MAX_LINE = 500
_MAX_COMPARED = 20  # names that go to difflib, which takes a millisecond for a long one
_PARTICULARS = re.compile(r"'[^']*'|\(.*?\)|\d+")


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


def printable(text: str) -> str:
    """The text with escape codes and line breaks spelt out, so that a terminal only shows them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def few(values: Sequence[object]) -> str:
    """The first few values for a message, and a count of the rest."""
    shown = ", ".join(f"{value!r:.100}" for value in values[:5])
    return shown if len(values) <= 5 else f"{shown} and {len(values) - 5:,} more"


def listing(title: str, problems: Sequence[str], way_out: str = "") -> str:
    """One message for many problems. If they are too many, some of each kind and a count."""
    kinds: dict[str, list[int]] = {}
    for index, problem in enumerate(problems):
        kind = " ".join(_PARTICULARS.sub("", problem[:_MAX_LINE]).split())
        kinds.setdefault(kind, []).append(index)
    in_turn = (i for row in itertools.zip_longest(*kinds.values()) for i in row if i is not None)
    shown = [problems[index] for index in sorted(itertools.islice(in_turn, MAX_LISTED))]
    lines = [f"{title}:", *(f"  - {printable(_shortened(problem))}" for problem in shown)]
    if len(problems) > len(shown):
        lines.append(f"  and {len(problems) - len(shown):,} more")
    return "\n".join([*lines, way_out] if way_out else lines)


def _shortened(line: str) -> str:
    half = _MAX_LINE // 2
    return line if len(line) <= _MAX_LINE else f"{line[:half]} ... {line[-half:]}"


def suggest(name: str, known: Iterable[str]) -> str:
    """A parenthesis with the known names nearest to `name`, or nothing."""
    names, end = list(dict.fromkeys(known)), name[-200:]
    near = [n for n in names if n and (n.endswith(f".{name}") or name.endswith(f".{n}"))][:3]
    if not near:
        pieces = {end[i : i + 3] for i in range(len(end))}
        likely = heapq.nlargest(
            _MAX_COMPARED, names, lambda n: sum(p in n for p in pieces) / (len(n) + len(end) + 1)
        )
        near = difflib.get_close_matches(end, likely, n=3)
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
