"""`Selection`: stacked adapters, and which of them each row or token of a batch takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._errors import OptionError, UnsupportedError
from .._torch.tensors import pytree
from .adapter import Adapter
from .entries import Entry, Layout, unpack
from .leaves import deep_copy

RELEASED = (
    "the lease has been released, so its slots may hold other adapters by now: "
    "use its selection only inside the `with` block, or take a new lease"
)


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """What `bank.select` and `bank.mix` return. It goes wherever an adapter goes, and is a pytree.

    Args:
        layout: The paths and parts of the entries, as one string.
        tensors: The bank's tensors, each with a leading slot axis.
        ids: The slot to use, of shape (), (rows,) or (rows, tokens). -1 is the base. None means
            that row i takes slot i.
        strength: What the update is multiplied by, of shape (), (rows,) or (rows, tokens).
        weights: Only in a mixture, where `ids` and `weights` have one shape, with a further last
            axis over the adapters that are mixed.
        check: What `require_fresh` calls. It is no part of the pytree, a copy or a pickle.
        ended: A pool's lease adds an item to it when it ends. It is no part of those either.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 3)).requires_grad_(False)
        >>> bank = lx.stack({"legal": lx.init(model), "medical": lx.init(model)})
        >>> bank.select(["medical", None]).ids
        tensor([ 1, -1])
    """

    layout: Layout
    tensors: tuple[Tensor, ...]
    ids: Tensor | None
    strength: Tensor | None = None
    weights: Tensor | None = None
    check: Callable[[], None] | None = None
    ended: list[bool] = field(default_factory=list)  # a graph guards on its length

    def entries(self) -> dict[str, Entry]:
        """The stacked entries, by path."""
        return unpack(self.layout, self.tensors)

    def require_fresh(self) -> None:
        """Raise if an adapter has changed since `lx.stack` copied it, or a pool's lease has ended.

        Under `torch.compile` it sees only the second, so that selections of a layout share a graph.
        """
        if not torch.compiler.is_compiling() and self.check is not None:
            self.check()
        if self.ended:
            raise UnsupportedError(RELEASED)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "check": None, "ended": []}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, ended=[])  # earlier releases pickled none

    def __deepcopy__(self, memo: dict[int, object]) -> "Selection":
        leaves, context = _flatten(self)
        return _unflatten([deep_copy(t, memo) for t in leaves], context)

    def __repr__(self) -> str:
        mixed = "" if self.weights is None else f", weights={self.weights}"
        return f"Selection(ids={self.ids}{mixed}, {len(self.entries())} entries)"


Value = Adapter | Selection | None  # whatever a call takes as its adapter


def require_value(adapter: object) -> None:
    if adapter is not None and not isinstance(adapter, (Adapter, Selection)):
        raise OptionError(
            f"expected an lx.Adapter, bank.select(ids) or None, got {type(adapter).__name__}"
        )


# The layout, and whether there are ids, a strength and weights.
_Context = tuple[Layout, bool, bool, bool]


def _flatten(s: Selection) -> tuple[list[Tensor], _Context]:
    choice = [t for t in (s.ids, s.strength, s.weights) if t is not None]
    context = (s.layout, s.ids is not None, s.strength is not None, s.weights is not None)
    return [*s.tensors, *choice], context


def _flatten_with_keys(s: Selection) -> tuple[list[tuple[pytree.KeyEntry, Tensor]], _Context]:
    leaves, context = _flatten(s)
    return [(pytree.SequenceKey(i), leaf) for i, leaf in enumerate(leaves)], context


def _unflatten(leaves: Iterable[Tensor], context: _Context) -> Selection:
    layout, has_ids, has_strength, has_weights = context
    tensors = list(leaves)
    weights = tensors.pop() if has_weights else None
    strength = tensors.pop() if has_strength else None
    ids = tensors.pop() if has_ids else None
    return Selection(layout, tuple(tensors), ids, strength, weights)


pytree.register_pytree_node(
    Selection,
    _flatten,
    _unflatten,
    serialized_type_name="lora_fx.Selection",
    to_dumpable_context=list,
    # Programs that release 0.1 exported have no flag for the weights.
    from_dumpable_context=lambda dumped: (*dumped, False)[:4],
    flatten_with_keys_fn=_flatten_with_keys,
)
