"""Real gloo processes on loopback that stay up between tests and run what they are sent."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import pytest
import torch
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh

SECONDS = 120
SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils"]


def _serve(rank, size, folder, pipe):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    torch.set_num_threads(1)
    timeout = timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    mesh = init_device_mesh("cpu", (size,))
    while True:
        function, args = pipe.recv()
        torch.manual_seed(rank)
        torch.compiler.reset()
        try:
            pipe.send((True, function(mesh, *args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self):
        self.worlds = {}

    def _start(self, size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        folder, members = tempfile.TemporaryDirectory(), []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, size, folder.name, theirs), daemon=True
            )
            process.start()
            members.append((process, ours))
        return folder, members

    def run(self, size, function, *args):
        """Each rank's result of `function(mesh, *args)`."""
        if size not in self.worlds:
            self.worlds[size] = self._start(size)
        pipes = [pipe for _, pipe in self.worlds[size][1]]
        for pipe in pipes:
            pipe.send((function, args))
        results = {}
        while len(results) < size:
            ready = multiprocessing.connection.wait([p for p in pipes if p not in results], SECONDS)
            try:
                ok, result = ready[0].recv() if ready else (False, "timed out")
            except EOFError:
                ok, result = False, "a rank died"
            if not ok:
                self.stop(size)
                pytest.fail("\n".join(result.splitlines()[-30:]), pytrace=False)
            results[ready[0]] = result
        return [results[pipe] for pipe in pipes]

    def stop(self, size):
        folder, members = self.worlds.pop(size)
        for process, _ in members:
            process.kill()
            process.join()
        folder.cleanup()
