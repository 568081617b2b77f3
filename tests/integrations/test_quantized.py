"""Quantized bases: merging into them, and layers that are no `nn.Linear`."""

import copy
import pickle

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers as T
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers.integrations import bitnet

import lora_fx as lx
from lora_fx._routing import gains
from lora_fx.cli import main
from lora_fx.testing import assert_near, randomized
from tests.helpers.scalars import compiled
from tests.helpers.zoo import batch, build

SCHEMES = {
    "nf4": lambda: T.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "fp4, nested": lambda: T.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True),
    "int8": lambda: T.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: T.TorchAoConfig(Int8WeightOnlyConfig()),
}
INPUTS = batch("llama")


def quantize(scheme, folder, dtype=torch.float32):
    """A quantized model, and the one that it was made from."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    plain = build("qwen2", **sizes, initializer_range=0.1)
    for name, parameter in plain.named_parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1 * name.endswith("bias"))
    plain.save_pretrained(folder / "base")
    model = T.AutoModelForCausalLM.from_pretrained(
        folder / "base", quantization_config=SCHEMES[scheme](), device_map="cpu", dtype=dtype
    )
    # In eval mode bitsandbytes rounds its scales to bf16 on some processors.
    return model.train().requires_grad_(False), plain


def error(model, expected):
    return float((model(**INPUTS).logits - expected).abs().max())


@pytest.mark.parametrize("how", ["adapter", "bound", "copy", "dora"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_dequantized_merge_is_a_plain_model(scheme, how, tmp_path):
    model, plain = quantize(scheme, tmp_path)
    adapter = lx.init(model, exclude="down_proj", dora=how == "dora")
    adapter = randomized(adapter, size=0.05).detach()
    early = lx.merge(model, adapter, dequantize=True)  # a first call moves an 8-bit layer's scales
    base, expected = model(**INPUTS).logits, lx.functional(model)(adapter, **INPUTS).logits
    if how == "bound":
        merged = lx.merge(lx.bind(model, adapter), dequantize=True)
    else:
        merged = lx.merge(model, adapter, dequantize=True, copy=how == "copy")
    assert_near(merged.state_dict(), early.state_dict(), 0)

    # An 8-bit layer rounds its input too, which a plain one does not.
    assert error(merged, expected) < (0.1 if scheme == "int8" else 1e-4) < error(model, expected)
    assert error(model, base) == 0
    assert model.is_quantized
    assert model.config.quantization_config
    assert [type(m) for m in merged.modules()] == [type(m) for m in plain.modules()]
    assert {type(p) for p in merged.parameters()} == {nn.Parameter}
    assert repr(merged) == repr(plain)
    assert not [name for name in (b"bitsandbytes", b"torchao") if name in pickle.dumps(merged)]
    shared = merged.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    assert shared == (how != "copy")

    merged.save_pretrained(tmp_path / "merged")
    assert "quant" not in (tmp_path / "merged" / "config.json").read_text()
    reloaded = T.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert error(reloaded.requires_grad_(False), merged(**INPUTS).logits) < 1e-5
    assert merged.half().dtype == torch.float16  # which transformers refuses a quantized model


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dequantizing_agrees_with_transformers_and_keeps_the_dtype(scheme, tmp_path):
    model, _ = quantize(scheme, tmp_path, torch.bfloat16)
    merged = lx.merge(model, lx.init(model), dequantize=True)
    assert {p.dtype for p in merged.parameters()} == {torch.bfloat16}
    if scheme == "torchao":
        expected = {key: value.dequantize().bfloat16() for key, value in model.state_dict().items()}
    else:
        expected = dict(model.dequantize().state_dict())
    assert_near(dict(merged.state_dict()), expected, 1e-2)


@pytest.mark.parametrize("scheme", ["nf4", "int8", "torchao"])
def test_the_command_dequantizes(scheme, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, _ = quantize(scheme, tmp_path)
    model.save_pretrained("quantized")
    adapter = randomized(lx.init(model), size=0.05)
    lx.save(adapter, "adapter")
    assert main(["merge", "quantized", "adapter", "out"]) == 2
    assert "dequantize" in capsys.readouterr().err
    assert main(["merge", "quantized", "adapter", "out", "--dequantize"]) == 0
    reloaded = T.AutoModelForCausalLM.from_pretrained("out")
    assert_near(reloaded.state_dict(), lx.merge(model, adapter, dequantize=True).state_dict(), 0)


def four_bit(nested=False):
    layer = bnb.nn.Linear4bit(128, 64, quant_type="nf4", compress_statistics=nested)
    return nn.Sequential(layer.to("cpu")).requires_grad_(False)


@pytest.mark.parametrize("nested", [False, True])
def test_a_weight_that_was_repacked_for_the_cpu(nested):
    """A 4-bit layer does this to itself in eval mode, if the processor has AVX512-BF16."""
    model = four_bit(nested)
    adapter = randomized(lx.init(model), size=0.05)
    expected, bound = lx.merge(model, adapter, dequantize=True)[0].weight, lx.bind(model, adapter)
    weight = bound[0].weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    for _ in range(2):
        assert_near(lx.merge(bound, dequantize=True)[0].weight, expected, 1e-2)
    assert_near(lx.merge(model, adapter, dequantize=True)[0].weight, expected, 0)


def repack(model):
    """Do on any processor what a call in eval mode does on one with AVX512-BF16."""
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            weight, convert = layer.weight, bnb.functional._convert_weight_packed_for_cpu
            weight.data, _ = convert(weight.data, weight.quant_state)


def repacking(cls=bnb.nn.Linear4bit):
    """Each 4-bit layer has a gradient to pass back, and scales that repacking does not round."""
    layers = [cls(128, 128, quant_type="nf4", compress_statistics=False) for _ in range(2)]
    for layer in layers:
        state = layer.to("cpu").weight.quant_state
        state.absmax, layer.support_avx512bf16_for_cpu = state.absmax.bfloat16().float(), True
    return nn.Sequential(nn.Sequential(nn.Linear(128, 128), *layers)).requires_grad_(False)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("how", ["functional", "bound", "submodule"])
def test_gradients_pass_through_repacked_layers_adapted_or_not(how, backend):
    model, x = repacking(), torch.randn(3, 128)
    adapter = randomized(lx.init(model, targets=["0.0", "0.2"]), size=0.05)
    bound, forward = lx.bind(model, adapter.clone()), lx.functional(model)
    y = forward(adapter, x)
    expected = y, torch.autograd.grad(y.square().sum(), list(adapter.parameters()))

    repack(model if how == "functional" else bound)
    if how == "functional":
        y, trained = compiled(forward, backend)(adapter, x), list(adapter.parameters())
    else:
        y = compiled(bound if how == "bound" else bound[0], backend)(x)
        trained = [p for p in bound.parameters() if p.requires_grad]
    assert_near((y, torch.autograd.grad(y.square().sum(), trained)), expected)


def test_a_repacked_layer_with_its_own_forward_refuses_to_train():
    class Doubled(bnb.nn.Linear4bit):
        def forward(self, x):
            return 2 * super().forward(x)

    model = repacking(Doubled)
    adapter, forward = lx.init(model, targets=["0.0"]), lx.functional(model)
    repack(model)
    with pytest.raises(lx.UnsupportedError, match="no backward"):
        forward(adapter, torch.randn(3, 128))


def test_a_reference_does_not_repack():
    model, x = repacking(), torch.randn(3, 128)
    bound = lx.bind(model, randomized(lx.init(model), size=0.05))
    frozen = lx.reference(bound)
    assert_near(frozen(x), bound(x))
    assert frozen[0][1].weight.data_ptr() == model[0][1].weight.data_ptr()


@pytest.mark.parametrize("targets", [["0", "1"], ["0"]])
def test_a_torchao_layer_trains_through_its_own_forward(targets):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = nn.Sequential(nn.Linear(32, 32), Doubled(32, 32)), torch.randn(3, 32)
    quantize_(model.requires_grad_(False), Int8WeightOnlyConfig())
    assert_near(lx.functional(model)(lx.init(model, targets=targets), x), model(x))


def test_a_dequantized_layer_keeps_its_hooks():
    model, x = four_bit(), torch.randn(3, 128)
    add_hook_to_module(model[0], AlignDevicesHook("cpu"))
    model[0].register_forward_hook(lambda _, __, y: 2 * y)
    adapter = randomized(lx.init(model), size=0.05)
    assert_near(lx.merge(model, adapter, dequantize=True)(x), lx.functional(model)(adapter, x))


@pytest.mark.parametrize("cls", [bnb.nn.Embedding8bit, bnb.nn.EmbeddingNF4])
def test_a_quantized_embedding_is_dequantized_too(cls):
    model = nn.Sequential(cls(7, 64).to("cpu"), nn.Linear(64, 3)).requires_grad_(False)
    adapter, ids = randomized(lx.init(model)), torch.arange(7)
    merged = lx.merge(model, adapter, dequantize=True)
    assert type(merged[0]) is nn.Embedding
    assert_near(merged(ids), lx.functional(model)(adapter, ids))


# Layers that are no nn.Linear.


class Packed(nn.Module):
    """Laid out as GPTQ's and AWQ's layers are: integer buffers, and nothing called `weight`."""

    def __init__(self, sizes=True):
        super().__init__()
        if sizes:
            self.in_features, self.out_features = 8, 12
        self.qweight = nn.Buffer(torch.randint(-9, 9, (8, 12), dtype=torch.int32))
        self.scales = nn.Buffer(torch.rand(12))

    def forward(self, x):
        return x @ (self.qweight * self.scales)


def bit_linear():
    layer = bitnet.BitLinear(8, 12, bias=False, dtype=torch.float32, use_rms_norm=True)
    layer.weight.copy_(bitnet.pack_weights(torch.randint(-1, 2, (12, 8))))
    return layer


def dynamic_linear():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 12)))[0]


@pytest.fixture
def uncompiled():
    """BitNet's layers compile their own parts with Inductor."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("make", [Packed, bit_linear, dynamic_linear])
