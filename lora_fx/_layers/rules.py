"""One small rule for each kind of layer, and the registry that finds it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._errors import OptionError, UnsupportedError
from .products import cast, per_row, project
from .quantized import dequantized


class Rule:
    """How one kind of layer takes a low-rank update. As it stands, the rule for `nn.Linear`.

    A rule promises that its layer computes `matrix @ input + bias`, for some way of reading the
    weight as an (out, in) matrix. Subclass it, override what differs, and `lx.register` it.
    """

    name = "linear"
    weight_name = "weight"
    bias_name = "bias"
    in_all_linear = True
    feature_axis = -1  # of the output

    def shape(self, module: Any) -> tuple[int, int]:
        """(out, in)"""
        return module.out_features, module.in_features

    def to_matrix(self, module: Any, weight: Tensor) -> Tensor:
        """The layer's weight as a floating-point (out, in) matrix."""
        return dequantized(module, weight)

    def from_matrix(self, module: Any, matrix: Tensor) -> Tensor:
        """An (out, in) matrix laid out as the layer's weight."""
        return matrix

    def down(self, module: Any, x: Tensor, a: Tensor, exact: bool) -> Tensor:
        """Apply `a` to the input, leaving the rank last. `a` and `x` may lead with a row axis."""
        return project(cast(x, a.dtype), a, exact)

    def groups(self, module: Any) -> int:
        return 1

    def refusal(self, module: Any) -> str | None:
        """Why this one layer cannot be adapted, if it cannot."""
        return None


class Transposed(Rule):
    """transformers' `Conv1D`: a linear layer that stores its weight as (in, out)."""

    name = "transposed"

    def shape(self, module: Any) -> tuple[int, int]:
        return module.nf, module.nx

    def to_matrix(self, module: Any, weight: Tensor) -> Tensor:
        return super().to_matrix(module, weight).mT

    def from_matrix(self, module: Any, matrix: Tensor) -> Tensor:
        return matrix.mT


class Embedding(Transposed):
    name = "embedding"
    in_all_linear = False

    def shape(self, module: Any) -> tuple[int, int]:
        return module.embedding_dim, module.num_embeddings

    def down(self, module: Any, x: Tensor, a: Tensor, exact: bool) -> Tensor:
        if a.ndim == 2:
            by_frequency = module.scale_grad_by_freq
            return F.embedding(x, a.mT, module.padding_idx, scale_grad_by_freq=by_frequency)
        h = a.mT[per_row(torch.arange(a.shape[0], device=a.device), x), x]
        if module.padding_idx is None:
            return h
        return torch.where((x == module.padding_idx).unsqueeze(-1), h.detach(), h)

    def refusal(self, module: Any) -> str | None:
        if module.max_norm is not None:
            return "max_norm rewrites the rows it looks up, which no low-rank update can follow"
        return None


class Convolution(Rule):
    """`a` is a convolution with the layer's geometry and one group; `b` is pointwise."""

    name = "convolution"
    in_all_linear = False

    def __init__(self, dims: int, convolve: Callable[..., Tensor]) -> None:
        self.feature_axis = -dims - 1
        self.convolve = convolve

    def shape(self, module: Any) -> tuple[int, int]:
        return module.out_channels, module.in_channels * math.prod(module.kernel_size)

    def groups(self, module: Any) -> int:
        return int(module.groups)

    def to_matrix(self, module: Any, weight: Tensor) -> Tensor:
        if module.groups != 1:
            raise UnsupportedError(
                "the update of a grouped convolution mixes its groups, so it has no dense weight: "
                "run it as an adapter, without DoRA"
            )
        return weight.flatten(1)

    def from_matrix(self, module: Any, matrix: Tensor) -> Tensor:
        return matrix.reshape(matrix.shape[0], -1, *module.kernel_size)

    def down(self, module: Any, x: Tensor, a: Tensor, exact: bool) -> Tensor:
        if a.ndim == 3:
            return torch.vmap(lambda x, a: self.down(module, x, a, exact))(x, a)
        x, padding = x.to(a.dtype), module.padding
        if module.padding_mode != "zeros":
            x, padding = F.pad(x, module._reversed_padding_repeated_twice, module.padding_mode), 0
        h = self.convolve(
            x, self.from_matrix(module, a), None, module.stride, padding, module.dilation
        )
        return h.movedim(self.feature_axis, -1)


class Attention(Rule):
    """`nn.MultiheadAttention`'s packed q, k and v projection. `out_proj` is a layer of its own."""

    name = "attention"
    weight_name = "in_proj_weight"
    bias_name = "in_proj_bias"

    def shape(self, module: Any) -> tuple[int, int]:
        return 3 * module.embed_dim, module.embed_dim

    def refusal(self, module: Any) -> str | None:
        if module.kdim != module.embed_dim or module.vdim != module.embed_dim:
            return "its kdim or vdim differs from embed_dim; use parameters=['q_proj_weight', ...]"
        return None


# Classes of optional packages go by name, so that none of those is imported.
_RULES: dict[type | str, Rule] = {
    nn.Linear: Rule(),
    nn.Embedding: Embedding(),
    nn.Conv1d: Convolution(1, F.conv1d),
    nn.Conv2d: Convolution(2, F.conv2d),
    nn.Conv3d: Convolution(3, F.conv3d),
    nn.MultiheadAttention: Attention(),
    "transformers.Conv1D": Transposed(),
    "transformers.FalconLinear": Rule(),
    "bitsandbytes.Linear4bit": Rule(),
    "bitsandbytes.Linear8bitLt": Rule(),
}
ON_REGISTER: list[Callable[[], None]] = []  # caches to clear


def register(cls: type[nn.Module], rule: Rule) -> None:
    """Teach lora_fx a new kind of layer. Do it before the layer's model is compiled."""
    if not (isinstance(cls, type) and issubclass(cls, nn.Module) and isinstance(rule, Rule)):
        raise OptionError(f"expected a Module class and an lx.Rule(), got {cls!r} and {rule!r}")
    _RULES[cls] = rule
    for clear in ON_REGISTER:
        clear()


def find_rule(cls: type) -> tuple[Rule | None, bool]:
    """The rule for a class, and whether the class still has the forward that the rule knows."""
    cls = getattr(cls, "_lora_fx_class", cls)
    for parent in cls.__mro__:
        name = f"{parent.__module__.partition('.')[0]}.{parent.__name__}"
        rule = _RULES.get(parent) or _RULES.get(name)
        if rule is not None:
            return rule, getattr(cls, "forward", None) is getattr(parent, "forward", None)
    return None, False


def rule_of(module: nn.Module) -> Rule | None:
    return find_rule(type(module))[0]
