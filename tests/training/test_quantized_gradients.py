"""Gradients pass through every kind of quantized layer, adapted or not, also when compiled."""

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from torchao import quantization as ao

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.scalars import compiled
from tests.integrations.test_dequantizing import gemma, gptq_like, nf4, smoothed


def by_torchao(config):
    layer = nn.Linear(32, 32)
    ao.quantize_(layer, config)
    return layer


LAYERS = {
    "int8 weights": lambda: by_torchao(ao.Int8WeightOnlyConfig()),
    "int8 activations": lambda: by_torchao(ao.Int8DynamicActivationInt8WeightConfig()),
    "intx activations": lambda: by_torchao(ao.Int8DynamicActivationIntxWeightConfig()),
    "float8 weights": lambda: by_torchao(ao.Float8WeightOnlyConfig()),
    "bitsandbytes 4": lambda: bnb.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu"),
    "bitsandbytes 8": lambda: bnb.nn.Linear8bitLt(32, 32, has_fp16_weights=False).to("cpu"),
} | {make.__name__: lambda make=make: make()[0] for make in (gemma, gptq_like, nf4, smoothed)}


def chain_of(kind):
    first, second = LAYERS[kind](), LAYERS[kind]()
    between = nn.Linear(first.out_features, second.in_features)
    model = nn.Sequential(nn.Linear(5, first.in_features), first, between, second)
    return model.requires_grad_(False), randomized(lx.init(model, ["0", "1"]), size=0.1)


@pytest.mark.parametrize("kind", LAYERS)
def test_compiled_gradients_equal_eager_ones(kind):
    (model, adapter), x = chain_of(kind), torch.randn(3, 5)
    forward, trained = lx.functional(model), list(adapter.parameters())
    expected = torch.autograd.grad(forward(adapter, x).square().sum(), trained)
    assert all(grad.any() for grad in expected)
    run = torch.compile(forward, backend="aot_eager", fullgraph="bitsandbytes 8" not in kind)
    assert_near(torch.autograd.grad(run(adapter, x).square().sum(), trained), expected, 1e-4)


def test_every_way_in_has_gradients_for_rounded_activations():
    (model, adapter), x = chain_of("int8 activations"), torch.randn(3, 5)
    forward = lx.functional(model)
    expected = torch.autograd.grad(forward(adapter, x).sum(), list(adapter.parameters()))
    bound = lx.bind(model, adapter)
    got = torch.autograd.grad(compiled(bound)(x).sum(), list(bound.adapter.parameters()))
    assert_near(got, expected, 1e-4)
    for layer in model:
        layer.compile(backend="aot_eager")
    got = torch.autograd.grad(forward(adapter, x).sum(), list(adapter.parameters()))
    assert_near(got, expected, 1e-4)
