"""The tensors of a base that are not in its files, so that loading it again gives other values."""

from collections.abc import Mapping

from .._errors import UnsupportedError
from .._libraries import first
from .._value.entries import Entry, Replacement, Tokens, untied
from .libraries import LIBRARIES, Fresh
from .tree import Modules, is_under, join


def fresh_tensors(modules: Modules) -> Fresh:
    found: Fresh = {}
    answered: list[str] = []
    for path, module in modules.items():
        if any(is_under(path, root) for root in answered):
            continue
        if (own := first(library.fresh_tensors(module) for library in LIBRARIES)) is not None:
            answered.append(path)
            found |= {join(path, key): rows for key, rows in own.items()}
    return found


def left_out(fresh: Fresh, adapter: Mapping[str, Entry]) -> dict[str, str]:
    """For each fresh tensor that the adapter does not stand in for: what is wrong, and the cure."""
    entries, found = untied(adapter) if fresh else {}, {}
    for key, rows in fresh.items():
        if isinstance(rows, str):
            raise UnsupportedError(rows)
        path = key.rpartition(".")[0]
        if isinstance(entries.get(key), Replacement):
            continue
        if rows is None:
            found[key] = f"was newly made, not loaded: pass full={path!r} to lx.init"
            continue
        own = entries.get(path)
        held = own.ids.long().tolist() if isinstance(own, Tokens) else ()
        if not set(held).issuperset(rows):
            found[key] = f"has new random rows: pass tokens={{{path!r}: {rows}}} to lx.init"
    return found
