"""Matching a config's regular expressions, with a time limit.

`re` cannot be interrupted, so any pattern that could backtrack runs in a child process.
"""

import json
import re
import subprocess
import sys
from collections.abc import Sequence

from .._errors import FileError

SECONDS = 3
_PLAIN = re.compile(r"\^?(?:[\w.-]|\\[.-])*+\$?")
_CHILD = """
import json, re, sys
patterns, names = json.load(sys.stdin)
try:
    patterns = [re.compile(p) for p in patterns]
except (re.error, RecursionError, OverflowError) as error:
    sys.exit(str(error))
print([next((i for i, p in enumerate(patterns) if p.fullmatch(n)), -1) for n in names])
"""


def first_matches(
    patterns: Sequence[str], names: Sequence[str], field: str, *, suffix: bool
) -> list[int]:
    """For each name, the index of the first pattern that matches all of it, or -1.

    With `suffix`, a match may also start just after a dot.
    """
    # `lx.save` writes a pattern for each odd layer. Trying all on every name would be quadratic.
    exact: dict[str, int] = {}
    others = []
    for index, pattern in enumerate(patterns):
        path = re.sub(r"\\(.)", r"\1", pattern[1:])
        if pattern == only(path):
            exact.setdefault(path, index)
        else:
            others.append(index)
    found = _matches([patterns[index] for index in others], names, field, suffix)
    none = len(patterns)
    firsts = [
        min(exact.get(name, none), none if index < 0 else others[index])
        for name, index in zip(names, found, strict=True)
    ]
    return [-1 if index == none else index for index in firsts]


def only(path: str) -> str:
    """The pattern that matches this path and no other."""
    return f"^{re.escape(path)}"


def _matches(patterns: list[str], names: Sequence[str], field: str, suffix: bool) -> list[int]:
    whole = [rf"(?:.*\.)?(?:{p})" if suffix else p for p in patterns]
    if all(map(_PLAIN.fullmatch, patterns)) and len(patterns) * len(names) < 10**6:
        compiled = [re.compile(p) for p in whole]
        return [next((i for i, p in enumerate(compiled) if p.fullmatch(n)), -1) for n in names]
    command, given = [sys.executable, "-I", "-S", "-c", _CHILD], json.dumps([whole, list(names)])
    try:
        child = subprocess.run(
            command, input=given, capture_output=True, text=True, timeout=SECONDS
        )
    except subprocess.TimeoutExpired:
        raise FileError(f"{field} took more than {SECONDS} s to match: simplify it") from None
    if child.returncode:
        raise FileError(f"{field} is not a valid regular expression: {child.stderr.strip()[-200:]}")
    indices: list[int] = json.loads(child.stdout)
    return indices
