"""`lx.functional(model).generate` gives the dense model's tokens, with no bound model."""

import pytest
import torch

import lora_fx as lx
from lora_fx.testing import dense_model, max_graphs, randomized
from tests.helpers.threads import on_threads
from tests.helpers.zoo import batch, build, static_cache

FIVE = {"max_new_tokens": 5, "min_new_tokens": 5, "no_repeat_ngram_size": 1}


def setup(family="llama", count=2, **overrides):
    model = build(family, **overrides)
    adapters = [randomized(lx.init(model, rank=3), seed).detach() for seed in range(count)]
    return model, lx.functional(model), adapters, batch(family)["input_ids"]


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_on_is_the_dense_model_and_off_is_the_base(family, beams):
    (model, forward, (adapter, _), ids), options = setup(family), FIVE | {"num_beams": beams}
    base = model.generate(ids, **options).tolist()
    expected = dense_model(model, adapter).generate(ids, **options).tolist()
    assert forward.generate(adapter, ids, **options).tolist() == expected != base
    for off in (False, torch.tensor(False)):
        assert forward.generate(adapter, ids, enabled=off, **options).tolist() == base
    assert forward.generate(None, input_ids=ids, **options).tolist() == base
    assert model.generate(ids, **options).tolist() == base


@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "num_return_sequences": 2}], ids=str)
def test_each_row_follows_its_lease_and_its_switch(options):
    (model, forward, (p, q), ids), options = setup(), FIVE | options
    pool = lx.Pool(lx.Bank.empty(model, slots=2, rank=3), {"p": p, "q": q})
    alone = [dense_model(model, q), model, dense_model(model, p)]
    rows = [m.generate(row[None], **options) for m, row in zip(alone, ids, strict=True)]
    for names, on in [(["q", None, "p"], True), (["q", "q", "p"], torch.tensor([1, 0, 1]) > 0)]:
        with pool.lease(names) as selection:
            got = forward.generate(selection, ids, enabled=on, **options)
        assert got.tolist() == torch.cat(rows).tolist()
    with pytest.raises(lx.UnsupportedError, match="released"):
        forward.generate(selection, ids, **options)


def test_a_static_cache_compiles_one_step_for_all_adapters():
    model, forward, adapters, ids = setup(count=3, num_hidden_layers=1)
    expected = [dense_model(model, a).generate(ids, max_new_tokens=5).tolist() for a in adapters]
    base = model.generate(ids, **static_cache()).tolist()
    with max_graphs(1):
        assert [forward.generate(a, ids, **static_cache()).tolist() for a in adapters] == expected
    assert forward.generate(adapters[0], ids, enabled=False, **static_cache()).tolist() == base
    assert model.generate(ids, **static_cache()).tolist() == base != expected[0]


def test_threads_keep_their_own_adapters():
    model, forward, adapters, ids = setup(count=4, num_hidden_layers=1)
    models = [*(dense_model(model, a) for a in adapters), model]
    expected = [[m.generate(ids, **FIVE).tolist()] * 4 for m in models]

    def client(adapter):
        return [forward.generate(adapter, ids, **FIVE).tolist() for _ in range(4)]

    assert on_threads(*[lambda a=a: client(a) for a in [*adapters, None]]) == expected


def test_a_model_that_cannot_generate_is_refused():
    model = build("bert")
    with pytest.raises(lx.OptionError, match="no generate"):
        lx.functional(model).generate(lx.init(model), torch.ones(1, 2, dtype=torch.long))
