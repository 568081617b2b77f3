"""`lx.merge`: a new plain model with the update folded in. The original is never touched."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._bind.bound import Entrance
from .._distributed.gather import gather, is_distributed, shard_like
from .._errors import LoraWarning, UnsupportedError
from .._integrations.fsdp import assign, shard_as, unsharded_skeleton
from .._layers.dense import changed_names, folded
from .._layers.lowrank import merged_parameter
from .._layers.quantized import is_quantized
from .._layers.rules import rule_of
from .._torch.modules import FSDP1
from .._value.adapter import Adapter
from .._value.entries import Entry, Factors, Replacement, Tied, map_tensors, untied
from .fit import require_fit
from .owned import owned_copy
from .tree import is_a, is_spread, join, owner, walk
from .values import values_of

# Warn when rounding moves a layer's update by more than this share of its norm.
LOST_SHARE = 0.1


@torch.no_grad()
def merge(model: nn.Module, adapter: Adapter) -> Any:
    """A model of the same class whose weights hold the update, summed in fp32.

    It shares the storage of every untouched weight. An FSDP2 model gives an FSDP2 model, and then
    every rank must call this.
    """
    adapter = gather(adapter)
    entries = untied(adapter)
    require_fit(model, entries)
    if any(FSDP1 in m._modules or isinstance(m, Entrance) for m in model.modules()):
        raise UnsupportedError("merge into the plain model, before lx.bind or FSDP (FSDP2 is fine)")
    for module in model.modules():
        if is_a(module, "torch", "FSDPModule"):
            module.reshard()  # type: ignore[operator]
    merged = owned_copy(model, requires_grad=lambda parameter: parameter.requires_grad)
    if is_spread(model):
        unsharded_skeleton(merged)
    modules = dict(walk(merged))
    parts: dict[int, tuple[str, dict[str, Entry]]] = {}
    for key, entry in entries.items():
        path, name = owner(modules, key)
        parts.setdefault(id(modules[path]), (path, {}))[1][name] = entry

    before = {
        join(p, n): t for p, m in modules.items() for n, t in m._parameters.items() if t is not None
    }
    lost: dict[str, float] = {}
    for path, own in parts.values():
        _merge_module(path, modules[path], own, lost)
    for key, entry in adapter.items():
        if isinstance(entry, Tied):  # equal by construction, though rounding may say otherwise
            weight, source = join(key, "weight"), join(entry.source, "weight")
            if (
                weight in before
                and before[weight] is before.get(source)
                and not {weight, source} & {*adapter}
            ):
                modules[key].weight = modules[entry.source].weight
    _settle_ties(modules, before)
    if is_spread(model):
        shard_as(model, merged)
    if lost:
        worst = max(lost, key=lambda key: lost[key])
        warnings.warn(
            f"rounding to the base's dtype lost {lost[worst]:.0%} of the update of {worst!r}, and "
            f"over {LOST_SHARE:.0%} in {len(lost)} tensor(s) in all. Merge into an fp32 copy of "
            "the model, or run the adapter unmerged",
            LoraWarning,
            stacklevel=3,
        )
    return merged


def _merge_module(path: str, module: Any, parts: dict[str, Entry], lost: dict[str, float]) -> None:
    rule = rule_of(module)
    for name in dict.fromkeys(changed_names(rule, parts)):
        key, old = join(path, name), getattr(module, name)
        if old is not None and (
            is_quantized(old) or old.is_meta or name not in module._parameters | module._buffers
        ):
            raise UnsupportedError(
                f"{key!r} is quantized, offloaded or computed, so it cannot hold the update. "
                "Merge into the model loaded plainly, in full or half precision, and quantize that"
            )
        start = None if old is None else values_of(module, name)
        like: Any = start if start is not None else values_of(module, rule.weight_name)  # type: ignore[union-attr]
        own = {n: map_tensors(lambda t: t.to(like.device), e) for n, e in parts.items()}  # noqa: B023
        exact: Any = start
        if isinstance(part := own.get(name), Replacement):
            exact = part.value
        elif isinstance(part, Factors):
            exact = merged_parameter(module, like, part)
        if "" in own:
            exact = folded(rule, module, name, exact, own[""])
        value = exact.to(like.dtype, memory_format=torch.contiguous_format, copy=True)
        if value.is_floating_point() and (share := _lost(exact, value, start)) > LOST_SHARE:
            lost[key] = share
        if value.isinf().any() and not exact.isinf().any():
            raise UnsupportedError(f"{key!r} overflows {value.dtype}: merge into a wider model")
        spread = old if old is not None else getattr(module, rule.weight_name)  # type: ignore[union-attr]
        if is_distributed(spread):
            value = shard_like(value, spread.device_mesh, spread.placements)
        if name in module._buffers:
            module._buffers[name] = value
        else:
            module._parameters[name] = nn.Parameter(value, spread.requires_grad)
        if old is None:
            warnings.warn(
                f"lora_bias gave {path!r} a bias that the model's config does not have, so "
                "from_pretrained would drop it: keep this model, or its state dict",
                LoraWarning,
                stacklevel=4,
            )


def _lost(exact: Tensor, rounded: Tensor, start: Tensor | None) -> float:
    update = float((exact if start is None else exact - start.to(exact.dtype)).norm())
    return float((rounded.to(exact.dtype) - exact).norm()) / update if update else 0.0


def _settle_ties(modules: dict[str, Any], before: dict[str, nn.Parameter]) -> None:
    """Keep tied what came out equal, and tell transformers about what did not."""
    groups: dict[int, list[str]] = {}
    for key, parameter in before.items():
        groups.setdefault(id(parameter), []).append(key)
    split: set[str] = set()
    for keys in groups.values():
        kept: list[Tensor] = []
        for key in keys if len(keys) > 1 else ():
            path, _, name = key.rpartition(".")
            value = modules[path]._parameters[name]
            same = next((t for t in kept if t is value or torch.equal(t, value)), None)
            kept += [value] if same is None else []
            modules[path]._parameters[name] = value if same is None else same
        split.update(keys if len(kept) > 1 else ())
    for path, module in modules.items() if split else ():
        if is_a(module, "transformers", "PreTrainedModel"):
            _untie_config(module, {key.removeprefix(f"{path}.") for key in split})


def _untie_config(model: Any, split: set[str]) -> None:
    """Make a reload agree. With the flag off every tie is gone, so each needs its own copy."""
    ties = {**model.get_expanded_tied_weights_keys(), **model.all_tied_weights_keys}
    if not split & ties.keys():
        return
    # T5 reads the flag as "scale the decoder's output"; it unties on reload where values differ.
    has_flag = not hasattr(model.config, "scale_decoder_outputs")
    if has_flag:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )
    for target, source in list(ties.items()):
        value = model.get_parameter(target)
        if has_flag or value is not model.get_parameter(source):
            assign(model, target, nn.Parameter(value.clone(), value.requires_grad))
            del ties[target]
    model.all_tied_weights_keys, model._tied_weights_keys = ties, dict(ties)
