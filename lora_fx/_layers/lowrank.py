"""The LoRA formula, `y + scale * x @ a.T @ b.T`, in the order of products that is fastest."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import linear

from .._torch.tensors import in_function_transform
from .._value.entries import Factors
from .matmul import Context, apply, as_tokens, cast, is_one_token, per_span, project

# Merge first once the tokens exceed this many times in * out / (in + out), where the two orders
# need the same arithmetic. The margin pays for writing the merged weight.
MERGE_MARGIN = 2
# Up to this rank the merge is a multiply and a sum, which Inductor does in one pass over the
# weight. `addmm` copies the weight first, but has the better loop for a long sum.
FUSED_RANK = 16
# A layer with more outputs than this for each input is a head. Its merged weight would be large,
# and `log_probs` would build it for each chunk.
HEAD_SHAPE = 16

Down = Callable[[Tensor, Tensor, bool], Tensor]  # a `Rule.down` that has been given its module


def low_rank(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    scale: Tensor,
    onto: Tensor | None,
    down: Down | None,
    dtype: torch.dtype,
    exact: bool,
) -> Tensor:
    """The formula itself, for one pair of factors or one pair for each span."""
    h = (project if down is None else down)(x, cast(a, dtype), exact)  # (..., rank)
    b = cast(ungrouped(a, b), dtype)  # (out, rank)
    if onto is not None and not exact:
        return _add_update(onto, h, b, scale)
    change = project(cast(h * per_span(scale, h), dtype), b, exact)  # (..., out)
    return change if onto is None else cast(onto + change, onto.dtype)


def ungrouped(a: Tensor, b: Tensor) -> Tensor:
    """`b` as (out, rank). A grouped convolution's is block-diagonal."""
    count = a.shape[-2] // b.shape[-1]
    if count == 1:
        return b
    blocks = b.unflatten(-2, (count, -1)).unsqueeze(-2)  # (group, out, 1, rank)
    diagonal = torch.eye(count, dtype=torch.bool, device=b.device)[:, None, :, None]
    return torch.where(diagonal, blocks, 0).flatten(-2).flatten(-3, -2)


def _add_update(y: Tensor, h: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    """`y + scale * h @ b.mT`, in the fewest passes over the wide `y`."""
    if is_one_token(h, b):  # calls are what cost here, and scaling last keeps the sum's loop bare
        return cast(torch.addcmul(y, project(h, b), per_span(scale, y)), y.dtype)
    h = cast(h * per_span(scale, h), y.dtype)
    if is_compiling() or not y.is_contiguous():  # Inductor fuses the sum with what follows
        return cast(y + project(h, b), y.dtype)
    accumulate = torch.addmm if b.ndim == 2 else torch.baddbmm
    return cast(accumulate(as_tokens(y, b), as_tokens(h, b), b.mT).view(y.shape), y.dtype)


def adapted_linear(x: Tensor, f: Factors, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The usual case, tuned: one adapter's bare factors on a plain linear layer."""
    a, b, compiling = f.a, f.b, is_compiling()
    is_one = is_one_token(x, a) if compiling else x.numel() == a.shape[1]
    scale = f.scale.detach()
    if compiling and not is_one and _merging_pays(x, weight):
        y = apply(_Merged, x, weight, cast(a, x.dtype), cast(b * scale, x.dtype))
        return y if bias is None else y + bias
    y = linear(x, weight, bias)
    dtype = y.dtype
    if is_one and x.dtype is a.dtype is b.dtype is dtype:
        # The fewest calls, and the least to trace. Inductor makes each `mv` a multiply and a sum.
        y = torch.addcmul(y, b.mv(a.mv(x.ravel())), scale)
        return y if y.dtype is dtype else y.to(dtype)  # CUDA's autocast widens addcmul
    return _add_update(y, project(cast(x, dtype), cast(a, dtype)), cast(b, dtype), scale)


def _merging_pays(x: Tensor, weight: Tensor) -> bool:
    """Only for sizes known when compiling, and in fp32: a narrower weight loses the update."""
    out, width = weight.shape
    if not statically_known_true(x.numel() * (out + width) >= MERGE_MARGIN * out * width * width):
        return False
    if out > HEAD_SHAPE * width:
        return False
    wide = x.dtype is weight.dtype and x.dtype.itemsize >= 4 and x.device.type == "cpu"
    return wide and not (
        weight.requires_grad or torch.is_autocast_enabled("cpu") or in_function_transform()
    )


class _Merged(torch.autograd.Function):
    """`x @ (weight + b @ a).T`, with a backward that never builds the full weight's gradient."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if statically_known_true(a.shape[0] <= FUSED_RANK):
            merged = weight + (b.unsqueeze(-1) * a).sum(1)
        else:
            merged = torch.addmm(weight, b, a)
        ctx.save_for_backward(x, merged, a, b)
        return linear(x, merged)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        x, merged, a, b = ctx.saved_tensors
        tokens, grads = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        return grad @ merged, None, (tokens.T @ (grads @ b)).T, grads.T @ (tokens @ a.T)
