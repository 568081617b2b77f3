"""An update beside a layer's output, with its variants: dropout, a bias, DoRA and embeddings."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._distributed.split import Split
from .._layers.matmul import cast, per_span, select
from .._layers.rules import Embedding, Rule, look_up
from .._value.entries import Factors
from . import gains
from .choice import Choice, is_readable
from .dropout import Dropped
from .products import one_matrix, product


class Base(NamedTuple):
    """The frozen layer that an update sits beside."""

    rule: Rule
    module: nn.Module
    run: Callable[[Tensor], Tensor]
    matrix: Callable[[], Tensor]  # (out, in); only DoRA asks for it
    bias: Callable[[], Tensor | None]
    split: Split | None = None  # if this rank has only a slice of the layer's inputs


def adapted(base: Base, f: Factors, x: Tensor, y: Tensor, choice: Choice) -> Tensor:
    """The layer's output with the update, given its input `x` and its base output `y`."""
    if choice.is_idle(y, f):
        return y
    if f.active is not None and is_readable(y) and choice.among(f.active).is_idle(y, f):
        f = f._replace(magnitude=None)  # the bank has room for DoRA, but no span chose it
    rule = base.rule
    drops = has_dropout(base.module, f) and x.is_floating_point()
    dropped = Dropped(x, choice.dropout(f), base.split) if drops else None
    down = None if rule.is_matrix_product else partial(rule.down, base.module)
    if type(rule) is Embedding and choice.slots_differ:
        update = _embedding_update(base.module, f, x, choice, f.compute_dtype or y.dtype)
    elif dropped is not None:
        update = dropped.through(partial(product, f=f, choice=choice, down=down, dtype=y.dtype))
    elif f.bias is None and f.magnitude is None and rule.feature_axis == -1:
        return product(x, f, choice, y, down=down)
    else:
        update = product(x, f, choice, down=down, dtype=y.dtype)  # (..., out)
    if (bias := choice.bias(f)) is not None:
        update = update + per_span(bias.to(update.dtype), update, 1)
    if f.magnitude is not None:
        update = _dora(base, f, choice, update, y if dropped is None else dropped.through(base.run))
    if rule.feature_axis != -1:
        update = update.movedim(-1, rule.feature_axis)
    return select(choice.any_on, (y + update).to(y.dtype), y)


def has_dropout(module: nn.Module, f: Factors) -> bool:
    return (not isinstance(f.dropout, (int, float)) or f.dropout > 0) and module.training


def _embedding_update(
    module: nn.Module, f: Factors, x: Tensor, choice: Choice, dtype: torch.dtype
) -> Tensor:
    """An embedding's `a` is as long as the vocabulary, so it is read in place and never copied."""
    ids, on, scale = choice.ids, choice.on, choice.scale(f)
    assert ids is not None
    count = ids.shape[-1] if choice.mixed else 1
    if choice.mixed:  # each member runs as a span of its own
        x, scale = x.repeat_interleave(count, 0), scale.flatten()
        choice = Choice(ids.flatten(), None if on is None else on.flatten())
    h = look_up(module, f.a.mT, choice.ids, x, x)
    h = cast(h * per_span(scale, h), dtype)
    with torch.autocast(x.device.type, enabled=False):
        update = one_matrix(h, f.b, choice, exact=f.compute_dtype is not None, whole=False)
    return update if count == 1 else update.unflatten(0, (-1, count)).sum(1)


def _dora(base: Base, f: Factors, choice: Choice, update: Tensor, y: Tensor) -> Tensor:
    """DoRA gives `gain * (W + update) @ x + bias`; this is that, less the base output."""
    weight = base.module._parameters.get(base.rule.weight_name)
    if base.split is None:
        excess = gains.excess(f, choice, weight, base.matrix)
    else:
        excess = gains.split_excess(f, choice, base.matrix(), base.split)
    if torch.is_grad_enabled():  # keeps an inf that is off, or a NaN in slot 0, out of gradients
        y = select(choice.on, y, 0)
    before, bias = y.movedim(base.rule.feature_axis, -1), base.bias()
    if bias is not None:
        before = before - per_span(bias.to(y.dtype), before, 1)
    return update + per_span(excess, update, 1).to(update.dtype) * (before + update)
