"""For each n, a process that saves to <folder>/n and dies just before its nth rename."""

import os
import sys
from pathlib import Path

import torch

import lora_fx as lx

torch.set_num_threads(1)
adapter = lx.Adapter({"0": lx.Factors(torch.ones(2, 1), torch.ones(1, 2), 6.5)})
for step in range(4):
    if os.fork() == 0:
        renames = iter([os.replace] * step)
        os.replace = lambda *args, renames=renames: next(renames, lambda *_: os._exit(0))(*args)
        lx.save(adapter, Path(sys.argv[1], str(step)))
        os._exit(0)
    os.wait()
