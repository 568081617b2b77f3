"""Law 4: the model's own code sees the model's own state, live, whenever and wherever it runs."""

import copy
import dataclasses
import enum
import functools
import gc
import inspect
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pydantic
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import compile_compatible_method_lru_cache

import lora_fx as lx
from tests.helpers.reach import Box
from tests.helpers.scalars import P, Q, Wrapper, chain, grads, one, unit

both = pytest.mark.parametrize("bind", [False, True])


def adapted(bind, model, adapter):
    """A function of the input, and the model whose state it uses."""
    if bind:
        return (lx.bind(model, adapter),) * 2
    return functools.partial(lx.functional(model), adapter), model


class Slotted:
    __slots__ = ("item", "n")


def slotted(layer):
    holder = Slotted()
    holder.item = layer
    return holder


# Each holds a layer, and so has a twin. With it come a way to read a number there, and to set it.
ATTRIBUTE = lambda h: h.n, lambda h, n: setattr(h, "n", n)
ITEM = lambda h: h[1], lambda h, n: h.__setitem__(1, n)
HOLDERS = {
    "module": (nn.Sequential, *ATTRIBUTE),
    "layer": (lambda layer: layer, *ATTRIBUTE),
    "object": (Box, *ATTRIBUTE),
    "slots": (slotted, *ATTRIBUTE),
    "namespace": (lambda layer: SimpleNamespace(item=layer), *ATTRIBUTE),
    "list": (lambda layer: [layer, 0], *ITEM),
    "deque": (lambda layer: deque([layer, 0]), *ITEM),
    "dict": (lambda layer: {0: layer}, *ITEM),
    "ordered dict": (lambda layer: OrderedDict({0: layer}), *ITEM),
    "default dict": (lambda layer: defaultdict(int, {0: layer}), *ITEM),
}
holders = pytest.mark.parametrize(("hold", "read", "write"), HOLDERS.values(), ids=HOLDERS)


def holding(run, hold, write):
    model = Wrapper(run, fc=unit())
    vars(model)["held"] = hold(model.fc)
    write(model.held, 0)
    return model


@both
@holders
def test_what_a_hook_stores_in_backward(bind, hold, read, write):
    def run(m, x):
        y = m.fc(x)
        y.register_hook(lambda grad: write(m.held, grad.item()))
        return y

    call, keeper = adapted(bind, holding(run, hold, write), P("fc"))
    for factor in (2, 5):
        (factor * call(one())).backward()
        assert read(keeper.held) == factor


@both
@holders
def test_a_counter_under_a_lock(bind, hold, read, write):
    lock, everyone = threading.Lock(), threading.Barrier(4)

    def run(m, x):
        everyone.wait(30)  # so that all four views have been made
        with lock:
            write(m.held, read(m.held) + 1)
        return m.fc(x)

    call, keeper = adapted(bind, holding(run, hold, write), P("fc"))
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: call(one()).item(), range(40))) == {3}
    assert read(keeper.held) == 40


@both
@holders
def test_a_generator_counts_its_steps_and_sees_what_is_set_between_them(bind, hold, read, write):
    def run(m, x):
        for _ in range(3):
            write(m.held, read(m.held) + 1)
            yield m.fc(x).item()

    call, keeper = adapted(bind, holding(run, hold, write), P("fc"))
    assert (list(call(one())), read(keeper.held)) == ([3, 3, 3], 3)
    steps = call(one())
    next(steps)
    write(keeper.held, 10)
    assert (list(steps), read(keeper.held)) == ([3, 3], 12)


@both
def test_a_list_of_layers_that_the_forward_rearranges(bind):
    def run(m, x):
        if m.waiting:
            m.active.append(m.waiting.pop())
        return functools.reduce(lambda y, layer: layer(y), m.active, x)

    model = Wrapper(run, first=unit(), second=unit())
    model.active, model.waiting = [], [model.first, model.second]
    call, keeper = adapted(bind, model, P("first", "second"))
    assert [call(one()).item() for _ in range(3)] == [3, 9, 9]
    assert (keeper.active, call(one(), enabled=False).item()) == ([keeper.second, keeper.first], 1)


@pytest.mark.parametrize("place", ["attribute", "dict", "helper", "module list"])
def test_a_layer_that_a_later_call_stores_does_not_keep_the_adapter(place):
    def run(m, x):
        if x.item() == 2:
            {
                "attribute": lambda: setattr(m, "use", lambda _: m.fc),
                "dict": lambda: m.table.update(fc=m.fc.forward),
                "helper": lambda: setattr(m.box, "item", m.fc),
                "module list": lambda: m.layers.insert(0, m.fc),
            }[place]()
        return (m.table.get("fc") or m.box.item or [*m.layers, m.use(m)][0])(x)

    model = Wrapper(run, fc=unit(), layers=nn.ModuleList())
    model.table, model.box, model.use = {}, Box(None), lambda m: m.fc
    forward = lx.functional(model)
    assert [forward(P("fc"), x * one()).item() for x in (1, 1, 2)] == [3, 3, 6]
    assert [model(one()).item(), forward(Q("fc"), one()).item()] == [1, 7]


