"""Dropout keeps a bit for each value, and backward meets the mask that forward drew."""

import pytest
import torch
from torch import nn

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.memory import kept_bytes
from tests.helpers.scalars import compiled


@pytest.mark.parametrize(
    ("how", "backend"), [("one", None), ("one", "aot_eager"), ("rows", None), ("dora", None)]
)
def test_it_keeps_little_more_than_no_dropout(how, backend):
    model = nn.Sequential(nn.Linear(64, 172), nn.Linear(172, 64)).requires_grad_(False)
    x, forward, kept = torch.randn(2, 32, 64), compiled(lx.functional(model), backend), []
    for rate in (0.0, 0.05):
        adapters = [lx.init(model, dropout=rate * n, dora=how == "dora") for n in (1, 2)]
        value = lx.stack(adapters).select([0, 1]) if how == "rows" else adapters[0]
        kept.append(kept_bytes(lambda v=value: forward(v, x), model, *adapters))
    assert kept[1] < 1.05 * kept[0]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("rates", [[0.25], [0.25, 0.5]])
def test_backward_has_the_mask_of_forward(rates, backend):
    width = 43  # which fills no whole number of bytes
    layer = nn.Linear(width, width, bias=False).requires_grad_(False)
    layer.weight.zero_()
    eye = lx.Adapter({"": lx.Factors(torch.eye(width), torch.eye(width), 1.0)}).requires_grad_()
    adapters = [lx.Adapter({"": eye.clone()[""]._replace(dropout=rate)}) for rate in rates]
    value = lx.stack(adapters).select([0, 1]) if len(rates) > 1 else adapters[0]
    x, weights = (1 + torch.rand(len(rates), 99, width)).requires_grad_(), torch.randn(99, width)
    y = compiled(lx.functional(layer), backend)(value, x)
    (y * weights).sum().backward()
    for row, (rate, adapter) in enumerate(zip(rates, adapters, strict=True)):
        mask = y[row] != 0
        assert mask.float().mean().item() == pytest.approx(1 - rate, abs=0.03)
        assert mask.any(0).all()
        assert_near(y[row], x[row] * mask / (1 - rate))
        assert_near(x.grad[row], weights * mask / (1 - rate))
        assert_near(adapter[""].a.grad, weights.T @ y[row])


def test_every_way_of_taking_a_gradient_draws_the_same_mask():
    layer, x = nn.Conv1d(3, 5, 2).requires_grad_(False), torch.randn(2, 3, 11)
    adapter, forward = randomized(lx.init(layer, "", dropout=0.5)), lx.functional(layer)

    def loss(adapter):
        torch.manual_seed(1)
        return forward(adapter, x).square().sum()

    expected = list(torch.func.grad(loss)(adapter).parameters())
    assert_near(list(torch.autograd.grad(loss(adapter), list(adapter.parameters()))), expected)
