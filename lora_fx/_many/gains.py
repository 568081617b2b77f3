"""Keeping a serving bank's DoRA gains in step with its slots and with the base's weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter

import torch
from torch import Tensor, nn

from .._distributed.gather import is_distributed
from .._layers.dense import dora_gain
from .._layers.rules import Rule, rule_of
from .._model.tree import join, locate
from .._routing.gains import Stored
from .._value.entries import Entry, Factors, map_tensors
from .refill import Held


class _Gain:
    """The stored gain of one entry, with the layer that it is for."""

    def __init__(self, path: str, f: Factors, layer: nn.Module, rule: Rule) -> None:
        self._path, self._f, self._layer, self._rule = path, f, layer, rule
        self._stored = Stored(f)

    def _weight(self) -> Tensor | None:
        """The layer's weight, if it keeps all of one beside the bank from call to call."""
        weight = self._layer._parameters.get(self._rule.weight_name)
        if weight is None or weight.is_meta or is_distributed(weight):
            return None
        return weight if weight.device == self._f.a.device else None

    def is_due(self) -> bool:
        weight = self._weight()
        return weight is not None and not self._stored.is_right_for(self._f, weight)

    def work_out(self, held: Mapping[int, Held | None]) -> None:
        """Each of these slots, given what it holds."""
        weight, excess = self._weight(), self._stored.excess
        slots = [slot for slot, own in held.items() if _has_dora(own, self._path)]
        for slot in held.keys() - slots:
            excess[slot].zero_()
        if weight is not None and slots:
            with torch.no_grad():
                matrix = self._rule.to_matrix(self._layer, weight)
                for slot in slots:
                    excess[slot] = dora_gain(matrix, map_tensors(itemgetter(slot), self._f)) - 1

    def vouch(self) -> None:
        if (weight := self._weight()) is not None:
            self._stored.vouch_for(self._f, weight)


class Gains:
    """Those of a bank's gains that can be worked out ahead. It keeps hold of their layers."""

    def __init__(self, stored: Mapping[str, Entry], model: nn.Module) -> None:
        self._gains: list[_Gain] = []
        for path, f in stored.items():
            layer = locate(model, path)
            if not isinstance(f, Factors) or f.magnitude is None or layer is None:
                continue
            rule = rule_of(layer)
            # Attention takes its weight in slices, and one that the bank replaces differs by slot.
            if rule is None or rule.name == "attention":
                continue
            if join(path, rule.weight_name) not in stored:
                self._gains.append(_Gain(path, f, layer, rule))

    def are_due(self) -> bool:
        return any(gain.is_due() for gain in self._gains)

    def update(self, held: Sequence[Held | None]) -> None:
        """Work out all slots of each layer whose weight or factors have been changed."""
        for gain in self._gains:
            if gain.is_due():
                gain.work_out(dict(enumerate(held)))
                gain.vouch()

    @contextmanager
    def refilling(self, held: Sequence[Held | None], slot: int, new: Held | None) -> Iterator[None]:
        """The block writes to one slot, which leaves the gains of the others right."""
        self.update(held)
        yield
        for gain in self._gains:  # first, so that calls on other slots need not wait for the rest
            gain.vouch()
        for gain in self._gains:
            gain.work_out({slot: new})


def _has_dora(held: Held | None, path: str) -> bool:
    return held is not None and path in held and "magnitude" in held[path][1]