def test_a_layer_that_a_generator_has_left_on_the_model_takes_the_next_adapter():
    def run(m, x):
        yield m.table.setdefault("fc", m.fc)(x).item()

    model = Wrapper(run, fc=unit())
    model.table, forward = {}, lx.functional(model)
    assert [next(forward(adapter, one())) for adapter in (P("fc"), Q("fc"))] == [3, 7]


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = unit()

    @functools.cache  # noqa: B019
    def projected(self, value):
        return self.fc(value * one())

    @property
    @functools.lru_cache(maxsize=None)  # noqa: B019, UP033
    def offset(self):
        return 10

    def forward(self, x):
        assert self.projected(1) is self.projected(1)
        return self.projected(1) + self.offset


def test_a_cached_method_gives_each_adapters_result_and_keeps_none_alive():
    model, gone = Cached(), []
    forward = lx.functional(model)
    assert model(one()).item() == 11
    for make, expected in [(P, 13), (Q, 17)] * 50:
        adapter = make("fc")
        assert forward(adapter, one()).item() == expected
        gone.append(weakref.ref(adapter.tensors[0]))
    del adapter
    gc.collect()
    assert [ref() for ref in gone] == [None] * 100


@pytest.mark.parametrize("cache", [functools.cache, compile_compatible_method_lru_cache(4)])
def test_a_model_that_has_filled_a_methods_cache_can_be_merged(cache):
    class Model(Cached):
        @cache
        def projected(self, value):
            return self.fc(value * one())

    model = Model()
    assert model(one()).item() == 11
    assert [lx.merge(model, make("fc"))(one()).item() for make in (P, Q)] == [13, 17]
    assert [lx.functional(model)(make("fc"), one()).item() for make in (P, Q)] == [13, 17]
    assert model(one()).item() == 11


def test_the_class_is_the_models_own_too():
    registered = []

    class Counting(nn.Sequential):
        calls = 0

        def __init_subclass__(cls):
            registered.append(cls)

        def forward(self, x):
            type(self).calls += 1
            return self[1](x) if len(self) == 3 and self[:2](x) else super().forward(x)

    assert lx.functional(Counting(*chain(3)))(P("0", "1"), one()).item() == 3
    assert (Counting.calls, registered) == (2, [])


@pytest.mark.parametrize("container", [nn.Sequential, nn.ModuleList])
def test_a_compiled_block_slices_its_list_and_counts(container):
    def run(m, x):
        m.seen = m.seen + x
        for layer in m.layers[1:]:
            x = layer(x)
        return m.plain[0](x) + m.seen

    block = Wrapper(
        run, layers=container(*chain(3)) if container is nn.Sequential else container(chain(3))
    )
    block.plain, block.seen = [block.layers[0]], torch.zeros(1)
    block.compile(backend="aot_eager", fullgraph=True)
    forward, p = lx.functional(nn.Sequential(block)), P("0.layers.0", "0.layers.2")
    assert [forward(p, one()).item() for _ in range(2)] == [10, 11]
    assert block.seen.item() == 2


def test_a_copy_of_a_block_inside_a_call_is_refused():
    model = Wrapper(lambda m, x: copy.deepcopy(m.block)(x), block=chain())
    with pytest.raises(lx.UnsupportedError, match="would lose the adapter"):
        lx.functional(model)(P("block.0"), one())


def test_a_call_inside_a_call_applies_both_adapters():
    p, q = P("block.0"), Q("1")
    model = Wrapper(lambda m, x: checkpoint(m.inner, q, x, use_reentrant=False), block=chain(2))
    model.inner = lx.functional(model.block)
    forward = lx.functional(model)
    assert forward(p, one()).item() == 21
    forward(p, one()).backward()
    assert (grads(p), grads(q)) == ([14, 7], [9, 6])
    with pytest.raises(lx.UnsupportedError, match="already has an adapter"):
        forward(P("block.1"), one())


STORED = {
    "layer": (lambda m: m.fc, lambda held: held),
    "list": (lambda m: [m.fc], lambda held: held[0]),
    "closure": (lambda m: lambda x: m.fc(x), lambda held: held),
    "helper": (lambda m: Box(m.fc), lambda held: held.item),
}
stored = pytest.mark.parametrize(("hold", "take"), STORED.values(), ids=STORED)


@stored
def test_a_layer_that_is_stored_has_no_adapter_for_anyone_else(hold, take):
    def run(m, x):
        m.held = hold(m)
        return take(m.held)(x).item(), elsewhere()

    def elsewhere():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: take(sys.modules[__name__].SHARED.held)(one())).result()

    model = Wrapper(run, fc=unit())
    with mock.patch(f"{__name__}.SHARED", model, create=True):
        forward = lx.functional(model)
        assert [forward(p, one()) for p in (P("fc"), Q("fc"))] == [(3, 1), (7, 1)]


