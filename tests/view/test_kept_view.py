"""A call may take over the view of the call before it, but never after a change."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lora_fx as lx
from lora_fx._call.view import View
from lora_fx.testing import assert_near, randomized

entries = pytest.mark.parametrize("bind", [False, True])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.act, self.gain = (
            nn.Linear(3, 3),
            nn.Linear(3, 3),
            nn.Tanh(),
            1,
        )

    def forward(self, x):
        return self.second(self.act(self.first(x))) * getattr(self, "gain", 5) + self.training


class Louder(Block):
    def forward(self, x):
        return super().forward(x) * 3


def setup(bind):
    model = nn.Sequential(Block(), Block()).eval().requires_grad_(False)
    adapter = randomized(lx.init(model, rank=2), size=0.3)
    if bind:
        bound = lx.bind(model, adapter)
        return bound, adapter, bound
    forward = lx.functional(model)
    return model, adapter, lambda x: forward(adapter, x)


def views_built(call, times):
    built, build = [], View.__init__

    def counting(*args):  # a mock would keep its arguments, and references to layers are counted
        built.append(None)
        build(*args)

    with mock.patch.object(View, "__init__", counting):
        for _ in range(times):
            call(torch.ones(3))
    return len(built)


@entries
def test_calls_that_repeat_share_a_view(bind):
    _, _, call = setup(bind)
    assert views_built(call, 2) == 2  # the first is audited
    assert views_built(call, 5) == 0
    with torch.enable_grad():
        assert views_built(call, 2) == 2


def swap(block):
    block.first, block.second = block.second, block.first


def rename(block):
    vars(block)["old_gain"] = vars(block).pop("gain", None)


def change_class(block):
    if type(block) is Block:
        block.__class__ = Louder


CHANGES = [
    lambda block: setattr(block, "gain", getattr(block, "gain", 1) + 1),
    lambda block: setattr(block, "act", nn.Sigmoid()),
    lambda block: setattr(block.first, "weight", nn.Parameter(torch.randn(3, 3), False)),
    lambda block: setattr(block.second, "bias", None),
    lambda block: block.train(not block.training),
    lambda block: block.first.register_forward_hook(lambda _, __, y: y / 2),
    lambda block: block.register_forward_pre_hook(lambda _, x: x[0] + 1),
    lambda block: block.first.weight.mul_(0.5),
    swap,
    rename,
    change_class,
]


@entries
@given(st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(0, 1)), min_size=1, max_size=3))
def test_a_change_to_the_model_shows_in_the_next_call(bind, changes):
    (model, adapter, call), x = setup(bind), torch.randn(2, 3)
    for change, index in changes:
        call(x), call(x)
        change(model[index])
        assert_near(call(x), (lx.merge(model) if bind else lx.merge(model, adapter))(x))


def test_each_call_gets_its_own_adapter_and_switch():
    model, x = nn.Sequential(Block()).requires_grad_(False), torch.randn(2, 3)
    first, second = [randomized(lx.init(model), seed) for seed in range(2)]
    forward, narrow = lx.functional(model), randomized(lx.init(model, "first"))
    for other in (second, lx.scale(first, 0.5), narrow, None):
        for adapter in (first, first, first, other, other):
            assert_near(forward(adapter, x), (lx.merge(model, adapter) if adapter else model)(x))
    forward(first, x), forward(first, x)
    assert_near(forward(first, x, enabled=torch.tensor(False)), model(x))


def test_a_bound_model_sees_its_new_tensors_and_its_dropout():
    model, x = nn.Sequential(nn.Linear(30, 3)).requires_grad_(False), torch.randn(2, 30)
    bound = lx.bind(model, randomized(lx.init(model, dropout=0.5))).eval()
    bound(x), bound(x)
    bound[0].lora_fx.b = nn.Parameter(torch.randn_like(bound[0].lora_fx.b))
    assert_near(bound(x), lx.merge(bound)(x))
    assert not torch.equal(bound.train()(x), bound(x))
    bound[0].lora_fx.input_dropout.p = 0.0
    assert_near(bound(x), lx.merge(bound)(x))


def test_a_bypass_that_is_added_later_is_still_refused():
    class Wandering(Block):
        def forward(self, x):
            return (globals().get("ELSE" + "WHERE") or self.first)(x) + self.second(x)

    model = Wandering().requires_grad_(False)
    forward, adapter = lx.functional(model), randomized(lx.init(model))
    assert views_built(lambda x: forward(adapter, x), 4) == 2
    with mock.patch.dict(globals(), ELSEWHERE=model.first), pytest.raises(lx.UnsupportedError):
        forward(adapter, torch.ones(3))


def test_threads_with_their_own_adapters():
    model, x = nn.Sequential(Block()).requires_grad_(False), torch.randn(2, 3)
    forward, adapters = lx.functional(model), [randomized(lx.init(model), s) for s in range(2)]
    expected = [lx.merge(model, adapter)(x) for adapter in adapters]

    @torch.no_grad()
    def check(turn):
        assert_near(forward(adapters[turn // 7 % 2], x), expected[turn // 7 % 2])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(400)))


def test_it_keeps_no_adapter_and_no_bound_model_alive():
    model, x = nn.Sequential(Block()).requires_grad_(False), torch.ones(3)
    forward, adapter = lx.functional(model), lx.init(model)
    bound = lx.bind(model, lx.init(model))
    for _ in range(2):
        views_built(lambda x: forward(adapter, x), 3), views_built(bound, 3)  # noqa: F821
        gc.collect()
    assert_near(pickle.loads(pickle.dumps(bound))(x), bound(x))
    bound(x), bound(x)
    tensors = [weakref.ref(adapter.tensors[0]), weakref.ref(bound[0].first.lora_fx.a)]
    gc.collect()
    gc.disable()
    try:
        del adapter, bound
        assert [tensor() for tensor in tensors] == [None, None]
    finally:
        gc.enable()


def test_a_change_that_another_thread_makes_while_the_view_is_built_is_seen_next_time():
    model, x = nn.Sequential(Block()).requires_grad_(False), torch.randn(2, 3)
    adapter, forward = randomized(lx.init(model)), lx.functional(model)
    forward(adapter, x)  # the audited call, which keeps nothing
    with mock.patch("lora_fx._call.survey.can_keep", side_effect=lambda _: model.eval()):
        forward(adapter, x)
    assert_near(forward(adapter, x), lx.merge(model, adapter)(x))
