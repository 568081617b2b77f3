"""Timing contestants in turn, and the rows of results."""

import gc
import itertools
import random
import signal
import statistics
import sys
import time

import torch

from lora_fx.testing import assert_near

from .results import failure


def progress(message):
    print(f"  {message}", file=sys.stderr, flush=True)


class _OutOfTime(BaseException):
    """It is no `Exception`, so that a compiler cannot take it for an error of its own."""


def _interrupt(*_):
    raise _OutOfTime


def attempt(setting, title, measure, *args, **kwargs):
    """The row that `measure(title, ...)` gives, or one that says why there is none.

    The setting's deadline interrupts it, even in the middle of a compile.
    """
    start, skipped = time.monotonic(), {"workload": title, "skipped": "the run ended before it"}
    if start >= setting.deadline:
        return skipped
    progress(title)
    gc.collect()
    before = signal.signal(signal.SIGALRM, _interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, setting.deadline - start)
            result = measure(title, *args, **kwargs)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _OutOfTime:
        return skipped
    except Exception:
        result = failure(title)
    finally:
        signal.signal(signal.SIGALRM, before)
    return result | {"took": time.monotonic() - start}


def timed(setting, fn):
    if setting.device == "cuda":
        torch.compiler.cudagraph_mark_step_begin()
        torch.cuda.synchronize()
    start = time.perf_counter()
    fn()
    if setting.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def row_losses(output):
    return output[0][..., ::7].float().square().mean((1, 2))


def gradients(output, tensors):
    return list(torch.autograd.grad(row_losses(output).sum(), tensors))


def _kept(result):
    return [t.detach().float().clone() for t in (result if isinstance(result, list) else [result])]


def race(setting, contestants, equal=(), seconds=10, limit=None):
    """Seconds per call of each contestant, by round. Each group in `equal` must agree first."""
    results = {}
    for name, fn in contestants.items():
        progress(f"warming up {name}")
        for _ in range(3 if setting.device == "cuda" else 1):  # a CUDA graph replays in the third
            timed(setting, lambda: results.update({name: _kept(fn())}))  # noqa: B023
    limit = limit or (8e-2 if setting.device == "cuda" else 1e-3)
    for first, *others in equal:
        for other in others:
            assert_near(results[other], results[first], limit, f"{other} and {first}")
    return _rounds(setting, contestants, seconds)


def _rounds(setting, contestants, seconds):
    """Times contestants that are warm: five rounds or more, or three if those are very long.

    One that is far slower than the rest sits out after three, once it has had half of the time.
    """
    seconds = seconds if setting.seconds is None else min(seconds, setting.seconds)
    samples, start = {name: [] for name in contestants}, time.perf_counter()
    names = list(contestants)
    for done in itertools.count(1):
        for name in random.sample(names, len(names)):  # no one always follows the same rival
            samples[name].append(timed(setting, contestants[name]))
        elapsed = time.perf_counter() - start
        is_over = done >= 3 and elapsed > (seconds if done >= 5 else 2 * seconds)
        if is_over or (setting.quick and done == 2):
            return samples
        if done >= 3:
            spent = {name: sum(samples[name]) for name in names}
            most = max(seconds / 2, 3 * min(spent.values()))
            names = [name for name in names if spent[name] <= most]


def _ratio(samples, reference):
    ratios = [a / b for a, b in zip(samples, reference, strict=False)]  # the rounds that both ran
    quartiles = (
        statistics.quantiles(ratios, n=4, method="inclusive") if len(ratios) > 1 else ratios * 3
    )
    result = {"value": statistics.median(samples), "ratio": quartiles[1], "spread": quartiles[::2]}
    return result | {"rounds": len(ratios)}


def row(workload, samples, ours, against, peers=(), target=None, unit="s", target_over=None):
    """Medians of round-by-round ratios to `against`, with their quartiles. Lower is better.

    `target` is for our ratio to `against`, or else to the peer that `target_over` names.
    """
    result = {"workload": workload, "against": against, "unit": unit, "target": target}
    result |= {"reference": statistics.median(samples[against])}
    result |= {"ours": _ratio(samples[ours], samples[against])}
    result["peers"] = {name: _ratio(samples[name], samples[against]) for name in peers}
    if target_over is not None:
        result["target_over"] = {"peer": target_over} | _ratio(samples[ours], samples[target_over])
    peers = "".join(f", {name} {peer['ratio']:.3f}" for name, peer in result["peers"].items())
    progress(f"{workload}: {result['ours']['ratio']:.3f} x {against}{peers}")
    return result
