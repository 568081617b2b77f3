"""Counting Dynamo's compiles, and compiling without leaving a trace in its caches."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo


@contextmanager
def scratch_compiles(
    fn: Callable[..., object], backend: str | Callable[..., object]
) -> Iterator[Callable[..., object]]:
    """Compile `fn` for one block, leaving Dynamo's caches and counters as they were.

    After a graph break Dynamo also compiles inner frames, whose code the caller's own compiles
    share. Those that had no graphs before are emptied again. Those that had keep them, and from
    torch 2.13 the ones added here do not count towards their recompile limit.
    """
    dynamo = torch._dynamo
    seen = dynamo.convert_frame.input_codes.seen
    before = {
        id(code)
        for ref in seen
        if (code := ref()) and dynamo.eval_frame._debug_get_cache_entry_list(code)
    }
    counters = {name: counter.copy() for name, counter in dynamo.utils.counters.items()}
    isolated = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    options: dict[str, Any] = {"isolate_recompiles": True} if isolated else {}
    try:
        with dynamo.config.patch(automatic_dynamic_shapes=False):
            yield torch.compile(fn, backend=backend, **options)
    finally:
        for code in [ref() for ref in seen if id(ref()) not in before]:
            if code is not None:
                torch._C._dynamo.eval_frame.reset_code(code)
        dynamo.utils.counters.clear()
        dynamo.utils.counters.update(counters)


def graphs_compiled() -> int:
    """How many graphs Dynamo has compiled in this process."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


@contextmanager
def compile_events() -> Iterator[tuple[list[str], list[str]]]:
    """Collect the graph breaks and the causes of recompiles inside a block."""
    breaks: list[str] = []
    recompiles: list[str] = []
    utils = torch._dynamo.utils
    broken = utils.counters["graph_break"] + utils.counters["unimplemented"]
    failed = {code: len(failures) for code, failures in utils.guard_failures.items()}
    try:
        yield breaks, recompiles
    finally:
        breaks += utils.counters["graph_break"] + utils.counters["unimplemented"] - broken
        for code, failures in utils.guard_failures.items():
            recompiles += [str(failure) for failure in failures[failed.get(code, 0) :]]
