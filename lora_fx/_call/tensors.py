"""One module's tensors as a call sees them: its own, the adapter's, or one for each span."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._errors import MismatchError, UnsupportedError
from .._layers.dense import changed_names, folded, merged_parameter
from .._layers.matmul import select
from .._layers.measuring import measured
from .._layers.quantized import dequantized, is_quantized
from .._layers.rules import OPAQUE, Rule
from .._routing.choice import Choice, trains
from .._routing.route import Route
from .._routing.spans import (
    KEPT_TOKENS,
    LayerFacts,
    RowsLost,
    Spans,
    find_rows,
    find_tokens,
    refuse_tokens,
)
from .._torch.dynamo import note_reached
from .._torch.modules import RunningNorm
from .._torch.per_call import treat_as_argument
from .._value.entries import Entry, Factors, Replacement, Tokens
from .frozen import FrozenLayer


class AdaptedTensors(FrozenLayer):
    """`parts` holds the entry for the module under "", and those for its tensors by name."""

    def __init__(self, base: nn.Module, parts: dict[str, Entry], route: Route, facts: LayerFacts):
        super().__init__(base)
        self.parts, self.route, self.facts = parts, route, facts
        self.names = changed_names(self.kind.rule, parts)
        self.replaces = len(parts) > ("" in parts)
        if route.choice is not None and parts:
            self._fetch_choice()

    def _fetch_choice(self) -> None:
        treat_as_argument(self.route)
        self.route.send_to(self._device())

    @property
    def rule(self) -> Rule:
        assert self.kind.rule is not None
        return self.kind.rule

    def differentiable(self) -> list[Tensor] | None:
        """What `dense` is differentiable in, or None if the caller expects no gradients."""
        if not self.route.wants_gradients:
            return None
        held = [t for part in (*self.parts.values(), [self._choice().strength]) for t in part]
        found = {id(t): t for t in held if isinstance(t, Tensor) and t.requires_grad}
        # Fake tensors, as `torch.export` makes, cannot be wrapped in a lazy one.
        return [t for t in found.values() if type(t) in (Tensor, nn.Parameter)] or None

    def has_one_matrix(self, name: str) -> bool:
        """Whether `dense` can give this tensor: one for all rows, not packed or grouped."""
        own = self.own(name)
        plain = own is not None and self.kind.rule is not OPAQUE and not is_quantized(own)
        return plain and self.route.extent is None and getattr(self.base, "groups", 1) == 1

    def _enter(self) -> None:
        """Each use of the layer starts here."""
        if not is_dynamo_compiling():
            if self.reached is not None:
                self.reached.add(self.facts.path)
        elif self.hidden is not None:  # an overlay, whose route was made in this trace
            note_reached()
        else:
            treat_as_argument(self.route)
            # Only a serving bank stays in one place. A CUDA graph must copy any other factors in.
            if not self.route.stacked or self.route.wants_gradients:
                treat_as_argument(self)

    def _device(self) -> torch.device:
        first = next(iter(self.parts.values()))[0]  # each kind of entry starts with a tensor
        return cast(Tensor, first).device

    def _own_route(self) -> Route:
        """The route of the tokens that reach this layer."""
        route = self.route
        return route.at_head() if route.by_token and self.facts.tokens == KEPT_TOKENS else route

    def _choice(self) -> Choice:
        if self.route.choice is None or not self.parts:
            return Choice()
        return self._own_route().choice_on(self._device())

    def _choice_with_value(self, entry: Replacement) -> Choice:
        """The choice, with the spans off whose slot has no value of its own for this tensor."""
        choice = self._choice()
        if self.route.stacked or choice.on is not None:
            self._refuse_running_statistics(entry)
        if entry.active is None:
            return choice
        active = choice.pick(entry.active)
        return Choice(choice.ids, active if choice.on is None else choice.on & active)

    def _weight(self) -> Tensor:
        return cast(Tensor, self._for_all_rows(self.rule.weight_name))

    def _matrix(self) -> Tensor:
        if self.rule is OPAQUE:
            return measured(self.base, self._run_alone)[0]
        if type(self.rule) is Rule:
            return dequantized(self.base, self._weight(), self._run_alone)
        return self.rule.to_matrix(self.base, self._weight())

    def _run_alone(self, x: Tensor) -> Tensor:
        """A layer that has to be measured would meet the adapter in its own forward, if traced."""
        return cast(Tensor, self.run_forward({}, (x,), {}))

    def _bias(self) -> Tensor | None:
        name = self.rule.bias_name
        if self.rule is OPAQUE and name not in self.parts:
            return measured(self.base, self._run_alone)[1]
        return self._value(name) if name in self.parts else self.own(name)

    def _spans(self, x: Tensor) -> Spans:
        """Where `x`, which is the layer's input or output, has the spans of the call."""
        rule, route, is_lookup = self.kind.rule, self._own_route(), not x.is_floating_point()
        features = 1 if rule is None else -rule.feature_axis
        if isinstance(self.base, (RunningNorm, torch.nn.GroupNorm)):
            features = x.ndim - 1
        sizes = tuple(x.shape if is_lookup else x.shape[: max(x.ndim - features, 0)])
        sizes = () if isinstance(x, torch.nn.Parameter) else sizes  # all rows share it
        assert route.extent is not None
        if route.by_token:
            if rule is not None and not (rule.is_matrix_product or rule.name == "embedding"):
                refuse_tokens(self.facts.path, "each of its outputs may read several tokens")
            return find_tokens(self.facts, sizes, *route.extent.shape)
        try:
            return find_rows(
                self.facts,
                sizes,
                route.extent.shape[0],
                is_lookup=is_lookup,
                could_be_tokens=features <= 1 and route.rows_equal_tokens,  # last: it adds no guard
                has_beams=route.generating,
            )
        except RowsLost:
            if not x.ndim or not self.leave_rows():
                raise
        self.route.extent = route.extent[:1]  # the caller has begun to work by span
        return Spans(0, 1)

    def leave_rows(self) -> bool:
        """If all rows get the same from this layer, take a route with one choice, and say so."""
        route = self.route
        if route.extent is None or not self.parts:
            return True
        if route.by_token or torch.compiler.is_compiling():
            return False
        choice = self._choice()
        is_idle = not any(_has_effect(entry, choice) for entry in self.parts.values())
        if not is_idle and any(route.leaders()):
            return False
        self.route = route.of_span(0)
        if is_idle and (single := self.route.choice) is not None:
            single.on = torch.zeros_like(cast(Tensor, single.ids), dtype=torch.bool)
        self._fetch_choice()
        return True

    def _replacement(self, name: str, entry: Replacement) -> Tensor:
        """The entry's value, with its slot axis if it has one."""
        value, original = entry.value, cast(Tensor, self.own(name))
        if value.shape[value.ndim - original.ndim :] != original.shape:
            shapes = f"{tuple(original.shape)}, got {tuple(value.shape)}"
            raise MismatchError(f"{name!r} of {self.facts.path!r}: expected shape {shapes}")
        return value if entry.trained else value.detach()

    def _value(self, name: str, rounded: bool = True) -> Tensor:
        """The tensor that stands in for `name`, with a copy for each span if spans differ."""
        entry, original, extent = self.parts[name], self.own(name), self._own_route().extent
        assert original is not None
        if self.route.by_token and original.ndim > 1:
            refuse_tokens(self.facts.path, f"each token would need a copy of its {name!r}")
        if isinstance(entry, Factors):
            choice = self._choice()
            value = merged_parameter(self.base, original, choice.entry(entry))
        else:
            assert isinstance(entry, Replacement)
            choice = self._choice_with_value(entry)
            value = choice.pick(self._replacement(name, entry))
        if rounded and original.is_floating_point():
            value = value.to(original.dtype)
        if extent is not None:
            value = value.expand(extent.numel(), *original.shape)
        return select(choice.any_on, value, original)

    def _refuse_running_statistics(self, entry: Replacement) -> None:
        if self.base.training and isinstance(self.base, RunningNorm) and not entry.trained:
            raise UnsupportedError(
                f"{self.facts.path!r} updates its running statistics in training, which a bank "
                "or a tensor for enabled= would lose: put it in eval mode, or pass one adapter "
                "and a bool"
            )

    def _for_all_rows(self, name: str) -> Tensor | None:
        if name not in self.parts:
            return self.own(name)
        self._refuse_rows(name)
        return self._value(name)

    def _refuse_rows(self, name: str) -> None:
        if self.route.extent is not None and not self.leave_rows():
            raise RowsLost(
                f"{name!r} of {self.facts.path!r} is used as one tensor for the whole batch, "
                "so it cannot differ by row or token: give each adapter a call of its own",
                self.facts.path,
            )

    def dense(self, name: str) -> Tensor:
        """The module's tensor with all of the adapter folded in."""
        self._enter()
        self._refuse_rows(name)
        value, own = self._for_all_rows(name), self.parts.get("")
        if own is None:
            return cast(Tensor, value)
        choice = self._choice()
        merged = folded(self.rule, self.base, name, value, choice.entry(own))
        dtype = (self._weight() if value is None else value).dtype
        return select(choice.any_on, merged.to(dtype), 0 if value is None else value)


def _has_effect(entry: Entry, choice: Choice) -> bool:
    """False if the entry is a bank's, and only pads the slots that were chosen."""
    if choice.ids is None:
        return True
    slots = choice.ids if choice.on is None else choice.ids.masked_select(choice.on)
    if isinstance(entry, Tokens):
        return bool((entry.ids[slots] >= 0).any())
    assert isinstance(entry, (Factors, Replacement))
    if entry.active is None and (isinstance(entry, Replacement) or entry.magnitude is not None):
        return True
    marks = [entry.active]
    if isinstance(entry, Factors):  # a new adapter's `b` is zero too, but it has a gradient
        if entry.bias is not None and trains(entry.bias):
            return True
        marks += [entry.b, entry.bias, entry.a if trains(entry.b) else None]
    return any(bool(t[slots.unique()].any()) for t in marks if t is not None)
