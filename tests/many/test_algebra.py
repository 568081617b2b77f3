"""Scaling, combining and aligning, and adapters that are themselves computed."""

import pytest
import torch
from torch import nn

import lora_fx as lx
from lora_fx.testing import assert_near, max_graphs, randomized
from tests.helpers.scalars import P, Q, chain, compiled, one


def test_sums_have_no_cross_terms():
    forward, weights = lx.functional(chain()), torch.tensor([0.5, 0.5], requires_grad=True)
    assert forward(lx.combine([P(), Q()], [1, -1]), one()).item() == -3
    assert forward(lx.scale(P(), -1), one()).item() == -1
    y = forward(lx.combine([P(), Q()], weights), one())
    assert (y.item(), torch.autograd.grad(y, weights)[0].tolist()) == (5, [2, 6])


@pytest.mark.parametrize("layer", [nn.Linear(11, 7), nn.Conv1d(6, 10, 3, groups=2)])
def test_updates_add_up_on_any_layer(layer):
    x, forward = torch.randn(5, 6, 11), lx.functional(layer.requires_grad_(False))
    adapters = [
        randomized(lx.init(layer, "", rank=r, alpha=3, lora_bias=r == 4), r) for r in (2, 4)
    ]
    expected = layer(x) + sum(
        w * (forward(a, x) - layer(x)) for a, w in zip(adapters, (0.7, -2), strict=True)
    )
    assert_near(forward(lx.combine(adapters, [0.7, -2]), x), expected)
    assert_near(forward(lx.combine(adapters * 2, [0.35, -1] * 2, rank=6), x), expected)


def test_compression_is_the_truncated_svd_and_reports_its_error():
    layer = nn.Linear(13, 11).requires_grad_(False)
    adapters = [randomized(lx.init(layer, rank=r), r) for r in (3, 5)]
    u, s, vh = torch.linalg.svd(
        sum(a[""].b @ a[""].a for a in adapters).detach(), full_matrices=False
    )
    small = lx.combine(adapters, rank=4)
    assert_near(small[""].scale * small[""].b @ small[""].a, u[:, :4] * s[:4] @ vh[:4])
    assert small.compression_error[""] == pytest.approx((s[4:].norm() / s.norm()).item(), rel=1e-4)


def test_results_are_snapshots():
    p = P()
    results = [lx.scale(p, 1), lx.combine([p]), *lx.align([p])]
    with torch.no_grad():
        p["0"].a.zero_()
    assert [lx.functional(chain())(r, one()).item() for r in results] == [3, 3, 3]


@pytest.mark.parametrize("options", [{"dora": True}, {"full": "1"}])
def test_what_has_no_exact_answer_is_refused(options):
    adapter = lx.init(chain(2), "0", **options)
    for use in (
        lambda: lx.scale(adapter, 0.5),
        lambda: lx.combine([adapter, P()]),
        lambda: lx.align([adapter, P()]),
    ):
        with pytest.raises(lx.LoraError, match=r"DoRA|replace"):
            use()


def test_bad_weights_are_refused():
    for weights in ([1], [1, float("nan")], "ab"):
        with pytest.raises(lx.OptionError):
            lx.combine([P(), Q()], weights)


def test_aligned_adapters_share_a_graph():
    model, x = (
        nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)).eval().requires_grad_(False),
        torch.randn(2, 5),
    )
    options = [
        {"targets": "0", "rank": 2},
        {"rank": 5, "dropout": 0.1},
        {"targets": "1", "lora_bias": True},
    ]
    adapters = [randomized(lx.init(model, **o), seed) for seed, o in enumerate(options)]
    adapters[0] = adapters[0].detach()
    forward = compiled(lx.functional(model))
    with max_graphs(1):
        for adapter, aligned in zip(adapters, lx.align(adapters), strict=True):
            assert_near(forward(aligned, x), lx.functional(model)(adapter, x))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("bind", [False, True])
def test_a_network_produces_the_adapter(bind, backend):
    model, h = chain(), torch.ones(1, 1, requires_grad=True)
    forward = lx.functional(model)

    def produced(h):
        return lx.Adapter({"0": lx.Factors(torch.ones(1, 1), 2 * h, 1.0)})

    if bind:
        y = compiled(lx.bind(model, produced(h)), backend)(one())
    else:
        y = compiled(lambda h: forward(produced(h), one()), backend)(h)
    assert (y.item(), torch.autograd.grad(y, h)[0].item()) == (3, 2)


def test_differentiating_through_an_inner_step():
    forward = lx.functional(chain())

    def loss(b):
        return (
            forward(lx.Adapter({"0": lx.Factors(torch.ones(1, 1), b, 1.0)}), one()).square().sum()
            / 2
        )

    assert (
        torch.func.grad(lambda b: loss(b - 0.5 * torch.func.grad(loss)(b)))(2 * one()).item()
        == 0.75
    )
    b = (2 * one()).requires_grad_()
    (inner,) = torch.autograd.grad(loss(b), b, create_graph=True)
    assert torch.autograd.grad(loss(b - 0.5 * inner), b)[0].item() == 0.75
