"""Runs each architecture in a forked process, so that its crash or hang ends nothing else."""

import contextlib
import multiprocessing
import resource
import time
from multiprocessing.connection import wait

from .examine import CRASHED, NOT_BUILT

MAX_MEMORY = 6 << 30


def _work(job, name, pipe):
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    pipe.send(job(name, pipe.send))


class _Worker:
    def __init__(self, job, name):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(job, name, theirs), daemon=True)
        self.name, self.step, self.start = name, None, time.monotonic()
        self.process.start()
        theirs.close()

    def poll(self, timeout):
        """The record, once there is one. The worker sends the name of each step, and then that."""
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, dict):
                    return message
                self.step = message
        except EOFError:
            self.process.join()
            return self._lost(f"the process ended with status {self.process.exitcode}")
        if time.monotonic() - self.start > timeout:
            return self._lost(f"no answer in {timeout:g} s")
        return None

    def _lost(self, reason):
        if self.step is None:
            return {"outcome": NOT_BUILT, "reason": reason}
        return {"outcome": CRASHED, "reason": f"{self.step}: {reason}"}

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run_each(job, names, jobs, timeout):
    """Yields each name with the record that `job(name, announce)` gives, as they finish."""
    waiting, workers = list(names), []
    try:
        while waiting or workers:
            while waiting and len(workers) < jobs:
                workers.append(_Worker(job, waiting.pop(0)))
            wait([worker.pipe for worker in workers], timeout=0.2)
            for worker in list(workers):
                if (record := worker.poll(timeout)) is not None:
                    worker.stop()
                    workers.remove(worker)
                    seconds = round(time.monotonic() - worker.start, 2)
                    yield worker.name, record | {"seconds": seconds}
    finally:
        for worker in workers:
            worker.stop()
