"""`Bound`: the root of a model that carries its adapter."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, cast

from torch import Tensor, nn

from .._errors import LoraWarning, UnsupportedError
from .._model.tree import SLOTS, join, locate
from .._model.values import settle
from .._value.adapter import Adapter, on_parameters
from .._value.entries import Entry, unpack
from .._value.selection import Selection
from .entrance import Entrance
from .slots import Slots
from .tenant_call import tenants_at

Held = Adapter | Selection | dict[str, Adapter] | None


class Bound(Entrance):
    """What `lx.bind` returns. It is also an instance of the model's class, with the same paths."""

    @property
    def adapter(self) -> Any:  # whichever kind was bound
        """The current value of the adapter or selection, on the module's own Parameters.

        For an `AdapterDict`, that very module.
        """
        settle(self)
        if (home := self._lora_fx_binding.home) is not None:
            return tenants_at(self, home)
        return self._lora_fx_adapter_from({})

    def _lora_fx_adapter_from(self, state: Mapping[str, Tensor]) -> Held:
        """The adapter, with the tensors of a state dict in place of the module's own."""
        binding = self._lora_fx_binding
        if not self._lora_fx_below:
            return None
        if binding.home is not None:
            return tenants_at(self, binding.home)._from_state(state, join(binding.home, SLOTS))
        paths = {path for path, _ in binding.keys.values()}
        parts = {path: _parts(self, join(path, SLOTS), state) for path in paths}
        entries = {key: parts[path][name] for key, (path, name) in binding.keys.items()}
        adapter = on_parameters({**entries, **binding.tied}, binding.origin)
        if binding.selection is None:
            return adapter
        return dataclasses.replace(
            binding.selection, layout=adapter.layout, tensors=adapter.tensors
        )

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        yield from super().named_parameters(prefix, recurse, remove_duplicate)
        # Whoever lists them all is about to train them. To find a dtype, one is enough.
        # Inside a call, it is the model's own code that lists them.
        binding = vars(self).get("_lora_fx_binding")
        if binding is not None and binding.is_computed and not self._lora_fx_in_view:
            warnings.warn(
                "this model's adapter was computed from other tensors, so it is not among the "
                "parameters and an optimizer over those would not train it. Optimize its sources "
                "and bind again in each step, or bind adapter.detach().clone().requires_grad_()",
                LoraWarning,
                stacklevel=3,
            )

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Tensor], prefix: str, *args: object, **kwargs: object
    ) -> None:
        """Statistics that come without an adapter are a base's, so calls that are off take them."""
        binding = vars(self).get("_lora_fx_binding")
        if binding is not None and not any(SLOTS in key.split(".") for key in state_dict):
            for path, saved in binding.statistics.items():
                keys = {name: prefix + join(path, name) for name in saved}
                saved.update({n: state_dict[k].clone() for n, k in keys.items() if k in state_dict})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _parts(bound: Bound, path: str, state: Mapping[str, Tensor]) -> dict[str, Entry]:
    slots = cast(Slots, locate(bound, path))
    found = [state.get(join(path, name), getattr(slots, name, None)) for name in slots.fields]
    tensors = [tensor for tensor in found if tensor is not None]
    if tuple(tensor.shape for tensor in tensors) != slots.shapes:
        raise UnsupportedError(
            "a sharding wrapper has flattened the adapter: pass the wrapped model to lx.save, or "
            "read it while it is gathered, as inside FSDP.summon_full_params(wrapped)"
        )
    return unpack(slots.layout, tensors)
