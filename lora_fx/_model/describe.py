"""What a file needs to know of a model, and an adapter's tensors do not say."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import nn

from .._layers.rules import rule_of
from .._libraries import first
from .._value.entries import Entry, Replacement, untied
from .._value.origin import Origin, Site
from .experts import parameters_of
from .fresh import fresh_tensors, left_out
from .libraries import LIBRARIES
from .tree import owner, suffixes, unwrap, walk

_STANDARD = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


def describe(model: nn.Module, entries: Mapping[str, Entry], full: Iterable[str] = ()) -> Origin:
    """The origin of an adapter with these entries. `full` names the modules trained whole."""
    modules, sites, custom = dict(walk(model)), {}, []
    for key, entry in untied(entries).items():
        path, name = owner(modules, key)
        module, rule = modules[path], rule_of(modules[path])
        if isinstance(entry, Replacement):
            sites[key] = Site("tensor")
        elif name or rule is None:
            names = list(parameters_of(module))
            sites[key] = Site("parameter", order=names.index(name) if name in names else 0)
        elif path and isinstance(modules[path.rpartition(".")[0]], nn.MultiheadAttention):
            sites[key] = Site("attention_out")
        else:
            sites[key] = Site(rule.name, tuple(getattr(module, "kernel_size", ())))
            if not isinstance(module, _STANDARD) and rule.name != "transposed":
                custom.append(key)
    whole = tuple(full)
    adapted = {*sites, *whole}
    lookalikes = [p for p in modules if p not in adapted and adapted.intersection(suffixes(p))]
    places = Counter(id(child) for m in model.modules() for child in m._modules.values())
    fresh = fresh_tensors(modules)
    refusal = next((why for why in fresh.values() if isinstance(why, str)), "")
    unsaved = {} if refusal else left_out(fresh, entries)
    return replace(
        first(library.identity(unwrap(model)) for library in LIBRARIES) or Origin(),
        sites=sites,
        full=whole,
        lookalikes=tuple(lookalikes),
        custom=tuple(custom),
        unsaved=tuple(f"{key!r} {problem}" for key, problem in unsaved.items()),
        refusal=refusal,
        shared=tuple(key for key in sites if key in modules and places[id(modules[key])] > 1),
    )
