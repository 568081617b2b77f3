"""A new plain model with the update folded in. The original is never touched."""

import warnings
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from .._distributed.gather import is_distributed, of_rows, shard_like
from .._errors import LoraWarning, UnsupportedError, listing
from .._layers.dense import changed_names, folded, merged_parameter
from .._layers.quantized import is_quantized
from .._layers.rules import OPAQUE, rule_of
from .._value.adapter import Adapter
from .._value.entries import Entry, Factors, Replacement, Tied, map_tensors, untied
from .bypass import bypass_of
from .exposure import Exposure
from .fit import require_fit
from .libraries import LIBRARIES
from .owned import owned_copy
from .placements import PLACEMENTS
from .plain import dequantize_layers, own_storage
from .references import References
from .tree import Modules, join, owner, walk
from .values import values_of

# Warn when rounding moves a layer's update by more than this share of its norm.
LOST_SHARE = 0.1

Parts = dict[str, Entry]  # under "" for a module itself, else by the name of its tensor


def merged_copy(
    model: nn.Module, adapter: Adapter, apart_from: nn.Module | None, dequantize: bool
) -> nn.Module:
    """The result shares each untouched weight with `model`, but no storage with `apart_from`."""
    entries = untied(adapter)
    require_fit(model, entries)
    merged = owned_copy(model, requires_grad=lambda parameter: parameter.requires_grad)
    modules = dict(walk(merged))
    parts: dict[int, tuple[str, Parts]] = {}
    for key, entry in entries.items():
        path, name = owner(modules, key)
        parts.setdefault(id(modules[path]), (path, {}))[1][name] = entry
    _require_no_bypass(model, merged, [path for path, _ in parts.values()])
    if dequantize:
        dequantize_layers(merged)
        modules = dict(walk(merged))
    if opaque := [repr(path) for path, _ in parts.values() if rule_of(modules[path]) is OPAQUE]:
        title = "these layers are quantized in a way that cannot hold the update"
        raise UnsupportedError(listing(title, opaque, "Pass dequantize=True, or run it unmerged."))
    changed = [
        tensor
        for path, own in parts.values()
        for name in changed_names(rule_of(modules[path]), own)
        if (tensor := getattr(modules[path], name)) is not None
    ]
    lost: dict[str, float] = {}
    with ExitStack() as contexts:
        for placement in PLACEMENTS:
            contexts.enter_context(placement.while_merging(model, merged, changed))
        ties = _tied_groups(modules)
        tied = {key for keys in ties for key in keys}
        for path, own in parts.values():
            _merge_module(path, modules[path], own, tied, lost)
        _keep_following(modules, adapter, ties)
        _settle_ties(modules, ties)
        if apart_from is not None:
            own_storage(merged, apart_from)
    if lost:
        worst = max(lost, key=lambda key: lost[key])
        warnings.warn(
            f"rounding to the base's dtype lost {lost[worst]:.0%} of the update of {worst!r}, and "
            f"over {LOST_SHARE:.0%} in {len(lost)} tensor(s) in all. Merge into an fp32 copy of "
            "the model, or run the adapter unmerged",
            LoraWarning,
            stacklevel=4,
        )
    return merged


def _require_no_bypass(model: nn.Module, merged: nn.Module, paths: list[str]) -> None:
    """The merged model must not lead back to the base's layers. There is no call to audit."""
    modules = dict(walk(model))
    problems = Exposure(References([merged]), {path: modules[path] for path in paths}).ways
    for path in filter(None, paths):
        above, _, name = path.rpartition(".")
        if (reason := bypass_of(modules[above], name)) is not None:
            problems.append(f"{path!r}: {reason}")
    if problems:
        way_out = "Keep such references on the model itself, or leave these layers out."
        title = "the merged model would run base layers in place of merged ones"
        raise UnsupportedError(listing(title, problems, way_out))


