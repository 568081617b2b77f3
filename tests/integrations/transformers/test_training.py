"""transformers' Trainer, preference tuning and quantized bases."""

import copy
import math
import os

import peft
import pytest
import torch
import transformers as T
from torch import nn
from torch.nn import functional as F
from torchao.quantization import Int8WeightOnlyConfig

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, max_graphs, randomized
from tests.helpers.scalars import P, chain, compiled, one
from tests.helpers.zoo import batch, build

ROWS = [
    {"input_ids": ids, "labels": ids, "unused": 0}
    for ids in batch("llama", rows=24, tokens=8)["input_ids"]
]


def trainer(model, folder, optimizer=None, **options):
    defaults = {
        "max_steps": 6,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 2,
        "save_strategy": "no",
    }
    arguments = T.TrainingArguments(
        folder, use_cpu=True, logging_steps=1, report_to=[], disable_tqdm=True, **defaults | options
    )
    return T.Trainer(
        model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:4], optimizers=(optimizer, None)
    )


def curve(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_fifty_steps_on_distilgpt2_follow_peft(tmp_path):
    model = T.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = peft.LoraConfig(
        target_modules=["c_attn"], fan_in_fan_out=True, lora_alpha=16, task_type="CAUSAL_LM"
    )
    wrapped = peft.get_peft_model(copy.deepcopy(model), config)
    bound, options = (
        lx.bind(model, lx.load(wrapped, model)),
        {"max_steps": 50, "learning_rate": 2e-3},
    )
    ours, theirs = (
        curve(trainer(bound, tmp_path, **options)),
        curve(trainer(wrapped, tmp_path, **options)),
    )
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert sum(ours[-5:]) < 0.9 * sum(ours[:5])


@pytest.mark.parametrize(
    ("options", "rel"),
    [
        ({"gradient_checkpointing": True}, 1e-4),
        (
            {
                "gradient_checkpointing": True,
                "gradient_checkpointing_kwargs": {"use_reentrant": True},
            },
            1e-4,
        ),
        ({"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1}, 1e-4),
        ({"torch_compile": True, "torch_compile_backend": "aot_eager"}, 1e-4),
        ({"bf16": True}, 3e-2),
        (
            {
                "bf16": True,
                "gradient_checkpointing": True,
                "torch_compile": True,
                "torch_compile_backend": "aot_eager",
            },
            3e-2,
        ),
    ],
)
def test_trainers_options_leave_the_curve_and_the_model_alone(tmp_path, monkeypatch, options, rel):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # TrainingArguments writes to it
    model = build("llama", num_hidden_layers=1)
    adapter, before = (
        randomized(lx.init(model), size=0.05),
        copy.deepcopy(model.requires_grad_(True)),
    )
    expected = curve(trainer(lx.bind(model, adapter.clone()), tmp_path))
    assert curve(trainer(lx.bind(model, adapter), tmp_path, **options)) == pytest.approx(
        expected, rel=rel
    )
    assert_near(model.state_dict(), before.state_dict(), 0)
    assert (model.config, model.training, model.is_gradient_checkpointing) == (
        before.config,
        False,
        False,
    )
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


def test_checkpoints_hold_the_adapter_and_resume(tmp_path):
    model, saving = build("llama"), {"save_strategy": "steps", "save_steps": 3}
    options = {"dropout": 0.1, "full": "norm", "tokens": [5, 9]}
    bound = lx.bind(model, lx.init(model, **options))
    expected = curve(trainer(bound, tmp_path, **saving))
    assert_near(lx.load(tmp_path / "checkpoint-6", model).tensors, bound.adapter.tensors, 0)
    stored = T.modeling_utils.load_state_dict(str(tmp_path / "checkpoint-6" / "model.safetensors"))
    assert sum(t.numel() for t in stored.values()) < 2.1 * sum(
        t.numel() for t in bound.adapter.tensors
    )
    resumed = trainer(lx.bind(model, lx.init(model, **options)), tmp_path, **saving)
    assert curve(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-3")) == expected
    with pytest.raises(lx.MismatchError, match="differ in"):
        curve(
            trainer(lx.bind(model, lx.init(model, "q_proj")), tmp_path), resume_from_checkpoint=True
        )


def test_evaluation_and_the_best_checkpoint(tmp_path):
    model, steps = (
        build("llama"),
        {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2},
    )
    bound = lx.bind(model, lx.init(model))
    run = trainer(
        bound,
        tmp_path,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
        **steps,
    )
    run.train()
    assert run.state.best_model_checkpoint != str(tmp_path / "checkpoint-6")
    assert_near(bound.adapter.tensors, lx.load(run.state.best_model_checkpoint, model).tensors, 0)


def test_saving_never_overwrites_a_model(tmp_path):
    model = build("llama")
    model.save_pretrained(tmp_path)
    with pytest.raises(lx.FileError, match="holds a model's weights"):
        lx.bind(model, lx.init(model)).save_pretrained(tmp_path)


def test_transformers_opens_what_trainer_saved(tmp_path):
    build("llama").save_pretrained(tmp_path / "base")
    model = T.AutoModelForCausalLM.from_pretrained(tmp_path / "base").requires_grad_(False)
    bound, inputs = lx.bind(model, randomized(lx.init(model))), batch("llama")
    trainer(bound, tmp_path).save_model(tmp_path / "tuned")
    assert_near(
        T.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")(**inputs), bound.eval()(**inputs)
    )


@pytest.mark.parametrize(
    ("options", "expected"), [({"b_ratio": 4}, [0.75, 1.5]), ({"freeze_a": True}, [1, 1.875])]
)
@pytest.mark.parametrize("bind", [False, True])
def test_parameter_groups(bind, options, expected):
    p = P()
    bound = lx.bind(chain(), p)
    optimizer = torch.optim.SGD(lx.parameter_groups(bound if bind else p, 0.125, **options))
    (bound(one()) if bind else lx.functional(chain())(p, one())).backward()
    optimizer.step()
    assert [t.item() for t in p.parameters()] == expected


@pytest.mark.parametrize("tuned", [False, True])
def test_preference_tuning_starts_at_ln_2_and_never_recompiles(tuned):
    model, ids = build("llama", num_hidden_layers=1), batch("llama", rows=2)["input_ids"]
    policy = randomized(lx.init(model)) if tuned else lx.init(model)
    reference, forward = policy.clone().detach() if tuned else None, compiled(lx.functional(model))
    optimizer, losses = torch.optim.AdamW(policy.parameters(), lr=1e-2), []

    def margin(adapter):
        scores = -F.cross_entropy(
            forward(adapter, ids, use_cache=False).logits[:, :-1].mT, ids[:, 1:], reduction="none"
        ).sum(1)
        return scores[0] - scores[1]

    for step in range(4):
        with max_graphs(0 if step else 2):
            loss = -F.logsigmoid(0.1 * (margin(policy) - margin(reference)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert losses[-1] < 0.9 * losses[0]


@pytest.fixture(params=["bitsandbytes", "torchao"])
def quantized(request, tmp_path):
    """A quantized model, and a plain one with the same weights."""
    plain = build(
        "llama", hidden_size=64, intermediate_size=128, num_hidden_layers=1, initializer_range=0.05
    )
    plain.save_pretrained(tmp_path / "base")
    if request.param == "torchao":
        config = T.TorchAoConfig(Int8WeightOnlyConfig())
    else:
        config = T.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = T.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=config, device_map="cpu"
    )
    model.train().requires_grad_(False)
    for path, layer in plain.model.layers.named_modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(
                model.model.layers.get_submodule(path)(torch.eye(layer.in_features)).T
            )
    return model, plain


@pytest.mark.parametrize("dora", [False, True])
def test_a_quantized_base_follows_the_formula(quantized, dora):
    (model, plain), inputs = quantized, batch("llama")
    assert_near(lx.functional(model)(lx.init(model, dora=dora), **inputs), model(**inputs))
    adapter, saved = randomized(lx.init(model, dora=dora, exclude="down_proj"), size=0.05), []
    expected, trained = dense_model(plain, adapter)(**inputs).logits, list(adapter.parameters())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = lx.functional(model)(adapter, **inputs).logits
    assert_near(got, expected)
    assert_near(
        torch.autograd.grad(got.std(), trained), torch.autograd.grad(expected.std(), trained)
    )
    assert not [
        t
        for t in saved
        if type(t) is torch.Tensor and t.is_floating_point() and t.numel() == 64 * 128
    ]
    with pytest.raises(lx.UnsupportedError, match="quantize that"):
        lx.merge(model, adapter)


def test_a_quantized_base_compiles_as_it_does_alone(quantized):
    (model, _), inputs = quantized, batch("llama")
    adapter = randomized(lx.init(model), size=0.05)
    assert_near(compiled(model)(**inputs), model(**inputs))
    got, expected = (
        compiled(lx.functional(model))(adapter, **inputs).logits,
        lx.functional(model)(adapter, **inputs).logits,
    )
    assert_near(got, expected)
    assert_near(
        *[torch.autograd.grad(y.std(), list(adapter.parameters())) for y in (got, expected)]
    )


def test_trainer_takes_a_quantized_base(quantized, tmp_path):
    model, plain = quantized
    adapter = lx.init(model)
    expected = curve(trainer(lx.bind(plain, adapter.clone()), tmp_path))
    bound = lx.bind(model, adapter)
    assert curve(trainer(bound, tmp_path, save_strategy="steps", save_steps=6)) == pytest.approx(
        expected, rel=1e-3
    )
    assert_near(lx.load(tmp_path / "checkpoint-6", model).tensors, bound.adapter.tensors, 0)


def test_compute_dtype_holds_on_a_quantized_layer(quantized):
    layer, x = quantized[0].model.layers[0].mlp.up_proj, torch.randn(3, 64)
    adapter = randomized(lx.init(layer, "", compute_dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        y = lx.functional(layer)(adapter, x)
        assert y.dtype == layer(x).dtype
        y.sum().backward()
    assert_near(adapter[""].b.grad, (x @ adapter[""].a.T).sum(0).expand(128, -1), 1e-6)


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_run_changes_hands_with_peft(tmp_path, ours_first):
    model, saving = (
        build("llama", tie_word_embeddings=False),
        {"save_strategy": "steps", "save_steps": 3},
    )
    parts = {"use_dora": True, "modules_to_save": ["lm_head"], "trainable_token_indices": [5, 9]}
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], lora_alpha=3, **parts)

    def made(is_ours):
        wrapped = peft.get_peft_model(copy.deepcopy(model), config)
        return lx.bind(model, lx.load(wrapped, model)) if is_ours else wrapped

    expected = curve(trainer(made(ours_first), tmp_path, **saving))
    resume = {"resume_from_checkpoint": str(tmp_path / "checkpoint-3")}
    assert curve(trainer(made(not ours_first), tmp_path), **resume) == pytest.approx(expected, 1e-4)
    with pytest.raises(lx.MismatchError, match="differ in"):
        curve(trainer(lx.bind(model, lx.init(model, "q_proj")), tmp_path), **resume)
