"""What was trained is what is saved: a bound model reloads to its outputs, or its save warns."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as T
from torch import nn

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.scalars import P, chain, one
from tests.helpers.zoo import batch, build

IDS = batch("llama")
NEW = {"input_ids": torch.tensor([[5, 61, 9, 63, 62]])}
SAVES = [lx.save, lambda bound, folder: bound.save_pretrained(folder)]


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(family="llama", cls=T.AutoModelForCausalLM, **options):
    build(family, **options).save_pretrained("base")
    return cls.from_pretrained("base").requires_grad_(False)


def resized(size=64, **options):
    model = T.AutoModelForCausalLM.from_pretrained("base")
    model.resize_token_embeddings(size, mean_resizing=False, **options)
    return model.requires_grad_(False)


def tuned(model, **options):
    return lx.bind(model, randomized(lx.init(model, **options), size=0.1))


def assert_reloads(bound, model, inputs):
    assert_near(lx.bind(model, lx.load("tuned", model))(**inputs).logits, bound(**inputs).logits)


def step(bound, optimizer, inputs):
    bound(**inputs, labels=inputs["input_ids"]).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_new_rows_outside_the_adapter_warn(family, save):
    stored(family)
    with pytest.warns(lx.LoraWarning, match=r"new random rows: pass tokens=.*range\(61, 64\)"):
        save(tuned(resized(), tokens=[61, 62]), "tuned")


def test_an_adapter_that_was_never_bound_warns_too():
    classifier = stored(cls=T.AutoModelForSequenceClassification)
    with pytest.warns(lx.LoraWarning, match="'score.weight' was newly made"):
        lx.save(lx.init(classifier).clone(), "tuned")
    with pytest.warns(lx.LoraWarning, match="new random rows"):
        lx.save(lx.init(resized()), "tuned")
    lx.save(lx.init(resized(), tokens=range(61, 64)), "tuned")


def test_new_rows_of_a_model_that_has_no_files_warn():
    model = build("llama")
    model.resize_token_embeddings(64)
    with pytest.warns(lx.LoraWarning, match="new random rows"):
        lx.save(tuned(model.requires_grad_(False)), "tuned")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tokens": range(61, 64)}),
        ("llama", {"full": "embed_tokens", "tie": True}),
        ("qwen2", {"tokens": {"embed_tokens": range(61, 64)}, "full": "lm_head"}),
    ],
)
def test_new_rows_inside_the_adapter_reload(family, options):
    stored(family)
    bound = tuned(resized(), **options)
    lx.save(bound, "tuned")
    assert_reloads(bound, resized(), NEW)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_smaller_vocabulary_reloads(family):
    stored(family)
    bound = tuned(resized(50))
    lx.save(bound, "tuned")
    assert_reloads(bound, resized(50), {"input_ids": IDS["input_ids"] % 50})


@pytest.mark.parametrize("save", SAVES)
def test_a_new_head_warns_unless_it_is_in_the_adapter(save):
    model = stored(cls=T.AutoModelForSequenceClassification)
    with pytest.warns(lx.LoraWarning, match="'score.weight' was newly made.*full='score'"):
        save(tuned(model), "tuned")
    bound = tuned(model, full="score")
    save(bound, "tuned")
    assert_reloads(bound, T.AutoModelForSequenceClassification.from_pretrained("base"), IDS)


@pytest.mark.parametrize("save", SAVES)
def test_a_base_weight_that_was_unfrozen_warns_also_once_it_is_frozen_again(save):
    bound = tuned(stored())
    bound.model.norm.requires_grad_()
    with pytest.warns(lx.LoraWarning, match="'model.norm.weight' is unfrozen"):
        save(bound, "tuned")
    step(bound, torch.optim.AdamW(bound.parameters(), fused=True), IDS)
    bound.model.norm.requires_grad_(False)
    with pytest.warns(lx.LoraWarning, match="'model.norm.weight' was changed"):
        save(bound, "tuned")


@pytest.mark.parametrize(
    "change",
    [
        lambda bound: bound[1].weight.data.add_(1),
        lambda bound: bound.append(nn.Linear(2, 2).requires_grad_(False)),
        lambda bound: bound.__setitem__(1, nn.Linear(3, 2).requires_grad_(False)),
    ],
)
def test_other_changes_to_the_base_warn(change):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)).requires_grad_(False)
    bound = tuned(model, targets="0")
    change(bound)
    with pytest.warns(lx.LoraWarning, match="changed or added after lx.bind"):
        lx.save(bound, "tuned")


@pytest.mark.parametrize(
    "harmless",
    [
        lambda bound: bound.bfloat16().float(),
        lambda bound: (bound.load_state_dict(copy.deepcopy(bound.state_dict())), bound)[1],
        lambda bound: pickle.loads(pickle.dumps(bound)),
        copy.deepcopy,
        lx.reference,
    ],
)
def test_what_leaves_the_base_as_it_was_does_not_warn(harmless):
    lx.save(harmless(tuned(stored())), "tuned")


@pytest.mark.parametrize("save", SAVES)
def test_moved_batch_norm_statistics_warn_or_reload(save):
    model, inputs = build("resnet"), batch("resnet")
    norms = [path for path, m in model.named_modules() if isinstance(m, nn.BatchNorm2d)]
    plain, whole = (
        tuned(model, targets="convolution"),
        tuned(model, targets="convolution", full=norms),
    )
    save(plain, "tuned")
    for bound in (plain, whole):
        bound.train()(**inputs)
        assert_near(bound.eval()(**inputs, enabled=False).logits, model(**inputs).logits, 0)
    with pytest.warns(lx.LoraWarning, match="running_mean' has moved in training"):
        save(plain, "tuned")
    save(whole, "tuned")
    assert_reloads(whole, model, inputs)


RESIZED = [
    ("llama", {}),
    ("llama", {"tokens": [5]}),
    ("llama", {"full": "embed_tokens", "tie": True}),
    ("llama", {"targets": ["embed_tokens", "q_proj"], "tie": True}),
    ("llama", {"targets": "lm_head"}),
    ("qwen2", {}),
    ("qwen2", {"targets": ["embed_tokens", "lm_head"]}),
    ("qwen2", {"full": "lm_head"}),
    ("gpt2", {}),
]


@pytest.mark.parametrize(("family", "options"), RESIZED)
def test_a_bound_model_is_resized_trains_and_reloads(family, options):
    model = stored(family)
    bound, base = tuned(model, **options), copy.deepcopy(model)
    before, optimizer = bound(**IDS).logits, torch.optim.SGD(bound.parameters(), lr=0.1)
    assert bound.resize_token_embeddings(62, pad_to_multiple_of=8, mean_resizing=False) is (
        bound.get_input_embeddings()
    )
    assert bound.config.vocab_size == 64
    assert_near(bound(**IDS).logits[..., :61], before)
    assert_near(model.state_dict(), base.state_dict(), 0)
    assert model.config.vocab_size == 61

    step(bound, optimizer, NEW)  # an optimizer from before still trains what it held
    assert (bound(**IDS).logits[..., :61] - before).abs().max() > 1e-3
    lx.save(bound, "tuned")
    assert_reloads(bound, resized(), NEW)
    lx.merge(bound).save_pretrained("merged")
    merged = T.AutoModelForCausalLM.from_pretrained("merged")
    assert_near(merged(**NEW).logits, bound(**NEW).logits)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_peft_opens_the_adapter_of_a_resized_model(family):
    stored(family)
    bound = tuned(T.AutoModelForCausalLM.from_pretrained("base").requires_grad_(False))
    bound.resize_token_embeddings(63)
    bound.resize_token_embeddings(64)
    step(bound, torch.optim.SGD(bound.parameters(), lr=1), NEW)
    lx.save(bound, "tuned")
    wrapped = peft.PeftModel.from_pretrained(resized(), "tuned")
    assert_near(wrapped(**NEW).logits, bound(**NEW).logits)


@pytest.mark.parametrize(("family", "options"), RESIZED)
def test_a_bound_model_shrinks(family, options):
    bound, inputs = tuned(stored(family), **options), {"input_ids": IDS["input_ids"] % 50}
    before = bound(**inputs).logits
    bound.resize_token_embeddings(50)
    assert_near(bound(**inputs).logits, before[..., :50])


def test_a_resize_that_is_refused_changes_nothing():
    bound = tuned(stored("qwen2"), targets="lm_head", dora=True)
    before = bound(**IDS).logits
    with pytest.raises(lx.UnsupportedError, match="resize the base before"):
        bound.resize_token_embeddings(64)
    assert_near(bound(**IDS).logits, before, 0)


@pytest.mark.parametrize("method", ["save_pretrained", "resize_token_embeddings"])
def test_a_part_of_a_bound_model_points_to_the_whole(method):
    with pytest.raises(lx.UnsupportedError, match="the whole bound model"):
        getattr(tuned(build("llama")).model, method)("tuned")


def test_each_of_transformers_peft_methods_works_or_points_to_ours():
    bound = tuned(build("llama"))
    before = bound(**IDS).logits
    working = {"active_adapters", "enable_adapters"}
    names = {name for name in vars(T.integrations.PeftAdapterMixin) if name[0] != "_"}
    for module in (bound, bound.model):
        assert module.active_adapters() == ["default"]
        module.enable_adapters()
        module.set_adapter("default")
        for name in names - working:
            with pytest.raises(lx.UnsupportedError, match="lx\\.|enabled=False|bank"):
                getattr(module, name)("other")
    assert_near(bound(**IDS).logits, before, 0)


def test_the_trainable_tensors_alone_load_unless_strict():
    model, options = build("llama"), {"full": "norm", "tokens": [5], "alpha": 4}
    source, target = tuned(model, **options), lx.bind(model, lx.init(model, **options))
    state = {name: p.detach() for name, p in source.named_parameters() if p.requires_grad}
    with pytest.raises(lx.MismatchError, match="strict=False"):
        target.load_state_dict(state)
    assert target.load_state_dict(state, strict=False).unexpected_keys == []
    assert_near(target(**IDS).logits, source(**IDS).logits, 0)


@pytest.mark.parametrize("wrap", [lambda bound: bound, lambda b: torch.compile(b, backend="eager")])
def test_a_reference_stays_where_it_was_made(wrap):
    model = chain()
    bound = lx.bind(model, P()).train()
    frozen = lx.reference(wrap(bound))
    bound(one()).backward()
    torch.optim.SGD(bound.parameters(), lr=0.25).step()
    assert [m(one()).item() for m in (bound, frozen)] == [1.875, 3]
    assert frozen(one(), enabled=False).item() == 1
    assert (bound.training, frozen.training) == (True, False)
    assert not any(p.requires_grad for p in frozen.parameters())
    assert next(frozen.parameters()).data_ptr() == next(model.parameters()).data_ptr()


def test_a_reference_keeps_its_own_copy_of_an_unfrozen_weight():
    bound = lx.bind(chain(), P()).requires_grad_()
    frozen = lx.reference(bound)
    bound(one()).backward()
    torch.optim.SGD(bound.parameters(), lr=0.25).step()
    assert frozen(one()).item() == 3


def test_what_has_no_reference():
    with pytest.raises(lx.OptionError, match="expected a result of lx.bind, got Adapter"):
        lx.reference(P())
    with pytest.raises(lx.UnsupportedError, match=r"bind bank\[i\]"):
        lx.reference(lx.bind(chain(), lx.stack([P()]).select([0])))
