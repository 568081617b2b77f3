"""A layer's tensors with an entry folded in, for `merge` and for code that reads a weight."""

from collections.abc import Mapping
from typing import Any

from .._value.entries import Entry, Factors, Tokens
from . import lowrank
from .tokens import merged_rows


def folded(rule: Any, module: Any, name: str, value: Any, entry: Entry) -> Any:
    """The tensor `name` of a layer, with the layer's entry folded in, in fp32 or wider."""
    if name == rule.weight_name and isinstance(entry, Factors):
        return rule.from_matrix(module, lowrank.merged_matrix(rule.to_matrix(module, value), entry))
    if name == rule.weight_name and isinstance(entry, Tokens):
        return merged_rows(value, entry)
    if name == rule.bias_name and isinstance(entry, Factors):
        return lowrank.merged_bias(value, entry)
    return value


def changed_names(rule: Any, parts: Mapping[str, Entry]) -> tuple[str, ...]:
    """The module's tensors that its parts change: first those replaced, then those updated."""
    names, own = [name for name in parts if name], parts.get("")
    if own is not None:
        names.append(rule.weight_name)
    if isinstance(own, Factors) and own.bias is not None:
        names.append(rule.bias_name)
    return tuple(names)
