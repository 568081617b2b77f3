"""A layer's tensors with an entry folded in, for `merge` and for code that reads a weight."""

from collections.abc import Mapping

from torch import Tensor, nn

from .._value.entries import Entry, Factors, Tokens
from . import lowrank
from .replaced import merged_rows
from .rules import Rule


def folded(
    rule: Rule | None, module: nn.Module, name: str, value: Tensor | None, entry: Entry
) -> Tensor:
    """The tensor `name` of a layer, with the layer's entry folded in, in fp32 or wider."""
    assert rule is not None  # only a layer with a rule has an entry of its own
    if name == rule.bias_name and isinstance(entry, Factors):
        value = lowrank.merged_bias(value, entry)
    assert value is not None
    if name == rule.weight_name and isinstance(entry, Factors):
        return rule.from_matrix(module, lowrank.merged_matrix(rule.to_matrix(module, value), entry))
    if name == rule.weight_name and isinstance(entry, Tokens):
        return merged_rows(value, entry)
    return value


def changed_names(rule: Rule | None, parts: Mapping[str, Entry]) -> tuple[str, ...]:
    """The module's tensors that its parts change: first those replaced, then those updated."""
    names, own = [name for name in parts if name], parts.get("")
    if own is not None and rule is not None:
        names.append(rule.weight_name)
        if isinstance(own, Factors) and own.bias is not None:
            names.append(rule.bias_name)
    return tuple(names)
