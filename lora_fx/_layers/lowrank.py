"""The LoRA formula: beside a layer's output, and folded into its weight.

Every function takes one adapter's factors, or factors with a leading row axis that `x` shares.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._value.entries import Factors, groups
from .products import add_update, cast, per_row, project
from .rules import Rule


class Base(NamedTuple):
    """The frozen layer that an update sits beside."""

    rule: Rule
    module: Any
    run: Callable[[Tensor], Tensor]
    matrix: Callable[[], Tensor]  # (out, in); only DoRA asks for it
    bias: Callable[[], Tensor | None]


def adapted(base: Base, f: Factors, x: Tensor, y: Tensor) -> Tensor:
    """The layer's output with the update, given its input `x` and its base output `y`."""
    if f.compute_dtype is None:
        return _adapted(base, f, x, y, y.dtype)
    with torch.autocast(y.device.type, enabled=False):
        return _adapted(base, f, x, y, f.compute_dtype)


def _adapted(base: Base, f: Factors, x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    rule, exact = base.rule, f.compute_dtype is not None
    scale = f.scale.detach()
    dropped = _dropout(x, f.dropout) if has_dropout(base.module, f) else x
    h = rule.down(base.module, dropped, cast(f.a, dtype), exact)  # (..., rank)
    b = cast(ungrouped(f), dtype)
    if f.bias is None and f.magnitude is None and rule.feature_axis == -1 and not exact:
        return add_update(y, h, b, scale)
    update = project(cast(h * per_row(scale, h), dtype), b, exact)  # (..., out)
    if f.bias is not None:
        update = update + per_row((f.bias * scale.unsqueeze(-1)).to(dtype), update, 1)
    if f.magnitude is not None:
        update = _dora(base, f, update, y if dropped is x else base.run(dropped))
    if rule.feature_axis != -1:
        update = update.movedim(-1, rule.feature_axis)
    return (y + update).to(y.dtype)


def has_dropout(module: Any, f: Factors) -> bool:
    return (isinstance(f.dropout, Tensor) or f.dropout > 0) and module.training


def _dropout(x: Tensor, rate: float | Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    if isinstance(rate, Tensor):
        kept = torch.rand_like(x, dtype=torch.float32) >= per_row(rate.detach(), x)
        return torch.where(kept, x * per_row(1 / (1 - rate.detach()), x).to(x.dtype), 0)
    return F.dropout(x, rate)


def ungrouped(f: Factors) -> Tensor:
    """`b` as (out, rank). A grouped convolution's is block-diagonal."""
    count = groups(f)
    if count == 1:
        return f.b
    blocks = f.b.unflatten(-2, (count, -1)).unsqueeze(-2)  # (group, out, 1, rank)
    diagonal = torch.eye(count, dtype=torch.bool, device=f.b.device)[:, None, :, None]
    return torch.where(diagonal, blocks, 0).flatten(-2).flatten(-3, -2)


def _dora(base: Base, f: Factors, update: Tensor, y: Tensor) -> Tensor:
    """DoRA gives `gain * (W + update) @ x + bias`; this is that, less the base output."""
    gain = dora_gain(base.matrix(), f)
    product, bias = y.movedim(base.rule.feature_axis, -1), base.bias()
    if bias is not None:
        product = product - per_row(bias.to(y.dtype), product, 1)
    excess = per_row(gain - 1, update, 1).to(update.dtype)
    return update + excess * (product + update)


def dora_gain(matrix: Tensor, f: Factors) -> Tensor:
    assert f.magnitude is not None
    norm = row_norms(matrix, f)
    if f.active is None:
        return f.magnitude / norm
    active = f.active.unsqueeze(-1)
    return torch.where(active, f.magnitude / torch.where(active, norm, 1), 1)


def row_norms(matrix: Tensor, f: Factors) -> Tensor:
    """The row norms of `matrix + scale * b @ a`, never forming it. Detached, as in the paper.

    A row of zeros counts as norm 1, which keeps its gain finite.
    """
    dtype = torch.promote_types(f.a.dtype, torch.float32)
    with torch.autocast(matrix.device.type, enabled=False):
        w, a = matrix.detach().to(dtype), f.a.detach().to(dtype)
        b = f.b.detach().to(dtype) * per_row(f.scale.detach(), f.b)
        squares = (w * w).sum(-1) + (b * (2 * (w @ a.mT) + b @ (a @ a.mT))).sum(-1)
    return torch.where(squares <= 0, 1, squares).sqrt()


def delta(f: Factors) -> Tensor:
    """`scale * b @ a`, in fp32 or wider."""
    dtype = torch.promote_types(f.a.dtype, torch.float32)
    b = ungrouped(f).to(dtype) * per_row(f.scale.detach(), f.b)
    with torch.autocast(b.device.type, enabled=False):
        return project(b, f.a.to(dtype).mT, exact=f.compute_dtype is not None)


def merged_matrix(matrix: Tensor, f: Factors) -> Tensor:
    """The (out, in) matrix with the update folded in, summed in fp32 or wider."""
    total = matrix + delta(f)
    return total if f.magnitude is None else total * dora_gain(matrix, f).unsqueeze(-1)


def stored_transposed(module: Any, parameter: Tensor) -> bool:
    """Whether a stack of experts is (expert, in, out), as gpt-oss marks its own."""
    return parameter.ndim == 3 and bool(getattr(module, "is_transposed", False))


def merged_parameter(module: Any, parameter: Tensor, f: Factors) -> Tensor:
    """A 2-D parameter, or a stack of experts, with the update folded in."""
    return parameter + (delta(f).mT if stored_transposed(module, parameter) else delta(f))


def merged_bias(bias: Tensor | None, f: Factors) -> Tensor | None:
    if f.bias is None:
        return bias
    shift = f.bias * f.scale.detach().unsqueeze(-1)
    return shift if bias is None else bias + shift
