"""The base keeps its dtype, and `compute_dtype` decides that of the update."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import lora_fx as lx
from lora_fx._layers.lowrank import adapted_linear
from lora_fx.testing import assert_near, randomized
from tests.helpers.scalars import P, chain, compiled, one


class Products(TorchDispatchMode):
    """Records the dtype of every matrix product that has a side of the given rank."""

    def __init__(self, rank):
        super().__init__()
        self.rank, self.dtypes = rank, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "mm" in func.__name__ and any(
            self.rank in t.shape for t in args[:3] if torch.is_tensor(t)
        ):
            self.dtypes.append(args[-1].dtype)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("asked", "used"), [(torch.float32, torch.float32), (None, torch.bfloat16)]
)
def test_distilgpt2_under_autocast(asked, used):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    adapter = randomized(
        lx.init(model.requires_grad_(False), "c_attn", rank=7, compute_dtype=asked), size=0.01
    )
    with torch.autocast("cpu", torch.bfloat16), Products(7) as products:
        logits = lx.functional(model)(adapter, torch.tensor([[5, 6, 9]])).logits
        logits.float().sum().backward()
    assert set(products.dtypes) == {used}
    assert logits.dtype == torch.bfloat16
    assert {t.grad.dtype for t in adapter.parameters()} == {torch.float32}


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_fp32_gradients_have_fp32_precision_inside_autocast(kind, backend):
    layer = nn.Linear(11, 5) if kind == "linear" else nn.Conv1d(3, 5, 2)
    x = torch.randn(2, 3, 11)
    adapter = randomized(lx.init(layer.requires_grad_(False), "", compute_dtype=torch.float32))
    expected = torch.autograd.grad(
        lx.functional(layer)(adapter, x).sum(), list(adapter.parameters())
    )
    with torch.autocast("cpu", torch.bfloat16):
        y = compiled(lx.functional(layer), backend)(adapter, x)
        got = torch.autograd.grad(y.sum(), list(adapter.parameters()))
    assert y.dtype == torch.bfloat16
    assert_near(got, expected, 1e-6)


def test_function_transforms_with_a_compute_dtype():
    forward, p = lx.functional(chain()), P(compute_dtype=torch.float32).detach()
    with torch.autocast("cpu", torch.bfloat16):
        _, tangent = torch.func.jvp(lambda a: forward(a, one()), (p,), (p.map(torch.ones_like),))
        each = torch.vmap(torch.func.grad(lambda a, x: forward(a, x).sum()), (None, 0))(p, one(2))
    assert (tangent.item(), each["0"].a.flatten().tolist()) == (3, [2, 2])


def test_a_bf16_base_stays_bf16_and_saves_no_fp32_input():
    model = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 40)).bfloat16().requires_grad_(False)
    adapter, saved = randomized(lx.init(model, rank=3)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = lx.functional(model)(adapter, torch.randn(9, 64).bfloat16())
    y.sum().backward()
    assert {y.dtype, *(p.dtype for p in model.parameters())} == {torch.bfloat16}
    assert {t.grad.dtype for t in adapter.parameters()} == {torch.float32}
    assert [t.shape for t in saved if t.dtype == torch.float32 and t.numel() > 1] == []


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("factors", [torch.bfloat16, torch.float32])
def test_cuda_autocast_does_not_widen_the_output(tokens, factors, monkeypatch):
    """CUDA's autocast runs `addcmul` in its widest operand's dtype. Fake tensors need no GPU."""
    with monkeypatch.context() as patch:  # or autocast turns itself off
        for probe in ("is_available", "is_bf16_supported"):
            patch.setattr(torch.cuda, probe, lambda *_, **__: True)
        autocast = torch.autocast("cuda", torch.bfloat16)
    layer = nn.Linear(4, 6, bias=False)
    with FakeTensorMode(), torch.no_grad():
        ones = partial(torch.ones, device="cuda", dtype=torch.bfloat16)
        layer.weight = nn.Parameter(ones(6, 4), requires_grad=False)
        x, scale = ones(tokens, 4), ones((), dtype=torch.float32)
        a, b = ones(2, 4, dtype=factors), ones(6, 2, dtype=factors)
        adapter = lx.Adapter({"": lx.Factors(a, b, scale)})
        with autocast:
            assert torch.addcmul(x, x, scale).dtype == torch.float32
            assert lx.functional(layer)(adapter, x).dtype == torch.bfloat16
            # A fake weight takes the general path above, so the tuned one is called by name.
            assert adapted_linear(x, adapter[""], layer.weight, None).dtype == torch.bfloat16
