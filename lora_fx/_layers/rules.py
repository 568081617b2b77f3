"""One small rule for each kind of layer, and the registry that finds it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._errors import OptionError, UnsupportedError
from .._libraries import first
from .._torch.constant import class_constant
from .matmul import cast, per_span, project
from .measuring import measured
from .quantized import dequantized, is_quantized_linear

# The class of layer that a rule is for. Subclasses narrow it, which no other type would allow.
Module = Any


class Rule:
    """How one kind of layer takes a low-rank update. As it stands, the rule for `nn.Linear`.

    A rule promises that its layer computes `matrix @ input + bias`, for some way of reading the
    weight as an (out, in) matrix. Subclass it, override what differs, and `lx.register` it.

    Attributes:
        name: The kind of layer, as saved files record it.
        weight_name: The module's attribute that holds the weight.
        bias_name: The module's attribute that holds the bias, if it has one.
        in_all_linear: Whether `lx.init`'s "all-linear" takes layers of this kind.
        feature_axis: The axis of the layer's output that holds its features, from the end.

    Example:
        >>> class KernelRule(lx.Rule):  # for a layer that computes x @ self.kernel
        ...     weight_name = "kernel"
        ...     def shape(self, module):
        ...         return tuple(module.kernel.T.shape)
        ...     def to_matrix(self, module, weight):
        ...         return weight.T
        ...     def from_matrix(self, module, matrix):
        ...         return matrix.T
        >>> KernelRule().shape(nn.ParameterDict({"kernel": torch.zeros(5, 3)}))
        (3, 5)
    """

    name = "linear"
    weight_name = "weight"
    bias_name = "bias"
    in_all_linear = True
    feature_axis = -1

    @property
    def is_matrix_product(self) -> bool:
        """Whether `a` meets each token's features alone, so that tokens may differ in adapter."""
        return type(self).down is Rule.down and self.feature_axis == -1

    def shape(self, module: Module) -> tuple[int, int]:
        """The (out, in) of the layer's matrix."""
        return module.out_features, module.in_features

    def to_matrix(self, module: Module, weight: Tensor) -> Tensor:
        """The layer's weight as a floating-point (out, in) matrix."""
        return dequantized(module, weight)

    def from_matrix(self, module: Module, matrix: Tensor) -> Tensor:
        """An (out, in) matrix laid out as the layer's weight."""
        return matrix

    def down(self, module: Module, x: Tensor, a: Tensor, exact: bool) -> Tensor:
        """Apply `a` to the input, leaving the rank last.

        Args:
            module: The layer.
            x: Its input.
            a: (rank, in), or (rows, rank, in) with one for each row along the first axis of `x`.
            exact: Whether backward too must keep the dtype of `a` under autocast.
        """
        return project(cast(x, a.dtype), a, exact)

    def groups(self, module: Module) -> int:
        """How many groups the layer's outputs come in, as a convolution's do."""
        return 1

    def refusal(self, module: Module) -> str | None:
        """Why this one layer cannot be adapted, if it cannot."""
        return None


class Transposed(Rule):
    """A layer that stores its weight as (in, out)."""

    name = "transposed"

    def to_matrix(self, module: Module, weight: Tensor) -> Tensor:
        return super().to_matrix(module, weight).mT

    def from_matrix(self, module: Module, matrix: Tensor) -> Tensor:
        return matrix.mT


class Embedding(Transposed):
    name = "embedding"
    in_all_linear = False

    def shape(self, module: Module) -> tuple[int, int]:
        return module.embedding_dim, module.num_embeddings

    def down(self, module: Module, x: Tensor, a: Tensor, exact: bool) -> Tensor:
        if a.ndim == 2:
            by_frequency = module.scale_grad_by_freq
            return F.embedding(x, a.mT, module.padding_idx, scale_grad_by_freq=by_frequency)
        return look_up(module, a.mT, None, x, x)

    def refusal(self, module: Module) -> str | None:
        if module.max_norm is not None:
            return "max_norm rewrites the rows it looks up, which no low-rank update can follow"
        return None


def look_up(
    embedding: Module, tables: Tensor, slots: Tensor | None, index: Tensor, tokens: Tensor
) -> Tensor:
    """Row `index` of each span's own table. As in `embedding`, padding tokens get no gradient."""
    slots = torch.arange(tables.shape[0], device=tables.device) if slots is None else slots
    rows = tables[per_span(slots, index) if index.ndim else slots.squeeze(), index]
    if embedding.padding_idx is None:
        return rows
    return torch.where((tokens == embedding.padding_idx).unsqueeze(-1), rows.detach(), rows)


