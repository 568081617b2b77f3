"""Saves P with alpha 1 and Q with alpha 4 in turn to <folder>, from two processes at once."""

import os
import sys
from pathlib import Path

import torch

import lora_fx as lx

torch.set_num_threads(1)
folder, stop, parent = sys.argv[1], Path(sys.argv[2]), os.getppid()
one = torch.ones(1, 1)
p = lx.Adapter({"0": lx.Factors(one, 2 * one, 1.0)})
q = lx.Adapter({"0": lx.Factors(2 * one, 3 * one, 4.0)})
if child := os.fork() == 0:
    parent = os.getppid()
while not stop.exists() and os.getppid() == parent:
    lx.save(q, folder)
    lx.save(p, folder)
if not child:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
