"""A layer's tensors with an entry folded in, for `merge` and for code that reads a weight."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._value.entries import Entry, Factors, Tokens
from .lowrank import ungrouped
from .matmul import per_span, project
from .rules import Rule


def folded(
    rule: Rule | None, module: nn.Module, name: str, value: Tensor | None, entry: Entry
) -> Tensor:
    """The tensor `name` of a layer, with the layer's entry folded in, in fp32 or wider."""
    assert rule is not None  # only a layer with a rule has an entry of its own
    if name == rule.bias_name and isinstance(entry, Factors):
        value = merged_bias(value, entry)
    assert value is not None
    if name == rule.weight_name and isinstance(entry, Factors):
        return rule.from_matrix(module, merged_matrix(rule.to_matrix(module, value), entry))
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


def dora_gain(matrix: Tensor, f: Factors) -> Tensor:
    assert f.magnitude is not None
    return gain_of(f.magnitude, f.active, row_squares(matrix, f))


def gain_of(magnitude: Tensor, active: Tensor | None, squares: Tensor) -> Tensor:
    if active is None:
        return magnitude / norms_of(squares)
    active = active.unsqueeze(-1)
    return torch.where(active, magnitude / torch.where(active, norms_of(squares), 1), 1)


def norms_of(squares: Tensor) -> Tensor:
    """A row of zeros counts as norm 1, which keeps its gain finite."""
    return torch.where(squares <= 0, 1, squares).sqrt()


def row_norms(matrix: Tensor, f: Factors) -> Tensor:
    return norms_of(row_squares(matrix, f))


def row_squares(matrix: Tensor, f: Factors) -> Tensor:
    """Squared row norms of `matrix + scale * b @ a`, never formed. Detached, as in the paper."""
    dtype = torch.promote_types(f.a.dtype, torch.float32)
    with torch.autocast(matrix.device.type, enabled=False):
        w, a = matrix.detach().to(dtype), f.a.detach().to(dtype)
        b = f.b.detach().to(dtype) * per_span(f.scale.detach(), f.b)
        across = (a @ w.mT).mT  # as `w @ a.mT`, a bank's slots would each get a copy of `w`
        return (w * w).sum(-1) + (b * (2 * across + b @ (a @ a.mT))).sum(-1)


def delta(f: Factors) -> Tensor:
    """`scale * b @ a`, in fp32 or wider."""
    dtype = torch.promote_types(f.a.dtype, torch.float32)
    b = ungrouped(f.a, f.b).to(dtype) * per_span(f.scale.detach(), f.b)
    with torch.autocast(b.device.type, enabled=False):
        return project(b, f.a.to(dtype).mT, exact=f.compute_dtype is not None)


def merged_matrix(matrix: Tensor, f: Factors) -> Tensor:
    """The (out, in) matrix with the update folded in, summed in fp32 or wider."""
    total = matrix + delta(f)
    return total if f.magnitude is None else total * dora_gain(matrix, f).unsqueeze(-1)


def stored_transposed(module: nn.Module, parameter: Tensor) -> bool:
    """Whether `parameter` is a stack of experts that is stored as (expert, in, out).

    A module of any library says so with `is_transposed`, as gpt-oss's experts do.
    """
    return parameter.ndim == 3 and bool(getattr(module, "is_transposed", False))


def merged_parameter(module: nn.Module, parameter: Tensor, f: Factors) -> Tensor:
    """A 2-D parameter, or a stack of experts, with the update folded in."""
    return parameter + (delta(f).mT if stored_transposed(module, parameter) else delta(f))


def merged_bias(bias: Tensor | None, f: Factors) -> Tensor | None:
    if f.bias is None:
        return bias
    shift = f.bias * f.scale.detach().unsqueeze(-1)
    return shift if bias is None else bias + shift


def merged_rows(weight: Tensor, tokens: Tokens) -> Tensor:
    """A (vocabulary, width) weight with the trained rows in place."""
    ids = tokens.ids.long()
    spare = torch.where(ids < 0, weight.shape[0], ids)
    return F.pad(weight, (0, 0, 0, 1)).index_copy(0, spare, tokens.rows.to(weight.dtype))[:-1]
