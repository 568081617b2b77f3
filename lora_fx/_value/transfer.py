"""Moving an adapter's many small tensors between devices in few copies."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_LARGE_BYTES = 2**24  # from this size on, a second copy costs more than a wait does


def moved(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[Tensor]:
    """Each tensor on its device. One that is there already is returned as it is.

    A copy between host and device waits for the device, so small tensors travel in one buffer.
    """
    result = list(tensors)
    trips: dict[tuple[torch.device, torch.device, torch.dtype], list[int]] = defaultdict(list)
    for i, (tensor, device) in enumerate(zip(tensors, devices, strict=True)):
        if tensor.nbytes >= _LARGE_BYTES:
            result[i] = tensor.to(device)
        elif tensor.device != device:
            trips[tensor.device, device, tensor.dtype].append(i)
    for (_, device, _), indices in trips.items():
        flat = torch.cat([tensors[i].flatten() for i in indices]).to(device)
        pieces = flat.split([tensors[i].numel() for i in indices])
        for i, piece in zip(indices, pieces, strict=True):
            result[i] = piece.view(tensors[i].shape)
    return result


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors' values in host memory, without gradients."""
    return moved([t.detach() for t in tensors], [torch.device("cpu")] * len(tensors))
