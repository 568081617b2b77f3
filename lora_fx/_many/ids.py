"""The ids that `select`, `mix` and `lease` take: a name, a number or None, or lists of them."""

from collections.abc import Sequence

from torch import Tensor

from .._errors import RowError

Ids = Tensor | int | str | None | Sequence["Ids"]


def flattened(ids: object, axes: int) -> tuple[list[object], tuple[int, ...]]:
    """The items of lists that are nested at most `axes` deep, and the shape of those lists."""
    if not isinstance(ids, (list, tuple)) or not axes:
        return [ids], ()
    parts = [flattened(part, axes - 1) for part in ids]
    inner = parts[0][1] if parts else ()
    for _, shape in parts:
        if shape != inner:
            raise RowError(
                f"the lists of ids must have one shape, got {inner} and {shape}: "
                "pad the short ones with None"
            )
    return [item for items, _ in parts for item in items], (len(parts), *inner)
