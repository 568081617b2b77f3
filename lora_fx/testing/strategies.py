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
_KINDS = ["linear", "conv", "attention", "twice", "bypass", "subclass", "norm", "chain"]
if importlib.util.find_spec("transformers"):
    _KINDS.append("transposed")


def _block(draw: st.DrawFn, width: int, depth: int) -> tuple[nn.Module, int]:
    kind, out, bias = draw(st.sampled_from(_KINDS)), draw(_WIDTHS), draw(st.booleans())
    if kind == "chain" and depth:
        return _chain(draw, width, depth - 1)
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


def _chain(draw: st.DrawFn, width: int, depth: int) -> tuple[nn.Module, int]:
    blocks = []
    for _ in range(draw(st.integers(1, 3))):
        block, width = _block(draw, width, depth)
        blocks.append(block)
    return Chain(*blocks), width


@st.composite
def models(draw: st.DrawFn, dtypes: Sequence[torch.dtype] = DTYPES) -> tuple[nn.Module, Tensor]:
    """A frozen, batch-first module tree in eval mode, and an input for it."""
    dtype, width = draw(st.sampled_from(dtypes)), draw(_WIDTHS)
    shape = draw(st.integers(1, 4)), draw(st.sampled_from((1, 3, 5)))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(draw(_SEEDS))
        model, _ = _chain(draw, width, 1) if draw(st.integers(0, 4)) else _block(draw, width, 0)
        x = torch.randn(*shape, width).to(dtype)
        if draw(st.booleans()):
            model, x = Chain(nn.Embedding(11, width), model), torch.randint(11, shape)
    return model.to(dtype).eval().requires_grad_(False), x


@st.composite
def adapters(
    draw: st.DrawFn, model: nn.Module, *, targets: Sequence[str] | None = None, parts: bool = True
) -> Adapter:
    """An adapter of `model` with non-zero factors. `parts` adds DoRA, biases and whole modules."""
    modules = {id(m): (path, m) for path, m in reversed(list(walk(model)))}
    rules = {path: (rule, m) for path, m in modules.values() if (rule := rule_of(m))}
    chosen = draw(st.lists(st.sampled_from(sorted(targets or rules)), min_size=1, unique=True))
    groups = {path: rules[path][0].groups(rules[path][1]) for path in chosen}
    options: dict[str, Any] = {
        "rank": {
            p: draw(st.sampled_from((1, 2, 3, 7))) * groups[p]
            for p in sorted(chosen, key=len)[::-1]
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
    """A generated model, an adapter for it and an input, ready for the law checks."""
    model, x = draw(models(dtypes))
    return Case(model, draw(adapters(model, parts=parts)), (x,))
