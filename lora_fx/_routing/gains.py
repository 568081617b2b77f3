"""DoRA's gain, which a serving bank works out ahead, and the check that it is still right.

The gain divides by the norms of the adapted weight's rows, so it holds only for the base weight and
the factors that it was worked out from. It is kept here, as a cache, and is no part of a selection,
a state dict or a pickle. A layer that finds none for its own tensors works it out in the call.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._distributed.split import Split
from .._layers.dense import dora_gain, gain_of, row_squares
from .._layers.matmul import take
from .._torch.tensors import in_forward_mode, in_function_transform, is_exporting, is_plain, version
from .._value.entries import Factors, map_tensors
from .choice import Choice, is_readable, trains

_SAMPLES = 16


class _Stamp:
    """The state of a tensor at one time. Any other view of all of its memory has it too."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = weakref.ref(tensor), version(tensor)
        self._storage = weakref.ref(tensor.untyped_storage())
        self._extent = tensor.storage_offset(), tensor.numel()

    def is_of(self, tensor: Tensor | None) -> bool:
        first = self._tensor()
        if tensor is None or first is None or version(first) != self._version:
            return False
        extent = tensor.storage_offset(), tensor.numel()
        return tensor.untyped_storage() is self._storage() and extent == self._extent


class _WeightStamp(_Stamp):
    """torch does not count a write through `.data`, so on a CPU a few values are compared too."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        self._sample = None
        if is_readable(values := weight.detach()) and weight.itemsize > 1:
            step = weight.numel() // _SAMPLES | 1  # odd, or all would be from one column
            places = torch.arange(0, weight.numel(), step, device="cpu")
            self._sample = places, values.take(places)

    def is_of(self, tensor: Tensor | None) -> bool:
        first = self._tensor()
        if first is None or not super().is_of(tensor):
            return False
        if self._sample is None:
            return True
        places, values = self._sample
        return super().is_of(first) and torch.equal(first.detach().take(places), values)


def _sources(f: Factors) -> list[Tensor]:
    return [t for t in (f.a, f.b, f.scale, f.magnitude, f.active) if t is not None]


class Stored:
    """The gain less 1 of each slot of a bank's entry, which lasts as long as the entry does."""

    def __init__(self, f: Factors) -> None:
        assert f.magnitude is not None
        self.excess = torch.zeros_like(f.magnitude, dtype=_wide(f.magnitude))
        self._stamps: list[_Stamp] = []
        _STORED[f.magnitude.untyped_storage()] = self
        if f.scale.is_cuda:
            _NEVER_FREED.append(f.scale)

    def is_right_for(self, f: Factors, weight: Tensor | None) -> bool:
        stamps, tensors = self._stamps, [weight, *_sources(f)]
        return len(stamps) == len(tensors) and all(
            stamp.is_of(tensor) for stamp, tensor in zip(stamps, tensors, strict=True)
        )

    def vouch_for(self, f: Factors, weight: Tensor) -> None:
        self._stamps = [_WeightStamp(weight), *map(_Stamp, _sources(f))]


# By the memory of the magnitudes, which a bound model and a compiled graph see in other objects.
_STORED = weakref.WeakKeyDictionary[torch.UntypedStorage, Stored]()
# A CUDA graph reads a stored gain by its address, and is recorded again only if an input has moved.
# A new bank in the very memory of a dead one would get the dead one's gain. So the smallest tensor
# of each entry, with one number for each slot, keeps its place.
_NEVER_FREED: list[Tensor] = []


def _wide(magnitude: Tensor) -> torch.dtype:
    return torch.promote_types(magnitude.dtype, torch.float32)


def excess(
    f: Factors, choice: Choice, weight: Tensor | None, matrix: Callable[[], Tensor]
) -> Tensor:
    """Each span's gain less 1. `weight` is the layer's own, and `matrix` gives it as (out, in)."""
    assert f.magnitude is not None
    ids, is_constant = choice.ids, not trains(f.magnitude) and not in_forward_mode()
    is_program = is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    may_be_stored = is_constant and not is_program and not in_function_transform()
    if ids is not None and f.active is not None and weight is not None and may_be_stored:
        if not torch.compiler.is_compiling():
            return _looked_up(f, ids, weight, matrix)
        if is_plain(weight):  # a quantized one could not be told from its unpacked values
            tensors = [t.detach() for t in (matrix(), *_sources(f))]
            found: Tensor = _look_up_when_run(ids, *tensors)
            return found
    return _worked_out(f, choice, matrix())


def split_excess(f: Factors, choice: Choice, columns: Tensor, split: Split) -> Tensor:
    """The ranks sum by span and not by slot, as their pools may fill slots in different orders."""
    assert f.magnitude is not None
    squares = split.total(choice.pick(row_squares(columns, f)))
    active = None if f.active is None else choice.pick(f.active)
    return gain_of(choice.pick(f.magnitude), active, squares) - 1


def _worked_out(f: Factors, choice: Choice, matrix: Tensor) -> Tensor:
    if choice.ids is None or statically_known_true(choice.ids.numel() <= f.a.shape[0]):
        return dora_gain(matrix, map_tensors(choice.pick, f)) - 1
    return choice.pick(dora_gain(matrix, f) - 1)  # there are fewer slots than spans


def _looked_up(f: Factors, ids: Tensor, weight: Tensor, matrix: Callable[[], Tensor]) -> Tensor:
    assert f.magnitude is not None
    stored = _STORED.get(f.magnitude.untyped_storage())
    if stored is not None and stored.is_right_for(f, weight):
        return take(stored.excess, ids)
    return _worked_out(f, Choice(ids), matrix())


@torch.library.custom_op("lora_fx::dora_excess", mutates_args=())
def _look_up_when_run(
    ids: Tensor,
    matrix: Tensor,
    a: Tensor,
    b: Tensor,
    scale: Tensor,
    magnitude: Tensor,
    active: Tensor,
) -> Tensor:
    """No guard sees a weight's values change, but an operator gets the tensors of each call."""
    f = Factors(a, b, scale, magnitude, active=active)
    return _looked_up(f, ids, matrix, lambda: matrix).to(_wide(magnitude)).contiguous()


@_look_up_when_run.register_fake
def _(ids: Tensor, *tensors: Tensor) -> Tensor:
    magnitude = tensors[-2]
    return magnitude.new_empty((*ids.shape, magnitude.shape[1]), dtype=_wide(magnitude))
