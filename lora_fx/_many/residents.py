"""A pool's books: which version of which adapter is in which slot. The pool's lock guards them."""

import itertools
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from typing import Any

from .._value.adapter import Adapter
from .bank import Bank
from .report import Loaded


@dataclass(eq=False)
class Version:
    """One set of values for a name. They stay in host memory, so an eviction loses nothing."""

    name: str
    adapter: Adapter
    fingerprint: str
    is_finite: bool
    permanent: bool = False  # it came from `update`, so the source cannot give it again
    slot: int | None = None
    own: Bank | None = None  # while it has a slot, but is kept apart from the pool's bank
    writing: bool = False  # the slot is its own, but does not hold its values yet
    holders: set[Any] = field(default_factory=set)  # the leases that hold it
    last_used: int = 0

    def describe(self) -> Loaded:
        stores = self.adapter.tensors, () if self.own is None else self.own._tensors
        host, apart = [sum(tensor.nbytes for tensor in tensors) for tensors in stores]
        return Loaded(self.name, self.fingerprint, self.slot, len(self.holders), host, apart)


class Residents:
    """The versions in the slots, and the newest version of each name that is still of use."""

    def __init__(self, slots: int, awaited: Container[str]) -> None:
        self.newest: dict[str, Version] = {}
        self._slots: list[Version | None] = [None] * slots
        self._awaited = awaited  # the names that waiting leases ask for
        self._clock = itertools.count(1)
        self.evictions = 0

    def _free(self, names: Collection[str]) -> list[int]:
        """The slots that may be refilled for a lease of these names."""
        return [
            slot
            for slot, old in enumerate(self._slots)
            if old is None
            or not (old.holders or old.writing or (old.name in names and self._is_newest(old)))
        ]

    def _is_newest(self, version: Version) -> bool:
        return self.newest.get(version.name) is version

    def versions(self) -> list[Version]:
        return list(dict.fromkeys([*filter(None, self._slots), *self.newest.values()]))

    def drop_outdated(self) -> list[int]:
        """Empty the slots of the versions that no lease holds or can get, and return them."""
        dropped = []
        for slot, old in enumerate(self._slots):
            if old and not (old.holders or old.writing or self._is_newest(old)):
                self.vacate(old)
                dropped.append(slot)
        return dropped

    def is_idle(self) -> bool:
        return not any(version and (version.holders or version.writing) for version in self._slots)

    def has_room(self, names: Collection[str]) -> bool:
        """Whether all of these could have a slot now, if they were loaded."""
        missing = sum(name not in self.newest or self.newest[name].slot is None for name in names)
        return not missing or missing <= len(self._free(names))

    def place(self, names: Collection[str]) -> list[Version]:
        """Give a slot to each of these that has none, and return those. There must be room."""
        missing = [self.newest[name] for name in names if self.newest[name].slot is None]
        free = self._free(names) if missing else []
        for version, slot in zip(missing, sorted(free, key=self._worth), strict=False):
            old = self._slots[slot]
            if old is not None:
                self.evictions += self._is_newest(old)
                self.vacate(old)
            self._slots[slot], version.slot, version.writing = version, slot, True
        return missing

    def _worth(self, slot: int) -> tuple[int, int]:
        """Empty and outdated slots go first, and those that a lease is waiting for go last."""
        version = self._slots[slot]
        if version is None or not self._is_newest(version):
            return 0, 0
        return 1 + (version.name in self._awaited), version.last_used

    def touch(self, versions: Collection[Version]) -> None:
        for version in versions:
            version.last_used = next(self._clock)

    def vacate(self, version: Version) -> None:
        assert version.slot is not None
        self._slots[version.slot] = None
        version.slot = version.own = None
        self.forget_if_unused(version.name)

    def forget_if_unused(self, name: str) -> None:
        version = self.newest.get(name)
        if version and version.slot is None and not (version.permanent or name in self._awaited):
            del self.newest[name]
