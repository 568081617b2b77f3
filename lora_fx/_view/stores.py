"""`Stores`: what one call stores on the model, which must get real layers and never their twins.

A twin on the model would give this call's adapter to other threads, and to the plain model.
"""

from collections.abc import Iterable
from types import MethodType
from typing import Any

from torch import nn

from .._model.copies import redirect
from .._model.references import Bookkeeping, References
from .fingerprint import reachable
from .twins import Adaptation, StandsForTensor, Twin


class Stores(Bookkeeping):
    """The twins of one view share one of these. It holds none of them, so it makes no cycle."""

    def __init__(self, layers: Iterable[Adaptation] = ()) -> None:
        self._layers = set(map(id, layers))
        self.values: list[object] = []  # what was stored, which may come to hold a twin later
        self._copied: list[tuple[object, str, object, object]] = []

    def real(self, value: Any) -> object:
        """What a twin, an adapted forward or a lazy tensor of this view stands for."""
        cls = type(value)
        if issubclass(cls, Twin):
            return value._lora_fx_real if value._lora_fx_stores is self else value
        if cls is MethodType:
            layer, name = value.__self__, "forward"
        elif issubclass(cls, StandsForTensor):
            layer, name = value.source
        else:
            return value
        return getattr(layer.base, name) if id(layer) in self._layers else value

    def for_attribute(self, owner: object, name: str, value: object) -> object:
        """What the real object is given for `value`: that, or a copy that leads to real layers."""
        if not self.shows_in([value]):
            self.values.append(value)
            return value
        if (copy := self.real(value)) is value:
            copy = self.without_twins(value, in_place=False)
            self._copied.append((owner, name, value, copy))
        return copy

    def shows_in(self, values: Iterable[object]) -> bool:
        """Whether one of the view's twins is near one of these, as a fingerprint looks."""
        return any(self.real(x) is not x for _, _, x in reachable((0, "", x) for x in values))

    def without_twins(self, value: object, *, in_place: bool) -> object:
        found = References([value], ends=lambda x: self.real(x) is not x).objects
        reals = {key: real for key, x in found.items() if (real := self.real(x)) is not x}
        return redirect(value, reals, in_place=in_place) if reals else value

    def take_out_of(self, model: nn.Module, places: Iterable[object] | None) -> bool:
        """At the end of the call, put the real objects wherever it has left a twin on the model.

        The model is searched only if a twin shows in what was stored or in `places`, or if those
        are not known. Returns whether it was.
        """
        for owner, name, value, copy in self._copied:
            if getattr(owner, name, None) is copy:  # the call may have changed the value since
                setattr(owner, name, self.without_twins(value, in_place=True))
        is_searched = bool(self._copied) or places is None or self.shows_in([*self.values, *places])
        if is_searched:
            self.without_twins(model, in_place=True)
        self.values, self._copied = [], []
        return is_searched
