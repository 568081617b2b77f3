"""What only a GPU can show."""

import pytest
import torch
from zoo import batch, build

import lora_fx as lx
from lora_fx.testing import Case, assert_near, check_laws, max_graphs, randomized

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"dora": True, "full": "norm"}])
def test_the_laws(dtype, options):
    model = build("llama", num_hidden_layers=1).to("cuda", dtype)
    inputs = {"input_ids": batch("llama")["input_ids"].cuda(), "use_cache": False}
    adapter = randomized(lx.init(model, **options), size=0.05)
    check_laws(Case(model, adapter, (), inputs), backend="inductor")


@torch.no_grad()
def test_cuda_graphs_see_a_refill():
    model, x = torch.nn.Linear(32, 16).cuda().requires_grad_(False), torch.randn(2, 32).cuda()
    bank, eager = lx.Bank.empty(model, slots=2, rank=8), lx.functional(model)
    forward = torch.compile(eager, mode="reduce-overhead", fullgraph=True)
    with max_graphs(1):
        for seed in range(5):
            adapter = randomized(lx.init(model), seed)
            bank.set_(1, adapter)
            assert_near(forward(bank.select([1, 1]), x), eager(adapter, x))
