"""Timing contestants in turn, and the rows of results."""

import random
import statistics
import sys
import time

import torch

from lora_fx.testing import assert_near


def progress(message):
    print(f"  {message}", file=sys.stderr, flush=True)


def timed(setting, fn):
    if setting.device == "cuda":
        torch.compiler.cudagraph_mark_step_begin()
        torch.cuda.synchronize()
    start = time.perf_counter()
    fn()
    if setting.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _kept(result):
    return [t.detach().float().clone() for t in (result if isinstance(result, list) else [result])]


def race(setting, contestants, equal=(), seconds=10, limit=None):
    """Seconds per call of each contestant, by round. Each group in `equal` must agree first."""
    results = {}
    for name, fn in contestants.items():
        progress(f"warming up {name}")
        for _ in range(1 if setting.quick else 2):
            timed(setting, lambda: results.update({name: _kept(fn())}))  # noqa: B023
    limit = limit or (8e-2 if setting.device == "cuda" else 1e-3)
    for first, *others in equal:
        for other in others:
            assert_near(results[other], results[first], limit, f"{other} and {first}")
    seconds = seconds if setting.seconds is None else min(seconds, setting.seconds)
    names, end = list(contestants), time.perf_counter() + (0 if setting.quick else seconds)
    samples = {name: [] for name in names}
    while len(samples[names[0]]) < (2 if setting.quick else 5) or time.perf_counter() < end:
        for name in random.sample(names, len(names)):  # no one always follows the same rival
            samples[name].append(timed(setting, contestants[name]))
    return samples


def _ratio(samples, reference):
    ratios = [a / b for a, b in zip(samples, reference, strict=True)]
    quartiles = (
        statistics.quantiles(ratios, n=4, method="inclusive") if len(ratios) > 1 else ratios * 3
    )
    return {"value": statistics.median(samples), "ratio": quartiles[1], "spread": quartiles[::2]}


def row(workload, samples, ours, against, peers=(), target=None, unit="s"):
    """Medians of round-by-round ratios to `against`, with their quartiles. Lower is better."""
    result = {"workload": workload, "against": against, "unit": unit, "target": target}
    result |= {"reference": statistics.median(samples[against])}
    result |= {"ours": _ratio(samples[ours], samples[against])}
    result["peers"] = {name: _ratio(samples[name], samples[against]) for name in peers}
    peers = "".join(f", {name} {peer['ratio']:.3f}" for name, peer in result["peers"].items())
    progress(f"{workload}: {result['ours']['ratio']:.3f} x {against}{peers}")
    return result
