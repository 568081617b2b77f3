"""Real PEFT and lora_fx agree, in outputs and gradients, in both directions."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import lora_fx as lx
from lora_fx._check.compare import gradients, probe_loss
from lora_fx._files.encode import Encoded
from lora_fx.testing import assert_near, max_graphs, randomized
from tests.helpers.peft_oracle import peft_gradients, setting, trained_with_peft
from tests.helpers.scalars import compiled

QV = ["q_proj", "v_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# For each row: the family, PEFT's options, and the same thing as lx.init's options.
TABLE = {
    "plain": ("llama", {"target_modules": "all-linear"}, {}),
    "patterns": (
        "qwen2",
        {
            "target_modules": QV,
            "rank_pattern": {"0.self_attn.q_proj": 5},
            "alpha_pattern": {".*[1].*v_proj": 2.5},
        },
        {
            "targets": QV,
            "rank": {"0.self_attn.q_proj": 5},
            "alpha": {"1.self_attn.v_proj": 2.5, "*": 7},
        },
    ),
    "rslora": (
        "opt",
        {"target_modules": ["fc1"], "use_rslora": True},
        {"targets": "fc1", "alpha": 5, "rslora": True},
    ),
    "some layers": (
        "llama",
        {"target_modules": QV, "layers_to_transform": [1]},
        {"exclude": "layers.0"},
    ),
    "dora": ("qwen2", {"target_modules": QV, "use_dora": True}, {"targets": QV, "dora": True}),
    "conv1d dora": (
        "gpt2",
        {"target_modules": ["c_attn"], "use_dora": True, "fan_in_fan_out": True},
        {"dora": True},
    ),
    "lora_bias": (
        "opt",
        {"target_modules": QV, "lora_bias": True},
        {"lora_bias": True, "alpha": 3},
    ),
    "lora_only": ("qwen2", {"target_modules": QV, "bias": "lora_only"}, {"bias": "lora_only"}),
    "all biases": (
        "bert_mlm",
        {"target_modules": ["query"], "bias": "all"},
        {"targets": "query", "bias": "all"},
    ),
    "head": (
        "distilbert",
        {"target_modules": ["q_lin"], "task_type": "SEQ_CLS"},
        {"targets": "q_lin", "full": ["classifier", "pre_classifier"]},
    ),
    "head and biases": (
        "bert",
        {"target_modules": ["value"], "modules_to_save": ["classifier"], "bias": "all"},
        {"targets": "value", "full": "classifier", "bias": "all"},
    ),
    "no head": ("bert", {"target_modules": ["key", "dense"]}, {}),
    "tokens": (
        "llama",
        {"target_modules": QV, "trainable_token_indices": [9, 30, 4, 41]},
        {"tokens": [9, 30, 4, 41]},
    ),
    "embedding": (
        "llama",
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"targets": ["embed_tokens", "lm_head"]},
    ),
    "scaled embedding": (
        "gemma",
        {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True},
        {"targets": ["embed_tokens", "q_proj"], "dora": True},
    ),
    "tied factors": (
        "llama",
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"targets": "embed_tokens", "tie": True},
    ),
    "tied whole": (
        "llama",
        {"target_modules": QV, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"targets": QV, "full": "embed_tokens", "tie": True},
    ),
    "untied whole": (
        "llama",
        {"target_modules": QV, "modules_to_save": ["lm_head"]},
        {"full": "lm_head"},
    ),
    "t5": ("t5", {"target_modules": ["q", "wo"], "task_type": "SEQ_2_SEQ_LM"}, {}),
    "vision": (
        "vit",
        {"target_modules": ["projection", "q_proj"], "use_dora": True},
        {"targets": ["projection", "q_proj"], "dora": True},
    ),
    "convolutions": (
        "resnet",
        {"target_modules": ["convolution"], "modules_to_save": ["normalization"]},
        {"targets": "convolution", "full": "normalization"},
    ),
    "experts": (
        "mixtral",
        {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "gate.weight"]},
        {"targets": "q_proj", "parameters": [*EXPERTS, "gate.weight"], "rank": {"down_proj": 2}},
    ),
    "transposed experts": (
        "gpt_oss",
        {"target_modules": [], "target_parameters": EXPERTS},
        {"targets": None, "parameters": EXPERTS},
    ),
    "attention": ("torch", {"target_modules": ["attention"]}, {"targets": "attention", "alpha": 3}),
    "grouped": ("torch", {"target_modules": ["conv"], "r": 4}, {"targets": "conv"}),
    "pissa": (
        "gpt2",
        {"target_modules": ["c_fc"], "init_lora_weights": "pissa", "fan_in_fan_out": True},
        None,
    ),
    "olora": ("llama", {"target_modules": QV, "init_lora_weights": "olora"}, None),
}
# Once loaded, these are bare factors on linear layers, so compiling "plain" stands for them.
AS_PLAIN = ("patterns", "rslora", "some layers", "no head", "pissa", "olora")


def assert_agreement(wrapped, model, adapter, inputs, with_gradients=True, compiles=False):
    expected = wrapped(**inputs)
    theirs = peft_gradients(wrapped, expected)
    for backend in (None, "aot_eager")[: 1 + compiles]:
        forward = compiled(lx.functional(model), backend)
        got = forward(adapter, **inputs)
        assert_near(got, expected)
        if with_gradients:
            grads = iter(gradients(got, adapter))
            as_adapter = adapter.map(lambda _: next(grads))  # noqa: B023
            mine = Encoded(as_adapter, adapter.origin).tensors
            names = [
                k for k in mine if "running_" not in k and "num_batches" not in k and k in theirs
            ]
            assert len(names) >= len(list(adapter.parameters()))
            # PEFT's gradient for attention's input projection is wrong; see the test below.
            names = [k for k in names if ".model.attention.lora_" not in k]
            assert_near([mine[k] for k in names], [theirs[k] for k in names], 1e-3)
    assert_near(lx.functional(model)(adapter, **inputs, enabled=False), model(**inputs), 0)


@pytest.mark.parametrize("row", TABLE)
def test_from_peft(row, tmp_path):
    family, options, ours = TABLE[row]
    model, inputs = setting(family)
    wrapped = trained_with_peft(model, **options)
    wrapped.save_pretrained(tmp_path)
    adapter = lx.load(tmp_path, model)
    assert_agreement(wrapped, model, adapter, inputs, ours is not None, row not in AS_PLAIN)
    assert_near(lx.load(wrapped, model).tensors, adapter.tensors, 1e-6)
    if ours is None:  # twice the rank: the first half is PEFT's own
        grads = dict(
            zip(
                dict(adapter.named_parameters()),
                gradients(lx.functional(model)(adapter, **inputs), adapter),
                strict=True,
            )
        )
        for path in adapter:
            layer = wrapped.get_base_model().get_submodule(path)
            assert adapter[path].a.shape[0] == 6
            assert_near(grads[f"{path}.a"][:3], layer.lora_A.default.weight.grad, 1e-3)
            assert_near(grads[f"{path}.b"][:, :3], layer.lora_B.default.weight.grad, 1e-3)


@pytest.mark.parametrize("row", TABLE)
def test_to_peft(row, tmp_path):
    family, theirs, options = TABLE[row]
    model, inputs = setting(family)
    if options is None:
        adapter = lx.load(trained_with_peft(model, **theirs), model)
    else:
        adapter = randomized(lx.init(model, **options), size=0.1)
    lx.save(adapter, tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys.*")
        wrapped = peft.PeftModel.from_pretrained(
            copy.deepcopy(model), tmp_path, is_trainable=True
        ).eval()
    assert_agreement(wrapped, model, adapter, inputs)
    again = lx.load(tmp_path, model)
    assert again.layout == adapter.layout
    assert_near(again.tensors, adapter.tensors, 0)
    if row not in ("grouped",):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="lora_bias gave")
            assert_near(lx.merge(model, adapter)(**inputs), wrapped(**inputs))
    assert_near(lx.bind(model, adapter)(**inputs), wrapped(**inputs))


def test_attention_gradients_agree_where_pefts_are_right():
    """PEFT unmerges `out_proj` in place before backward, which then misses that update."""
    model, inputs = setting("torch")
    wrapped = trained_with_peft(model, target_modules=["attention"])
    layer = wrapped.get_base_model().attention
    layer.base_layer.out_proj.lora_B.default.weight.data.zero_()
    adapter = lx.load(wrapped, model)
    probe_loss(wrapped(**inputs)).backward()
    mine = gradients(lx.functional(model)(adapter, **inputs), adapter)
    assert_near(mine[:2], [layer.lora_A.default.weight.grad, layer.lora_B.default.weight.grad])


def test_a_pretrained_model_goes_round(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2"
    ).requires_grad_(False)
    inputs = {"input_ids": torch.tensor([[464, 3290, 318, 845]]), "use_cache": False}
    wrapped = trained_with_peft(
        model, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    wrapped.save_pretrained(tmp_path / "theirs")
    adapter = lx.load(tmp_path / "theirs", model)
    assert_agreement(wrapped, model, adapter, inputs)
    changed = lx.scale(randomized(adapter, size=0.01), -0.7).detach().requires_grad_()
    lx.save(changed, tmp_path / "ours")
    back = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path / "ours", is_trainable=True
    ).eval()
    assert_agreement(back, model, changed, inputs)


def test_saved_embeddings_of_a_resized_model(tmp_path):
    model, inputs = setting("llama")
    grown = copy.deepcopy(model)
    grown.resize_token_embeddings(64)
    grown.get_input_embeddings().weight.data += 0.1
    wrapped = trained_with_peft(grown, target_modules=QV, trainable_token_indices=[62, 5])
    wrapped.save_pretrained(tmp_path / "theirs", save_embedding_layers=True)
    with pytest.raises(lx.FileError, match="resize_token_embeddings"):
        lx.load(tmp_path / "theirs", model)
    model.resize_token_embeddings(64)
    adapter = lx.load(tmp_path / "theirs", model.requires_grad_(False))
    assert_near(lx.functional(model)(adapter, **inputs), wrapped(**inputs))
    lx.save(adapter, tmp_path / "ours")
    assert_near(
        peft.PeftModel.from_pretrained(model, tmp_path / "ours")(**inputs), wrapped(**inputs)
    )


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_a_live_model_converts_against_its_own_base(options):
    model, inputs = setting("bert")
    wrapped = trained_with_peft(model, target_modules=["query"], task_type="SEQ_CLS", **options)
    wrapped.base_model.model.bert.encoder.layer[0].attention.self.query.set_scale("default", 0.3)
    adapter, expected = lx.load(wrapped), wrapped(**inputs)
    with wrapped.disable_adapter():
        base = wrapped(**inputs)
    wrapped.base_model.delete_adapter("default")
    model = wrapped.unload() if "init_lora_weights" in options else model
    assert_near(lx.functional(model)(adapter, **inputs), expected)
    assert_near(lx.functional(model)(None, **inputs), base)


def test_dora_with_dropout_draws_as_peft_does():
    model, x = nn.Sequential(nn.Linear(7, 5)).requires_grad_(False), torch.randn(4, 7)
    wrapped = trained_with_peft(
        model, target_modules=["0"], use_dora=True, lora_dropout=0.4
    ).train()
    adapter, outputs = lx.load(wrapped, model), []
    for run in (wrapped, lambda x: lx.functional(model)(adapter, x)):
        torch.manual_seed(1)
        outputs.append(run(x))
    assert_near(*outputs)


def test_loaded_and_made_adapters_share_a_graph(tmp_path):
    model, inputs = setting("llama")
    trained_with_peft(model, target_modules=QV).half().save_pretrained(tmp_path)
    assert {t.dtype for t in load_file(tmp_path / "adapter_model.safetensors").values()} == {
        torch.float16
    }
    forward = compiled(lx.functional(model), "eager")
    with max_graphs(1):
        for adapter in (lx.init(model, QV, rank=3), lx.load(tmp_path, model)):
            forward(adapter, **inputs)


def test_a_target_that_ends_another_modules_path(tmp_path):
    model = nn.Sequential(
        nn.Linear(3, 3), nn.Sequential(nn.Tanh(), nn.Linear(3, 2))
    ).requires_grad_(False)
    adapter, x = randomized(lx.init(model, lambda path, _: path == "0")), torch.randn(2, 3)
    lx.save(adapter, tmp_path)
    assert_near(
        peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)(x),
        lx.functional(model)(adapter, x),
    )
