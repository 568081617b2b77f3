"""A guard on how many graphs a block of code compiles."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._torch.compiles import compile_events, graphs_compiled


class GraphCount:
    """`count` is the number of graphs compiled since the guard was entered, in any thread."""

    def __init__(self) -> None:
        self._start = graphs_compiled()
        self._end: int | None = None

    @property
    def count(self) -> int:
        return (graphs_compiled() if self._end is None else self._end) - self._start


@contextmanager
def max_graphs(limit: int) -> Iterator[GraphCount]:
    """Raise AssertionError, with the causes, if the block compiles more than `limit` graphs."""
    graphs = GraphCount()
    with compile_events() as (breaks, recompiles):
        yield graphs
    graphs._end = graphs_compiled()
    if graphs.count > limit:
        causes = [f"\n  recompiled: {cause}" for cause in recompiles]
        causes += [f"\n  graph break: {cause.splitlines()[0]}" for cause in breaks]
        raise AssertionError(
            f"compiled {graphs.count} graphs, at most {limit} allowed{''.join(causes)}"
        )
