"""Hypothesis strategies for module trees, and for adapters of any model."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._errors import require
from .._layers.rules import rule_of
from .._model.init import init
from .._model.tree import walk
from .._value.adapter import Adapter
from ._blocks import Attend, Bypass, Chain, Halved, Spatial, Twice
from ._dense import randomized
from ._laws import Case

if TYPE_CHECKING:
    from hypothesis import strategies as st
else:
    st = require("hypothesis.strategies", "testing", "lora_fx.testing.strategies")

DTYPES = (torch.float32, torch.float64, torch.bfloat16)
_SEEDS = st.integers(0, 2**16)
_WIDTHS = st.sampled_from((4, 6, 10, 14))
_ALIGNED_WIDTHS = st.sampled_from((8, 16, 24))  # which every form of the product takes
_KINDS = ["linear", "conv", "attention", "twice", "bypass", "subclass", "norm", "chain"]
_ACROSS_TOKENS = ("conv", "attention")
if importlib.util.find_spec("transformers"):
    _KINDS.append("transposed")


def _block(draw: st.DrawFn, width: int, depth: int, packed: bool) -> tuple[nn.Module, int]:
    kind = draw(st.sampled_from([k for k in _KINDS if not (packed and k in _ACROSS_TOKENS)]))
    out, bias = draw(_ALIGNED_WIDTHS if packed else _WIDTHS), draw(st.booleans())
    if kind == "chain" and depth:
        return _chain(draw, width, depth - 1, packed)
    if kind == "conv":
        conv: Any = draw(st.sampled_from((nn.Conv1d, nn.Conv2d, nn.Conv3d)))
        stride, dilation, groups = [draw(st.integers(1, 2)) for _ in range(3)]
        mode = draw(st.sampled_from(("zeros", "replicate")))
        return Spatial(conv(width, out, 3, stride, dilation, dilation, groups, bias, mode)), out
    if kind == "attention":
        attention = nn.MultiheadAttention(width, 2, batch_first=draw(st.booleans()))
        return Attend(attention, cross=draw(st.booleans())), width
    if kind == "twice":
        return Twice(nn.Linear(width, width, bias)), width
    if kind == "bypass":
        return Bypass(nn.Linear(width, out, bias)), out
    if kind == "norm":
        return Chain(nn.LayerNorm(width), nn.Linear(width, out, bias)), out
    if kind == "transposed":
        layer = importlib.import_module("transformers.pytorch_utils").Conv1D(out, width)
        nn.init.normal_(layer.weight, std=0.3)
        return layer, out
    return (Halved if kind == "subclass" else nn.Linear)(width, out, bias), out


def _chain(draw: st.DrawFn, width: int, depth: int, packed: bool) -> tuple[nn.Module, int]:
    blocks = []
    for _ in range(draw(st.integers(1, 3))):
        block, width = _block(draw, width, depth, packed)
        blocks.append(block)
    return Chain(*blocks), width


@st.composite
def models(
    draw: st.DrawFn, dtypes: Sequence[torch.dtype] = DTYPES, *, packed: bool = False
) -> tuple[nn.Module, Tensor]:
    """A frozen, batch-first module tree in eval mode, and an input for it.

    Args:
        dtypes: The dtypes that the model may have.
        packed: Draw longer rows, and only layers that keep the tokens of a row apart.

    Returns:
        A strategy for (model, input).

    Example:
        >>> from hypothesis import find
        >>> from lora_fx.testing import strategies
        >>> model, x = find(strategies.models(), lambda _: True)
        >>> len(model(x)) == len(x)
        True
    """
    dtype, width = draw(st.sampled_from(dtypes)), draw(_ALIGNED_WIDTHS if packed else _WIDTHS)
    shape = draw(st.integers(1, 4)), draw(st.sampled_from((7, 13) if packed else (1, 3, 5)))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(draw(_SEEDS))
        build, depth = (_chain, 1) if draw(st.integers(0, 4)) else (_block, 0)
        model, _ = build(draw, width, depth, packed)
        x = torch.randn(*shape, width).to(dtype)
        if draw(st.booleans()):
            model, x = Chain(nn.Embedding(11, width), model), torch.randint(11, shape)
    return model.to(dtype).eval().requires_grad_(False), x


@st.composite
def adapters(
    draw: st.DrawFn,
    model: nn.Module,
    *,
    targets: Sequence[str] | None = None,
    parts: bool = True,
    ranks: Sequence[int] = (1, 2, 3, 7),
) -> Adapter:
    """An adapter of `model` with non-zero factors.

    Args:
        model: Any module.
        targets: The paths to choose the layers from; by default all that have a rule.
        parts: Also draw DoRA, biases and whole modules.
        ranks: The ranks to choose from for each layer.

    Returns:
        A strategy for a trainable `Adapter`.

    Example:
        >>> from hypothesis import find
        >>> from lora_fx.testing import strategies
        >>> model = nn.Sequential(nn.Linear(4, 3)).requires_grad_(False)
        >>> list(find(strategies.adapters(model, parts=False), lambda _: True))
        ['0']
    """
    modules = {id(m): (path, m) for path, m in reversed(list(walk(model)))}
    rules = {path: (rule, m) for path, m in modules.values() if (rule := rule_of(m))}
    chosen = draw(st.lists(st.sampled_from(sorted(targets or rules)), min_size=1, unique=True))
    groups = {path: rules[path][0].groups(rules[path][1]) for path in chosen}
    options: dict[str, Any] = {
        "rank": {
            p: draw(st.sampled_from(ranks)) * groups[p] for p in sorted(chosen, key=len)[::-1]
        },
        "alpha": draw(st.sampled_from((None, 0.5, 2, -1.5))),
        "rslora": draw(st.booleans()),
        "dropout": 0.0 if model.training else draw(st.sampled_from((0.0, 0.0, 0.25))),
    }
    variant = draw(st.sampled_from((None, "dora", "lora_bias", "bias", "full"))) if parts else None
    norms = [path for path, m in modules.values() if isinstance(m, nn.LayerNorm)]
    if variant == "bias":
        options["bias"] = draw(st.sampled_from(("lora_only", "all")))
    elif variant == "full" and norms:
        options["full"] = lambda path, _: path in norms
    elif variant == "lora_bias" or (variant == "dora" and max(groups.values()) == 1):
        options[variant] = True
    generator = torch.Generator().manual_seed(draw(_SEEDS))
    adapter = init(model, lambda path, _: path in chosen, generator=generator, **options)
    return randomized(adapter, draw(_SEEDS), size=0.2)


@st.composite
def cases(draw: st.DrawFn, dtypes: Sequence[torch.dtype] = DTYPES, *, parts: bool = True) -> Case:
    """A generated model, an adapter for it and an input, ready for the law checks.

    Args:
        dtypes: The dtypes that the model may have.
        parts: Also draw DoRA, biases and whole modules.

    Returns:
        A strategy for a `Case`.

    Example:
        >>> from hypothesis import find
        >>> from lora_fx.testing import check_dense, strategies
        >>> check_dense(find(strategies.cases(), lambda _: True))
    """
    model, x = draw(models(dtypes))
    return Case(model, draw(adapters(model, parts=parts)), (x,))


@st.composite
def packings(draw: st.DrawFn, rows: int, tokens: int, slots: int, members: int = 0) -> Tensor:
    """Ids for sequences of various lengths, packed into rows. -1 is among them.

    Args:
        rows: The number of rows.
        tokens: The length of each.
        slots: The size of the bank.
        members: For a mixture, how many adapters each sequence has.

    Returns:
        A strategy for ids of shape (rows, tokens), or (rows, tokens, members).

    Example:
        >>> from hypothesis import find
        >>> from lora_fx.testing import strategies
        >>> find(strategies.packings(2, 5, slots=3), lambda _: True).shape
        torch.Size([2, 5])
    """
    generator = torch.Generator().manual_seed(draw(_SEEDS))
    starts = torch.rand(rows * tokens, generator=generator) < draw(st.sampled_from((0.2, 0.5)))
    shape = (members,) if members else ()
    ids = torch.randint(-1, slots, (rows * tokens + 1, *shape), generator=generator)
    return ids[starts.cumsum(0)].view(rows, tokens, *shape)
