"""Keeping a serving bank's DoRA gains in step with its slots and with the base's weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from .._layers.rules import rule_of
from .._model.tree import join, locate
from .._routing import gains
from .._value.entries import Entry, Factors
from .refill import Held


def make_room(stored: dict[str, Entry], model: nn.Module) -> dict[str, nn.Module]:
    """Give an `excess` to each entry whose gain can be worked out ahead. Return their layers."""
    layers = {}
    for path, f in stored.items():
        layer = locate(model, path)
        if not isinstance(f, Factors) or f.magnitude is None or layer is None:
            continue
        rule = rule_of(layer)
        # Attention takes its weight in slices, and a weight that the bank replaces differs by slot.
        if rule is None or rule.name == "attention" or join(path, rule.weight_name) in stored:
            continue
        if gains.weight_of(layer) is not None:
            wide = torch.promote_types(f.magnitude.dtype, torch.float32)
            stored[path] = f._replace(excess=torch.zeros_like(f.magnitude, dtype=wide))
            layers[path] = layer
    return layers


class Gains:
    """A bank's entries that have an `excess`, each with its layer."""

    def __init__(self, layers: Mapping[str, nn.Module], stored: Mapping[str, Entry]) -> None:
        self._entries = [
            (path, layers[path], f, f.excess)
            for path, f in stored.items()
            if isinstance(f, Factors) and f.excess is not None
        ]

    def are_stale(self) -> bool:
        return any(gains.is_stale(excess, layer) for _, layer, _, excess in self._entries)

    def update(self, held: Sequence[Held | None], filled: int | None = None) -> None:
        """Work out the slot that was just `filled`, and all slots of a layer that has changed."""
        for path, layer, f, excess in self._entries:
            is_stale = gains.is_stale(excess, layer)
            due = range(len(held)) if is_stale else [] if filled is None else [filled]
            slots = [slot for slot in due if _has_dora(held[slot], path)]
            with torch.inference_mode(excess.is_inference()), torch.no_grad():
                gains.store(f, layer, slots)


def _has_dora(held: Held | None, path: str) -> bool:
    return held is not None and path in held and "magnitude" in held[path][1]
