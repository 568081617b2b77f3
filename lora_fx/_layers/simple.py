"""The usual case, tuned: one adapter's bare factors on a plain `nn.Linear`.

`lowrank.adapted` gives the same result. Here the order of the products is chosen by shape.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import linear

from .._torch.tensors import in_function_transform
from .._value.entries import Factors
from .lowrank import has_dropout
from .products import add_update, cast, is_one_token, project

# Merge first once the tokens exceed this many times in * out / (in + out), where the two orders
# need the same arithmetic. The margin pays for writing the merged weight.
MERGE_MARGIN = 2
# Up to this rank the merge is a multiply and a sum, which Inductor does in one pass over the
# weight. `addmm` copies the weight first, but has the better loop for a long sum.
FUSED_RANK = 16


def applies(module: Any, f: Factors) -> bool:
    if f.magnitude is not None or f.bias is not None or f.compute_dtype is not None:
        return False
    own = module._parameters
    plain = type(own.get("weight")) is nn.Parameter and "bias" in own
    return plain and not has_dropout(module, f)


def adapted(module: Any, f: Factors, x: Tensor) -> Tensor:
    weight, bias = module._parameters["weight"], module._parameters["bias"]
    scale = f.scale.detach()
    compiling = is_compiling()
    if compiling and _merging_pays(x, weight):
        function: Any = _Merged
        y: Tensor = function.apply(x, weight, cast(f.a, x.dtype), cast(f.b * scale, x.dtype))
        return y if bias is None else y + bias
    y = linear(x, weight, bias)
    dtype = y.dtype
    if not compiling and is_one_token(x, f.a) and x.dtype is f.a.dtype is f.b.dtype is dtype:
        update = f.b.mv(f.a.mv(x.reshape(-1)))  # the fewest calls
        return cast(torch.addcmul(y, update, scale), dtype)  # CUDA's autocast widens addcmul
    return add_update(y, project(cast(x, dtype), cast(f.a, dtype)), cast(f.b, dtype), scale)


def _merging_pays(x: Tensor, weight: Tensor) -> bool:
    """Only for sizes known when compiling, and in fp32: a narrower weight loses the update."""
    out, width = weight.shape
    if not statically_known_true(x.numel() * (out + width) >= MERGE_MARGIN * out * width * width):
        return False
    wide = x.dtype is weight.dtype and x.dtype.itemsize >= 4 and x.device.type == "cpu"
    return wide and not (
        weight.requires_grad or torch.is_autocast_enabled("cpu") or in_function_transform()
    )


class _Merged(torch.autograd.Function):
    """`x @ (weight + b @ a).T`, with a backward that never builds the full weight's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if statically_known_true(a.shape[0] <= FUSED_RANK):
            merged = weight + (b.unsqueeze(-1) * a).sum(1)
        else:
            merged = torch.addmm(weight, b, a)
        ctx.save_for_backward(x, merged, a, b)
        return linear(x, merged)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        x, merged, a, b = ctx.saved_tensors
        tokens, grads = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        return grad @ merged, None, (tokens.T @ (grads @ b)).T, grads.T @ (tokens @ a.T)
