"""A call sees the model as it is now, however it has changed since the last one."""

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


def test_a_layer_that_stops_running_has_the_next_call_audited():
    """The code does not show this global, so the first call that uses it is not noticed."""

    class Wandering(Block):
        def forward(self, x):
            return (globals().get("ELSE" + "WHERE") or self.first)(x) + self.second(x)

    model = Wandering().requires_grad_(False)
    forward, adapter = lx.functional(model), randomized(lx.init(model))
    forward(adapter, torch.ones(3)), forward(adapter, torch.ones(3))
    with mock.patch.dict(globals(), ELSEWHERE=model.first):
        forward(adapter, torch.ones(3))
        with pytest.raises(lx.UnsupportedError, match="'first' ran in place"):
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
        forward(adapter, x), bound(x)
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
