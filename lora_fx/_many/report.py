"""What a pool says of itself."""

from typing import NamedTuple

from .._errors import printable


class PoolStats(NamedTuple):
    """Counts since the pool was made. Each adapter of a granted lease is a hit or a load."""

    hits: int  # it had a slot already
    loads: int  # it was written into a slot
    evictions: int  # loads that took the slot of another adapter


class Loaded(NamedTuple):
    """One version of an adapter that a pool holds."""

    name: str
    fingerprint: str
    slot: int | None  # None if it is only in host memory
    leases: int  # that hold it
    host_bytes: int
    apart_bytes: int  # of a bank of its own, if it does not share the pool's


class PoolReport(NamedTuple):
    """What `pool.report()` returns. Printed, it is a table."""

    slots: int
    bank_bytes: int
    loaded: list[Loaded]

    @property
    def total_bytes(self) -> int:
        return self.bank_bytes + sum(each.host_bytes + each.apart_bytes for each in self.loaded)

    def __str__(self) -> str:
        row = "{:<24} {:<12} {:>4} {:>6} {:>14} {:>14}".format
        lines = [
            f"{self.total_bytes:,} bytes, of which {self.bank_bytes:,} in {self.slots} slots",
            row("name", "fingerprint", "slot", "leases", "host bytes", "bytes apart"),
        ]
        for name, fingerprint, slot, leases, host, apart in self.loaded:
            place = "-" if slot is None else slot
            lines.append(
                row(printable(name), fingerprint[:12], place, leases, f"{host:,}", f"{apart:,}")
            )
        return "\n".join(lines)
