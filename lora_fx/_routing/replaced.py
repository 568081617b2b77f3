"""Trained values in place of a weight's own: some token rows of it, or all of it for each span."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .._layers.matmul import cast, per_span, select
from .._layers.rules import look_up
from .._value.entries import Tokens
from .beside import Base
from .choice import Choice, is_readable
from .products import one_matrix


def with_tokens(base: Base, tokens: Tokens, x: Tensor, y: Tensor, choice: Choice) -> Tensor:
    """The layer's output with the trained rows in place. In a bank, id -1 is padding."""
    if is_readable(y) and tokens.ids.ndim == 2:
        choice = choice.among((tokens.ids >= 0).any(-1))
    if choice.is_idle(y, tokens):
        return y
    ids = choice.pick(tokens.ids).long()
    if choice.on is not None:
        ids = torch.where(choice.on.unsqueeze(-1), ids, -1)
    if base.rule.name == "embedding":
        hits = x.unsqueeze(-1) == per_span(ids, y, 1)
        found = _rows(base, tokens.rows, choice, hits.int().argmax(-1), x)
        return torch.where(hits.any(-1, keepdim=True), found.to(y.dtype), y)
    logits, bias = one_matrix(cast(x, y.dtype), tokens.rows, choice, False, True), base.bias()
    if bias is not None:
        picked = bias.expand(*ids.shape[:-1], -1).gather(-1, ids.clamp(min=0))
        logits = logits + per_span(picked.to(y.dtype), y, 1)
    width = y.shape[-1]
    columns = per_span(torch.where(ids < 0, width, ids), y, 1).expand(logits.shape)
    return F.pad(y, (0, 1)).scatter(-1, columns, logits)[..., :width].contiguous()


def with_weight(base: Base, weights: Tensor, x: Tensor, y: Tensor, choice: Choice) -> Tensor:
    """The layer's output where each span that is on has its own slot of `weights`, uncopied."""
    if choice.is_idle(y, (weights,)):
        return y
    if base.rule.name == "embedding":
        return select(choice.on, _rows(base, weights, choice, x, x).to(y.dtype), y)
    matrices = weights.mT if base.rule.name == "transposed" else weights
    own, bias = one_matrix(cast(x, y.dtype), matrices, choice, False, True), base.bias()
    return select(choice.on, own if bias is None else own + bias.to(y.dtype), y)


def _rows(base: Base, tables: Tensor, choice: Choice, index: Tensor, tokens: Tensor) -> Tensor:
    if tables.ndim == 2:
        return look_up(base.module, tables.unsqueeze(0), None, index, tokens)
    return look_up(base.module, tables, choice.ids, index, tokens)
