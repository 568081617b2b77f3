"""The laws, over generated module trees."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from torch import nn

import lora_fx as lx
from lora_fx import testing
from lora_fx._check.compare import gradients
from lora_fx._layers import lowrank
from lora_fx.testing import strategies
from tests.helpers.forms import FORMS, force


@settings(max_examples=200)
@given(strategies.cases())
def test_on_is_the_dense_formula_and_off_is_the_base(case):
    testing.check_dense(case)


@settings(max_examples=25)
@given(strategies.cases())
def test_compiled_equals_eager(case):
    testing.check_compiled(case)


@st.composite
def long_cases(draw):
    """Plain layers with enough tokens that, compiled, the weight is merged first."""
    width, hidden, out = draw(st.permutations((4, 6, 10)))
    torch.manual_seed(draw(st.integers(0, 99)))
    layers = nn.Linear(width, hidden, draw(st.booleans())), nn.Tanh(), nn.Linear(hidden, out)
    dtype = draw(st.sampled_from((torch.float32, torch.float64)))
    model = nn.Sequential(*layers).to(dtype).eval().requires_grad_(False)
    x = torch.randn(*draw(st.sampled_from(((13,), (3, 7), (2, 3, 5)))), width, dtype=dtype)
    wide = testing.randomized(lx.init(model, rank=lowrank.FUSED_RANK + 1)).to(dtype)
    return testing.Case(model, draw(strategies.adapters(model, parts=False) | st.just(wide)), (x,))


@pytest.mark.parametrize("shape", [(4,), (1, 4), (1, 1, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_laws_hold_for_one_token(shape, dtype):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 1)).to(dtype).requires_grad_(False)
    adapter = testing.randomized(lx.init(model, rank=2)).to(dtype)
    case = testing.Case(model, adapter, (torch.randn(shape, dtype=dtype),))
    testing.check_laws(case, rows=False, backend="eager")


def compiled_runtime(model, **options):
    """Without `fullgraph`, under which torch wraps our refusals in an error of its own."""
    return torch.compile(lx.functional(model, **options), backend="aot_eager")


@settings(max_examples=6)
@given(long_cases())
def test_the_laws_hold_when_merging_first(case):
    torch.compiler.reset()
    assert lowrank._merging_pays(case.args[0], case.model[0].weight)
    testing.check_compiled(case)
    testing.check_one_graph(case)
    for check in (testing.check_dense, testing.check_never_skipped, testing.check_scale_untrained):
        check(dataclasses.replace(case, runtime=compiled_runtime))


@settings(max_examples=20)
@given(strategies.cases())
def test_one_layout_is_one_graph(case):
    testing.check_one_graph(case)


@given(strategies.cases())
def test_no_call_changes_the_model_or_the_adapter(case):
    testing.check_pure(case)


@given(strategies.cases())
def test_an_adapter_takes_effect_or_raises(case):
    testing.check_never_skipped(case)


@settings(max_examples=150)
@given(strategies.cases(), st.data())
def test_a_banks_row_equals_that_adapter_alone(case, data):
    others = data.draw(st.lists(strategies.adapters(case.model), min_size=1, max_size=2))
    rows = len(case.args[0])
    ids = data.draw(st.lists(st.integers(-1, len(others)), min_size=rows, max_size=rows))
    testing.check_rows(case, others, ids)


@pytest.mark.parametrize("members", [0, 1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_a_packed_sequence_is_as_it_is_alone_in_each_form(form, members, monkeypatch):
    @settings(max_examples=8 if members == 1 else 20)
    @given(strategies.models(packed=True), st.data())
    def check(drawn, data):
        model, x = drawn
        adapters = strategies.adapters(model, parts=not members, ranks=(8, 16))
        first, *others = data.draw(st.lists(adapters, min_size=1, max_size=3))
        ids = data.draw(strategies.packings(*x.shape[:2], len(others) + 1, members))
        weights = (ids + torch.arange(members) - 1.5) / 2 if members else None
        testing.check_packed(testing.Case(model, first, (x,)), others, ids, weights)

    force(monkeypatch, form)
    check()


@settings(max_examples=40)
@given(strategies.cases(parts=False), st.data())
def test_a_mixture_for_each_row_is_what_combine_gives(case, data):
    """Convolutions and attention, which take no choice by token, take one by row."""
    adapters = [case.adapter, data.draw(strategies.adapters(case.model, parts=False))]
    (x,), forward = case.args, lx.functional(case.model, row_axis=0)
    weights = torch.linspace(-1, 1.5, 2 * len(x)).view(-1, 2)
    alone = [forward(lx.combine(adapters, w), x)[row] for row, w in enumerate(weights)]
    got = forward(lx.stack(adapters).mix([0, 1], weights), x)
    case.agree([got], [torch.stack(alone)], "the mixtures and the combined adapters")
    case.agree(*[gradients(y, case.adapter) for y in (got, torch.stack(alone))], "their gradients")


@given(strategies.cases())
def test_scale_is_not_trained(case):
    testing.check_scale_untrained(case)


@given(strategies.cases(), st.data())
def test_a_bound_model_equals_the_function(case, data):
    bound, forward = lx.bind(case.model, case.adapter), lx.functional(case.model)
    for enabled in (True, False, torch.tensor(data.draw(st.booleans()))):
        expected = forward(case.adapter, *case.args, enabled=bool(enabled))
        testing.assert_near(bound(*case.args, enabled=enabled), expected)


def ignores_the_switch(model):
    forward = lx.functional(model)
    return lambda adapter, *args, enabled=True: forward(adapter, *args)


def ignores_the_adapter(model, **_):
    return lambda adapter, *args, enabled=True: model(*args)


def flips_a_flag(model):
    forward = lx.functional(model)

    def call(adapter, *args, enabled=True):
        adapter.requires_grad_(enabled)
        return forward(adapter, *args, enabled=enabled)

    return call


@pytest.mark.parametrize(
    ("runtime", "check"),
    [
        (ignores_the_switch, testing.check_dense),
        (ignores_the_switch, testing.check_compiled),
        (ignores_the_adapter, testing.check_never_skipped),
        (flips_a_flag, testing.check_pure),
    ],
)
@settings(max_examples=4)
@given(strategies.cases([torch.float32], parts=False))
def test_the_properties_catch_a_broken_runtime(runtime, check, case):
    torch.compiler.reset()
    with pytest.raises(AssertionError):
        check(dataclasses.replace(case, runtime=runtime))


class Switching(RuleBasedStateMachine):
    """Compiled and eager twins go through the same switches, swaps and training steps."""

    @initialize(case=strategies.cases([torch.float64]))
    def start(self, case):
        self.x, self.eager = case.args[0], lx.functional(case.model)
        self.compiled = torch.compile(self.eager, backend="aot_eager", fullgraph=True)
        first = [testing.randomized(case.adapter, seed, 0.1) for seed in range(3)]
        self.pairs = [(adapter, adapter.clone()) for adapter in first]
        self.current, self.enabled, self.modes = 0, True, set()
        self.graphs = testing.GraphCount()

    @rule(enabled=st.booleans())
    def switch(self, enabled):
        self.enabled = enabled

    @rule(index=st.integers(0, 2))
    def swap(self, index):
        self.current = index

    @rule()
    def train(self):
        self.modes.add(True)
        for forward, adapter in zip(
            (self.compiled, self.eager), self.pairs[self.current], strict=True
        ):
            optimizer = torch.optim.SGD(adapter.parameters(), lr=0.05)
            optimizer.zero_grad()
            forward(adapter, self.x, enabled=True).tanh().mean().backward()
            optimizer.step()

    @invariant()
    def agree(self):
        mine, twin = self.pairs[self.current]
        got = self.compiled(mine, self.x, enabled=self.enabled)
        testing.assert_near(got, self.eager(twin, self.x, enabled=self.enabled))
        self.modes.add(self.enabled)
        assert self.graphs.count == len(self.modes)


TestSwitching = Switching.TestCase
TestSwitching.settings = settings(max_examples=8, stateful_step_count=15)
