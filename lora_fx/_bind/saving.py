"""Reading the adapter out of a bound model, however that is wrapped, and what it leaves behind."""

import warnings

from torch import Tensor, nn

from .._errors import LoraWarning, OptionError, listing
from .._libraries import first
from .._model.fresh import left_out
from .._model.placements import PLACEMENTS, is_spread
from .._model.tree import join, walk
from .._model.values import settle
from .._value.adapter import Adapter
from .._value.entries import Replacement, untied
from .bound import Bound, Held
from .samples import differs, has_changed, parameters_of
from .tenants import Tenants


def bound_in(module: nn.Module) -> Bound:
    found = [m for m in module.modules() if isinstance(m, Bound)]
    if len(found) != 1:
        raise OptionError(f"expected a model with one lx.bind module in it, found {len(found)}")
    return found[0]


def adapter_of(module: nn.Module) -> Held:
    """The adapter, or the adapters by name, in order to save it."""
    if isinstance(module, Tenants):
        return dict(module)
    bound = bound_in(module)
    state = first(placement.gathered_slots(module, bound) for placement in PLACEMENTS)
    settle(bound)
    held = bound._lora_fx_adapter_from(state or {})
    for adapter in held.values() if isinstance(held, dict) else [held]:
        if isinstance(adapter, Adapter):
            warn_of_unsaved(bound, adapter, is_sharded=is_spread(module))
    return held


def warn_of_unsaved(bound: Bound, adapter: Adapter, *, is_sharded: bool) -> None:
    if found := outside_adapter(bound, adapter, is_sharded=is_sharded):
        title = "only the adapter is saved, so a reload on the original base will differ"
        way_out = "To keep this model as it is, save lx.merge(bound)."
        problems = [f"{key!r} {problem}" for key, problem in found.items()]
        warnings.warn(listing(title, problems, way_out), LoraWarning, stacklevel=4)


def outside_adapter(bound: Bound, adapter: Adapter, *, is_sharded: bool = False) -> dict[str, str]:
    """The tensors that neither the adapter nor the base's files hold, each with the reason."""
    binding, modules = bound._lora_fx_binding, dict(walk(bound))
    found = left_out(binding.fresh, adapter)
    # A sharding wrapper swaps the tensors for parts of them, and may fill them after `bind`.
    samples = None if is_sharded else binding.samples
    for key, parameter in parameters_of(modules).items():
        cure = f"pass full={key.rpartition('.')[0]!r} to lx.init"
        if parameter.requires_grad:
            found[key] = f"is unfrozen, and training it changes the base itself: {cure}"
        elif samples is not None and (key not in samples or has_changed(parameter, samples[key])):
            found[key] = f"was changed or added after lx.bind: {cure}"
    for path, saved in binding.statistics.items():
        for name, before in saved.items():
            now = getattr(modules.get(path), name, None)
            if isinstance(now, Tensor) and _has_moved(now, before):
                found[join(path, name)] = (
                    f"has moved in training: keep the norm in eval mode, or pass full={path!r} to "
                    "lx.init"
                )
    replaced = {key for key, entry in untied(adapter).items() if isinstance(entry, Replacement)}
    return {key: problem for key, problem in found.items() if key not in replaced}


def _has_moved(statistic: Tensor, before: Tensor) -> bool:
    if statistic.is_meta or before.is_meta or not statistic.is_floating_point():
        return False  # a count of batches changes no output
    return differs(statistic, before)
