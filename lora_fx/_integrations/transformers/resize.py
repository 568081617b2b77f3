"""`resize_token_embeddings` on a bound model: the adapter grows with it, and holds the new rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._bind.bound import Bound
from ..._bind.reference import bind_like
from ..._bind.samples import parameters_of, sample
from ..._bind.unbind import unbind
from ..._errors import UnsupportedError
from ..._model.copies import redirect
from ..._model.describe import describe
from ..._model.init import ties
from ..._model.placements import is_spread
from ..._model.tree import Modules, join, owner, walk
from ..._model.values import placement, replacement
from ..._value.adapter import Adapter
from ..._value.entries import Entry, Factors, Replacement, Tied, Tokens, untied


@torch.no_grad()
def resize(bound: Bound, resize_plain: Callable[[Any], object]) -> None:
    """Resize a plain copy and bind that, so that a refusal leaves `bound` as it was."""
    binding = bound._lora_fx_binding
    if is_spread(bound) or binding.selection is not None or binding.is_computed:
        raise UnsupportedError(
            "cannot resize a bound model that is sharded, or whose adapter is a selection or "
            "computed from others: resize the base first, then call lx.init and lx.bind"
        )
    plain, adapter = unbind(bound)
    shapes = {key: p.shape for key, p in parameters_of(dict(walk(plain))).items()}
    resize_plain(plain)
    modules = dict(walk(plain))
    after = parameters_of(modules)
    old_sizes = {k: shapes[k][0] for k, p in after.items() if shapes.get(k, p.shape) != p.shape}
    if not old_sizes:
        return
    grown = None
    if isinstance(adapter, Adapter):
        entries = _resized(modules, adapter.detach(), old_sizes)
        is_trained = any(parameter.requires_grad for parameter in bound.parameters())
        _hold_new_rows(modules, entries, old_sizes, is_trained)
        grown = Adapter(entries, origin=describe(plain, entries, adapter.origin.full))
    _become(bound, bind_like(bound, plain, grown))
    if binding.samples is not None:
        now = parameters_of(dict(walk(bound)))
        bound._lora_fx_binding.samples = binding.samples | {k: sample(now[k]) for k in old_sizes}


def _resized(modules: Modules, adapter: Adapter, old_sizes: dict[str, int]) -> dict[str, Entry]:
    entries = dict(adapter)
    for key, entry in adapter.items():
        path, name = owner(modules, key)
        module, old = modules[path], old_sizes.get(join(path, name or "weight"))
        if old is None:
            continue
        table: Tensor = getattr(module, name or "weight")
        if isinstance(entry, Replacement):
            value = torch.cat([entry.value[: len(table)], table[old:].to(entry.value)])
            entries[key] = entry._replace(value=value)
        elif isinstance(entry, Tokens):
            kept, new = entry.ids < len(table), torch.arange(old, max(old, len(table)))
            ids = torch.cat([entry.ids[kept], new.to(entry.ids)])
            entries[key] = Tokens(ids, torch.cat([entry.rows[kept], table[old:].to(entry.rows)]))
        elif isinstance(entry, Factors):
            is_lookup = isinstance(module, nn.Embedding) and not name
            entries[key] = _padded(key, entry, len(table) - old, is_lookup)
    return entries


def _padded(key: str, f: Factors, extra: int, is_lookup: bool) -> Factors:
    """The update for a new token starts at zero. A negative `extra` cuts tokens off."""
    if f.magnitude is not None:
        raise UnsupportedError(
            f"{key!r} has DoRA, whose norms a resize would change: resize the base before lx.init"
        )
    if is_lookup:
        return f._replace(a=F.pad(f.a, (0, extra)))
    bias = None if f.bias is None else F.pad(f.bias, (0, extra))
    return f._replace(b=F.pad(f.b, (0, 0, 0, extra)), bias=bias)


def _hold_new_rows(
    modules: Modules, entries: dict[str, Entry], old_sizes: dict[str, int], is_trained: bool
) -> None:
    """The new rows are random, so an adapter that lacked them would not reload to this model."""
    first = {id(module): path for path, module in reversed(modules.items())}
    taken = {id(modules[key]): key for key in entries if key in modules}
    tables = [taken.get(id(m), path) for path, m in modules.items() if first[id(m)] == path]
    tables = [path for path in tables if join(path, "weight") in old_sizes]
    frozen: dict[int, str] = {}
    for path in sorted(tables, key=lambda path: not isinstance(modules[path], nn.Embedding)):
        module, key = modules[path], join(path, "weight")
        weight, old, own = module.get_parameter("weight"), old_sizes[key], untied(entries).get(path)
        if len(weight) < old or key in entries or isinstance(own, Tokens):
            continue
        if own is None:
            rows = weight[old:].to(*placement(module), copy=True).requires_grad_(is_trained)
            entries[path] = Tokens(torch.arange(old, len(weight), device=rows.device), rows)
            for follower, tie in ties(modules, {path: entries[path]}, everything=False).items():
                if entries.keys().isdisjoint((follower, join(follower, "weight"))):
                    entries[follower] = tie
        # A layer has factors or token rows, not both. So the table is kept whole, as PEFT keeps it.
        elif (source := frozen.setdefault(id(weight), key)) != key:
            entries[key] = Tied(source)
        else:
            entries[key] = replacement(module, "weight", weight, trained=False)


def _become(bound: Bound, new: Bound) -> None:
    """Give `bound` the contents of `new`, but keep its Parameters: an optimizer may hold them."""
    own = dict(nn.Module.named_parameters(bound, remove_duplicate=False))
    stand_ins: dict[int, object] = {id(new): bound}
    for name, parameter in nn.Module.named_parameters(new):
        if (kept := own.get(name)) is not None:
            if kept.shape != parameter.shape:
                # While an earlier output is alive, autograd holds on to the old shape and refuses
                # the next gradient. Only a change of dtype makes it let go.
                kept.data = kept.new_empty(0, dtype=torch.complex64)
                kept.data, kept.grad = parameter.data, None
            stand_ins[id(parameter)] = kept
    state = dict(redirect(vars(new), stand_ins, in_place=True))
    vars(bound).clear()
    vars(bound).update(state)
