"""Prints how far each load of <folder>... raises the peak of resident memory, in bytes."""

import os
import re
import sys
from pathlib import Path

import torch
from torch import nn

import lora_fx as lx


def peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


torch.set_num_threads(1)
model = nn.Sequential(*[nn.Linear(4096, 4096, bias=False, device="meta") for _ in range(8)])
small, *folders = sys.argv[1:]
for folder in folders:
    if os.fork() == 0:  # a new process has a peak of its own
        lx.load(small, model)  # brings in the code
        before = peak()
        lx.load(folder, model)
        print(peak() - before, flush=True)
        os._exit(0)
    os.wait()
