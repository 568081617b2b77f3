"""What is known, before any call, about where each layer's input keeps the batch's rows.

Shapes alone cannot say: with 4 rows of 4 tokens, batch first and time first look the same.
"""

import re
from collections.abc import Mapping

from torch import nn
from torch.nn.parameter import is_lazy

from .._errors import OptionError, TargetError, suggest
from .._layers.rules import rule_of
from .._routing.spans import FIRST, FOLDED, SCATTERED, SECOND, UNKNOWN
from .libraries import LIBRARIES
from .tree import Modules, ends_with, names_for, prefixes, suffixes

RowAxis = int | Mapping[str, int] | None

# An arrangement that a library may give: as SCATTERED, and only naming the module overrides it.
SHUFFLED_OR_SHARED = "shuffled or shared"

_EXPERTS = re.compile(r"(^|\.)experts(\.|$)")
_TORCH_BLOCKS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def row_arrangements(modules: Modules, row_axis: RowAxis) -> dict[str, str]:
    """How each module's input is arranged. `row_axis` is what the caller declares."""
    declared = _declared(modules, row_axis)
    known = {p: how for each in LIBRARIES for p, how in each.row_arrangements(modules).items()}
    named, arrangements = names_for(modules, declared), dict[str, str]()
    nearest: dict[str, str | None] = {}  # the key of the declaration that holds for each path
    for path, module in modules.items():
        above = path.rpartition(".")[0]
        key = nearest[path] = named.get(path, nearest.get(above))
        told = None if key is None else declared[key]
        parent, how = modules[above] if path else None, known.get(path, UNKNOWN)
        if how == SCATTERED and told is None:
            pass  # torch's own layers know their batch axis, but a tower's batch is not the rows
        elif isinstance(module, nn.MultiheadAttention) or isinstance(parent, nn.MultiheadAttention):
            how = FOLDED if told == FOLDED else FIRST  # `attend` puts the batch first
        elif isinstance(parent, _TORCH_BLOCKS):
            how = SECOND if not parent.self_attn.batch_first else told if told == FOLDED else FIRST
        elif how == SHUFFLED_OR_SHARED:
            # A declaration for a whole model was not made with these few layers in mind.
            is_named = key is not None and known.get(_root(path, key)) == SHUFFLED_OR_SHARED
            how = told if told and is_named else SCATTERED
        elif _EXPERTS.search(path) and not key and path not in known:
            # An expert may get any number of tokens, so a multiple of the rows proves nothing.
            how = FIRST if told == FOLDED else told or SCATTERED
        elif told is not None:
            how = told
        arrangements[path] = how
    return arrangements


def _root(path: str, key: str) -> str:
    """The module at or above `path` that a declaration's key names."""
    return next((above for above in reversed(prefixes(path)) if ends_with(above, key)), "")


def token_sources(modules: Modules) -> dict[str, str]:
    """Which tokens each module's input holds, for those that hold other than all of the call's."""
    return {p: which for each in LIBRARIES for p, which in each.token_sources(modules).items()}


def table_lengths(modules: Modules) -> tuple[int, ...]:
    """The lengths of embeddings and bare tensors (learned queries) that may feed a layer."""
    owners = [m for m in modules.values() if isinstance(m, nn.Embedding) or rule_of(m) is None]
    held = [t for m in owners for t in (*m._parameters.values(), *m._buffers.values())]
    tensors = [t for t in held if t is not None and not is_lazy(t)]
    return tuple(sorted({t.shape[0] for t in tensors if t.ndim > 1}))


def _declared(modules: Modules, row_axis: RowAxis) -> dict[str, str]:
    if row_axis is None:
        return {}
    axes = row_axis if isinstance(row_axis, Mapping) else {"": row_axis}
    endings = {suffix for path in modules for suffix in suffixes(path)}
    for suffix, axis in axes.items():
        if type(axis) is not int or axis not in (0, 1):
            raise OptionError(f"row_axis must be 0, 1, or a mapping of names to those: {axis!r}")
        if suffix not in endings:
            raise TargetError(f"row_axis names {suffix!r}, no module{suggest(suffix, modules)}")
    return {suffix: SECOND if axis else FOLDED for suffix, axis in axes.items()}
