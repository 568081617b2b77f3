"""A whole SentenceTransformer or CrossEncoder, bound and trained by its own trainer."""

import copy
import os
import string
from pathlib import Path

import datasets
import peft
import pytest
import sentence_transformers as S
import torch
import transformers as T
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import losses, modules

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.zoo import build

FIRST, SECOND = ["a b c", "d e", "f g h i", "j"], ["k l", "m n o", "p", "q r s t"]


@pytest.fixture(autouse=True)
def _base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # TrainingArguments writes to it
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    T.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("base")
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_labels": 1}
    build("bert", num_hidden_layers=1, **still).bert.save_pretrained("base")


def load(kind, name="base"):
    return getattr(S, kind)(name, device="cpu", local_files_only=True).requires_grad_(False)


def outputs(model, **options):
    if isinstance(model, S.CrossEncoder):
        pairs = list(zip(FIRST, SECOND, strict=True))
        return model.predict(pairs, convert_to_tensor=True, **options)
    return model.encode(FIRST, convert_to_tensor=True, **options)


def curve(model, loss=losses.MultipleNegativesRankingLoss, resume=None, **options):
    rows, kind = {"first": FIRST, "second": SECOND}, type(model).__name__
    if isinstance(model, S.CrossEncoder):
        rows, loss = rows | {"label": [0.0, 1.0, 1.0, 0.0]}, BinaryCrossEntropyLoss
    settings = {"max_steps": 4, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
    quiet = {"use_cpu": True, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    options = settings | quiet | {"save_strategy": "no"} | options
    arguments = getattr(S, f"{kind}TrainingArguments")("run", **options)
    data = datasets.Dataset.from_dict(rows)
    trainer = getattr(S, f"{kind}Trainer")(model, arguments, data, data, loss=loss(model))
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("SentenceTransformer", losses.MultipleNegativesRankingLoss),
        ("SentenceTransformer", losses.CachedMultipleNegativesRankingLoss),
        ("CrossEncoder", None),
    ],
)
def test_training_follows_peft_and_the_plain_library_reloads_it(kind, loss):
    model = load(kind)
    theirs, base = copy.deepcopy(model), outputs(model)
    theirs.add_adapter(peft.LoraConfig(target_modules=["query", "value"]))
    bound = lx.bind(model, lx.init(model, ["query", "value"]))
    for path, factors in bound.adapter.items():
        factors.a.data.copy_(theirs.get_submodule(path).lora_A.default.weight)
    assert curve(bound, loss) == pytest.approx(curve(theirs, loss), rel=1e-4)
    assert_near(outputs(bound), outputs(theirs), 1e-4)
    assert (outputs(bound) - base).abs().max() > 1e-3

    bound.save("tuned")
    assert_near(outputs(load(kind, "tuned")), outputs(bound))
    assert Path("tuned/README.md").exists()
    assert_near(outputs(model), base, 0)
    assert_near(outputs(bound, enabled=False), base, 0)


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_a_run_resumes_and_leaves_the_base_alone(kind):
    def bound(seed, **options):
        torch.manual_seed(seed)  # the CrossEncoder's head is new each time, and outside the adapter
        model = load(kind)
        return lx.bind(model, lx.init(model, **options))

    saving = {"save_strategy": "steps", "save_steps": 2}
    first, second = bound(0), bound(1)
    expected = curve(first, **saving)
    assert curve(second, resume="run/checkpoint-2", **saving) == expected
    assert_near(outputs(second), outputs(first), 0)
    assert_near(outputs(second, enabled=False), outputs(first, enabled=False), 0)
    with pytest.raises(lx.MismatchError, match="differ in"):
        curve(bound(0, rank=2), resume="run/checkpoint-2")
    Path("run/checkpoint-2/lora_fx_state.safetensors").unlink()
    with pytest.raises(lx.FileError, match="a bound model's checkpoint"):
        curve(bound(0), resume="run/checkpoint-2")


