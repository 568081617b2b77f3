"""Adapters, stacks and banks behave like values: copies, staleness, parts and fingerprints."""

import copy
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lora_fx as lx
from lora_fx._many import refill
from lora_fx._torch.tensors import backward_number, viewed
from lora_fx.testing import assert_near, max_graphs, randomized
from tests.helpers.scalars import P, Q, chain, compiled, grads, one, scalar, values

COPIES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("duplicate", [lx.Adapter.clone, lambda a: a.to(torch.float64), *COPIES])
def test_a_copy_of_a_bound_models_adapter_trains_on_its_own(duplicate):
    first = lx.bind(chain(), P())
    second = lx.bind(chain(), duplicate(first.adapter))
    second(one()).backward()
    trained = [t for t in second.parameters() if t.requires_grad]
    assert [t.grad.item() for t in trained] == [2, 1]
    torch.optim.SGD(trained, lr=1).step()
    assert (first(one()).item(), second(one()).item()) == (3, 0)
    assert all(t.grad is None for t in first.parameters())


def test_a_computed_adapters_clone_is_differentiable_and_its_deep_copy_is_not():
    p, forward = P(), lx.functional(chain())
    twin = copy.deepcopy(lx.scale(p, 0.5))
    forward(twin, one()).backward()
    assert (grads(twin), p["0"].a.grad) == ([1, 1], None)
    forward(lx.scale(p, 0.5).clone(), one()).backward()
    assert grads(p) == [1, 0.5]
    flat = nn.Parameter(torch.tensor([1.0, 2.0]))
    pieces = lx.Adapter({"0": lx.Factors(flat[:1].view(1, 1), flat[1:].view(1, 1), 1.0)})
    forward(pieces.clone(), one()).backward()
    assert values(flat.grad) == [2, 1]


def test_a_deep_copy_keeps_its_optimizer():
    p = P()
    twin, optimizer = copy.deepcopy((p, torch.optim.SGD(p.parameters(), lr=1)))
    assert optimizer.param_groups[0]["params"][0] is twin["0"].a


def step(tensor, **options):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.AdamW([tensor], **options).step()


def sparse_step(tensor, index):
    tensor.grad = torch.zeros_like(tensor)
    tensor.grad[index] = 1
    torch.optim.Adam([tensor], fused=True).step()


WRITES = {
    "plain": step,
    "foreach": lambda t: step(t, foreach=True),
    "fused": lambda t: step(t, fused=True),
    "one row": lambda t: sparse_step(t, 77),
    "one column": lambda t: sparse_step(t, (slice(None), 5)),
    "through data": lambda t: t.data.neg_(),
    "new data": lambda t: setattr(t, "data", t.data + 1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_stale_stack_or_selection_raises_whichever_tensor_changed(write):
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 200)).requires_grad_(False)
    adapters = [randomized(lx.init(model), seed) for seed in range(2)]
    bank = lx.stack(adapters)
    kept = [bank.select([0, 1]), lx.scale(bank.select([1, 1]), 0.5), bank.mix([0, 1], [1, 2])]
    for selection in kept:
        selection.require_fresh()
    WRITES[write](adapters[1]["1"].b)
    for use in (lambda: bank.select([0]), *[selection.require_fresh for selection in kept]):
        with pytest.raises(lx.MismatchError, match="each step"):
            use()


def test_every_tensor_of_a_large_adapter_is_watched():
    model = nn.Sequential(*[nn.Linear(150, 150) for _ in range(7)]).requires_grad_(False)
    adapter = lx.init(model, exclude="6", full="6")
    for tensor in adapter.parameters():
        selection = lx.stack([adapter]).select(0)
        sparse_step(tensor, 77 if tensor.shape == (150, 150) else ...)
        with pytest.raises(lx.MismatchError, match="each step"):
            selection.require_fresh()


@pytest.mark.parametrize("ids", [[0, 1], [0, 0]])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_selection_kept_across_a_step_never_trains(backend, ids):
    p, forward = P(), compiled(lx.functional(chain()), backend)
    selection = lx.stack([p, Q()]).select(ids)
    for _ in range(2):  # accumulating is fine
        forward(selection, one(2)).sum().backward()
    torch.optim.AdamW(p.parameters(), fused=True).step()
    with pytest.raises(lx.MismatchError, match="each step"):
        forward(selection, one(2)).sum().backward()


def test_what_copies_and_the_watch_assume_of_torch():
    x, numbers = nn.Parameter(one()), []
    assert (viewed(x.view_as(x)) is x, viewed(x * 1)) == (True, None)
    y = x * 2
    for tensor in (x, y):
        tensor.register_hook(lambda _: numbers.append(backward_number()))
    for _ in range(2):
        y.backward(retain_graph=True)
    assert numbers[0] == numbers[1] != numbers[2] == numbers[3]


def test_a_stack_made_outside_a_function_transform_is_selected_from_inside():
    bank, forward = lx.stack([P(), Q()]), lx.functional(chain())
    slopes = torch.func.grad(lambda x: forward(bank.select([1, 0]), x).sum())(one(2))
    assert values(slopes) == [7, 3]
    with torch.inference_mode():
        assert values(forward(bank.select([1, 1]), one(2))) == [7, 7]


