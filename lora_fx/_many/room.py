"""Where a pool's adapters lie: in its bank, or apart from it, each in a bank of one slot.

Every slot of a bank is as large as its largest tenant. So a folder's bank grows only for an adapter
that is about as large as many others. A rare, large one is kept apart, and costs only its own size.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter

import torch
from torch import Tensor, nn

from .._errors import LoraError, MismatchError, OptionError
from .._layers.rules import rule_of
from .._model.describe import describe
from .._model.fit import require_fit
from .._model.splits import find_splits
from .._model.tree import join, owner, walk
from .._model.values import placement, values_of, where_they_run
from .._value.adapter import Adapter
from .._value.entries import (
    Entry,
    Factors,
    Replacement,
    Tokens,
    is_trained,
    map_tensors,
    tensors_of,
    unpack,
    untied,
    with_fields,
)
from .._value.origin import Origin
from .._value.selection import Selection
from . import refill
from .bank import Bank, base_dtype, blank
from .folder import Header
from .mixture import Mixture
from .padding import first_tensor, padded, stacked
from .residents import Version

_SLACK = 3  # the bank grows for up to so many times the usual rank and size
_SHARE_OF_BASE = 20  # while there is nothing to compare with, for up to this fraction of the base

Entries = dict[str, Entry]


def _usual(values: Iterable[int]) -> int:
    """The most that over a quarter of the adapters, and two at least, need."""
    ordered = sorted(values, reverse=True)
    return ordered[math.ceil(len(ordered) / 4)] if len(ordered) > 1 else 0


class Room:
    """The caller's own bank, which never grows. Only a mixture that it cannot hold is apart."""

    _model = nn.Module()

    def __init__(self, bank: Bank) -> None:
        self.bank = bank

    def _stored(self) -> Entries:
        return unpack(self.bank._layout, self.bank._tensors)

    def admit(self, name: str, adapter: Adapter) -> None:
        """Raise unless the adapter can be served."""
        if not isinstance(name, Mixture):
            self.bank._filling(adapter)

    def forget(self, name: str) -> None:
        """The tenant has left."""

    def try_with(self, trial: Callable[[Selection], None]) -> None:
        """Raise unless the bank passes this trial, on a choice for each of two tokens."""
        trial(self.bank.select([[-1, -1]]))

    def write(self, slot: int, name: str, adapter: Adapter) -> Bank | None:
        """Fill the slot, or return the adapter's own bank. One thread makes all changes."""
        if refill.fits(self._stored(), untied(adapter)):
            self.bank._write(slot, self.bank._filling(adapter), name)
        elif not self._grow(slot, name, adapter):
            own = blank(self._placed(adapter), 1, adapter.origin, self._model)
            own.set_(0, adapter)
            self.bank._write(slot, self.bank._filling(None), None)
            return own
        return None

    def _grow(self, slot: int, name: str, adapter: Adapter) -> bool:
        return False

    def _placed(self, adapter: Adapter) -> Entries:
        """The entries as a slot holds them."""
        stored = self._stored()
        like = {path: first_tensor(stored[path]) for path in adapter}
        return {p: _served(e, like[p].device, like[p].dtype) for p, e in untied(adapter).items()}

    def select(self, versions: Sequence[Version], places: Tensor) -> Selection:
        """Each place is an index into `versions`, or -1 for the base."""
        owns = [version.own for version in versions if version.own is not None]
        if not owns:
            return self.bank.select(torch.tensor([*(v.slot for v in versions), -1])[places])
        if len(versions) == 1:
            return owns[0].select(places)
        return self._side_by_side([self._placed(v.adapter) for v in versions]).select(places)

    def _side_by_side(self, adapters: list[Entries]) -> Bank:
        """A bank for one lease. A whole tensor that only one adapter has is not copied."""
        lone: Entries = {}
        for own in adapters:
            for path, entry in list(own.items()):
                has = [path in other for other in adapters]
                if isinstance(entry, Replacement) and sum(has) == 1:
                    value = entry.value.expand(len(has), *entry.value.shape)
                    active = torch.tensor(has, device=value.device)
                    lone[path] = entry._replace(value=value, active=active)
                    del own[path]
        return Bank._of_own(stacked(adapters) | lone, Origin())


