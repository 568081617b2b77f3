"""One adapter for several models that are the children of one module, and each child's share."""

from collections.abc import Iterable, Mapping

from .._errors import MismatchError
from .._value.entries import Entry, Tied
from .._value.origin import Origin


def part_names(paths: Iterable[str]) -> list[str]:
    """The children that the paths lie in, each once."""
    return list(dict.fromkeys(path.partition(".")[0] for path in paths))


def entries_of_part(entries: Mapping[str, Entry], name: str) -> dict[str, Entry]:
    """The entries inside one child, with paths that start there."""
    start, own = f"{name}.", {}
    for path, entry in entries.items():
        if not path.startswith(start):
            continue
        if isinstance(entry, Tied):
            if not entry.source.startswith(start):
                raise MismatchError(
                    f"{path!r} is tied to {entry.source!r}, which is in another model: "
                    "give each its own entry"
                )
            entry = Tied(entry.source.removeprefix(start))
        own[path.removeprefix(start)] = entry
    return own


def origin_of_part(origin: Origin, name: str) -> Origin:
    start = f"{name}."

    def inside(paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(path.removeprefix(start) for path in paths if path.startswith(start))

    return Origin(
        sites={path: origin.sites[start + path] for path in inside(origin.sites)},
        full=inside(origin.full) + (("",) if name in origin.full else ()),
        lookalikes=inside(origin.lookalikes),
        custom=inside(origin.custom),
        shared=inside(origin.shared),
    )


def entries_of_whole(parts: Mapping[str, Mapping[str, Entry]]) -> dict[str, Entry]:
    """The children's entries together, each path starting with its child's name."""
    return {
        f"{name}.{path}": Tied(f"{name}.{entry.source}") if isinstance(entry, Tied) else entry
        for name, entries in parts.items()
        for path, entry in entries.items()
    }
