"""Reading a quantized linear layer's matrix from its outputs, with no knowledge of its packing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._errors import UnsupportedError

Run = Callable[[Tensor], Tensor]

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# How far a layer may be from its matrix on other inputs, which it may round: in all, and in gain.
_NOISE, _GAIN = 0.1, 0.02


def measured(layer: Any, run: Run | None = None) -> tuple[Tensor, Tensor]:
    """The layer's (out, in) matrix and its bias. `run` stands for its forward."""
    tensors = [*layer._parameters.values(), *layer._buffers.values()]
    tensors = [tensor for tensor in tensors if tensor is not None]
    floats = [tensor for tensor in tensors if tensor.dtype in FLOATS]
    like = (floats or [t.new_empty(0, dtype=torch.float32) for t in tensors] or [torch.empty(0)])[0]
    if run is None:
        run = partial(getattr(type(layer), "_lora_fx_class", type(layer)).forward, layer)
    return measure(run, layer.in_features, like, type(layer))


def measure(run: Run, width: int, like: Tensor, cls: type) -> tuple[Tensor, Tensor]:
    """Give `run` zeros and each unit vector, in the dtype and on the device of `like`."""
    # In half precision a bias would drown the weights. A power of two scales them exactly.
    height = 64 if like.dtype.itemsize < 4 else 1
    units = height * torch.eye(width + 1, width, dtype=like.dtype, device=like.device)
    with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
        if torch.compiler.is_compiling():
            return _affine(run(units), height)
        problem = "does not act as one matrix"
        x = torch.randn(64, width, generator=torch.Generator().manual_seed(0), device="cpu")
        try:
            matrix, bias = _affine(run(units), height)
            x = x.to(units)
            got, expected = run(x) - bias, x.to(matrix) @ matrix.T
            size = expected.square().sum()
            noise, gain = (got - expected).square().sum(), ((got - expected) * expected).sum()
            if noise <= _NOISE**2 * size and gain.abs() <= _GAIN * size:
                return matrix, bias
        except Exception as error:  # a kernel can refuse its input or its device in any way
            problem = f"cannot run here ({error!r:.200})"
    raise UnsupportedError(
        f"cannot read the quantized weight of a {cls.__name__}, which {problem}: use plain "
        "factors without DoRA and run them unmerged, or lx.register a rule with a to_matrix"
    )


def _affine(outputs: Tensor, height: int) -> tuple[Tensor, Tensor]:
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    return ((outputs[:-1] - outputs[-1]) / height).T, outputs[-1]
