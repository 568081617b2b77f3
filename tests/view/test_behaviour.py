"""A model behaves with an adapter as it would without lora_fx, and a bound one is a value."""

import abc
import types
import typing

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_full_backward_hook

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.reach import Box
from tests.helpers.scalars import P, Q, Wrapper, chain, compiled, grads, one, unit

BACKENDS = [None, "aot_eager"]
both = pytest.mark.parametrize("bind", [False, True])


def adapted(bind, model, adapter, backend=None):
    """A function of the input, and the model that keeps what its forward stores."""
    if bind:
        bound = lx.bind(model, adapter)
        return compiled(bound, backend), bound
    forward = compiled(lx.functional(model), backend)
    return lambda *args, **kwargs: forward(adapter, *args, **kwargs), model


class Tenfold(nn.Linear):
    def __call__(self, x):
        return 10 * super().__call__(x)


@both
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_overridden_call(bind, backend):
    model = nn.Sequential(Tenfold(1, 1, bias=False)).requires_grad_(False)
    model[0].weight.fill_(1)
    for adapter, expected in ((lx.init(model, rank=1), 10), (P(), 30)):
        run, _ = adapted(bind, model, adapter, backend)
        assert [run(one(), enabled=on).item() for on in (True, False)] == [expected, 10]


@both
def test_a_global_backward_hook_sees_the_adapted_layer(bind):
    seen = []
    run, _ = adapted(bind, chain(), P())
    with register_module_full_backward_hook(lambda m, grads, _: seen.append((m, grads))):
        run(one().requires_grad_()).backward()
    assert [found[0].item() for module, found in seen if isinstance(module, nn.Linear)] == [3]


@both
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_forward_that_reads_a_mapping_proxy(bind, backend):
    model = Wrapper(lambda m, x: m.fc(x) * m.table["k"], fc=unit())
    model.table = types.MappingProxyType({"k": 1.0})
    assert adapted(bind, model, P("fc"), backend)[0](one()).item() == 3


@both
@pytest.mark.parametrize("backend", BACKENDS)
def test_what_a_forward_adds_and_deletes(bind, backend):
    def run(m, x):
        m.calls += 1
        m.helper.count += 1
        m.helper.log.append(m.calls)
        if hasattr(m, "first_time"):
            del m.first_time
        return m.helper.item(x)

    model = Wrapper(run, fc=unit())
    model.calls, model.first_time, model.helper = 0, True, Box(model.fc)
    model.helper.count, model.helper.log = 0, [model.fc]
    call, keeper = adapted(bind, model, P("fc"), backend)
    assert [call(one()).item() for _ in range(2)] == [3, 3]
    assert (keeper.calls, keeper.helper.count, hasattr(keeper, "first_time")) == (2, 2, False)
    assert keeper.helper.log == [keeper.fc, 1, 2]


@both
def test_a_forward_that_adds_and_swaps_submodules(bind):
    def run(m, x):
        if not hasattr(m, "extra"):
            m.extra, m.block = unit(2), nn.Sequential(m.block[0])
        return m.extra(m.block(x))

    model = Wrapper(run, block=chain(2))
    call, keeper = adapted(bind, model, P("block.0"))
    layer = keeper.block[0]
    assert [call(one(), enabled=on).item() for on in (True, False, True)] == [6, 2, 6]
    assert list(keeper.block) == [layer]
    assert model(one()).item() == 2


@pytest.mark.parametrize("keep", [lambda fc: fc, lambda fc: fc.forward, lambda fc: lambda x: fc(x)])
def test_a_layer_that_a_forward_keeps_for_later_does_not_keep_the_adapter(keep):
    model = Wrapper(lambda m, x: m.table.setdefault("fc", keep(m.fc))(x), fc=unit())
    model.table, forward = {}, lx.functional(model)
    assert [forward(a, one()).item() for a in (P("fc"), None, Q("fc"))] == [3, 1, 7]


@pytest.mark.parametrize("first", [abc.ABC, typing.Generic[typing.AnyStr]])
def test_a_class_whose_first_base_is_no_module(first):
    class Mixed(first, nn.Sequential):
        pass

    assert lx.bind(Mixed(unit()), P())(one()).item() == 3


def normed():
    return nn.Sequential(unit(), nn.BatchNorm1d(1, momentum=1.0)).requires_grad_(False)


