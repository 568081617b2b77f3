"""Growing an adapter, and finding one in a model that was tuned whole."""

import copy

import pytest
import torch
from torch import nn

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, randomized
from tests.helpers.zoo import batch, build

TIED = {"targets": ["embed_tokens", "q_proj"], "tie": True}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"alpha": 6}, {"rank": 5}),
        ({"alpha": 6, "lora_bias": True}, {"rank": 5, "alpha": 2, "rslora": True}),
        ({"dora": True, "full": "norm"}, {"targets": "v_proj", "full": ["norm", "lm_head"]}),
        ({"dora": True}, {"rank": 3, "alpha": 9}),
        ({}, {"dora": True, "rank": {"q_proj": 4}}),
        ({"tokens": [5, 9]}, {"tokens": [9, 11, 30]}),
        (TIED, TIED | {"rank": 4}),
        (TIED, {"targets": "lm_head", "rank": 4}),
    ],
)
def test_a_grown_adapter_has_the_old_outputs_and_all_of_it_learns(old, new):
    model, inputs = build("llama"), {"input_ids": torch.arange(60).view(2, 30)}
    start = randomized(lx.init(model, **{"targets": "q_proj", "rank": 2} | old), size=0.1)
    before, grown = start.fingerprint(), lx.init(model, start=start, **new)
    assert grown.keys() >= start.keys()
    forward, optimizer = lx.functional(model), torch.optim.SGD(grown.parameters(), 1e-2)
    assert_near(forward(grown, **inputs).logits, dense_model(model, start)(**inputs).logits)
    for _ in range(2):
        forward(grown, **inputs).logits.square().mean().backward()
        optimizer.step()
    factors = [f for f in grown.values() if isinstance(f, lx.Factors)]
    assert all(f.a.grad.any(1).all() and f.b.grad.any(0).all() for f in factors)
    assert start.fingerprint() == before
    assert all(t.grad is None for t in start.parameters())


def test_ranks_and_scales_stay_unless_they_are_given():
    model = nn.Sequential(nn.Conv1d(6, 10, 3, groups=2), nn.Linear(9, 4)).requires_grad_(False)
    start, x = randomized(lx.init(model, "0", rank=12, alpha=3, dropout=0.1)), torch.randn(2, 6, 11)
    grown = lx.init(model, ["0", "1"], start=start)
    assert [(len(f.a), f.scale, f.dropout) for f in grown.values()] == [(12, 0.25, 0.1), (8, 1, 0)]
    wider, forward = lx.init(model, "0", rank=14, start=start), lx.functional(model.eval())
    assert_near(forward(wider, x), forward(start, x))
    assert wider["0"].a.any(1).all()
    with pytest.raises(lx.OptionError, match="cannot grow to 4"):
        lx.init(model, "0", rank=4, start=start)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"targets": "embed_tokens"}, TIED),
        ({"targets": "embed_tokens"}, {"tokens": [5]}),
        ({"full": "lm_head"}, {"tokens": [5]}),
    ],
)
def test_growth_that_would_change_the_outputs_is_refused(old, new):
    model = build("llama")
    with pytest.raises(lx.MismatchError, match="keep the outputs of start"):
        lx.init(model, start=lx.init(model, **old), **new)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"bias": "all"}),
        ("gpt_oss", {"experts": True}),
        ("resnet", {"targets": "convolution", "full": "classifier"}),
        ("qwen2", {"targets": ["embed_tokens", "q_proj"]}),
    ],
)
def test_extract_finds_a_low_rank_change(family, options):
    model, inputs = build(family), batch(family)
    tuned = lx.merge(model, randomized(lx.init(model, rank=2, alpha=3, **options), size=0.1))
    found = lx.extract(model, tuned, rank=3, **options)
    assert_near(lx.functional(model)(found, **inputs).logits, tuned(**inputs).logits, 1e-4)
    assert max(found.compression_error.values()) < 1e-4
    assert all(t.is_leaf and t.requires_grad for t in found.parameters())


def test_extract_is_the_truncated_svd():
    base, tuned = [nn.Linear(12, 10, bias=False) for _ in range(2)]
    found = lx.extract(base, tuned, "", rank=2)
    change = (tuned.weight - base.weight).detach()
    values = torch.linalg.svdvals(change)
    missed = (lx.merge(base, found).weight - tuned.weight).norm()
    assert missed.item() == pytest.approx(values[2:].norm().item(), rel=1e-4)
    assert found.compression_error[""] == pytest.approx((missed / change.norm()).item(), rel=1e-4)


def test_extract_says_what_it_leaves_out_or_cannot_pair():
    model = build("llama")
    tuned = copy.deepcopy(model)
    assert lx.extract(model, copy.deepcopy(model).bfloat16(), rank=1)  # a cast is no difference
    tuned.lm_head.weight[3] += 1
    with pytest.warns(lx.LoraWarning, match="leaves out:\n  - 'lm_head.weight'\nName"):
        lx.extract(model, tuned, "embed_tokens", rank=1)
    tuned.resize_token_embeddings(70)
    with pytest.raises(lx.MismatchError, match="resize the base"):
        lx.extract(model, tuned, rank=1)
    with pytest.raises(lx.MismatchError, match="in only one"):
        lx.extract(model, model.model, rank=1)
    with pytest.raises(lx.UnsupportedError, match="lx.merge"):
        lx.extract(model, lx.bind(model, lx.init(model)), rank=1)
