"""A whole step as one CUDA graph, captured around compiled blocks as a serving engine does it."""

from contextlib import contextmanager, nullcontext

import torch


def own_stream(device):
    """A capture cannot use the default stream, and backward returns to the stream of forward."""
    return torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext()


@contextmanager
def never_waiting():
    """Raise at any operation that makes the host wait for the device."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def captured(call, pool=None):
    """A function that replays `call`, and returns the same tensor each time. Use `own_stream`.

    Graphs that share a `pool` write over each other's results, so read one before the next replay.
    """
    call()  # compiles, and tunes kernels
    with never_waiting():  # a wait inside the capture would spoil the stream for later rows
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, torch.cuda.current_stream()):
        result = call()

    def replay(_inputs=call):  # the graph reads the tensors that `call` holds
        graph.replay()
        return result

    return replay
