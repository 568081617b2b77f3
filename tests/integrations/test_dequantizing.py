"""Any quantized linear layer as a matrix, and experts that are held in 4 bits."""

import copy

import peft
import pytest
import torch
import transformers as T
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from torch import nn
from torch.nn import functional as F
from torchao.quantization import Int4Tensor, Int8WeightOnlyConfig, quantize_
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4
from transformers.integrations import finegrained_fp8, gemma_quant

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.scalars import compiled
from tests.helpers.zoo import batch, build
from tests.integrations.test_quantized import Packed, bit_linear

INPUTS = batch("llama")


def holding(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.weight = nn.Parameter(weight, False)
    return layer


# Each gives a layer and its true matrix.


def gptq_like():
    layer = Packed()
    return layer, (layer.qweight * layer.scales).T


def dynamic():
    layer = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))[0]
    return layer, layer.weight().dequantize()


def gemma():
    layer = gemma_quant.QuantizedLinear(8, 8, bias=True)
    layer.weight.random_(-99, 99)
    layer.weight_scale.data.uniform_(0.001, 0.01)
    return layer, layer.weight * layer.weight_scale.data


def nf4():
    weight = to_nf4(torch.randn(16, 16), 16, 4)
    return holding(weight), F.linear(torch.eye(16), weight).T


def smoothed():
    layer = nn.Linear(32, 32)
    quantize_(layer, Int8WeightOnlyConfig())
    layer.weight.act_pre_scale = 0.5 + torch.rand(32)
    return layer, F.linear(torch.eye(32), layer.weight).T


def fp8(block):
    layer = finegrained_fp8.FP8Linear(10, 10, block, has_bias=True)
    layer.weight.data = torch.randn(10, 10).to(layer.weight.dtype)
    for parameter in (layer.weight_scale_inv, layer.bias):
        parameter.data.uniform_(0.1, 1)
    scale = layer.weight_scale_inv.data
    scale = scale if block is None else torch.kron(scale, torch.ones(block))[:10, :10]
    return layer, layer.weight.data.float() * scale


def int4():
    values, scale, zero = torch.randint(-8, 8, (6, 8)), torch.rand(2, 6), torch.randn(2, 6)
    packed = (values[:, 1::2] * 16 + values[:, ::2] % 16).to(torch.int8)
    matrix = values.view(6, 2, 4) * scale.T[..., None] + zero.T[..., None]
    return holding(Int4Tensor(packed, scale, zero, [1, 4], values.shape)), matrix.flatten(1)


def expected_weight(matrix, f):
    total = matrix + f.scale * f.b @ f.a
    return total if f.magnitude is None else total * (f.magnitude / total.norm(dim=1))[:, None]


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(
    "make", [gptq_like, dynamic, gemma, nf4, smoothed, int4, lambda: fp8((4, 3)), lambda: fp8(None)]
)
def test_a_dequantized_merge_of_any_linear_layer(make, dora):
    layer, matrix = make()
    model = nn.Sequential(layer).requires_grad_(False)
    fresh, before = lx.init(model, rank=2, dora=dora), list(model.state_dict())
    if dora:
        assert_near(fresh["0"].magnitude, matrix.norm(dim=1))
    adapter = randomized(fresh).detach()
    merged = lx.merge(model, adapter, dequantize=True)[0]
    assert (type(merged), list(model.state_dict())) == (nn.Linear, before)
    bias = layer.bias() if make is dynamic else getattr(layer, "bias", None)
    expected = {"weight": expected_weight(matrix, adapter["0"])}
    assert_near(dict(merged.state_dict()), expected | ({} if bias is None else {"bias": bias}))


@pytest.mark.parametrize("make", [gptq_like, dynamic, gemma, nf4, smoothed])
def test_dora_runs_on_any_linear_layer(make):
    layer, matrix = make()
    model, x = nn.Sequential(layer).requires_grad_(False), torch.eye(matrix.shape[1])
    adapter = randomized(lx.init(model, rank=2, dora=True))
    expected = x @ expected_weight(matrix, adapter["0"]).T + model(0 * x)
    assert_near(lx.functional(model)(adapter, x), expected)
    assert_near(lx.bind(model, adapter)(x), expected)
    if make in (gptq_like, gemma):
        assert_near(compiled(lx.functional(model))(adapter, x), expected)


def test_a_packing_with_no_function_of_its_own_is_measured(monkeypatch):
    layer, matrix = smoothed()
    monkeypatch.delattr(type(layer.weight), "dequantize")
    model = nn.Sequential(layer).requires_grad_(False)
    assert_near(lx.merge(model, lx.init(model), dequantize=True)[0].weight, matrix)
    x = torch.randn(3, 32, requires_grad=True)
    lx.functional(model)(lx.init(model), x).sum().backward()
    assert_near(x.grad, matrix.sum(0).expand(3, 32))


