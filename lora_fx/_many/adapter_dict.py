"""`AdapterDict`: many adapters as one module, of which each step stacks only those that it uses."""

import operator
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from .._bind.tenants import Tenant, Tenants
from .._distributed.gather import is_distributed
from .._errors import OptionError, RowError, UnsupportedError, suggest
from .._routing.choosing import require_in_range
from .._torch.dynamo import never_a_graph
from .._torch.tensors import in_function_transform
from .._value.adapter import Adapter
from .._value.selection import Selection
from .bank import Bank, stack
from .ids import Ids, flattened
from .linear import Amounts

_IN_A_GRAPH = (
    "a graph cannot read a tensor of ids, so it would give every adapter a gradient: call select "
    "outside the graph and pass its result in"
)


class AdapterDict(Tenants):
    """Named adapters as a module's Parameters, to train together on one base.

    `adapters[name]` is an `Adapter` on the module's own Parameters. Items can be set and deleted
    at any time. Setting one copies it into new Parameters, which an optimizer must then be given.

    Args:
        adapters: A mapping from names. They may differ in rank, targets and parts.

    Example:
        >>> layer = nn.Linear(4, 3).requires_grad_(False)
        >>> adapters = lx.AdapterDict({"legal": lx.init(layer), "medical": lx.init(layer, rank=2)})
        >>> rows = adapters.select(["legal", None])
        >>> lx.functional(layer)(rows, torch.ones(2, 4)).sum().backward()
        >>> [adapter[""].b.grad is None for adapter in adapters.values()]
        [False, True]
    """

    def __init__(self, adapters: Mapping[str, Adapter] | None = None) -> None:
        super().__init__()
        if isinstance(adapters, Adapter) or not isinstance(adapters, Mapping | None):
            raise OptionError(
                f"expected a mapping from names to adapters, got {type(adapters).__name__}"
            )
        self.update(adapters or {})

    @never_a_graph(callees=True)
    def select(self, ids: Ids) -> Selection:
        """As a bank's. An adapter that is not chosen costs nothing and gets no gradient.

        The result is for one step: it holds the present values, and raises once they have changed.

        Args:
            ids: Names, or places in the order of the names, of shape (), (rows,) or
                (rows, tokens). None or -1 stands for the base.
        """
        bank, slots = self._bank_for(ids)
        return bank.select(slots)

    @never_a_graph(callees=True)
    def mix(self, ids: Ids, weights: Amounts) -> Selection:
        """As a bank's: the weighted sum of the updates of k adapters.

        Args:
            ids: As for `select`, with a further last axis of k.
            weights: Numbers or a tensor of shape (k,), (rows, k) or (rows, tokens, k).
        """
        bank, slots = self._bank_for(ids)
        return bank.mix(slots, weights)

    def forward(self, ids: Ids, weights: Amounts | None = None) -> Selection:
        """`select`, or with weights `mix`, for DDP: it acts only when its module is called."""
        return self.select(ids) if weights is None else self.mix(ids, weights)

    def _bank_for(self, ids: Ids) -> tuple[Bank, Tensor]:
        """A stack of the chosen adapters, and the ids as its slots."""
        names = list(self)
        if not names:
            raise RowError("the AdapterDict is empty: add an adapter, or pass None for the base")
        if not isinstance(ids, Tensor):
            items, shape = flattened(ids, 3)
            known = {name: place for place, name in enumerate(names)}
            return self._stack([_place(item, known) for item in items], shape)
        is_traced = torch.compiler.is_compiling()
        if in_function_transform() or (is_traced and not torch.is_grad_enabled()):
            return stack([self[name] for name in names]), ids
        found: tuple[Bank, Tensor] = self._read(ids)
        return found

    @torch.compiler.disable(reason=_IN_A_GRAPH)  # type: ignore[untyped-decorator]
    def _read(self, ids: Tensor) -> tuple[Bank, Tensor]:
        if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise RowError(f"ids must be names or integers, got {ids.dtype}")
        require_in_range(places := ids.cpu().long(), len(self))
        return self._stack(places.flatten().tolist(), tuple(ids.shape))

    def _stack(self, places: list[int], shape: tuple[int, ...]) -> tuple[Bank, Tensor]:
        names = list(self)
        # Each rank must gather the same tensors, whichever its own rows have chosen.
        used = range(len(names)) if self._is_distributed() else sorted(set(places) - {-1}) or [0]
        slots = {-1: -1} | {place: slot for slot, place in enumerate(used)}
        bank = stack([self[names[place]] for place in used])
        return bank, torch.tensor([slots[place] for place in places], dtype=torch.long).view(shape)

    def _is_distributed(self) -> bool:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return False
        tenants = [cast(Tenant, child) for child in self.children()]
        firsts = [next(iter(tenant.own().values()), None) for tenant in tenants]
        kinds = {is_distributed(t) for t in firsts if t is not None and t.requires_grad}
        if len(kinds) > 1:
            raise UnsupportedError(
                "only some of these adapters are distributed, so the others would drift apart: "
                "add an adapter as lx.distribute(adapter, mesh, shard=True)"
            )
        return any(map(is_distributed, firsts))


def _place(item: object, known: dict[str, int]) -> int:
    if isinstance(item, str):
        if item not in known:
            raise RowError(f"there is no adapter named {item!r}{suggest(item, known)}")
        return known[item]
    if item is None:
        return -1
    is_integer = hasattr(item, "__index__") and not isinstance(item, bool)
    if is_integer and -1 <= (place := operator.index(cast(int, item))) < len(known):
        return place
    raise RowError(f"expected a name or a place from 0 to {len(known) - 1}, got {item!r}")
