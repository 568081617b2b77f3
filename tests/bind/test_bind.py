"""Real model families, and bound modules."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import lora_fx as lx
from lora_fx.testing import Case, assert_near, check_dense, dense_model, max_graphs, randomized
from tests.helpers.scalars import P, Q, Wrapper, chain, compiled, one, unit
from tests.helpers.zoo import FAMILIES, batch, build, static_cache


def any_layer(_, module):
    return isinstance(module, (nn.Linear, nn.Conv2d, nn.Embedding, transformers.Conv1D))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_of_every_family(family):
    model, inputs = build(family), batch(family)
    adapter = randomized(lx.init(model, any_layer, rank=3, bias="all"), size=0.05)
    check_dense(Case(model, adapter, (), inputs))
    assert_near(lx.bind(model, adapter)(**inputs), dense_model(model, adapter)(**inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_checkpointing(reentrant):
    model, inputs = build("llama").train(), batch("llama")
    adapter = randomized(lx.init(model))
    expected = torch.autograd.grad(
        lx.functional(model)(adapter, **inputs).logits.std(), list(adapter.parameters())
    )
    bound = lx.bind(model, adapter)
    for module in (bound, model):
        module.activation_checkpointing_enable({"use_reentrant": reentrant})
    on, off = bound(**inputs).logits.std(), bound(**inputs, enabled=False).logits.std()
    (on + off + lx.functional(model)(adapter, **inputs).logits.std()).backward()
    assert_near([t.grad for t in adapter.parameters()], expected)
    trained = sorted((n, p) for n, p in bound.named_parameters() if p.requires_grad)
    assert_near([p.grad for _, p in trained], expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_matches_the_dense_model(family, beams):
    model, ids = build(family), batch(family)["input_ids"]
    adapter, options = randomized(lx.init(model)), {"max_new_tokens": 8, "num_beams": beams}
    bound, expected = (
        lx.bind(model, adapter),
        dense_model(model, adapter.detach()).generate(ids, **options),
    )
    assert bound.generate(ids, **options).tolist() == expected.tolist()
    assert (
        bound.generate(ids, enabled=False, **options).tolist()
        == model.generate(ids, **options).tolist()
    )
    assert model.generate(ids, **options).tolist() != expected.tolist()


def test_generate_after_the_base_compiled_its_decode_step():
    model, ids = build("llama", num_hidden_layers=1), batch("llama")["input_ids"]
    adapters = [randomized(lx.init(model), seed).detach() for seed in range(3)]
    expected = [dense_model(model, a).generate(ids, max_new_tokens=5).tolist() for a in adapters]
    base = model.generate(ids, **static_cache()).tolist()
    with max_graphs(1) as graphs:
        assert [
            lx.bind(model, a).generate(ids, **static_cache()).tolist() for a in adapters
        ] == expected
    assert graphs.count == 1
    assert (
        lx.bind(model, adapters[0]).generate(ids, enabled=False, **static_cache()).tolist() == base
    )
    assert model.generate(ids, **static_cache()).tolist() == base != expected[0]


def test_binding_again_compiles_nothing():
    model, inputs = build("t5", num_layers=1), batch("t5")
    with max_graphs(1):
        for seed in range(3):
            adapter = randomized(lx.init(model), seed)
            assert_near(
                compiled(lx.bind(model, adapter))(**inputs), dense_model(model, adapter)(**inputs)
            )


def test_a_bound_model_shares_only_storage():
    model = nn.Sequential(unit(), nn.BatchNorm1d(1)).eval()
    bound = lx.bind(model, P())
    assert bound[0].weight.data_ptr() == model[0].weight.data_ptr()
    assert [n for n, p in bound.named_parameters() if p.requires_grad] == [
        "0.lora_fx.a",
        "0.lora_fx.b",
    ]
    bound[0].register_forward_hook(lambda *_: None)
    bound.train()(torch.randn(4, 1))
    bound.double()
    assert not model.training
    assert (model[0].weight.dtype, model[1].running_mean.item()) == (torch.float32, 0)
    assert model[1].weight.requires_grad
    assert not model[0]._forward_hooks


def test_the_bound_adapter_is_the_trained_one():
    bound = lx.bind(chain(), P())
    bound(one()).backward()
    torch.optim.SGD(bound.parameters(), lr=0.25).step()
    assert [t.item() for t in bound.adapter.parameters()] == [0.5, 1.75]
    forward = compiled(lx.functional(chain()))
    with max_graphs(1):
        assert [forward(a, one()).item() for a in (Q(), bound.adapter)] == [7, 1.875]


def test_submodules_and_other_methods_take_the_adapter():
    model, inputs = build("t5"), batch("t5")
    adapter, ids = randomized(lx.init(model)), inputs["input_ids"]
    assert_near(
        lx.bind(model, adapter).get_encoder()(ids), dense_model(model, adapter).get_encoder()(ids)
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_bound_and_functional_models_copy(duplicate):
    twin = duplicate(lx.bind(chain(), P()))
    assert [twin(one(), enabled=on).item() for on in (True, False)] == [3, 1]
    assert duplicate(lx.functional(chain()))(P(), one()).item() == 3


def test_an_inner_model_takes_the_switch():
    model, inputs = build("llama"), batch("llama")
    bound = lx.bind(model, randomized(lx.init(model)))
    assert_near(bound.model(**inputs, enabled=False), model.model(**inputs), 0)


def test_a_state_dict_carries_the_scale():
    bound = lx.bind(chain(), lx.init(chain(), rank=1, alpha=5))
    bound.load_state_dict(lx.bind(chain(), P()).state_dict())
    assert bound(one()).item() == 3


def test_slicing_and_replacing_layers():
    bound = lx.bind(chain(2), P("0", "1"))
    assert bound[:1](one()).item() == 3
    bound[1] = unit()
    with pytest.raises(lx.MismatchError, match="replaced after"):
        bound(one())


def test_binding_nothing_is_the_base():
    bound = lx.bind(chain(), None)
    assert (bound(one()).item(), bound.adapter) == (1, None)


def test_a_second_adapter_on_a_bound_layer_is_refused():
    bound = lx.bind(Wrapper(lambda m, x: m.fc(x), fc=unit()), P("fc"))
    for use in (lambda: lx.bind(bound, Q("fc")), lambda: lx.functional(bound)(Q("fc"), one())):
        with pytest.raises(lx.UnsupportedError, match="already"):
            use()
