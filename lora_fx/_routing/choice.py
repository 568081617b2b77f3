"""`Choice`: which slot of a bank each span of a layer's input takes, and how strongly.

A span is a run of tokens that make one choice: a row of the batch, or a single token.
"""

from collections.abc import Callable, Iterable
from functools import cached_property

import torch
from torch import Tensor

from .._layers.matmul import per_span, select, take
from .._torch.tensors import is_transformed
from .._value.entries import E, Factors, groups, map_tensors
from .bags import Bags
from .sorting import Blocks, Groups, into_blocks, into_groups


def is_readable(x: Tensor) -> bool:
    """Whether a layer with this input may look at its choice: in eager mode, on a CPU.

    Reading makes the host wait for any other device, and a trace would keep what it saw once.
    """
    if is_transformed() or type(x) is not Tensor or not x.is_cpu:
        return False
    return not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def trains(*tensors: Tensor) -> bool:
    """Whether autograd will want a gradient for any of these."""
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors)


class Choice:
    """Each tensor has one value for the whole input, or one for each span.

    Args:
        ids: Slots, all in range. None if the tensors have no slot axis, or if span i takes slot i.
        on: False where the base runs alone. If `ids` differ by span, it has their shape.
        strength: What the update is multiplied by.
        mixed: Whether the three have one shape, with a further last axis of updates to sum.
    """

    def __init__(
        self,
        ids: Tensor | None = None,
        on: Tensor | None = None,
        strength: Tensor | None = None,
        mixed: bool = False,
    ) -> None:
        self.ids, self.on, self.strength, self.mixed = ids, on, strength, mixed
        self._blocks: Blocks | None = None
        self._bags: dict[tuple[int, ...], Bags] = {}

    @property
    def slots_differ(self) -> bool:
        return self.ids is not None and self.ids.ndim > int(self.mixed)

    @property
    def any_on(self) -> Tensor | None:
        """Whether each span has any update."""
        return self.on.any(-1) if self.mixed and self.on is not None else self.on

    @cached_property
    def _count_on(self) -> int:
        assert self.on is not None
        return int(self.on.sum())

    def is_all_on(self, x: Tensor) -> bool:
        """Whether a layer with this input can tell that nothing is off."""
        return self.on is None or (is_readable(x) and self._count_on == self.on.numel())

    def is_idle(self, x: Tensor, entry: Iterable[object]) -> bool:
        """Whether a layer with this input can tell that it has no use for the entry's tensors."""
        if self.on is None or not is_readable(x) or self._count_on:
            return False
        return not trains(*[t for t in (*entry, self.strength) if isinstance(t, Tensor)])

    def among(self, active: Tensor | None) -> "Choice":
        """The choice, with the spans off whose slot is not active."""
        if active is None:
            return self
        active = self.pick(active)
        return Choice(self.ids, active if self.on is None else self.on & active)

    def map_spans(self, fn: Callable[[Tensor], Tensor]) -> "Choice":
        """The choice with `fn` applied to each tensor that differs by span."""
        parts = self.ids, self.on, self.strength
        ids, on, strength = [t if t is None or t.ndim == int(self.mixed) else fn(t) for t in parts]
        return Choice(ids, on, strength, self.mixed)

    def to(self, device: torch.device) -> "Choice":
        """The choice on `device`, in one copy that the host does not wait for."""
        parts = self.ids, self.on, self.strength
        given = [t for t in parts if t is not None]
        if all(t.device == device for t in given):
            return self
        packed = torch.cat([t.reshape(-1) for t in given])  # fp32 holds any id exactly
        packed = packed.to(device, non_blocking=device.type != "cpu")
        pieces = list(packed.split([t.numel() for t in given]))
        ids, on, strength = [
            t if t is None else pieces.pop(0).view(t.shape).to(t.dtype) for t in parts
        ]
        return Choice(ids, on, strength, self.mixed)

    def pick(self, stacked: Tensor) -> Tensor:
        """A copy of each chosen slot. Only for tensors no larger than a token's input or output."""
        if self.ids is None:
            return stacked
        if not self.ids.ndim and not torch.is_grad_enabled() and is_readable(stacked):
            return stacked[int(self.ids)]  # one slot for all, which needs no copy
        if stacked.ndim > 2 and not torch.compiler.is_compiling() and stacked.stride(-2) == 1:
            return take(stacked.mT, self.ids).mT  # it is stored transposed, and is copied so
        return take(stacked, self.ids)

    def scale(self, f: Factors) -> Tensor:
        """What each chosen `b @ a` is multiplied by. Gradients reach the strength alone."""
        scale = f.scale.detach()
        scale = self.pick(scale) if scale.ndim else scale
        if self.strength is None:
            return scale
        return (per_span(scale, self.strength) if scale.ndim == 1 else scale) * self.strength

    def bias(self, f: Factors) -> Tensor | None:
        """The bias that the update adds to each span, scaled."""
        if f.bias is None:
            return None
        bias = select(self.on, self.pick(f.bias), 0) if self.mixed else self.pick(f.bias)
        bias = bias * self.scale(f).unsqueeze(-1)
        return bias.sum(-2) if self.mixed else bias

    def dropout(self, f: Factors) -> float | Tensor:
        """Each span's rate. A mixture takes the highest of its members', as `lx.combine` does."""
        if not isinstance(f.dropout, Tensor):
            return f.dropout
        rate = self.pick(f.dropout.detach())
        return select(self.on, rate, 0).amax(-1) if self.mixed else rate

    def entry(self, stacked: E) -> E:
        """The chosen entry with its strength folded in: a copy for each span, if they differ."""
        if self.mixed and isinstance(stacked, Factors):
            return self._side_by_side(stacked)  # type: ignore[return-value]
        ids, strength = self.ids, self.strength
        if ids is not None and strength is not None and strength.ndim:
            ids = ids.expand(strength.shape)
        entry = stacked if ids is None else map_tensors(lambda t: take(t, ids), stacked)
        if strength is not None and isinstance(entry, Factors):
            return strengthened(entry, strength)  # type: ignore[return-value]
        return entry

    def _side_by_side(self, f: Factors) -> Factors:
        """A mixture as one adapter of higher rank: [B1 B2] @ [A1; A2] = B1 @ A1 + B2 @ A2."""
        scale = self.scale(f)
        a, b = select(self.on, self.pick(f.a), 0), select(self.on, self.pick(f.b), 0)
        a = a.unflatten(-2, (groups(f), -1)).movedim(scale.ndim - 1, -3).flatten(-4, -2)
        b = (b * per_span(scale, b)).movedim(scale.ndim - 1, -2).flatten(-2)
        one = scale.new_ones(())
        return Factors(a, b, one, None, self.bias(f), self.dropout(f), f.compute_dtype)

    def sort(self, slots: int) -> None:
        """Sort the spans now. A compiled layer cannot keep its own sorting for the next layer."""
        assert self.ids is not None
        self._blocks = into_blocks(self.ids, self.on, slots)

    def blocks(self, slots: int) -> Blocks:
        assert self.ids is not None
        if self._blocks is None and not torch.compiler.is_compiling():
            self.sort(slots)
        return into_blocks(self.ids, self.on, slots) if self._blocks is None else self._blocks

    @cached_property
    def groups(self) -> Groups:
        assert self.ids is not None
        return into_groups(self.ids, self.on)

    def is_packed(self) -> bool:
        """Whether the spans of each slot lie side by side."""
        return not self.mixed and self.groups.starts is not None

    @cached_property
    def common_order(self) -> Tensor | None:
        """If all spans of a mixture have the same slots, the order that sorts each span's."""
        assert self.ids is not None
        ids, order = self.ids.sort(-1)
        return order if bool((ids == ids[0]).all()) else None

    def bags(self, tokens: int, slots: int, rank: int) -> Bags:
        """The bags of so many tokens, in a table of all the bank's slots or of those in use."""
        if (key := (tokens, slots, rank)) not in self._bags:
            assert self.ids is not None
            ids, used = self.ids, self.groups.slots
            if slots == len(used):
                ids = torch.searchsorted(ids.new_tensor(used), ids.contiguous())
            self._bags[key] = Bags(ids.reshape(len(ids), -1), self.on, *key)
        return self._bags[key]


def strengthened(f: Factors, strength: Tensor) -> Factors:
    """Factors whose update is `strength` times as large: one value, or one per span."""
    strength = strength.to(f.b.device, torch.promote_types(f.b.dtype, torch.float32))
    bias = None if f.bias is None else f.bias * per_span(strength, f.bias)
    return f._replace(b=f.b * per_span(strength, f.b), bias=bias)
