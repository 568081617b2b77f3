"""The entries of the troubleshooting page that no other test covers."""

import pytest
import torch

import lora_fx as lx
from lora_fx.testing import assert_near, max_graphs, randomized
from tests.helpers.scalars import P, Wrapper, chain, compiled, grads, one, unit
from tests.helpers.zoo import batch, build


def test_layouts_that_differ_recompile():
    forward = compiled(lx.functional(chain()), "eager")
    with max_graphs(3) as graphs:
        for adapter in (P(), P().detach(), P(dropout=0.5)):
            forward(adapter, one())
    assert graphs.count == 3


def test_fullgraph_with_transformers_checkpointing():
    model, inputs = build("llama", num_hidden_layers=1).train(), batch("llama")
    model.activation_checkpointing_enable()
    model.disable_input_require_grads()
    adapter, forward = randomized(lx.init(model)), lx.functional(model)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        outputs = [f(adapter, **inputs).logits.std() for f in (compiled(forward), forward)]
    assert_near(*[torch.autograd.grad(y, list(adapter.parameters())) for y in outputs])


def test_to_makes_leaves_and_map_differentiates():
    p, forward = P(), lx.functional(chain())
    forward(p.to(torch.float64), one()).backward()
    assert p["0"].a.grad is None
    forward(p.map(lambda t: t.to(torch.float64)), one()).backward()
    assert grads(p) == [2, 1]


def test_results_are_not_leaves_until_detached():
    for result in (lx.scale(P(), 2), P().map(torch.neg)):
        with pytest.raises(ValueError, match="non-leaf"):
            torch.optim.SGD(result.parameters())
        torch.optim.SGD(result.detach().requires_grad_().parameters())


def test_a_cloned_weight_keeps_its_gradient():
    p = P("child")
    lx.functional(Wrapper(lambda m, x: m.child.weight.clone() * x, child=unit()))(
        p, one()
    ).backward()
    assert grads(p) == [2, 1]


def test_outside_a_forward_a_bound_weight_is_the_bases():
    assert (lx.bind(chain(), P())[0].weight.item(), lx.merge(chain(), P())[0].weight.item()) == (
        1,
        3,
    )


def test_a_tag_on_a_module_is_carried_over_and_one_on_a_parameter_is_not():
    model = chain()
    model[0].tag = model[0].weight.tag = "kept"
    for copied in (lx.bind(model, P()), lx.merge(model, P())):
        assert (copied[0].tag, hasattr(copied[0].weight, "tag")) == ("kept", False)


def test_a_cached_activation_is_the_models_own_state():
    def run(m, x):
        m.cached = m.fc(x) if m.cached is None else m.cached
        return m.cached

    model = Wrapper(run, fc=unit())
    model.cached = None
    assert (lx.functional(model)(P("fc"), one()).item(), model(one()).item()) == (3, 3)


@pytest.mark.parametrize(("assign", "expected"), [(True, 1), (False, 5)])
def test_loading_into_a_bound_model(assign, expected):
    model = chain()
    lx.bind(model, P()).load_state_dict({"0.weight": 5 * one()}, strict=False, assign=assign)
    assert model(one()).item() == expected


def test_a_layer_that_is_shared_afterwards_is_adapted_in_both_places():
    model = chain(2)
    forward = lx.functional(model)
    assert forward(P(), one()).item() == 3
    model[1] = model[0]
    assert (forward(P(), one()).item(), compiled(forward)(P(), one()).item()) == (9, 9)
