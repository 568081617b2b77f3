"""Trained token rows, in an embedding or in the output head that is tied to it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .._value.entries import Tokens
from .lowrank import Base
from .matmul import per_span, project


def with_tokens(base: Base, tokens: Tokens, x: Tensor, y: Tensor) -> Tensor:
    """The layer's output with the trained rows in place. In a bank, id -1 is padding."""
    ids, rows = tokens.ids.long(), tokens.rows.to(y.dtype)
    if base.rule.name == "embedding":
        hits = x.unsqueeze(-1) == per_span(ids, y, 1)
        index = hits.int().argmax(-1)
        if rows.ndim == 2:
            found = F.embedding(index, rows)
        else:
            found = rows[per_span(torch.arange(rows.shape[0], device=x.device), x), index]
        if base.module.padding_idx is not None:
            found = torch.where((x == base.module.padding_idx).unsqueeze(-1), found.detach(), found)
        return torch.where(hits.any(-1, keepdim=True), found, y)
    logits, bias = project(x.to(y.dtype), rows), base.bias()
    if bias is not None:
        picked = bias.expand(*ids.shape[:-1], -1).gather(-1, ids.clamp(min=0))
        logits = logits + per_span(picked.to(y.dtype), y, 1)
    width = y.shape[-1]
    columns = per_span(torch.where(ids < 0, width, ids), y, 1).expand(logits.shape)
    return F.pad(y, (0, 1)).scatter(-1, columns, logits)[..., :width].contiguous()


def merged_rows(weight: Tensor, tokens: Tokens) -> Tensor:
    """A (vocabulary, width) weight with the trained rows in place."""
    ids = tokens.ids.long()
    spare = torch.where(ids < 0, weight.shape[0], ids)
    return F.pad(weight, (0, 0, 0, 1)).index_copy(0, spare, tokens.rows.to(weight.dtype))[:-1]
