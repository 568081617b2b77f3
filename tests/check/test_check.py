"""`lx.check` passes what is right, fails each kind of broken case, and leaves no trace."""

import random

import pytest
import torch
from torch import nn

import lora_fx as lx
from lora_fx.testing import max_graphs
from tests.helpers.scalars import P, Wrapper, chain, compiled, one, unit
from tests.helpers.zoo import batch, build


def check(run, backend="aot_eager", adapter=None):
    return lx.check(
        Wrapper(run, fc=unit(), spare=unit()), adapter or P("fc"), one(), backend=backend
    )


def test_a_real_model_passes():
    model = build("gpt2", n_layer=1).train()
    report = lx.check(model, lx.init(model, dropout=0.5), backend="aot_eager", **batch("gpt2"))
    assert (report.ok, report.graphs, model.training) == (True, 2, True)
    assert str(report).startswith("lora_fx check (aot_eager): ok")
    assert max(map(len, str(report).splitlines())) <= 80


def failed(report):
    assert not report.ok
    assert "FAILED" in str(report)
    return [name for name, (gap, limit) in report.comparisons.items() if gap > limit]


def test_a_compiler_that_gets_the_outputs_wrong():
    def wrong(graph, _):
        return lambda *args: [y + 1 for y in graph(*args)]

    assert failed(check(lambda m, x: m.fc(x), wrong)) == [
        f"compiled and eager, outputs, {s}" for s in ("on", "off")
    ]


def test_a_compiler_that_gets_only_the_gradients_wrong():
    def wrong(graph, _):
        return lambda *args: [2 * y - y.detach() for y in graph(*args)]

    assert failed(check(lambda m, x: m.fc(x), wrong)) == ["compiled and eager, gradients, on"]


def test_a_fresh_adapter_cannot_hide_a_fault():
    def run(m, x):
        return x * 1 if torch.compiler.is_compiling() else m.fc(x)

    assert "compiled and eager, outputs, on" in failed(
        check(run, adapter=P("fc").map(torch.zeros_like))
    )


def test_a_model_with_hidden_state():
    def run(m, x):
        m.calls = getattr(m, "calls", 0) + 1
        return m.fc(x) * m.calls

    report = check(run)
    assert "off and the base" in failed(report)
    assert any("calls" in cause for cause in report.recompiles)


def test_a_graph_break_is_named():
    def run(m, x):
        print(end="")
        return m.fc(x)

    report = check(run)
    assert failed(report) == []
    assert any("print" in reason for reason in report.graph_breaks)


def test_a_layer_that_is_never_reached_is_named():
    report = check(lambda m, x: m.fc(x), adapter=P("fc", "spare"))
    assert (failed(report), report.unreached) == ([], ["spare"])


def test_an_adapter_for_another_model_raises():
    with pytest.raises(lx.MismatchError):
        lx.check(chain(), P("other"), one())


def test_the_caller_is_left_as_it_was():
    model, p, x = (
        nn.Sequential(unit(), nn.Dropout(0.0)).requires_grad_(True),
        P(),
        one().requires_grad_(),
    )
    forward = compiled(lx.functional(model))
    forward(p, x)
    states = torch.get_rng_state(), random.getstate()
    with max_graphs(0):
        assert all(lx.check(model, p, x, backend="aot_eager").ok for _ in range(6))
        forward(p, x)
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert all(t.grad is None for t in (*p.parameters(), *model.parameters(), x))
