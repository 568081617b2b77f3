"""Updates beside a stack of experts, as the product of a bank that has a slot for each expert.

A pair is a token, or a run of tokens, with one of the experts that it is sent to. In a bank of
adapters, expert `e` of slot `s` becomes slot `s * experts + e`.
"""

from torch import Tensor

from .._layers.matmul import take
from .._value.entries import Factors
from .choice import Choice


def choice_of_pairs(choice: Choice, spans: Tensor | None, experts: Tensor, count: int) -> Choice:
    """Each pair's slot in `as_bank`, given its span (if spans differ) and its expert of `count`."""
    if spans is not None:
        choice = choice.map_spans(lambda values: take(values, spans))
    ids = experts.unsqueeze(-1) if choice.mixed else experts
    ids = ids if choice.ids is None else choice.ids * count + ids
    on, strength = [t if t is None else t.expand(ids.shape) for t in (choice.on, choice.strength)]
    return Choice(ids, on, strength, choice.mixed)


def as_bank(f: Factors) -> Factors:
    """The factors of a stack of experts, with one leading axis. A bank's own is folded into it."""
    if f.a.ndim == 3:
        return f
    scale = f.scale.unsqueeze(-1).expand(f.a.shape[:2]).flatten()
    return Factors(f.a.flatten(0, 1), f.b.flatten(0, 1), scale, compute_dtype=f.compute_dtype)