def test_a_nan_is_not_a_change():
    assert lx.stack([scalar(torch.nan, 1), P()]).select([1]).ids.tolist() == [1]


def test_the_check_for_staleness_reaches_no_guard():
    @compiled
    def run(selection):
        selection.require_fresh()
        return lx.scale(selection, 2.0).tensors[0] * 2

    selections = [lx.stack([P(), Q()]).select([0, 1]) for _ in range(2)]
    with max_graphs(1):
        for selection in (*selections, copy.deepcopy(selections[0])):
            assert values(run(selection)) == [2, 4]


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copied_stack_is_fresh_and_trains_the_copied_adapters(duplicate):
    p, forward = P(), lx.functional(chain())
    step(p["0"].a, lr=0)
    bank = lx.stack({"p": p, "q": lx.scale(Q(), 1)})
    twin, copied = duplicate((p, bank))
    selection = duplicate(bank.select(["q", "p"]))
    step(p["0"].a)
    twin["0"].a.grad = None
    forward(copied.select(["p", "q"]), one(2)).sum().backward()
    assert (grads(twin), values(forward(selection, one(2)))) == ([2, 1], [7, 3])
    step(twin["0"].b, fused=True)
    with pytest.raises(lx.MismatchError, match="each step"):
        copied.select("p")


def test_of_two_threads_that_set_one_name_one_is_refused(monkeypatch):
    bank, both, prepare = (
        lx.Bank.empty(chain(), slots=2, rank=1),
        threading.Barrier(2),
        refill.prepare,
    )
    monkeypatch.setattr(refill, "prepare", lambda *args: (both.wait(30), prepare(*args))[1])
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(bank.set_, slot, P(), "p") for slot in range(2)]
    assert {type(call.exception()) for call in calls} == {type(None), lx.OptionError}
    assert (bank.names.count("p"), len(list(bank))) == (1, 1)


def updates(adapter):
    return {path: (f.scale * f.b @ f.a).item() for path, f in adapter.items()}


def test_strengths_by_part_take_the_longest_prefix():
    adapter = P("text", "unet.mid", "unet.up.1", "unet.up.10")
    strength = torch.tensor(3.0, requires_grad=True)
    scaled = lx.scale(adapter, {"unet": 0.5, "unet.up.1": strength, "*": -1})
    assert list(updates(scaled).values()) == [-2, 1, 6, 1]
    assert torch.autograd.grad(scaled["unet.up.1"].b, strength)[0].item() == 2
    assert list(updates(lx.scale(adapter, {"unet.up": 0})).values()) == [2, 2, 0, 0]
    assert scaled.layout == adapter.layout


def test_strengths_by_part_are_checked():
    adapter = lx.Adapter({**P("unet.up"), "head.weight": lx.Replacement(torch.ones(1, 1))})
    assert lx.scale(adapter, {"unet": 2})["head.weight"].value.item() == 1
    with pytest.raises(lx.UnsupportedError, match=r"head\.weight"):
        lx.scale(adapter, {"*": 2})
    with pytest.raises(lx.TargetError, match=r"'unet.upp'.*'unet.up'"):
        lx.scale(adapter, {"unet.upp": 2})
    with pytest.raises(lx.OptionError, match="'unet'"):
        lx.scale(adapter, {"unet": [1, 2]})
    with pytest.raises(lx.OptionError, match="before it is stacked"):
        lx.scale(lx.stack([P()]).select(0), {"0": 2})


def test_a_tied_head_can_take_a_strength_of_its_own():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)).requires_grad_(False)
    model[1].weight = model[0].weight
    adapter, ids = randomized(lx.init(model, "0", tie=True)), torch.arange(7)
    forward = lx.functional(model)
    only_embedding = lx.Adapter({"0": adapter["0"]})
    assert_near(forward(lx.scale(adapter, {"1": 0}), ids), forward(only_embedding, ids))
    assert lx.scale(adapter, {"*": 2}).layout == adapter.layout


def test_a_fingerprint_follows_the_layout_and_the_values_alone():
    p = P()
    same = [p.detach(), p.clone(), lx.bind(chain(), p).adapter, lx.stack([Q(), p])[1]]
    assert {adapter.fingerprint() for adapter in same} == {p.fingerprint()}
    rescaled = lx.Adapter({"0": p["0"]._replace(scale=2.0)})
    others = [Q(), scalar(2, 1), P("1"), P(dropout=0.5), p.to(torch.bfloat16), rescaled]
    prints = [adapter.fingerprint() for adapter in (p, *others)]
    step(p["0"].a, fused=True)
    assert len({*prints, p.fingerprint()}) == 8


def test_a_fingerprint_ignores_strides_and_is_the_same_in_another_process():
    a, b = torch.arange(6.0).view(2, 3), torch.arange(8.0).view(4, 2)
    program = """
import torch, lora_fx as lx
a, b = torch.arange(6.0).view(2, 3), torch.arange(8.0).view(4, 2)
print(lx.Adapter({"fc": lx.Factors(a, b, 0.5)}).fingerprint())
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    there = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment)
    here = lx.Adapter({"fc": lx.Factors(a.T.contiguous().T, b, 0.5)})
    assert here.fingerprint() == there.strip()
