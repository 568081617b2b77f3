"""The same adapter with one rank and one scale, for readers that know no patterns."""

import math
from collections.abc import Mapping

import torch

from .._value.entries import Entry, Factors, groups, pad_rank
from .encode import alpha_for, commonest


def with_one_rank_and_scale(adapter: Mapping[str, Entry]) -> dict[str, Entry]:
    """Ranks are padded with zeros to the highest, and each odd scale is folded into its `b`."""
    factors = {key: entry for key, entry in adapter.items() if isinstance(entry, Factors)}
    if not factors:
        return dict(adapter)
    step = math.lcm(*map(groups, factors.values()))  # a convolution's groups divide its rank
    rank = step * math.ceil(max(f.a.shape[-2] for f in factors.values()) / step)
    scales = [(f.scale.item(), f.scale.dtype) for f in factors.values() if f.scale]
    usual = alpha_for(*commonest(scales, (1.0, torch.float32)), rank) / rank
    return {**adapter, **{key: pad_rank(at_scale(f, usual), rank) for key, f in factors.items()}}


def at_scale(f: Factors, scale: float) -> Factors:
    """The same update with this scale. The difference is folded into `b`."""
    if f.scale != f.scale.new_tensor(scale):
        # In half precision the product would be rounded, and could overflow.
        ratio, dtype = f.scale.item() / scale, torch.promote_types(f.b.dtype, torch.float32)
        bias = None if f.bias is None else f.bias.to(dtype) * ratio
        f = f._replace(a=f.a.to(dtype), b=f.b.to(dtype) * ratio, bias=bias)
    return f._replace(scale=torch.tensor(scale, dtype=torch.float64))
