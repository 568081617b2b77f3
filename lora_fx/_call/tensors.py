"""One module's tensors as a call sees them: its own, the adapter's, or one for each row."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from .._errors import MismatchError, RowError, UnsupportedError
from .._layers import lowrank
from .._layers.dense import changed_names, folded
from .._layers.quantized import is_quantized
from .._layers.route import Place, Route, Rows, find_rows, select
from .._layers.rules import Rule
from .._torch.modules import RunningNorm
from .._value.entries import Entry, Factors, Replacement
from .host import Host


class Tensors(Host):
    """`parts` holds the entry for the module under "", and those for its tensors by name."""

    def __init__(self, base: nn.Module, parts: dict[str, Entry], route: Route, place: Place):
        super().__init__(base)
        self.parts, self.route, self.place = parts, route, place
        self.names = changed_names(self.kind.rule, parts)
        self.replaces = len(parts) > ("" in parts)

    @property
    def rule(self) -> Rule:
        assert self.kind.rule is not None
        return self.kind.rule

    def differentiable(self) -> list[Tensor] | None:
        """What `dense` is differentiable in, or None if the caller expects no gradients."""
        if not self.route.training:
            return None
        held = [t for part in (*self.parts.values(), self.route) for t in part]
        found = {id(t): t for t in held if isinstance(t, Tensor) and t.requires_grad}
        # Fake tensors, as `torch.export` makes, cannot be wrapped in a lazy one.
        return [t for t in found.values() if type(t) in (Tensor, nn.Parameter)] or None

    def has_one_matrix(self, name: str) -> bool:
        """Whether `dense` can give this tensor: one for all rows, not packed or grouped."""
        own = self.own(name)
        plain = own is not None and not is_quantized(own)
        return plain and self.route.marker is None and getattr(self.base, "groups", 1) == 1

    def _weight(self) -> Tensor:
        weight: Tensor = self._for_all_rows(self.rule.weight_name)
        return weight

    def _matrix(self) -> Tensor:
        matrix: Tensor = self.rule.to_matrix(self.base, self._weight())
        return matrix

    def _bias(self) -> Tensor | None:
        name = self.rule.bias_name
        return self._value(name) if name in self.parts else self.own(name)

    def _rows(self, x: Tensor) -> Rows:
        rule = self.kind.rule
        features = 1 if rule is None else -rule.feature_axis
        if isinstance(self.base, (RunningNorm, torch.nn.GroupNorm)):
            features = x.ndim - 1
        sizes = tuple(x.shape[: max(x.ndim - features, 0)] if x.is_floating_point() else x.shape)
        sizes = () if isinstance(x, torch.nn.Parameter) else sizes  # all rows share it
        route = self.route._replace(square=False) if features > 1 else self.route
        return find_rows(route, self.place, sizes, x.is_floating_point())

    def _value(self, name: str, rounded: bool = True) -> Tensor:
        """The tensor that stands in for `name`, with a row axis if rows differ."""
        route, original = self.route, self.own(name)
        assert original is not None
        entry, on = route.pick(self.parts[name]), route.on
        if isinstance(entry, Factors):
            value = lowrank.merged_parameter(self.base, original, entry)
        else:
            assert isinstance(entry, Replacement)
            value = entry.value if entry.trained else entry.value.detach()
            if value.shape[value.ndim - original.ndim :] != original.shape:
                shapes = f"{tuple(original.shape)}, got {tuple(value.shape)}"
                raise MismatchError(f"{name!r} of {self.place.path!r}: expected shape {shapes}")
            if entry.active is not None:
                on = entry.active if on is None else on.to(entry.active.device) & entry.active
            if route.stacked or on is not None:
                self._refuse_running_statistics(entry)
        if rounded and original.is_floating_point():
            value = value.to(original.dtype)
        if route.marker is not None:
            value = value.expand(route.marker.shape[0], *original.shape)
        return select(on, value, original)

    def _refuse_running_statistics(self, entry: Replacement) -> None:
        if self.base.training and isinstance(self.base, RunningNorm) and not entry.trained:
            raise UnsupportedError(
                f"{self.place.path!r} updates its running statistics in training, which a bank "
                "or a tensor for enabled= would lose: put it in eval mode, or pass one adapter "
                "and a bool"
            )

    def _for_all_rows(self, name: str) -> Any:
        if name not in self.parts:
            return self.own(name)
        self._refuse_rows(name)
        return self._value(name)

    def _refuse_rows(self, name: str) -> None:
        if self.route.marker is not None:
            raise RowError(
                f"{name!r} of {self.place.path!r} is used as one tensor for the whole batch, "
                "so it cannot differ by row: run each adapter's rows in a call of their own"
            )

    def dense(self, name: str) -> Tensor:
        """The module's tensor with all of the adapter folded in."""
        self.note_reached(self.place.path)
        self._refuse_rows(name)
        value, own = self._for_all_rows(name), self.parts.get("")
        if own is None:
            return cast(Tensor, value)
        rule, entry = self.rule, self.route.pick(own)
        merged: Tensor = folded(rule, self.base, name, value, entry)
        dtype = (self._weight() if value is None else value).dtype
        return select(self.route.on, merged.to(dtype), 0 if value is None else value)
