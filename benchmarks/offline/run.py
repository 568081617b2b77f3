"""Running the cases against a deadline. A row that fails does not stop the others."""

import functools
import gc
import math
import signal
import time
from contextlib import contextmanager

import torch

from lora_fx.testing import GraphCount

from ..race import progress, rounds, row
from ..results import failure
from . import cases
from .cases import BASE, OURS, PEFT, PEFT_MIXED
from .graphs import captured, own_stream
from .models import Models

SECONDS = 2  # for the rounds of one row


class OutOfTime(BaseException):
    """It is no `Exception`, so that a compiler cannot take it for an error of its own."""


@contextmanager
def until(deadline):
    """Interrupt the block at a time of `time.monotonic`, even in the middle of a compile."""

    def interrupt(*_):
        raise OutOfTime

    if (left := deadline - time.monotonic()) <= 0:
        raise OutOfTime
    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, left)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def modes(case):
    """The title of each of a case's rows, whether it is compiled and whether it is captured."""
    fastest = "compiled" if case.compiles else "eager"
    rows = {f"{case.title}, eager": (False, False)}
    rows[f"{case.title}, {fastest}"] = case.compiles, False
    rows[f"{case.title}, {fastest}, CUDA graph"] = case.compiles, True
    return rows


def agreement(base, ours, peer):
    """Raise unless our result is much nearer to PEFT's than the base's is.

    No fixed limit would do: rounding to bf16 adds up over the layers, and can change an expert.
    """
    gap, effect = (float((t - peer).norm() / peer.norm()) for t in (ours, base))
    if not (gap < effect / 2 and math.isfinite(effect)):
        raise AssertionError(f"lora_fx is {gap:.3g} from PEFT, and the base is {effect:.3g}")
    return {"gap": gap, "effect": effect}


def measure(setting, calls, title, is_compiled, is_captured):
    graphs = GraphCount()
    if is_captured:
        pool = torch.cuda.graph_pool_handle()
        calls = {k: call if k == PEFT_MIXED else captured(call, pool) for k, call in calls.items()}
    checked = agreement(*(call().to(torch.float32, copy=True) for call in calls.values()))
    times, kind = rounds(setting, calls, SECONDS), "compiled" if is_compiled else "eager"
    names = {BASE: f"{kind} base", PEFT: f"PEFT {kind}"}
    times = {names.get(name, name): samples for name, samples in times.items()}
    result = row(title, times, OURS, names[BASE], list(times)[2:])
    return result | checked | {"graphs": graphs.count}


def _run_case(models, results, name):
    case, setting = getattr(cases, name), models.setting
    torch.compiler.reset()  # every case compiles the same code, and Dynamo limits its graphs

    @functools.lru_cache(1)  # a CUDA graph is captured around the calls of the row before it
    def contestants(is_compiled):
        return case(models, models.compiled if is_compiled else lambda model: model)

    for title, (is_compiled, is_captured) in modes(case).items():
        if is_captured and setting.device != "cuda":
            results.add(name, {"workload": title, "skipped": "it needs a CUDA device"})
            continue
        progress(title)
        gc.collect()
        start = time.monotonic()
        try:
            result = measure(setting, contestants(is_compiled), title, is_compiled, is_captured)
        except Exception:
            result = failure(title)
        results.add(name, result | {"took": time.monotonic() - start})


def run(setting, results, names, deadline):
    """Every row is first saved as skipped, so that the file is true whenever the run ends."""
    for name in names:
        for title in modes(getattr(cases, name)):
            results.add(name, {"workload": title, "skipped": "the run ended before it"})
    models = Models(setting)
    try:
        with until(deadline), own_stream(setting.device):
            for number, name in enumerate(names, 1):
                print(f"[{number}/{len(names)}] {name}", flush=True)
                _run_case(models, results, name)
    except OutOfTime:
        print("The deadline has passed, so the remaining rows are skipped.", flush=True)
