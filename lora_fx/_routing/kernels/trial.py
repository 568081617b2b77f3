"""A small product through the kernels and through the plain form, which must agree."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._value.entries import Factors
from ..choice import Choice
from . import operators

Plain = Callable[[Tensor, Factors, Choice, Tensor | None], Tensor]


class Variant(NamedTuple):
    """What Triton builds different code for, as far as a layer decides it."""

    device: torch.device
    dtypes: tuple[torch.dtype, ...]  # of the arithmetic, x, a, b, and `onto` if there is one
    sizes: tuple[int, ...]  # rank, in, out
    transposed: tuple[bool, ...]  # whether `a` and `b` lie column by column
    has_switch: bool
    has_gradients: bool
    allows_tf32: bool


def run(variant: Variant, plain: Plain) -> None:
    """Raise if the kernels do not build, or differ from the plain form in fp64 on the CPU."""
    generator = torch.Generator().manual_seed(0)  # the caller's random numbers stay as they are
    (rank, width, out), (dtype, *dtypes) = variant.sizes, variant.dtypes
    error = max(torch.finfo(each).eps for each in variant.dtypes)
    error = 8 * max(error, 2**-10 if variant.allows_tf32 else 2**-17)

    def compute(tensors: list[Tensor], ids: Tensor, through: Plain) -> list[Tensor]:
        x, a, b, *onto = [t.requires_grad_(variant.has_gradients) for t in tensors]
        f = Factors(a, b, torch.tensor([0.5, 1.0, 2.0], dtype=torch.float32, device=x.device))
        choice = Choice(ids.clamp(min=0), ids >= 0 if variant.has_switch else None, mixed=True)
        y = through(x, f, choice, onto[0] if onto else None)
        if not variant.has_gradients:
            return [y]
        return [y.detach(), *torch.autograd.grad(y, tensors, probe.to(y))]

    decode = 4, 1, 1, 1 if variant.has_gradients else operators.PARTS
    for spans, tokens, members, parts in (decode, (3, 7, 2, 1)):
        shapes = (spans, tokens, width), (3, rank, width), (3, out, rank), (spans, tokens, out)
        values = [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]
        probe, values[1] = values[3].flip(0), values[1] / (rank * width) ** 0.5
        for index, is_transposed in enumerate(variant.transposed, 1):
            values[index] = values[index].mT.contiguous().mT if is_transposed else values[index]
        values = [value.to(own) for value, own in zip(values, dtypes, strict=False)]
        ids = torch.arange(spans * members).view(spans, members) % 4 - 1
        expected = compute([value.double() for value in values], ids, plain)
        got = compute(
            [value.to(variant.device) for value in values],
            ids.to(variant.device),
            partial(operators.product, dtype=dtype, parts=parts),
        )
        for mine, theirs in zip(got, expected, strict=True):
            gap, largest = (mine.cpu() - theirs).abs().max(), theirs.abs().max()
            if not gap <= error * largest:
                raise ArithmeticError(f"off by {gap:.3g} in values of up to {largest:.3g}")