def test_all_linear_puts_an_update_beside_a_quantized_layer(make, uncompiled, tmp_path):
    model, x = nn.Sequential(make()).requires_grad_(False), torch.randn(3, 8)
    adapter = randomized(lx.init(model, rank=2))
    f = adapter["0"]
    expected = model(x) + f.scale.detach() * x @ f.a.T @ f.b.T
    got = lx.functional(model)(adapter, x)
    assert_near(got, expected)
    assert_near(*[torch.autograd.grad(y.std(), [f.a, f.b]) for y in (got, expected)])
    with pytest.warns(lx.LoraWarning, match="PEFT does not know"):
        lx.save(adapter, tmp_path)
    assert_near(lx.bind(model, lx.load(tmp_path, model))(x), expected)
    rows = lx.functional(model)(lx.stack([adapter]).select(torch.tensor([0, -1, 0])), x)
    assert_near(rows, torch.stack([expected[0], model(x)[1], expected[2]]))
    for dequantize in (False, True):
        with pytest.raises(lx.UnsupportedError, match="unmerged"):
            lx.merge(model, adapter, dequantize=dequantize)
    with pytest.raises(lx.UnsupportedError, match="without DoRA"):
        lx.init(model, dora=True)


def test_an_update_beside_a_quantized_layer_compiles():
    model, x = nn.Sequential(Packed()), torch.randn(3, 8)
    adapter = randomized(lx.init(model))
    expected = lx.functional(model)(adapter, x)
    assert_near(compiled(lx.functional(model))(adapter, x), expected)
    assert_near(compiled(lx.bind(model, adapter))(x), expected)