def _merge_module(
    path: str, module: nn.Module, parts: Parts, tied: set[str], lost: dict[str, float]
) -> None:
    rule = rule_of(module)
    weight_name = "" if rule is None else rule.weight_name
    for name in dict.fromkeys(changed_names(rule, parts)):
        key, old = join(path, name), getattr(module, name)
        if old is not None and (
            is_quantized(old) or old.is_meta or name not in module._parameters | module._buffers
        ):
            raise UnsupportedError(
                f"{key!r} is quantized, offloaded or computed, so it cannot hold the update. Pass "
                "dequantize=True for a quantized base and quantize that, or load the model plainly"
            )
        start = None if old is None else values_of(module, name)
        like = values_of(module, weight_name) if start is None else start
        assert like is not None
        exact = exact_tensor(module, name, start, like.device, parts)
        value = exact.to(like.dtype, memory_format=torch.contiguous_format, copy=True)
        if value.is_floating_point() and (share := _lost(exact, value, start)) > LOST_SHARE:
            lost[key] = share
        if value.itemsize > 1 and value.isinf().any() and not exact.isinf().any():
            raise UnsupportedError(f"{key!r} overflows {value.dtype}: merge into a wider model")
        model_tensor = getattr(module, weight_name) if old is None else old
        if is_distributed(model_tensor):
            placements = model_tensor.placements if old is not None else of_rows(model_tensor)
            value = shard_like(value, model_tensor.device_mesh, placements)
        if name in module._buffers:
            module._buffers[name] = value
        elif type(old) is nn.Parameter and key not in tied:
            old.data = value  # the copy's own object, so whatever else holds it follows
        else:
            module._parameters[name] = nn.Parameter(value, model_tensor.requires_grad)
        if old is None:
            warnings.warn(
                f"lora_bias gave {path!r} a bias that the model's config does not have, so "
                "from_pretrained would drop it: keep this model, or its state dict",
                LoraWarning,
                stacklevel=5,
            )


def exact_tensor(
    module: nn.Module, name: str, start: Tensor | None, device: torch.device, parts: Parts
) -> Tensor:
    """The module's tensor `name` with its entries folded in, before any rounding."""
    own = {n: map_tensors(lambda t: t.to(device), entry) for n, entry in parts.items()}
    exact, part = start, own.get(name)
    if isinstance(part, Replacement):
        exact = part.value
    elif isinstance(part, Factors) and start is not None:
        exact = merged_parameter(module, start, part)
    if "" in own:
        exact = folded(rule_of(module), module, name, exact, own[""])
    assert exact is not None
    return exact


def _lost(exact: Tensor, rounded: Tensor, start: Tensor | None) -> float:
    update = float((exact if start is None else exact - start.to(exact.dtype)).norm())
    return float((rounded.to(exact.dtype) - exact).norm()) / update if update else 0.0


def _tied_groups(modules: Modules) -> list[list[str]]:
    """The paths of each parameter that has several."""
    groups: dict[int, list[str]] = {}
    for path, module in modules.items():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                groups.setdefault(id(parameter), []).append(join(path, name))
    return [keys for keys in groups.values() if len(keys) > 1]


def _keep_following(modules: Modules, adapter: Adapter, ties: list[list[str]]) -> None:
    """A head that follows its embedding is equal to it, though rounding may say otherwise."""
    for key, entry in adapter.items():
        if isinstance(entry, Tied):
            pair = {join(key, "weight"), join(entry.source, "weight")}
            if any(pair <= set(keys) for keys in ties) and pair.isdisjoint(adapter):
                modules[key].weight = modules[entry.source].weight


def _settle_ties(modules: Modules, ties: list[list[str]]) -> None:
    """Keep tied what came out equal, and tell the model's library about what did not."""
    split: set[str] = set()
    for keys in ties:
        kept: list[nn.Parameter] = []
        for key in keys:
            path, _, name = key.rpartition(".")
            value = modules[path].get_parameter(name)
            same = next((t for t in kept if t is value or torch.equal(t, value)), None)
            kept += [value] if same is None else []
            modules[path]._parameters[name] = value if same is None else same
        split.update(keys if len(kept) > 1 else ())
    for library in LIBRARIES if split else ():
        library.after_untying(modules, split)
