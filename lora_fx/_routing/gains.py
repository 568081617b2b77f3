"""DoRA's gain, which a serving bank works out ahead, and the check that it is still right.

The gain divides by the norms of the adapted weight's rows, so it holds only for the base weight
that it was worked out from. A layer that has any other works it out in each call.
"""

import weakref
from operator import itemgetter

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._distributed.gather import is_distributed
from .._layers.dense import dora_gain
from .._layers.rules import rule_of
from .._torch.dynamo import Trace, ask_while_tracing
from .._torch.tensors import is_transformed, version
from .._value.entries import Factors, map_tensors


def weight_of(module: nn.Module) -> Tensor | None:
    """The layer's weight, if it keeps all of one from call to call."""
    rule = rule_of(module)
    weight = None if rule is None else module._parameters.get(rule.weight_name)
    return None if weight is None or weight.is_meta or is_distributed(weight) else weight


class Stamp:
    """The state of a weight at one time. A copy of the model that shares its memory has it too."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._version = weakref.ref(weight), version(weight)
        self._storage, self._offset = weakref.ref(weight.untyped_storage()), weight.storage_offset()

    def is_of(self, weight: Tensor | None) -> bool:
        first = self._weight()
        if weight is None or first is None or version(first) != self._version:
            return False
        is_same_memory = weight.untyped_storage() is self._storage()
        return is_same_memory and weight.storage_offset() == self._offset


# For each bank's `excess`, the state of the weight that it is right for.
_STAMPS = WeakIdKeyDictionary()


def is_right_for(excess: Tensor, module: nn.Module) -> bool:
    if torch.compiler.is_dynamo_compiling():  # the tensor is a stand-in, but the layer is real
        return ask_while_tracing(_has_any_stamp, module) is not None
    return not is_transformed() and not is_stale(excess, module)


def _has_any_stamp(_: Trace, module: nn.Module) -> str | None:
    weight, stamps = weight_of(module), list(_STAMPS.data.values())  # other threads add to them
    return "yes" if any(stamp.is_of(weight) for stamp in stamps) else None


def is_stale(excess: Tensor, module: nn.Module) -> bool:
    stamp: Stamp | None = _STAMPS.get(excess)
    return stamp is None or not stamp.is_of(weight_of(module))


def store(f: Factors, module: nn.Module, slots: list[int]) -> None:
    """Work out the gain of these slots of a bank's entry. All its others must be right already."""
    assert f.excess is not None
    weight, rule = weight_of(module), rule_of(module)
    if weight is None or rule is None or weight.device != f.excess.device:
        return
    stamp = Stamp(weight)
    matrix = rule.to_matrix(module, weight) if slots else weight
    for slot in slots:
        own = map_tensors(itemgetter(slot), f)
        f.excess[slot] = dora_gain(matrix, own) - 1
    _STAMPS[f.excess] = stamp