class Convolution(Rule):
    """`a` is a convolution with the layer's geometry and one group; `b` is pointwise."""

    name = "convolution"
    in_all_linear = False

    def __init__(self, dims: int, convolve: Callable[..., Tensor]) -> None:
        self.feature_axis = -dims - 1
        self.convolve = convolve

    def shape(self, module: Module) -> tuple[int, int]:
        return module.out_channels, module.in_channels * math.prod(module.kernel_size)

    def groups(self, module: Module) -> int:
        return int(module.groups)

    def to_matrix(self, module: Module, weight: Tensor) -> Tensor:
        if module.groups != 1:
            raise UnsupportedError(
                "the update of a grouped convolution mixes its groups, so it has no dense weight: "
                "run it as an adapter, without DoRA"
            )
        return weight.flatten(1)

    def from_matrix(self, module: Module, matrix: Tensor) -> Tensor:
        return matrix.reshape(matrix.shape[0], -1, *module.kernel_size)

    def down(self, module: Module, x: Tensor, a: Tensor, exact: bool) -> Tensor:
        if a.ndim == 3:
            return torch.vmap(lambda x, a: self.down(module, x, a, exact))(x, a)
        padding = module.padding
        if module.padding_mode != "zeros":
            x, padding = F.pad(x, module._reversed_padding_repeated_twice, module.padding_mode), 0
        x = x.to(a.dtype)  # after padding, which autocast may have done in fp32
        h = self.convolve(
            x, self.from_matrix(module, a), None, module.stride, padding, module.dilation
        )
        return h.movedim(self.feature_axis, -1)


class Attention(Rule):
    """`nn.MultiheadAttention`'s packed q, k and v projection. `out_proj` is a layer of its own."""

    name = "attention"
    weight_name = "in_proj_weight"
    bias_name = "in_proj_bias"

    def shape(self, module: Module) -> tuple[int, int]:
        return 3 * module.embed_dim, module.embed_dim

    def refusal(self, module: Module) -> str | None:
        if module.kdim != module.embed_dim or module.vdim != module.embed_dim:
            return "its kdim or vdim differs from embed_dim; use parameters=['q_proj_weight', ...]"
        return None


class Opaque(Rule):
    """A quantized linear layer that only its own forward can read. An update sits beside it."""

    def to_matrix(self, module: Module, weight: Tensor) -> Tensor:
        return measured(module)[0]


OPAQUE = Opaque()
_RULES: dict[type, Rule] = {
    nn.Linear: Rule(),
    nn.Embedding: Embedding(),
    nn.Conv1d: Convolution(1, F.conv1d),
    nn.Conv2d: Convolution(2, F.conv2d),
    nn.Conv3d: Convolution(3, F.conv3d),
    nn.MultiheadAttention: Attention(),
}
# Rules for classes that cannot be imported to register them, by their package and their name.
LIBRARY_RULES: dict[tuple[str, str], Rule] = {}  # filled by _integrations/__init__.py
ON_REGISTER: list[Callable[[], None]] = []  # caches to clear


def register(cls: type[nn.Module], rule: Rule) -> None:
    """Teach lora_fx a new kind of layer. Do it before the layer's model is compiled.

    Args:
        cls: The layer's class. Its subclasses get the rule too.
        rule: An instance of `lx.Rule`, or of a subclass that overrides what differs.

    Example:
        >>> class Projection(nn.Module):
        ...     in_features, out_features = 4, 3
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.weight = nn.Parameter(torch.ones(3, 4), requires_grad=False)
        ...     def forward(self, x):
        ...         return x @ self.weight.T
        >>> lx.register(Projection, lx.Rule())
        >>> list(lx.init(nn.Sequential(Projection())))
        ['0']
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module) and isinstance(rule, Rule)):
        raise OptionError(f"expected a Module class and an lx.Rule(), got {cls!r} and {rule!r}")
    _RULES[cls] = rule
    for clear in ON_REGISTER:
        clear()


def _library_rule(cls: type) -> Rule | None:
    return first(
        rule
        for (package, name), rule in LIBRARY_RULES.items()
        if name == cls.__name__ and f"{cls.__module__}.".startswith(f"{package}.")
    )


@class_constant
def find_rule(cls: type) -> tuple[Rule | None, bool]:
    """The rule for a class, and whether the class still has the forward that the rule knows."""
    cls = getattr(cls, "_lora_fx_class", cls)
    for parent in cls.__mro__:
        rule = _RULES.get(parent) or _library_rule(parent)
        if rule is not None:
            return rule, getattr(cls, "forward", None) is getattr(parent, "forward", None)
    return None, False


ON_REGISTER.append(vars(find_rule)["cache_clear"])


def rule_of(module: nn.Module) -> Rule | None:
    rule = find_rule(type(module))[0]
    return OPAQUE if rule is None and is_quantized_linear(module) else rule
