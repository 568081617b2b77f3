"""Banks from tensors that have a slot axis, and back."""

import pytest
import torch

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model
from tests.helpers.adapters import mixed
from tests.helpers.scalars import P, Q, chain, compiled, grads, one, values
from tests.helpers.zoo import batch, build


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(("scale", "second"), [(1.0, 7), (torch.tensor([1.0, 0.5]), 4)])
def test_a_network_produces_an_adapter_for_each_row(backend, scale, second):
    forward, h = lx.functional(chain()), torch.tensor([1.0, 1.5], requires_grad=True)

    def run(h):
        a = torch.tensor([1.0, 2.0]).view(2, 1, 1)
        bank = lx.Bank({"0": lx.Factors(a, 2 * h.view(2, 1, 1), scale)})
        return forward(bank.select(torch.tensor([0, 1, -1])), one(3))

    y = compiled(run, backend)(h)
    assert values(y) == [3, second, 1]
    assert torch.autograd.grad(y.sum(), h)[0].tolist() == [2, (second - 1) / 1.5]


def test_a_population_is_read_where_it_lies():
    model, inputs = build("llama"), batch("llama")
    start = lx.init(model, "q_proj", alpha=3, tokens=[5, 9]).detach()
    population = start.map(lambda t: t + 0.1 * torch.randn(3, *t.shape))
    bank = lx.Bank(population)
    for tensor in population.parameters():
        tensor.mul_(2)
    logits = lx.functional(model)(bank.select([0, 1, 2]), **inputs).logits
    for i in range(3):
        member = population.map(lambda t, i=i: t[i])
        assert_near(logits[i], dense_model(model, member)(**inputs).logits[i])
        assert_near(lx.functional(model)(bank[i], **inputs).logits[i], logits[i])


def test_vmap_gives_each_slot_as_an_adapter():
    forward, p, q = lx.functional(chain()), P(), Q()
    bank = lx.stack([p, q])
    y = torch.func.vmap(lambda adapter: forward(adapter, one()))(bank.stacked())
    y.sum().backward()
    assert (values(y), grads(p), grads(q)) == ([3, 7], [2, 1], [3, 2])
    p["0"].a.data.zero_()
    with pytest.raises(lx.MismatchError, match="has changed"):
        bank.stacked()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_unlike_adapters_keep_their_outputs_both_ways():
    model, inputs = build("llama", tie_word_embeddings=False), batch("llama", rows=5)
    forward, adapters = lx.functional(model), mixed(model, "lm_head")
    stacked = lx.stack(adapters).stacked()
    expected = torch.stack([dense_model(model, a)(**inputs).logits for a in adapters])
    assert_near(torch.func.vmap(lambda a: forward(a, **inputs).logits)(stacked), expected)
    again = lx.Bank(stacked)
    by_row = forward(again.select(torch.arange(5)), **inputs).logits
    assert_near(by_row, expected[torch.arange(5), torch.arange(5)])
    for slot in range(5):
        assert_near(forward(again[slot], **inputs).logits, expected[slot])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([P()], "lx.stack"),
        ({"p": P()}, "lx.stack"),
        ({}, "at least one"),
        (P(), r"expected a \(rank, in\)"),
        ({"0": lx.Factors(torch.ones(2, 1, 1), torch.ones(3, 1, 1), 1.0)}, "'0.b' has shape"),
        ({"0": lx.Factors(*torch.ones(2, 2, 1, 1), torch.ones(3))}, "'0.scale' has shape"),
        ({"0": lx.Factors(*torch.ones(2, 2, 1, 1), float("nan"))}, "finite"),
    ],
)
def test_bad_entries_are_refused(entries, message):
    with pytest.raises(lx.OptionError, match=message):
        lx.Bank(entries)
