"""A bound model's merged weights, one at a time, for whoever cannot hold a second model."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from .._errors import UnsupportedError
from .._layers.quantized import dequantized, is_quantized
from .._model.merging import exact_tensor
from .._model.placements import is_spread
from .._model.tree import SLOTS, join, own_state, unwrap, walk
from .._model.values import values_of
from .bound import Bound
from .slots import Slots


def merged_parameters(bound: Bound) -> Iterator[tuple[str, Tensor]]:
    """The base's `named_parameters()`, dequantized and with the adapter folded in."""
    binding = bound._lora_fx_binding
    if is_spread(bound) or binding.selection is not None or binding.home is not None:
        raise UnsupportedError(
            "merged weights need one adapter on a model that is not sharded: use DDP, not FSDP"
        )
    places: dict[int, list[tuple[str, nn.Module, str]]] = {}
    for path, module in walk(bound):
        for name in _slots(module).names if SLOTS in module._modules else ():
            if module._parameters.get(name) is None:
                raise UnsupportedError(
                    f"the adapter changes {join(path, name)!r}, which is not among the base's "
                    "parameters: leave out lora_bias, and modules with buffers from full="
                )
        for name, parameter in module._parameters.items():
            if parameter is not None:
                places.setdefault(id(parameter), []).append((join(path, name), module, name))
    for (key, module, name), *tied in places.values():
        value = _merged(key, module, name)
        for other in tied:
            if not _is_close(value, _merged(*other)):
                raise UnsupportedError(
                    f"{key!r} and {other[0]!r} are one tensor in the base, but the adapter changes "
                    "them differently: adapt the embedding and pass tie=True to lx.init"
                )
        yield key, value


def _slots(module: nn.Module) -> Slots:
    return cast(Slots, unwrap(cast(nn.Module, module._modules[SLOTS])))


@torch.no_grad()
def _merged(key: str, module: nn.Module, name: str) -> Tensor:
    start = values_of(module, name)
    if start is None:
        raise UnsupportedError(f"{key!r} is on the meta device: load the base's values first")
    if is_quantized(getattr(module, name)):
        if own_state(module).keys() - {"weight", "bias"}:
            raise UnsupportedError(f"{key!r} has scales of its own: lx.merge with dequantize=True")
        start = dequantized(module, start)
    if SLOTS not in module._modules or name not in _slots(module).names:
        return start
    return exact_tensor(module, name, start, start.device, _slots(module).resolved()).to(
        start.dtype
    )


def _is_close(first: Tensor, second: Tensor) -> bool:
    """A head that follows its embedding takes the same product transposed, and rounds otherwise."""
    if first.data_ptr() == second.data_ptr():
        return True
    return bool(
        (first - second).abs().max() <= 2 * torch.finfo(first.dtype).eps * first.abs().max()
    )
