"""Build the kernels for each GPU generation that is named, and print what each build is like.

The launches are real, so Triton specializes as it would on a GPU. Only its driver is a stand-in.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from lora_fx._routing.kernels import operators

builds, run = {}, JITFunction.run


def build_only(kernel, *args, grid, warmup, **options):
    built = run(kernel, *args, grid=grid, warmup=True, **options)
    assert len(grid) == 1
    builds[id(built)] = {
        "case": case,
        "kernel": built.name,
        "target": built.metadata.target.arch,
        "cubin": len(built.asm["cubin"]),
        "shared": built.metadata.shared,
        "tensor_cores": sorted(set(re.findall(r"mma\S*\.(bf16|f16|tf32)\b", built.asm["ptx"]))),
        "atomics": bool(re.search(r"\b(atom|red)\.", built.asm["ptx"])),
    }


def launch(dtype, stored, rank, width, spans=32, tokens=1, members=1, slots=8, parts=1):
    x, w = torch.empty(spans, tokens, width, dtype=dtype), torch.empty(slots, width, rank).mT
    ids = torch.zeros(spans * members + 1, dtype=torch.long)[-spans * members :].view(spans, -1)
    given = ids, ids >= 0, torch.ones(slots), dtype
    h = operators.shrink(x, w.to(stored), *given, parts)
    operators.expand(h, w.to(stored).contiguous(), *given, x, dtype)
    if parts == 1:
        operators.outer(h, x, *given, slots, stored)


JITFunction.run = build_only
for arch in map(int, sys.argv[1:]):
    driver = SimpleNamespace(
        get_current_device=lambda arch=arch: arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda arch=arch: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    case = "decode"
    launch(torch.bfloat16, torch.bfloat16, 16, 4096, parts=operators.PARTS)
    case = "fp32 factors"
    launch(torch.bfloat16, torch.float32, 256, 1024)
    count = len(builds)
    for spans, tokens, members, slots in [(1, 1, 1, 1), (3, 17, 2, 5), (16, 32, 16, 16)]:
        launch(torch.bfloat16, torch.float32, 256, 1024, spans, tokens, members, slots)
    assert len(builds) == count, "another batch or bank made Triton build again"
case = "fp32"
launch(torch.float32, torch.float32, 32, 1024)
case = "ones"  # Triton makes a constant of each size and stride that is 1, and of each None
x, ids = torch.empty(1, 1, 1, dtype=torch.float16), torch.zeros(1, 1, dtype=torch.int32)
h = operators.shrink(x, x, ids, None, None, x.dtype, 1)
operators.expand(h, x, ids, None, None, x.dtype, None, x.dtype)
operators.outer(h, x, ids, None, None, x.dtype, 1, x.dtype)
case = "tf32"
torch.set_float32_matmul_precision("high")
launch(torch.float32, torch.float32, 16, 1024, parts=operators.PARTS)
print(json.dumps(list(builds.values())))
