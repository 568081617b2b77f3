"""The awkward little modules that generated models are made of. Each maps (row, time, width)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Spatial(nn.Module):
    """A convolution over time, with extra axes of size 2 for the 2-D and 3-D kinds."""

    def __init__(self, conv: nn.Conv1d | nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        image = x.transpose(1, 2)
        for _ in self.conv.kernel_size[1:]:
            image = torch.stack([image, -0.5 * image], dim=-1)
        y: Tensor = self.conv(image)
        return y.reshape(*y.shape[:3], -1).mean(-1).transpose(1, 2).contiguous()


class Attend(nn.Module):
    def __init__(self, attention: nn.MultiheadAttention, cross: bool) -> None:
        super().__init__()
        self.attention, self.cross = attention, cross

    def forward(self, x: Tensor) -> Tensor:
        first = self.attention.batch_first
        query = x if first else x.transpose(0, 1)
        memory = query.flip(-1) if self.cross else query
        y: Tensor = self.attention(query, memory, memory, need_weights=self.cross)[0]
        return x + (y if first else y.transpose(0, 1))


class Twice(nn.Module):
    """One layer under two names."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.first, self.second = layer, layer

    def forward(self, x: Tensor) -> Any:
        return self.second(torch.tanh(self.first(x)))


class Bypass(nn.Module):
    """Reads its child's weight, and never calls the child."""

    def __init__(self, child: nn.Linear) -> None:
        super().__init__()
        self.child = child

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.child.weight.dtype), self.child.weight, self.child.bias)


class Halved(nn.Linear):
    """A subclass whose forward is not its parent's."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) / 2


class Chain(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
            x = x + torch.tanh(x) if isinstance(layer, nn.Linear) else x  # tells layers by class
        return x
