"""Which modules a `targets` argument names."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from .._errors import LoraWarning, OptionError, TargetError, listing, suggest
from .._layers.quantized import is_quantized_layer
from .._layers.rules import Rule, rule_of
from .bypass import foreign_wrapper
from .libraries import LIBRARIES
from .tree import Modules, is_under_any, join, names_for, suffixes, unwrap

Targets = str | Iterable[str] | re.Pattern[str] | Callable[[str, nn.Module], bool]
ALL_LINEAR = "all-linear"


def matching(candidates: Mapping[str, Any], targets: Targets | None, what: str) -> list[str]:
    """The paths that `targets` names. Every name, pattern or predicate must match something."""
    if targets is None:
        return []
    if isinstance(targets, re.Pattern):
        found = [path for path in candidates if targets.fullmatch(path)]
        if not found:
            some = [path for path in candidates if targets.search(path)][:1]
            hint = f"; it must match a whole path, such as {some[0]!r}" if some else ""
            raise TargetError(f"{what}: the pattern {targets.pattern!r} matches nothing{hint}")
        return found
    if callable(targets) and not isinstance(targets, nn.Module):
        found = [p for p, m in candidates.items() if targets(p, m)]
        if not found:
            raise TargetError(f"{what}: the predicate is true for nothing in the model")
        return found
    given = targets if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    names = list(given)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"{what} must be names, an re.Pattern or a predicate, got {targets!r}")
    _require_each(candidates, [str(name) for name in names], what)
    return list(names_for(candidates, map(str, names)))


def _require_each(candidates: Mapping[str, object], names: Sequence[str], what: str) -> None:
    missing, endings = [], {suffix for path in candidates for suffix in suffixes(path)}
    for name in names:
        if name not in endings:
            depth = name.count(".") + 1
            known = [".".join(path.split(".")[-depth:]) for path in candidates]
            hint = "; compile a regular expression first" if re.search(r"[*|\\]", name) else ""
            missing.append(f"{name!r} matches nothing{suggest(name, known)}{hint}")
    if missing:
        raise TargetError(listing(what, missing))


def layer_targets(
    modules: Modules, targets: Targets | None, exclude: Targets | None, full: Sequence[str]
) -> list[str]:
    """The layers to adapt. A shared layer comes once, under the first path that matched."""
    passed_over: list[str] = []
    if isinstance(targets, str) and targets == ALL_LINEAR:
        paths, passed_over = _all_linear(modules)
        _warn_if_wrapped(modules)
    else:
        paths = matching(modules, targets, "targets")
    for path in list(paths):
        if isinstance(modules[path], nn.MultiheadAttention):
            paths.append(join(path, "out_proj"))
    roots = {*matching(modules, exclude, "exclude"), *full}
    dropped = {id(m) for path, m in modules.items() if is_under_any(path, roots)}
    _warn_of(modules, [path for path in passed_over if id(modules[path]) not in dropped])
    first: dict[int, str] = {}
    for path in paths:
        if id(modules[path]) not in dropped:
            first.setdefault(id(modules[path]), path)
    refused = [f"{p!r}: {why}" for p in first.values() if (why := _refusal(modules[p]))]
    if refused:
        way_out = "Name the layers inside it, train it whole with full=, or lx.register a rule."
        raise TargetError(listing("cannot adapt", refused, way_out))
    return list(first.values())


def _refusal(module: nn.Module) -> str | None:
    rule = rule_of(module)
    if rule is None and (wrapped := foreign_wrapper(module)):
        return wrapped
    if rule is None:
        return f"{type(module).__name__} is not a linear, embedding, convolution or attention layer"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        return "it is lazy and has no shape yet; run the model once"
    if _is_empty(rule, module):
        return f"its weight is empty, of shape {rule.shape(module)}"
    return rule.refusal(module)


def _is_empty(rule: Rule, module: nn.Module) -> bool:
    """Models build such layers where a config asks for none, as for 0 shared experts."""
    is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
    return not is_lazy and 0 in rule.shape(module)


def _all_linear(modules: Modules) -> tuple[list[str], list[str]]:
    """The linear layers below the heads, and the quantized layers there that have no rule."""
    found = [head for m in modules.values() for library in LIBRARIES for head in library.heads(m)]
    ends = {id(unwrap(head)) for head in found if isinstance(head, nn.Module)}
    heads = {path for path, module in modules.items() if id(module) in ends}
    taken, passed_over = [], []
    for path, module in modules.items():
        if is_under_any(path, heads):
            continue
        if (rule := rule_of(module)) is None:
            if is_quantized_layer(module) and not hasattr(module, "num_embeddings"):
                passed_over.append(path)
        elif rule.in_all_linear and rule.refusal(module) is None and not _is_empty(rule, module):
            taken.append(path)
    return taken, passed_over


def _warn_if_wrapped(modules: Modules) -> None:
    for path, module in modules.items():
        if wrapped := foreign_wrapper(module):
            message = f"{ALL_LINEAR!r} takes the linear layers inside {path!r} too, as {wrapped}"
            warnings.warn(message, LoraWarning, stacklevel=4)
            return


def _warn_of(modules: Modules, passed_over: list[str]) -> None:
    if passed_over:
        title = f"{ALL_LINEAR!r} leaves out quantized layers that it cannot put an update beside"
        layers = [f"{path!r}, a {type(modules[path]).__name__}" for path in passed_over]
        way_out = "lx.register a rule that gives their shape, or name them in exclude=."
        warnings.warn(listing(title, layers, way_out), LoraWarning, stacklevel=4)