def test_a_layer_that_is_no_matrix_is_refused():
    model = nn.Sequential(bit_linear()).requires_grad_(False)  # it normalises its input
    with torch.compiler.set_stance("force_eager"):
        with pytest.raises(lx.UnsupportedError, match="not act as one matrix"):
            lx.init(model, dora=True)
        with pytest.raises(lx.UnsupportedError, match="not act as one matrix"):
            lx.merge(model, lx.init(model), dequantize=True)


def in_4_bits(family, implementation="eager"):
    """A model whose experts are packed, and a plain one with the values that they unpack to."""
    model = build(family, num_hidden_layers=1, experts_implementation=implementation)
    plain = copy.deepcopy(model)
    path, experts = next((p, m) for p, m in model.named_modules() if p.endswith(".experts"))
    for name in ("down_proj", "gate_up_proj"):
        replace_parameter_4bit(experts, name)
        plain.get_parameter(f"{path}.{name}").copy_(getattr(experts, name))
    return model, plain, {getattr(experts, name).numel() for name in ("down_proj", "gate_up_proj")}


def step(model, adapter):
    logits = lx.functional(model)(adapter, **INPUTS).logits
    return logits, torch.autograd.grad(logits.square().mean(), list(adapter.parameters()))


@pytest.mark.parametrize(
    ("family", "implementation"),
    [
        ("mixtral", "eager"),
        ("mixtral", "batched_mm"),
        ("gpt_oss", "grouped_mm"),
        ("llama4", "eager"),
    ],
)
def test_experts_in_4_bits_train_and_keep_no_dense_stack(family, implementation):
    model, plain, sizes = in_4_bits(family, implementation)
    adapter = randomized(lx.init(model, experts=True, rank=1), size=0.1)
    assert list(adapter) == list(lx.init(plain, experts=True))
    assert_near(step(model, adapter), step(plain, adapter))

    def kept(model):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            lx.functional(model)(adapter, torch.tensor([[5]]), use_cache=False)
        return {t.untyped_storage().nbytes() // 4 for t in saved}

    stacks = sizes if implementation != "batched_mm" else {size // 3 * 2 for size in sizes}
    assert (stacks <= kept(plain), stacks & kept(model)) == (True, set())


def test_experts_in_4_bits_bind_save_merge_and_compile(tmp_path):
    model, plain, _ = in_4_bits("mixtral")
    adapter = randomized(lx.init(model, experts=True, rank=2), size=0.1)
    expected = step(plain, adapter)
    with torch.no_grad():  # with a graph break
        got = torch.compile(lx.functional(model), backend="eager")(adapter, **INPUTS).logits
    assert_near(got, expected[0])
    bound = lx.bind(model, adapter.clone()).train()
    bound.gradient_checkpointing_enable()
    logits = bound(**INPUTS).logits
    grads = torch.autograd.grad(logits.square().mean(), list(bound.adapter.parameters()))
    assert_near((logits, grads), expected)
    lx.save(bound, tmp_path)
    assert_near(lx.load(tmp_path, model), adapter, 0)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(plain), tmp_path)
    assert_near(theirs(**INPUTS).logits, expected[0])
    with pytest.raises(lx.UnsupportedError, match="dequantize=True"):
        lx.merge(model, adapter)
    lx.merge(model, adapter, dequantize=True).save_pretrained(tmp_path / "merged")
    merged = T.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_near(merged(**INPUTS).logits, expected[0])
    assert_near(model(**INPUTS).logits, plain(**INPUTS).logits)


def test_a_packed_stack_under_a_forward_of_its_own():
    class Experts(nn.Module):
        def forward(self, x):
            return x @ self.stack.mT

    model, x = nn.Sequential(Experts()), torch.randn(3, 2, 8)
    model[0].stack = nn.Parameter(torch.randn(3, 8, 8), False)
    replace_parameter_4bit(model[0], "stack")
    adapter = randomized(lx.init(model, None, experts=True, rank=2))
    expected = x @ expected_weight(model[0].stack, adapter["0.stack"]).mT
    assert_near((lx.functional(model)(adapter, x), lx.bind(model, adapter)(x)), (expected,) * 2)


def test_experts_in_4_bits_by_row_under_autocast_and_with_trained_biases():
    model, plain, _ = in_4_bits("gpt_oss")
    adapter = randomized(lx.init(model, experts=True, rank=2), size=0.1)
    rows = lx.stack([adapter]).select([0, -1, 0])
    assert_near(*[lx.functional(each)(rows, **INPUTS).logits for each in (model, plain)])
    with torch.autocast("cpu"):
        assert_near(step(model, adapter), step(plain, adapter), 0.02)
    grads = []
    for each in (model, plain):
        bias = each.model.layers[0].mlp.experts.down_proj_bias.requires_grad_()
        grads += torch.autograd.grad(lx.functional(each)(adapter, **INPUTS).logits.std(), bias)
    assert_near(*grads)
