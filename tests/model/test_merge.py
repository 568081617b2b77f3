"""Merging makes a new model and damages nothing."""

import pytest
import torch
from torch import nn

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.scalars import P, chain, compiled, one, scalar, unit
from tests.helpers.zoo import batch, build


def test_the_original_stays_bit_for_bit():
    model = nn.Sequential(unit(2**-9), unit()).bfloat16()
    merged = lx.merge(model, scalar(1, 1))
    assert (model[0].weight.item(), merged[0].weight.item()) == (2**-9, 1)
    assert merged[1].weight.data_ptr() == model[1].weight.data_ptr()
    assert (type(merged[0]), merged[0].weight.dtype) == (nn.Linear, torch.bfloat16)


def test_an_update_lost_to_rounding_is_reported():
    with pytest.warns(lx.LoraWarning, match="lost 100% of the update of '0.weight'"):
        assert lx.merge(chain().bfloat16(), scalar(1, 0.001))[0].weight.item() == 1
    with pytest.raises(lx.UnsupportedError, match="overflows"):
        lx.merge(chain().half(), scalar(1, 1e6))


def test_a_tied_head_is_untied():
    model = nn.Sequential(nn.Embedding(1, 1), unit())
    model[0].weight = model[1].weight
    assert (lx.merge(model, P("1"))(torch.tensor([0])).item(), model(torch.tensor([0])).item()) == (
        3,
        1,
    )


@pytest.mark.parametrize(
    ("family", "options", "tied"),
    [
        ("llama", {"targets": "lm_head"}, False),
        ("gpt2", {"targets": "wte"}, False),
        ("t5", {"targets": "lm_head"}, False),
        ("t5", {"targets": "encoder.embed_tokens"}, True),
        ("bert_mlm", {"targets": "decoder", "bias": "all"}, False),
        ("bert_mlm", {"targets": "decoder", "bias": "lora_only"}, False),
        ("llama", {"targets": "q_proj"}, True),
        ("llama", {"targets": None, "tokens": [4, 30]}, True),
        ("llama", {"targets": "embed_tokens", "tie": True, "alpha": 5}, True),
    ],
)
def test_a_reload_agrees(tmp_path, family, options, tied):
    model, inputs = build(family), batch(family)
    adapter, base = randomized(lx.init(model, **options)), model(**inputs)
    expected, merged = lx.functional(model)(adapter, **inputs), lx.merge(model, adapter)
    merged.tie_weights()
    merged.save_pretrained(tmp_path)
    for result in (merged, type(model).from_pretrained(tmp_path)):
        assert_near(result(**inputs), expected)
    assert (merged.get_output_embeddings().weight is merged.get_input_embeddings().weight) == tied
    assert model.config.tie_word_embeddings
    assert_near(model(**inputs), base, 0)


def test_a_compiled_model_merges():
    model = compiled(chain())
    assert (lx.merge(model, P())(one()).item(), model(one()).item()) == (3, 1)


def test_what_has_no_dense_weight_is_refused():
    grouped = nn.Conv1d(4, 4, 1, groups=2).requires_grad_(False)
    computed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)).requires_grad_(False)
    for model, message in ((grouped, "grouped"), (computed, "computed")):
        with pytest.raises(lx.UnsupportedError, match=message):
            lx.merge(model, lx.init(model, ""))


def test_a_head_trained_whole_switches_off():
    adapter = lx.Adapter({**P(), "1.weight": lx.Replacement(10 * one())})
    forward = lx.functional(chain(2))
    assert [forward(adapter, one(), enabled=on).item() for on in (True, False)] == [30, 1]
    assert lx.merge(chain(2), adapter)(one()).item() == 30