@pytest.mark.parametrize("backend", BACKENDS)
def test_off_is_the_base_after_training_has_moved_the_statistics(backend):
    model, x = normed(), torch.tensor([[1.0], [3.0]])
    bound = lx.bind(model, P())
    run = compiled(bound, backend)
    run(x)
    run(5 * x, enabled=False)
    assert (bound[1].running_mean.item(), model[1].running_mean.item()) == (6, 0)
    bound.eval()
    assert_near(run(x, enabled=False), model.eval()(x), 0)
    with pytest.raises(lx.UnsupportedError, match="running statistics"):
        bound(x, enabled=torch.tensor(False))


def test_off_takes_the_statistics_of_a_base_that_is_loaded_later():
    other, x = normed(), torch.tensor([[1.0], [3.0]])
    other(x)
    bound = lx.bind(normed(), P()).eval()
    bound.load_state_dict(other.state_dict(), strict=False)
    assert_near(bound(x, enabled=False), other.eval()(x), 0)


def test_the_next_stage_trains_a_clone_of_the_bound_adapter():
    model = chain()
    first = lx.bind(model, P())
    second = lx.bind(model, first.adapter.clone())
    second(one()).backward()
    assert [p.grad.item() for p in second.parameters() if p.requires_grad] == [2, 1]
    assert all(p.grad is None for p in first.parameters())


def test_a_computed_adapter_trains_its_source_and_does_not_pass_for_trainable():
    p = P()
    bound = lx.bind(chain(), lx.scale(p, 2))
    bound(one()).backward()
    assert grads(p) == [4, 2]
    with pytest.warns(lx.LoraWarning, match="would not train it"):
        torch.optim.SGD(bound.parameters())


@pytest.mark.parametrize("assign", [False, True])
def test_loading_another_alpha_changes_one_model_alone(assign):
    p = P()
    first, second = lx.bind(chain(), p), lx.bind(chain(), p)
    stronger = lx.Adapter({"0": P()["0"]._replace(scale=4.0)})
    first.load_state_dict(lx.bind(chain(), stronger).state_dict(), assign=assign)
    outputs = first(one()), second(one()), lx.functional(chain())(p, one())
    assert [y.item() for y in outputs] == [9, 3, 3]


def test_a_bound_selection_follows_a_refill_after_a_cast():
    bank = lx.Bank.empty(chain(), slots=1, rank=1)
    bank.set_(0, P())
    bound = lx.bind(chain(), bank.select(0)).double()
    bank.set_(0, Q())
    y = bound(one().double())
    assert (y.item(), y.dtype) == (7, torch.float64)


def test_a_bound_selection_that_has_gone_stale_raises():
    p = P()
    selection = lx.stack([p, Q()]).select(0)
    bound, forward = lx.bind(chain(), selection), lx.functional(chain())
    bound(one()).backward()
    torch.optim.AdamW(p.parameters(), fused=True).step()
    for call in (bound, lambda x: forward(selection, x)):
        with pytest.raises(lx.MismatchError, match="has changed"):
            call(one())


@pytest.mark.parametrize("bind", [False, True])
def test_a_merged_copy_shares_no_storage(bind):
    model = nn.Sequential(unit(), unit(), nn.BatchNorm1d(1), nn.Tanh()).eval()
    model[3].register_buffer("table", one())
    model.helper = Box(model[3].table)
    merged = lx.merge(*([lx.bind(model, P())] if bind else [model, P()]), copy=True)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    merged.load_state_dict({key: value + 4 for key, value in merged.state_dict().items()})
    assert_near(model.state_dict(), before, 0)
    assert (merged[0].weight.item(), merged.helper.item.item()) == (7, 5)


def test_merging_a_bound_model_gives_a_plain_one():
    model, x = normed(), torch.tensor([[1.0], [3.0]])
    bound = lx.bind(model, randomized(lx.init(model, rank=1)))
    bound(x)
    merged = lx.merge(bound.eval())
    assert_near(merged(x), bound(x))
    assert [type(m) for m in merged.modules()] == [type(m) for m in model.modules()]
    assert merged.state_dict().keys() == model.state_dict().keys()
    assert isinstance(bound[0].lora_fx, lx.Slots)
    with pytest.raises(lx.UnsupportedError, match="already"):
        lx.merge(bound, P())
    with pytest.raises(lx.OptionError, match="expected an lx.Adapter"):
        lx.merge(model)
