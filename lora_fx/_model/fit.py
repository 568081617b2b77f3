"""Whether an adapter's entries fit a model, and in what way they do not."""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from .._errors import MismatchError, listing, suggest
from .._layers.dense import stored_transposed
from .._layers.quantized import packed_parameters
from .._layers.rules import Rule, rule_of
from .._value.entries import Entry, Factors, Replacement, Tokens, untied
from .bypass import foreign_wrapper
from .tree import Modules, owner, walk

TITLE = "the adapter does not fit this model"
WAY_OUT = "Use the model that it was made for."
_RENAME = "If only the names differ, load it with rename={'old.name': 'new.name'}."
_MAX_SUGGESTED = 3  # each suggestion reads every name of the model


class Missing:
    """The paths that an adapter names and a model lacks."""

    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self.paths: list[str] = []

    def note(self, path: str, known: Iterable[str] | None = None, what: str = "layer") -> str:
        """Record a path, and word the problem. The first few get the nearest of `known`."""
        self.paths.append(path)
        early = len(self.paths) <= _MAX_SUGGESTED
        near = suggest(path, self.modules if known is None else known) if early else ""
        return f"{path!r}: the model has no such {what}{near}"

    def way_out(self) -> str:
        """Renaming is no cure if the model has such layers, only fewer of them."""
        known = {_unnumbered(path) for path in self.modules} if self.paths else set()
        return _RENAME if any(_unnumbered(path) not in known for path in self.paths) else ""


def _unnumbered(path: str) -> str:
    return re.sub(r"\b\d+\b", "0", re.sub(r"\.(weight|bias)$", "", path))


def misfit(
    module: nn.Module, rule: Rule | None, name: str, entry: Entry, slots: int = 0
) -> str | None:
    """Why `entry` cannot go on a module, or on its tensor `name`. `slots` counts a bank's axis."""
    if name:
        return _tensor_misfit(module, name, entry, slots)
    if rule is None and (wrapped := foreign_wrapper(module)):
        return wrapped
    if rule is None or isinstance(entry, Replacement):
        return f"{type(entry).__name__} cannot go on a {type(module).__name__}"
    out, width = rule.shape(module)
    if isinstance(entry, Factors):
        count = rule.groups(module)
        if count > 1 and entry.magnitude is not None:
            return "DoRA is not defined for a grouped convolution"
        return rule.refusal(module) or _factors_misfit(entry, (), out, width, count, slots)
    assert isinstance(entry, Tokens)
    if rule.name not in ("embedding", "linear"):
        return f"token rows cannot go on a {type(module).__name__}"
    expected = out if rule.name == "embedding" else width
    if entry.rows.shape[-1] != expected:
        return f"expected token rows of width {expected}, got {entry.rows.shape[-1]}"
    return None


def _factors_misfit(
    f: Factors, experts: tuple[int, ...], out: int, width: int, groups: int, slots: int
) -> str | None:
    a, b = (f.a.shape[1:], f.b.shape[1:]) if slots else (f.a.shape, f.b.shape)
    if a == (*experts, b[-1] * groups, width) and b == (*experts, out, b[-1]):
        return None
    rank = "rank" if groups == 1 else f"rank / {groups}"
    lead = "".join(f"{size}, " for size in experts)
    expected = f"a ({lead}rank, {width}) and b ({lead}{out}, {rank})"
    return f"expected {expected}, got {tuple(a)} and {tuple(b)}"


def _tensor_misfit(module: nn.Module, name: str, entry: Entry, slots: int) -> str | None:
    packed = packed_parameters(module)
    original = packed[name] if name in packed else getattr(module, name, None)
    if not isinstance(original, Tensor):
        return "the model has no such layer or tensor"
    shape = tuple(original.shape)
    if isinstance(entry, Replacement):
        got = tuple(entry.value.shape[slots:])
        return None if got == shape else f"expected shape {shape}, got {got}"
    if not isinstance(entry, Factors) or len(shape) not in (2, 3):
        return f"{type(entry).__name__} cannot go on a tensor of shape {shape}"
    if not (entry.magnitude is None and entry.bias is None):
        return "DoRA and biases need a layer, not a bare parameter"
    out, width = shape[:-3:-1] if stored_transposed(module, original) else shape[-2:]
    return _factors_misfit(entry, shape[:-2], out, width, 1, slots)


def problems(entries: Mapping[str, Entry], missing: Missing, slots: int = 0) -> list[str]:
    """Every way in which the entries do not fit the model whose modules `missing` has."""
    modules, found = missing.modules, []
    taken: dict[tuple[int, str], str] = {}
    for key, entry in untied(entries).items():
        path, name = owner(modules, key)
        module = modules.get(path)
        if module is None or (name and not isinstance(getattr(module, name, None), Tensor)):
            found.append(missing.note(key))
        elif (first := taken.setdefault((id(module), name), key)) != key:
            found.append(f"{key!r} and {first!r} are one shared layer; keep one of them")
        elif problem := misfit(module, rule_of(module), name, entry, slots):
            found.append(f"{key!r}: {problem}")
    return found


def require_fit(model: nn.Module, entries: Mapping[str, Entry], slots: int = 0) -> None:
    """Raise a `MismatchError` that lists the ways in which the entries do not fit the model."""
    missing = Missing(dict(walk(model)))
    if found := problems(entries, missing, slots):
        raise MismatchError(listing(TITLE, found, f"{WAY_OUT} {missing.way_out()}".strip()))
