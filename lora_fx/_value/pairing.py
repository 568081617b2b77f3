"""Which scales, token ids and buffers the result of a `map` over several adapters takes."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._errors import LoraWarning, listing
from .._torch.tensors import is_transformed
from .entries import Entry, is_trained, tensors_of, with_fields
from .transfer import on_host

Data = dict[tuple[str, str], Tensor]  # the tensors that are not trained, by path and field


def carried(adapters: Sequence[Mapping[str, Entry]]) -> dict[str, Entry]:
    """The first adapter's entries, with the data of the first that is not a gradient."""
    data, *others = [_data(entries) for entries in adapters]
    if not is_transformed():
        _warn_if_unlike([data, *others])
    for other in others if data else ():
        is_gradient = _is_zero(data)  # a tensor, as under `vmap` there is no reading it
        for key, mine in data.items():
            if key in other and other[key].shape in (mine.shape, mine.shape[1:]):
                data[key] = torch.where(is_gradient.to(mine.device), other[key].to(mine), mine)
    return {
        path: with_fields(entry, {k: data[path, k] for k in entry._fields if (path, k) in data})
        for path, entry in adapters[0].items()
    }


def _data(entries: Mapping[str, Entry]) -> Data:
    return {
        (path, field): tensor
        for path, entry in entries.items()
        for field, tensor in tensors_of(entry).items()
        if not is_trained(entry, field)
    }


def _is_zero(data: Data) -> Tensor:
    """Data gets no gradient, so a gradient's is all zeros. Scales are enough to tell."""
    tensors = [t for (_, field), t in data.items() if field == "scale"] or list(data.values())
    return ~torch.cat([t.flatten().to(tensors[0].device) for t in tensors]).any()


def _warn_if_unlike(adapters: list[Data]) -> None:
    """Factors mean something else at another scale, and rows for other tokens."""
    known: list[dict[tuple[str, str], list[float]]] = []
    for data in adapters:
        small = {key: t for key, t in data.items() if key[1] in ("scale", "ids")}
        if all(type(t) is Tensor and not t.is_meta for t in small.values()):
            values = [t.float().flatten().tolist() for t in on_host(list(small.values()))]
            known += [dict(zip(small, values, strict=True))] if any(map(any, values)) else []
    odd = [
        f"{path!r} has {field} {mine} and {other[path, field]}"
        for other in known[1:]
        for (path, field), mine in known[0].items()
        if len(theirs := other.get((path, field), [])) == len(mine) and theirs != mine
    ]
    if odd:
        title = "map pairs the trained tensors as they are and keeps the first scales and ids, but"
        way_out = "lx.combine adds updates of any scales."
        warnings.warn(listing(title, odd, way_out), LoraWarning, stacklevel=4)
