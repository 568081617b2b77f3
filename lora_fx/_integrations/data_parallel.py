"""`nn.DataParallel`, which copies every module for each device, anew in each call."""

import copy
from typing import Self

from .._bind.binding import Binding
from .._model.libraries import Mixin, ModelLibrary


class Replicable(Mixin):
    """Mixed into every bound model."""

    _lora_fx_binding: Binding

    def _replicate_for_data_parallel(self) -> Self:
        """A replica gets a plan of its own.

        A plan remembers which objects lead to the adapted layers. Replicas are other objects and
        run side by side in threads, so each would find, and might use, what another had put there.
        """
        replica: Self = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        if "_lora_fx_binding" in vars(self):  # a slice of a bound model has none
            binding = replica._lora_fx_binding = copy.copy(self._lora_fx_binding)
            binding.plan = copy.copy(binding.plan)
            binding.originals = self._lora_fx_binding.originals  # which copying leaves out
        return replica


class DataParallel(ModelLibrary):
    def root_mixins(self, cls: type) -> list[type]:
        return [Replicable]