@pytest.mark.parametrize(
    "make", [lambda: Packed(False), lambda: torch.ao.nn.quantized.Linear(8, 12)]
)
def test_all_linear_warns_of_a_quantized_layer_that_it_leaves_out(make):
    model = nn.Sequential(nn.Linear(8, 8), make()).requires_grad_(False)
    with pytest.warns(lx.LoraWarning, match=f"'1', a {type(model[1]).__name__}") as caught:
        assert list(lx.init(model)) == ["0"]
    assert [w.filename for w in caught if w.category is lx.LoraWarning] == [__file__]
    assert list(lx.init(model, exclude="1")) == list(lx.init(model, "0")) == ["0"]


def test_masks_and_index_tables_are_not_taken_for_quantized_weights():
    model = nn.Sequential(nn.Linear(8, 8)).requires_grad_(False)
    model.mask = nn.Buffer(torch.ones(1, 1, 5, 5, dtype=torch.uint8))
    model.index = nn.Buffer(torch.ones(5, 5, dtype=torch.int32))
    assert type(lx.merge(model, lx.init(model), dequantize=True)[0]) is nn.Linear


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_a_peft_adapter_on_bitnet_has_its_full_strength(mode, uncompiled, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 61}
    model = T.BitNetForCausalLM(
        T.BitNetConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    )
    config = T.BitNetQuantConfig(linear_class="autobitlinear", quantization_mode=mode)
    bitnet.replace_with_bitnet_linear(model, ["lm_head"], config)
    for layer in model.modules():
        if isinstance(layer, bitnet.AutoBitLinear):
            layer.to_empty(device="cpu").weight.data.random_(-1, 2)
            if mode == "offline":
                layer.weight_scale.fill_(0.05)
    model.eval().requires_grad_(False)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    theirs = peft.get_peft_model(copy.deepcopy(model), lora).eval()
    theirs.save_pretrained(tmp_path)
    adapter, expected = lx.load(tmp_path, model), theirs(**INPUTS).logits.detach()
    assert set(adapter) == set(lx.init(model))
    assert error(lx.bind(model, adapter).requires_grad_(False), expected) < 1e-5
    assert error(model, expected) > 1e-2
    with pytest.raises(lx.UnsupportedError, match="unmerged"):
        lx.merge(model, adapter)


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_a_bank_stores_doras_gain_for_a_quantized_base(scheme, tmp_path, monkeypatch):
    model, _ = quantize(scheme, tmp_path)
    adapter, forward = randomized(lx.init(model, rank=2, dora=True)), lx.functional(model)
    expected = forward(adapter, **INPUTS).logits
    bank = lx.Bank.empty(model, slots=2, rank=2, dora=True)
    bank.set_(1, adapter)
    monkeypatch.delattr(gains, "dora_gain")  # so the call cannot work it out
    assert_near(forward(bank.select([1, 1, 1]), **INPUTS).logits, expected)
