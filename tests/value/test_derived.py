"""Adapters that are made from other adapters mean what they seem to, or say so."""

import pytest
import torch

import lora_fx as lx
from lora_fx.testing import assert_near, max_graphs, randomized
from tests.helpers.folders import write
from tests.helpers.scalars import P, Q, chain, compiled, grads, one
from tests.helpers.zoo import batch, build


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_gradient_may_come_first_in_a_map(backend):
    forward, p = lx.functional(chain()), P().detach()
    gradient = torch.func.grad(lambda a: forward(a, one()).sum())(p)
    step = compiled(lambda g, p: forward(g.map(lambda g, p: p - g / 4, p), one()), backend)
    assert step(gradient, p).item() == 1 + 0.5 * 1.75
    assert forward(p.map(lambda p, g: p - g / 4, gradient), one()).item() == 1 + 0.5 * 1.75


def test_a_gradient_takes_token_ids_and_buffers_too():
    model, inputs = build("llama"), batch("llama")
    made = randomized(lx.init(model, "q_proj", alpha=3, tokens=[5, 9]))
    frozen = lx.Replacement(torch.rand(16), trained=False)
    adapter, forward = lx.Adapter({**made, "model.norm.weight": frozen}), lx.functional(model)
    gradient = torch.func.grad(lambda a: forward(a, **inputs).logits.sum())(adapter)
    assert_near(gradient.map(lambda g, p: p, adapter).tensors, adapter.tensors, 0)


def test_map_warns_of_unlike_scales_and_tokens():
    halved = lx.Adapter({"0": Q()["0"]._replace(scale=0.5)})
    with pytest.warns(lx.LoraWarning, match=r"'0' has scale \[1.0\] and \[0.5\]"):
        P().map(lambda p, q: q, halved)
    first, second = [lx.Adapter({"e": lx.Tokens([i], torch.ones(1, 2))}) for i in (3, 4)]
    with pytest.warns(lx.LoraWarning, match="has ids"):
        first.map(torch.add, second)
    assert lx.functional(chain())(P().map(lambda p, q: q, Q()), one()).item() == 7


def test_a_bound_adapters_parameters_are_the_models_own():
    bound = lx.bind(chain(), P())
    bound(one()).backward()
    assert torch.nn.utils.clip_grad_norm_(bound.adapter.parameters(), 0.5).item() == pytest.approx(
        5**0.5
    )
    assert bound[0].lora_fx.b.grad.item() == pytest.approx(0.5 / 5**0.5)
    assert bound.adapter["0"].b is bound[0].lora_fx.b
    each = lx.per_example_grads(
        lambda a, x: lx.functional(chain())(a, x)[:, 0], bound.adapter, one()
    )
    assert [t.item() for t in each.parameters()] == [2, 1]
    with torch.no_grad():
        adapter = bound.adapter
    bound.zero_grad()
    forward = compiled(lx.functional(chain()))
    with max_graphs(1):
        (forward(Q(), one()) + forward(adapter, one())).backward()
    assert grads(adapter) == [2, 1]


def test_the_padding_of_align_learns():
    model, inputs = build("llama"), batch("llama")
    options = [{"targets": "q_proj", "rank": 1}, {"targets": ["q_proj", "embed_tokens"], "rank": 3}]
    adapters, forward = [randomized(lx.init(model, **o)) for o in options], lx.functional(model)
    small = lx.align(adapters)[0].detach().requires_grad_()
    logits = forward(small, **inputs).logits
    assert_near(logits, forward(adapters[0], **inputs).logits)
    logits.square().sum().backward()
    assert all(f.b.grad.any(0).all() for f in small.values())


def test_training_a_loaded_pissa_adapter_warns(tmp_path):
    model = chain()
    adapter = lx.load(write(tmp_path, init_lora_weights="pissa"), model)
    forward = lx.functional(model)
    for run in (
        lambda: forward(adapter, one()),
        lambda: forward(adapter.clone(), one()),
        lambda: lx.bind(model, adapter)(one()),
    ):
        y = run()
        with pytest.warns(lx.LoraWarning, match="second half"):
            y.backward()


def test_an_adapter_made_of_others_entries_keeps_the_bases_name(tmp_path):
    model = build("llama")
    model.name_or_path = model.config._name_or_path = "someone/base"
    old = lx.init(model, "q_proj").clone()
    for i, entries in enumerate([{**lx.init(model, "v_proj"), **old}, dict(old.items())]):
        lx.save(lx.Adapter(entries), tmp_path / str(i))
        assert '"someone/base"' in (tmp_path / str(i) / "adapter_config.json").read_text()
