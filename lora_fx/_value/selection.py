"""`Selection`: stacked adapters, and which of them each row of a batch takes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._torch.tensors import pytree
from .entries import Entry, Layout, unpack


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """What `bank.select` returns. It goes wherever an adapter goes."""

    layout: Layout
    tensors: tuple[Tensor, ...]  # each with a leading slot axis
    ids: Tensor | None  # one slot, or one per row; -1 is the base. None: row i takes slot i
    strength: Tensor | None = None  # one value, or one per row

    def entries(self) -> dict[str, Entry]:
        return unpack(self.layout, self.tensors)

    def __repr__(self) -> str:
        return f"Selection(ids={self.ids}, {len(self.entries())} entries)"


def _flatten(s: Selection) -> tuple[list[Tensor], Any]:
    extras = [t for t in (s.ids, s.strength) if t is not None]
    return [*s.tensors, *extras], (s.layout, s.ids is not None, s.strength is not None)


def _flatten_with_keys(selection: Selection) -> tuple[list[tuple[Any, Tensor]], Any]:
    leaves, context = _flatten(selection)
    return [(pytree.SequenceKey(i), leaf) for i, leaf in enumerate(leaves)], context


def _unflatten(leaves: Iterable[Any], context: Any) -> Selection:
    layout, has_ids, has_strength = context
    tensors = list(leaves)
    strength = tensors.pop() if has_strength else None
    ids = tensors.pop() if has_ids else None
    return Selection(layout, tuple(tensors), ids, strength)


pytree.register_pytree_node(
    Selection,
    _flatten,
    _unflatten,
    serialized_type_name="lora_fx.Selection",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=_flatten_with_keys,
)
