"""`nn.MultiheadAttention` with its projections as calls, so they can stay low-rank.

The stock module hands its weights to one fused function, which leaves no place for an update.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def attend(
    module: nn.MultiheadAttention,
    project: Callable[[Tensor, slice], Tensor],
    bias_kv: tuple[Tensor | None, Tensor | None],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The module's forward. `project(x, part)` gives that slice of the packed projection of x."""
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is only a hint: nn.MultiheadAttention needs attn_mask too")
    batched, width, heads = query.ndim == 3, module.embed_dim, module.num_heads

    def batch_first(x: Tensor) -> Tensor:
        return x.unsqueeze(0) if not batched else x if module.batch_first else x.transpose(0, 1)

    if query is key and key is value:
        q, k, v = project(batch_first(query), slice(None)).chunk(3, dim=-1)
    else:
        q, k, v = [
            project(batch_first(x), slice(i * width, (i + 1) * width))
            for i, x in enumerate((query, key, value))
        ]
    batch, sources = k.shape[:2]
    if bias_kv[0] is not None and bias_kv[1] is not None:
        k = torch.cat([k, bias_kv[0].expand(batch, 1, width).to(k.dtype)], dim=1)
        v = torch.cat([v, bias_kv[1].expand(batch, 1, width).to(v.dtype)], dim=1)
    if module.add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    mask = None
    if attn_mask is not None:
        mask = _additive(attn_mask, q.dtype)
        mask = mask.unflatten(0, (batch, heads)) if mask.ndim == 3 else mask
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, q.dtype).reshape(batch, 1, 1, sources)
        mask = padding if mask is None else mask + padding
    if mask is not None:
        mask = F.pad(mask, (0, k.shape[1] - sources))

    q, k, v = [x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v)]
    rate, weights = module.dropout if module.training else 0.0, None
    if need_weights:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), rate)
        mixed = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, rate)
    output = module.out_proj(mixed.transpose(1, 2).flatten(2))
    if not batched:
        return output[0], None if weights is None else weights[0]
    return output if module.batch_first else output.transpose(0, 1).contiguous(), weights


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return (mask if mask.is_floating_point() else torch.where(mask, -torch.inf, 0.0)).to(dtype)
