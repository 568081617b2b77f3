"""The routed product as sums of chosen rows, which a CPU reads where they lie in the bank.

A bank's `a` is a table of (slots * rank, in), and its transposed `b` one of (slots * rank, out). A
token's bag is the rows of the slots that it chose. The shrink is the dot product of a token with
each row in its bag, and the expand is the sum of its bag weighted by those, as `embedding_bag`
gives it. A token that is off has an empty bag, so it costs nothing and meets no NaN.
"""

from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from .._layers.matmul import Context, apply
from .._torch.bags import bag_dots, bag_sums
from .._torch.tensors import in_forward_mode

# The three operands. Each product takes two of them and gives the third.
TOKENS, TABLE, WEIGHTS = range(3)  # (tokens, width), (slots * rank, width), (entries,)


class Bags:
    """Lists of entries, each of which pairs a token with a row of the table.

    Args:
        ids: (spans, k), the slots that each span chose. Spans have equal shares of the tokens.
        on: Which of the ids count.
    """

    def __init__(self, ids: Tensor, on: Tensor | None, tokens: int, slots: int, rank: int) -> None:
        spans, count = ids.shape
        on = torch.ones_like(ids, dtype=torch.bool) if on is None else on.reshape(ids.shape)
        span, turn, member = on.unsqueeze(1).expand(-1, tokens // spans, -1).nonzero().unbind(1)
        picks = span * count + member
        self.picks = picks.repeat_interleave(rank)  # each entry's index in the flattened ids
        self.tokens = (span * (tokens // spans) + turn).repeat_interleave(rank)
        rows = ids.flatten()[picks].unsqueeze(1) * rank + torch.arange(rank, device="cpu")
        self.rows, self.size = rows.flatten(), slots * rank
        self.starts = torch.searchsorted(self.tokens, torch.arange(tokens, device="cpu"))

    @cached_property
    def by_row(self) -> tuple[Tensor, Tensor, Tensor]:
        """The entries' order by row, their tokens in that order, and where each row's start."""
        rows, order = self.rows.sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(self.size, device="cpu"))
        return order, self.tokens[order], starts


def contract(bags: Bags, operands: dict[int, Tensor]) -> Tensor:
    """The operand that is left out, from the two that are given."""
    if not torch.is_grad_enabled() and not in_forward_mode():
        return _contract(bags, operands)
    return apply(_Contraction, bags, tuple(operands), *operands.values())


def _contract(bags: Bags, operands: dict[int, Tensor]) -> Tensor:
    if WEIGHTS not in operands:
        tokens = operands[TOKENS].contiguous()
        return bag_dots(operands[TABLE], bags.rows, bags.starts, bags.tokens, tokens)
    if TABLE in operands:
        return bag_sums(operands[TABLE], bags.rows, bags.starts, operands[WEIGHTS])
    order, tokens, starts = bags.by_row
    return bag_sums(operands[TOKENS], tokens, starts, operands[WEIGHTS].index_select(0, order))


class _Saved(Context, Protocol):
    bags: Bags
    given: tuple[int, int]


class _Contraction(torch.autograd.Function):
    """`embedding_bag`'s own backward sorts its indices in every call, and has no derivative.

    The three products are the derivatives of one sum that is linear in each operand. So the
    gradient of any of them is one of the other two, to any order.
    """

    @staticmethod
    def forward(ctx: _Saved, bags: Bags, given: tuple[int, int], u: Tensor, v: Tensor) -> Tensor:
        ctx.bags, ctx.given = bags, given
        ctx.save_for_backward(u, v)
        ctx.save_for_forward(u, v)
        return _contract(bags, {given[0]: u, given[1]: v})

    @staticmethod
    def backward(ctx: _Saved, grad: Tensor) -> tuple[Tensor | None, ...]:
        (u, v), (first, second), wanted = ctx.saved_tensors, ctx.given, ctx.needs_input_grad
        result, grad = TOKENS + TABLE + WEIGHTS - first - second, grad.contiguous()
        for_u = contract(ctx.bags, {result: grad, second: v}) if wanted[2] else None
        for_v = contract(ctx.bags, {result: grad, first: u}) if wanted[3] else None
        return None, None, for_u, for_v

    @staticmethod
    def jvp(ctx: _Saved, *tangents: Tensor) -> Tensor:
        (u, v), (first, second), (du, dv) = ctx.saved_tensors, ctx.given, tangents[2:]
        by_u = contract(ctx.bags, {first: du, second: v})
        return by_u + contract(ctx.bags, {first: u, second: dv})