class GrowingRoom(Room):
    """A bank that starts with the layers and ranks that are usual among the headers."""

    _trial: Callable[[Selection], None] | None = None

    def __init__(self, model: nn.Module, slots: int, headers: Mapping[str, Header]) -> None:
        self._model, self._modules, self._dtype = model, dict(walk(model)), base_dtype(model)
        self._sizes = {n: (max(h.ranks.values(), default=0), h.size) for n, h in headers.items()}
        super().__init__(self._first_bank(slots, headers))

    def _first_bank(self, slots: int, headers: Mapping[str, Header]) -> Bank:
        model = self._model
        rules = {path: rule for path, m in self._modules.items() if (rule := rule_of(m))}
        if not rules:
            raise OptionError(f"a {type(model).__name__} has no layer that an adapter can change")
        ranks = {
            path: _usual(header.ranks.get(path, 0) for header in headers.values())
            for path, rule in rules.items()
            if rule.name in ("linear", "transposed")
        }
        if not any(ranks.values()):  # a bank needs an entry
            ranks = {next(iter(ranks or rules)): 1}
        entries: Entries = {}
        for path in filter(ranks.get, ranks):
            layer, rank = self._modules[path], ranks[path]
            (out, width), count = rules[path].shape(layer), rules[path].groups(layer)
            a, b = torch.zeros(rank * count, width), torch.zeros(out, rank)
            entries[path] = Factors(a, b, torch.ones(()))
        origin = describe(model, entries, ())
        return blank(self._placed(Adapter(entries)), slots, origin, model)

    def admit(self, name: str, adapter: Adapter) -> None:
        require_fit(self._model, adapter)
        if not isinstance(name, Mixture):
            self._sizes[name] = _size(adapter)

    def forget(self, name: str) -> None:
        self._sizes.pop(name, None)

    def try_with(self, trial: Callable[[Selection], None]) -> None:
        """Later banks must pass it too. If the usual layers do not, their adapters run apart."""
        try:
            super().try_with(trial)
        except LoraError:
            if any(self.bank._held):
                raise
            new = self._first_bank(len(self.bank), {})
            new._pool, self.bank = self.bank._pool, new
            super().try_with(trial)
        self._trial = trial

    def _placed(self, adapter: Adapter) -> Entries:
        entries = {}
        for path, entry in untied(adapter).items():
            device, _ = placement(self._modules[owner(self._modules, path)[0]])
            entries[path] = _served(entry, device, self._dtype)
        return where_they_run(self._modules, entries)

    def _is_usual(self, adapter: Adapter) -> bool:
        (rank, size), sizes = _size(adapter), list(self._sizes.values())
        if len(sizes) < 2:
            return size * _SHARE_OF_BASE <= sum(p.numel() for p in self._model.parameters())
        usual_rank, usual_size = map(_usual, zip(*sizes, strict=True))
        return rank <= _SLACK * usual_rank and size <= _SLACK * usual_size

    def _grow(self, slot: int, name: str, adapter: Adapter) -> bool:
        """Move to a larger bank. The old one is never written again, so selections stay right."""
        # The ranks of a split model would each grow at their own time, and a trial needs them all.
        if not self._is_usual(adapter) or find_splits(self._model):
            return False
        old, entries = self.bank, self._placed(adapter)
        try:
            for path, entry in self._stored().items():
                column = [map_tensors(itemgetter(0), entry), entries.get(path)]
                entries[path] = padded(path, column)[0][0]
        except MismatchError:  # one has token rows where the other has factors
            return False
        dora = [p for p, e in entries.items() if isinstance(e, Factors) and e.magnitude is not None]
        if any(join(path, "weight") in entries for path in dora):
            return False  # DoRA's gain needs one weight for all rows
        try:
            new = blank(entries, len(old), old._origin, self._model)
            new._write(slot, new._filling(adapter), name)
            if self._trial is not None:
                self._trial(new.select([[slot, -1]]))
        except Exception:  # no memory for it, or it cannot differ by token: it may yet run alone
            return False
        for index, (other, held) in enumerate(zip(old.names, old._held, strict=True)):
            if held is not None and index != slot:
                new._write(index, new._filling(old[index]), None if other == name else other)
        new._pool, self.bank = old._pool, new
        return True

    def _side_by_side(self, adapters: list[Entries]) -> Bank:
        """A layer has factors or token rows. If it needs both, the rows become a whole table."""
        factors = {p for own in adapters for p, e in own.items() if isinstance(e, Factors)}
        for own in adapters:
            for path in factors & own.keys():
                if isinstance(tokens := own[path], Tokens):
                    key, table = join(path, "weight"), values_of(self._modules[path], "weight")
                    table = first_tensor(own[key]) if key in own else table
                    assert table is not None
                    table = table.to(tokens.rows).index_copy(0, tokens.ids.long(), tokens.rows)
                    own[key] = Replacement(table)
                    del own[path]
        return super()._side_by_side(adapters)


def _size(adapter: Adapter) -> tuple[int, int]:
    ranks = [e.a.shape[-2] for e in adapter.values() if isinstance(e, Factors)]
    return max(ranks, default=0), sum(tensor.numel() for tensor in adapter.tensors)


def _served(entry: Entry, device: torch.device, dtype: torch.dtype) -> Entry:
    fields = {
        field: tensor.to(device, dtype if is_trained(entry, field) else None)
        for field, tensor in tensors_of(entry).items()
    }
    return with_fields(entry, {**fields, "dropout": 0.0})
