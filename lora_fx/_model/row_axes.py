"""What is known, before any call, about where each layer's input keeps the batch's rows.

Shapes alone cannot say: with 4 rows of 4 tokens, batch first and time first look the same.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from .._errors import OptionError, TargetError, suggest
from .._layers.route import FIRST, FOLDED, SCATTERED, SECOND, UNKNOWN
from .._layers.rules import rule_of
from .tree import ends_with, is_a

RowAxis = int | Mapping[str, int] | None

# transformers is batch first, apart from these families, which put time first in places.
_TIME_FIRST = re.compile(
    "bridgetower|bros|edgetam|encodec|fsmt|led$|longformer|mask2former|oneformer|sam[23]|xlnet"
)
# Inputs that are sorted by expert, or are positions and not rows.
_SCATTERED = re.compile(r"(^|\.)experts(\.|$)|relative_|rel_emb|pos_(key_|query_|q_)?proj")
# Inputs that are `hidden.view(-1, width)`.
_FOLDED = re.compile(r"(^|\.)(shared_experts?(_gate)?|router|gate)(\.|$)")
_FOLDED_IN_OPT = ("fc1", "fc2", "final_layer_norm")
_TEXT_SIDE = re.compile(r"(^|\.)(language_model|lm_head)(\.|$)")
_TORCH_BLOCKS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def row_layouts(modules: dict[str, Any], row_axis: RowAxis) -> dict[str, str]:
    """The layout of each module's input. `row_axis` is what the caller declares."""
    declared = _declared(modules, row_axis)
    layouts: dict[str, str] = {}
    inside: dict[str, tuple[Any, str | None]] = {}  # the model's config; a declared layout
    for path, module in modules.items():
        above = path.rpartition(".")[0]
        parent = modules[above] if path else None
        config, told = inside[above] if path else (None, None)
        if config is None and _is_stock_transformers(module):
            config = module.config
        told = next((v for k, v in declared.items() if ends_with(path, k)), told)
        inside[path] = config, told
        if isinstance(module, nn.MultiheadAttention) or isinstance(parent, nn.MultiheadAttention):
            layouts[path] = told if told == FOLDED else FIRST  # `attend` puts the batch first
        elif isinstance(parent, _TORCH_BLOCKS):
            layouts[path] = FIRST if parent.self_attn.batch_first else SECOND
        elif _SCATTERED.search(path) and (config is not None or "experts" in path):
            layouts[path] = SCATTERED
        else:
            layouts[path] = told or (UNKNOWN if config is None else _in_transformers(path, config))
    return layouts


def table_lengths(modules: dict[str, Any]) -> tuple[int, ...]:
    """The lengths of embeddings and bare tensors (learned queries) that may feed a layer."""
    owners = [m for m in modules.values() if isinstance(m, nn.Embedding) or rule_of(m) is None]
    tensors = [t for m in owners for t in (*m.parameters(False), *m.buffers(False))]
    return tuple(sorted({t.shape[0] for t in tensors if not is_lazy(t) and t.ndim > 1}))


def _is_stock_transformers(module: nn.Module) -> bool:
    forward = getattr(module, "_lora_fx_class", type(module)).forward
    stock = str(forward.__module__).startswith("transformers.")
    return stock and is_a(module, "transformers", "PreTrainedModel")


def _in_transformers(path: str, config: Any) -> str:
    if _TIME_FIRST.match(config.model_type):
        return UNKNOWN
    if hasattr(config, "text_config") and not _TEXT_SIDE.search(path):
        return SCATTERED  # a batch's images or sounds need not be one to a row
    if _FOLDED.search(path):
        return FOLDED
    return FOLDED if config.model_type == "opt" and path.endswith(_FOLDED_IN_OPT) else FIRST


def _declared(modules: dict[str, Any], row_axis: RowAxis) -> dict[str, str]:
    if row_axis is None:
        return {}
    axes = row_axis if isinstance(row_axis, Mapping) else {"": row_axis}
    for suffix, axis in axes.items():
        if type(axis) is not int or axis not in (0, 1):
            raise OptionError(f"row_axis must be 0, 1, or a mapping of names to those: {axis!r}")
        if not any(ends_with(path, suffix) for path in modules):
            raise TargetError(f"row_axis names {suffix!r}, no module{suggest(suffix, modules)}")
    return {suffix: SECOND if axis else FOLDED for suffix, axis in axes.items()}
