"""`lx.init(start=)`: a larger adapter that has the outputs of a smaller one."""

from collections.abc import Mapping

import torch
from torch import nn

from .._distributed.gather import gather
from .._errors import MismatchError, OptionError
from .._value.adapter import Adapter
from .._value.entries import Entry, Factors, Replacement, Tied, Tokens, follow, pad_rank, revived
from .fit import require_fit
from .tree import join


def starting_entries(model: nn.Module, start: Adapter) -> dict[str, Entry]:
    """Trainable copies, in fp32 or wider."""
    whole = gather(start).detach()
    require_fit(model, whole)
    wide = whole.map(lambda t: t.to(torch.promote_types(t.dtype, torch.float32), copy=True))
    return dict(wide.requires_grad_())


def factors_in(old: Mapping[str, Entry], key: str) -> Factors | None:
    """A layer that follows another gets factors of its own if it is named as a target."""
    entry = old.get(key)
    entry = follow(old[entry.source]) if isinstance(entry, Tied) else entry
    return entry if isinstance(entry, Factors) else None


@torch.no_grad()
def grown(
    key: str, old: Factors, new: Factors, rescale: bool, generator: torch.Generator | None
) -> Factors:
    """`old`'s update at the rank of `new`, and with `rescale` at its scale too."""
    rank = new.a.shape[-2]
    if rank < old.a.shape[-2]:
        raise OptionError(
            f"{key!r} has rank {old.a.shape[-2]} in start, so it cannot grow to {rank}: to cut an "
            "adapter, use lx.combine([start], rank=...)"
        )
    scale = new.scale if rescale or not old.scale else old.scale
    ratio = old.scale / scale.to(old.scale)
    f = revived(pad_rank(old._replace(b=old.b * ratio), rank), generator)
    a, b = [t.to(new.a).contiguous().requires_grad_() for t in (f.a, f.b)]
    bias = None if f.bias is None else (f.bias * ratio).to(a).requires_grad_()
    magnitude = None if f.magnitude is None else f.magnitude.to(a).requires_grad_()
    return f._replace(a=a, b=b, scale=scale, magnitude=magnitude, bias=bias)


def with_the_rest(new: Mapping[str, Entry], old: Mapping[str, Entry]) -> dict[str, Entry]:
    """The new entries, whose factors have grown already, with all else that `start` holds."""
    entries = {**old, **new}
    for key, entry in new.items():
        before = old.get(key)
        if isinstance(entry, Factors) and (before is None or factors_in(old, key) is not None):
            continue
        # A new tie would spread what its source has learned, and new rows start from the base's.
        is_lost = isinstance(entry, Tied) and entry.source in old and before is None
        is_lost = is_lost or (before is None and join(key, "weight") in old)
        if is_lost or (before is not None and type(before) is not type(entry)):
            raise MismatchError(
                f"{key!r} cannot become {type(entry).__name__} and keep the outputs of start: give "
                "the tie=, tokens= and full= that start was made with"
            )
        if isinstance(entry, Tokens) and isinstance(before, Tokens):
            kept, added = before.ids >= 0, ~torch.isin(entry.ids, before.ids)
            rows = torch.cat([before.rows[kept], entry.rows[added]]).detach().requires_grad_()
            entries[key] = Tokens(torch.cat([before.ids[kept], entry.ids[added]]), rows)
        elif isinstance(before, Replacement) and isinstance(entry, Replacement):
            value = before.value.detach().to(entry.value).requires_grad_(entry.trained)
            entries[key] = entry._replace(value=value)
    return entries
