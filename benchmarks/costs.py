"""Compile time from a cold cache, and peak memory. Each figure comes from a new process."""

import os
import subprocess
import sys
import tempfile

from . import probes
from .race import progress, row

# Makes glibc give freed tensors back at once, so that resident memory follows live memory.
EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "16384", "GLOO_SOCKET_IFNAME": "lo"}


def start(setting, *arguments, **environment):
    progress(" ".join(map(str, arguments[:3])))
    command = [
        sys.executable,
        "-m",
        "benchmarks.probes",
        setting.name,
        setting.device,
        setting.quick,
        setting.wide,
        *arguments,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), env=os.environ | environment, **pipes)


def result(process):
    out, err = process.communicate()
    if process.returncode:
        raise RuntimeError(err[-3000:])
    return [float(out.split()[-1])]


def first_call(setting):
    def cold(who, layers):
        with tempfile.TemporaryDirectory() as cache:
            return result(start(setting, "first_call", who, layers, TORCHINDUCTOR_CACHE_DIR=cache))

    base, peer = "the base's first call", "PEFT compiled"
    times = {"ours": [], peer: []}
    for _ in range(1 if setting.quick else 2 if setting.wide else 3):
        times["ours"] += cold("whole", 6)
        times[peer] += cold("peft", 6)
    times[base] = cold("base", 6) * len(times[peer])
    title = f"First compiled call, {setting.layers(6)} layers"
    yield row(title, times, "ours", base, [peer], 1.15, target_over=peer)
    if not setting.quick and not setting.wide:
        times = {"ours": cold("blocks", 30), "PEFT compiled": cold("peft", 30)}
        yield row("First call, 30 layers, per block", times, "ours", "PEFT compiled", target=1 / 3)


def memory(setting):
    kinds = ["plain", "peft"] + ([] if setting.quick else ["nf4", "int8"])
    peaks = {
        kind: result(start(setting, "training_memory", kind, **EXACT_MEMORY)) for kind in kinds
    }
    peaks["PEFT"], peaks["unquantized"] = peaks["peft"], peaks["plain"]
    yield row("Peak memory, training, 1 x 64", peaks, "plain", "PEFT", unit="MiB")
    for kind in kinds[2:]:
        yield row(f"Peak memory, {kind} base", peaks, kind, "unquantized", unit="MiB")


def loss_memory(setting):
    """`log_probs` is measured against whichever of PEFT's two losses takes less memory."""
    plain, chunked = "PEFT with the model's loss", "PEFT with TRL's chunked loss"

    def peak(*arguments):
        if setting.quick:  # a process would take far longer than the step
            return [probes.loss_memory(setting, *map(str, arguments))]
        return result(start(setting, "loss_memory", *arguments, **EXACT_MEMORY))

    for checkpointing in (False, True):
        kinds = {"ours": "ours", chunked: "fused", plain: "plain"}
        peaks = {name: peak(who, checkpointing) for name, who in kinds.items()}
        title = "Peak memory, loss with dropout, 2 x 512" + ", checkpointed" * checkpointing
        leanest, other = sorted([plain, chunked], key=peaks.get)
        yield row(title, peaks, "ours", leanest, [other], unit="MiB")


def sharded_memory(setting):
    """FSDP2 over gloo on the CPU, whatever the device; each step runs both on and off."""
    yield from _by_world_size(setting, "sharded_memory", "Peak memory a rank, world size")


def split_memory(setting):
    """The same step under tensor parallelism, on the wide model, whose heads divide by four."""
    title = "Peak memory a rank, random model of width 2,048, tensor-parallel size"
    yield from _by_world_size(setting, "split_memory", title)


def _by_world_size(setting, probe, title):
    peaks = {}
    for size in (1,) if setting.quick else (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            ranks = [
                start(setting, probe, rank, size, folder, **EXACT_MEMORY) for rank in range(size)
            ]
            peaks[size] = max(map(result, ranks))
        samples = {"ours": peaks[size], "world size 1": peaks[1]}
        yield row(f"{title} {size}", samples, "ours", "world size 1", unit="MiB")
