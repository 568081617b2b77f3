"""What the kernels cost, as far as it can be counted with no GPU: launches, bytes and builds."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lora_fx as lx
from tests.helpers.devices import FIRST
from tests.helpers.paths import PROGRAMS, ROOT

pytest.importorskip("triton", reason="Triton has no build for this system")

WIDTH, SLOTS = 1024, 32  # as narrow as the keys of Llama-3-8B, where the thin tensors weigh most


class Work(TorchDispatchMode):
    """Counts the operations that are not views, and the bytes that they write."""

    operations = written = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_view = func.is_view or func is torch.ops.aten._unsafe_view.default
        if not is_view and func.namespace != "prim":
            results = result if isinstance(result, tuple) else [result]
            self.operations += 1
            self.written += sum(t.numel() * t.itemsize for t in results if t is not None)
        return result


def chain(count):
    layers = [nn.Linear(WIDTH, WIDTH, bias=False, device="meta") for _ in range(count)]
    for layer in layers:
        weight = torch.empty(WIDTH, WIDTH, device=FIRST, dtype=torch.bfloat16)
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return nn.Sequential(*layers)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.long, device=FIRST)


STEPS = {
    "decode of one row": (1, 1, lambda bank: bank.select(ids(1))),
    "decode by row": (32, 1, lambda bank: bank.select(ids(32))),
    "decode with strengths": (32, 1, lambda bank: lx.scale(bank.select(ids(32)), ids(32).float())),
    "decode with mixtures": (32, 1, lambda bank: bank.mix(ids(32, 2), ids(32, 2).float())),
    "prefill by row": (4, 2048, lambda bank: bank.select(ids(4))),
    "prefill by token": (1, 8192, lambda bank: bank.select(ids(1, 8192))),
    "mixtures by token": (2, 999, lambda bank: bank.mix(ids(2, 999, 4), ids(2, 999, 4).float())),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.usefixtures("fake")
def test_a_routed_layer_adds_three_operations_that_write_one_and_a_half_outputs(step, dtype):
    rows, tokens, choose = STEPS[step]
    x = torch.empty(rows, tokens, WIDTH, device=FIRST, dtype=torch.bfloat16)

    def added(count):
        model = chain(count)
        bank = lx.stack([lx.init(model, rank=16).detach().to(dtype)] * SLOTS)
        selection, forward = choose(bank), lx.functional(model, row_axis=0)
        with Work() as base:
            model(x)
        with Work() as ours:
            forward(selection, x)
        return ours.operations - base.operations, ours.written - base.written

    operations, written = [(more - one) / 2 for more, one in zip(added(3), added(1), strict=True)]
    assert operations == (3 if "mixtures" in step or "strengths" in step else 2)
    assert written <= 1.5 * x.numel() * x.itemsize


def python(*args, **variables):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths, "TRITON_INTERPRET": "0"} | variables
    done = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_kernel_builds_for_sm_80_and_sm_90():
    builds = json.loads(python(PROGRAMS / "build_kernels.py", "80", "90"))
    kernels = ["shrink", "expand", "find_bounds", "outer"]
    built = {(build["kernel"], build["target"]) for build in builds if build["cubin"]}
    assert built == {(kernel, target) for kernel in kernels for target in (80, 90)}
    for build in builds:
        cores = {"fp32": [], "tf32": ["tf32"], "ones": ["f16"]}.get(build["case"], ["bf16"])
        assert build["tensor_cores"] == ([] if build["kernel"] == "find_bounds" else cores), build
        assert build["shared"] <= 48 * 1024, build  # what every GPU gives a block
        assert not build["atomics"], build


def test_a_cpu_never_imports_the_kernels():
    """torch's compiler imports Triton for itself, so here any import of it fails."""
    program = """
import sys
sys.modules["triton"] = None
import torch, lora_fx as lx
model = torch.nn.Sequential(torch.nn.Linear(4, 3)).requires_grad_(False)
selection = lx.stack([lx.init(model)] * 2).select([0, 1, None])
lx.functional(model, row_axis=0)(selection, torch.ones(3, 4)).sum().backward()
print(*[name for name in sys.modules if name.startswith("lora_fx._routing.kernels.")])
"""
    names = {name.rpartition(".")[2] for name in python("-c", program).split()}
    assert names == {"dispatch", "operators", "trial"}