@stored
@pytest.mark.parametrize("way", ["before", "inside", "in a dict"])
def test_a_recomputation_finds_the_adapter_in_what_the_forward_stored(hold, take, way):
    def run(m, x):
        def part(x):
            if way == "inside":
                m.held = hold(m)
            return take(m.table["held"] if way == "in a dict" else m.held)(x)

        if way == "in a dict":
            m.table["held"] = hold(m)
        else:
            m.held = hold(m)
        return checkpoint(part, x, use_reentrant=True)

    model = Wrapper(run, fc=unit())
    model.table, forward = {}, lx.functional(model)
    for adapter, expected in [(P("fc"), [2, 1]), (Q("fc"), [3, 2])]:
        forward(adapter, one().requires_grad_()).backward()
        assert grads(adapter) == expected
        assert take(model.table.get("held") or model.held)(one()).item() == 1


def test_an_object_that_the_forward_makes_and_stores_is_the_one_on_the_model():
    def run(m, x):
        m.box = box = Box([m.fc])
        box.item.append("later")
        y = m.box.item[0](x)
        y.register_hook(lambda grad: setattr(box, "grad", grad.item()))
        return y

    model = Wrapper(run, fc=unit())
    (5 * lx.functional(model)(P("fc"), one())).backward()
    assert (model.box.item, model.box.grad) == ([model.fc, "later"], 5)


class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.step = unit(), nn.Identity(), None

    @functools.cached_property
    def route(self):
        return [self.fc]

    @property
    def probe(self):
        return self.probed

    @probe.setter
    def probe(self, x):
        self.probed = self.fc(x)

    def forward(self, x):
        if self.step == "cached":
            return self.route[0](x)
        if self.step == "setter":
            self.probe = x
            return self.probe
        if self.step == "hook" and not self.norm._forward_hooks:
            self.norm.register_forward_hook(lambda _, __, y: self.fc(y))
        return self.norm(x) if self.step == "hook" else self.fc(x)


@pytest.mark.parametrize("step", ["cached", "setter", "hook"])
def test_a_later_call_leaves_no_adapter_on_the_model(step):
    model = Late()
    forward = lx.functional(model)
    forward(P("fc"), one())
    model.step = step
    outputs = forward(P("fc"), one()), model(one()), forward(Q("fc"), one())
    assert [y.item() for y in outputs] == [3, 1, 7]


class Steps(list):
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return self[0](x)


class Registry(dict):
    calls = property(lambda self: self["calls"])

    def __call__(self, x):
        super().__setitem__("calls", self.get("calls", 0) + 1)
        return self["layer"](x)


class Attributes(dict):
    __setattr__, __getattr__ = dict.__setitem__, dict.get

    def __call__(self, x):
        self.calls = (self.calls or 0) + 1
        return self.layer(x)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    layer: nn.Module
    calls: int = 0

    def __call__(self, x):
        object.__setattr__(self, "calls", self.calls + 1)
        object.__setattr__(self, "layer", self.layer)
        assert self == copy.copy(self) != Frozen(None)
        return copy.copy(self).layer(x)


class Proxy:
    def __init__(self, layer):
        vars(self).update(inner=layer, calls=0)

    def __getattr__(self, name):
        return getattr(self.__dict__["inner"], name)

    def __call__(self, x):
        vars(self)["calls"] += 1
        return self.forward(x)


class Validated(pydantic.BaseModel, arbitrary_types_allowed=True):
    layer: nn.Module
    calls: int = 0

    def __call__(self, x):
        self.calls += 1
        return self.layer(x)


def counting_closure(layer):
    def function(x):
        function.calls += 1
        return layer(x)

    function.calls = 0
    return function


HELPERS = {
    "list": lambda layer: Steps([layer]),
    "dict": lambda layer: Registry(layer=layer),
    "attribute dict": lambda layer: Attributes(layer=layer),
    "frozen": Frozen,
    "proxy": Proxy,
    "pydantic": lambda layer: Validated(layer=layer),
    "closure": counting_closure,
}


@both
@pytest.mark.parametrize("kind", HELPERS)
def test_a_helper_of_any_class_runs_the_adapted_layer_and_keeps_its_state(bind, kind):
    model = Wrapper(lambda m, x: m.helper(x), fc=unit())
    model.helper = HELPERS[kind](model.fc)
    call, keeper = adapted(bind, model, P("fc"))
    assert [call(one()).item(), call(one()).item(), keeper.helper.calls] == [3, 3, 2]


def test_a_layer_in_an_enum_is_refused_by_name():
    model = Wrapper(lambda m, x: m.mode.value(x), fc=unit())
    model.mode = enum.Enum("Mode", {"ONLY": model.fc}).ONLY
    with pytest.raises(lx.UnsupportedError, match="'fc'"):
        lx.functional(model)(P("fc"), one())


def test_the_class_still_shows_a_method_that_a_hook_has_replaced():
    model = Wrapper(lambda m, x: m.fc(x), fc=unit())

    def hooked(module, x):
        assert list(inspect.signature(type(module).forward).parameters) == ["self", "x"]
        return type(module).forward(module, x)

    model.forward = functools.partial(hooked, model)
    assert lx.functional(model)(P("fc"), one()).item() == 3
