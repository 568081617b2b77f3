"""One module's tensors as a call sees them: its own, the adapter's, or one for each row."""

from typing import Any, cast

import torch
from torch import Tensor

from .._errors import RowError, UnsupportedError
from .._layers import lowrank
from .._layers.dense import changed_names, folded
from .._layers.route import Place, Route, Rows, find_rows, select
from .._torch.modules import RunningNorm
from .._value.entries import Entry, Factors, Replacement


class Tensors:
    """`parts` holds the entry for the module under "", and those for its tensors by name."""

    def __init__(
        self, module: Any, cls: Any, parts: dict[str, Entry], route: Route, place: Place
    ) -> None:
        self.module, self.cls, self.parts = module, cls, parts
        self.route, self.place = route, place
        self.derived: dict[str, Any] | None = {} if len(parts) > ("" in parts) else None

    @property
    def names(self) -> tuple[str, ...]:
        return changed_names(self.cls._lora_fx_rule, self.parts)

    def _weight(self) -> Tensor:
        weight: Tensor = self._for_all_rows(self.cls._lora_fx_rule.weight_name)
        return weight

    def _matrix(self) -> Tensor:
        matrix: Tensor = self.cls._lora_fx_rule.to_matrix(self.module, self._weight())
        return matrix

    def _bias(self) -> Tensor | None:
        name = self.cls._lora_fx_rule.bias_name
        return self._value(name) if name in self.parts else getattr(self.module, name, None)

    def _rows(self, x: Tensor) -> Rows:
        rule = self.cls._lora_fx_rule
        features = 1 if rule is None else -rule.feature_axis
        if isinstance(self.module, (RunningNorm, torch.nn.GroupNorm)):
            features = x.ndim - 1
        sizes = tuple(x.shape[: max(x.ndim - features, 0)] if x.is_floating_point() else x.shape)
        sizes = () if isinstance(x, torch.nn.Parameter) else sizes  # all rows share it
        route = self.route._replace(square=False) if features > 1 else self.route
        return find_rows(route, self.place, sizes, x.is_floating_point())

    def _value(self, name: str, rounded: bool = True) -> Tensor:
        """The tensor that stands in for `name`, with a row axis if rows differ."""
        route, original = self.route, getattr(self.module, name)
        entry, on = route.pick(self.parts[name]), route.on
        if isinstance(entry, Factors):
            value = lowrank.merged_parameter(self.module, original, entry)
        else:
            assert isinstance(entry, Replacement)
            value = entry.value if entry.trained else entry.value.detach()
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
        if self.module.training and isinstance(self.module, RunningNorm) and not entry.trained:
            raise UnsupportedError(
                f"{self.place.path!r} updates its running statistics in training, which a bank "
                "or a tensor for enabled= would lose: put it in eval mode, or pass one adapter "
                "and a bool"
            )

    def _for_all_rows(self, name: str) -> Any:
        if name not in self.parts:
            return getattr(self.module, name)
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
        self._refuse_rows(name)
        value, own = self._for_all_rows(name), self.parts.get("")
        if own is None:
            return cast(Tensor, value)
        rule, entry = self.cls._lora_fx_rule, self.route.pick(own)
        merged: Tensor = folded(rule, self.module, name, value, entry)
        dtype = (self._weight() if value is None else value).dtype
        return select(self.route.on, merged.to(dtype), 0 if value is None else value)