def test_the_best_checkpoint_is_loaded_at_the_end():
    model, steps = load("SentenceTransformer"), {"eval_steps": 1, "save_steps": 1, "max_steps": 2}
    bound = lx.bind(model, lx.init(model))
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    strategies = {"save_strategy": "steps", "eval_strategy": "steps"}
    curve(bound, load_best_model_at_end=True, **steps | worst | strategies)
    assert_near(outputs(bound), outputs(load("SentenceTransformer", "run/checkpoint-1")))


def test_an_adapted_dense_module_is_saved_too():
    model = load("SentenceTransformer").append(modules.Dense(16, 5).requires_grad_(False))
    bound = lx.bind(model, randomized(lx.init(model), size=0.1))
    assert "2.linear" in bound.adapter
    bound.save_pretrained("tuned", create_model_card=False)
    assert_near(outputs(load("SentenceTransformer", "tuned")), outputs(bound))
    lx.save(bound, "adapter")
    assert_near(outputs(lx.bind(model, lx.load("adapter", model))), outputs(bound))


def test_saves_that_would_lose_the_adapter_are_refused():
    model = load("SentenceTransformer")
    bound = lx.bind(model, lx.init(model))
    with pytest.raises(lx.UnsupportedError, match="one part"):
        bound[0].save("part")
    with pytest.raises(lx.UnsupportedError, match="enabled=False"):
        bound.disable_adapters()
    lx.save(bound, "adapter")
    with pytest.raises(lx.FileError, match="holds an adapter"):
        bound.save("adapter")


def test_a_release_that_resumes_in_another_way_does_not_overwrite_the_base(monkeypatch):
    model = load("SentenceTransformer")
    bound = lx.bind(model, randomized(lx.init(model)))
    before, name = outputs(bound), "_load_with_module_classes"
    monkeypatch.delattr(next(cls for cls in type(model).__mro__ if name in vars(cls)), name)
    with pytest.raises(lx.UnsupportedError, match=f"{S.__version__}: it has no .*{name}"):
        bound.load_state_dict(lx.merge(bound).state_dict())
    assert_near(outputs(bound), before, 0)


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_texts_that_are_sorted_by_length_keep_their_adapters(kind):
    model, choices = load(kind), [0, 1, None, 0]
    adapters = [randomized(lx.init(model), seed) for seed in range(2)]
    each = {c: outputs(model if c is None else lx.merge(model, adapters[c])) for c in choices}
    expected = torch.stack([each[choice][row] for row, choice in enumerate(choices)])
    bound = lx.bind(model, lx.stack(adapters).select(choices))
    for size in (1, 4):
        assert_near(outputs(bound, batch_size=size), expected)
    tenants = lx.bind(model, lx.AdapterDict(dict(zip("ab", adapters, strict=True))))
    assert_near(outputs(tenants, adapter=["a", "b", None, "a"]), expected)
    on = torch.tensor([True, False, False, True])
    got = outputs(lx.bind(model, adapters[0]), enabled=on)
    assert_near(got, torch.stack([each[0 if on[row] else None][row] for row in range(4)]))
    with pytest.raises(lx.RowError, match="each of 4 inputs"):
        outputs(lx.bind(model, lx.stack(adapters).select([0, 1])), batch_size=2)
    with pytest.raises(lx.UnsupportedError, match="workers"):
        outputs(bound, pool={})


def test_a_run_resumes_when_only_the_inner_model_is_bound():
    def made(targets=("query", "word_embeddings"), dora=False):
        model = load("SentenceTransformer")
        parts = {"alpha": 3, "dora": dora, "full": "embeddings.LayerNorm", "bias": "lora_only"}
        model[0].model = lx.bind(model[0].model, lx.init(model[0].model, targets, **parts))
        return model

    first, second = made(), made()
    expected = curve(first, save_strategy="steps", save_steps=2)
    assert curve(second, resume="run/checkpoint-2") == expected
    assert_near(outputs(second), outputs(first), 0)
    for targets in ("query", ["query", "key", "word_embeddings"]):
        with pytest.raises(RuntimeError, match="(Missing|Unexpected) key"):
            curve(made(targets), resume="run/checkpoint-2")
    with pytest.raises(lx.UnsupportedError, match="drops DoRA's magnitudes"):
        curve(made(dora=True), resume="run/checkpoint-2")
