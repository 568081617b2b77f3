"""A step pays only for what it uses: counts of arithmetic, and DoRA's stored gain."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import lora_fx as lx
from lora_fx._routing import forms, gains
from lora_fx.testing import assert_near, dense_model, max_graphs, randomized
from tests.helpers.zoo import build

aten = torch.ops.aten


def _of_sums(table, rows, *_, **__):
    return 2 * rows[0] * table[1]


def _of_dots(vectors, table, rows, *_, **__):
    return 2 * rows[0] * table[1]


def _of_addmm(y, x, weight, *_, **__):
    return 2 * x[0] * x[1] * weight[1]


# torch's counter would take these for free.
UNCOUNTED = {
    aten._embedding_bag_forward_only: _of_sums,
    aten._embedding_bag_per_sample_weights_backward: _of_dots,
    aten.addmm_: _of_addmm,
}
ROOM = {
    "plain": {},
    "dora": {"dora": True},
    "head": {"full": "lm_head"},
    "head and embedding": {"full": ["lm_head", "embed_tokens"]},
    "tokens": {"tokens": {"lm_head": list(range(100))}},
}


@pytest.fixture(scope="module")
def model():
    return build("llama", num_hidden_layers=1, vocab_size=500, tie_word_embeddings=False)


def bank_with(model, room):
    """Slots 0 to 6 hold plain adapters, and slot 7 one that uses all the room."""
    bank = lx.Bank.empty(model, slots=8, rank=4, **ROOM[room])
    for slot in range(8):
        bank.set_(slot, randomized(lx.init(model, rank=4, **ROOM[room] if slot == 7 else {}), slot))
    return bank


@torch.no_grad()
def flops(run, *args):
    with FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
        run(*args)
    return counter.get_total_flops()


def step(model, bank, ids, tokens=1):
    x = torch.arange(len(ids) * tokens).view(len(ids), tokens) % 50 + 3
    return flops(lx.functional(model), None if bank is None else bank.select(ids), x)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("room", list(ROOM)[1:])
def test_a_tenant_pays_only_for_what_it_chose(model, room, tokens):
    plain, roomy = bank_with(model, "plain"), bank_with(model, room)
    ids = [slot % 7 for slot in range(16)]
    base, usual = step(model, None, ids, tokens), step(model, plain, ids, tokens)
    factors = sum(t.numel() for t in plain[0].parameters())
    assert usual == base + 2 * factors * 16 * tokens  # so the counter misses no form
    assert step(model, roomy, ids, tokens) == usual
    columns = {"dora": 0, "tokens": 100}.get(room, 500)
    own = 2 * columns * model.config.hidden_size * tokens
    assert step(model, roomy, [7, *ids[1:]], tokens) == usual + own
    assert step(model, roomy, [-1] * 16, tokens) == base


@pytest.mark.parametrize("ids", [7, [7] * 4])
def test_a_served_dora_adapter_costs_what_a_plain_one_does(model, ids):
    x, forward = torch.ones(4, 1, dtype=torch.long), lx.functional(model)
    plain, dora = (bank_with(model, room).select(ids) for room in ("plain", "dora"))
    assert flops(forward, dora, x) == flops(forward, plain, x)


def test_base_rows_alone_run_no_operation_of_the_adapters(model):
    class Reads(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not any(arg is tensor for arg in args for tensor in large), func
            return func(*args, **kwargs or {})

    bank, x = bank_with(model, "dora"), torch.ones(3, 2, dtype=torch.long)
    selection = bank.select([None] * 3)
    large = [tensor for tensor in selection.tensors if tensor.ndim > 1]
    with Reads():
        logits = lx.functional(model)(selection, x).logits
    assert torch.equal(logits, model(x).logits)


def test_a_compiled_step_multiplies_a_head_only_by_its_own_rows(model, monkeypatch):
    bank, x = bank_with(model, "head"), torch.arange(3, 19).view(16, 1)
    forward = torch.compile(lx.functional(model), backend="aot_eager", fullgraph=True)
    rows, project = [], forms.project
    with torch.no_grad(), max_graphs(1):
        forward(bank.select([0] * 16), x, use_cache=False)
        monkeypatch.setattr(forms, "project", lambda x, *a: rows.append(len(x)) or project(x, *a))
        logits = forward(bank.select([1, 7, 7] + [2] * 13), x, use_cache=False).logits
    assert rows == [2]
    assert_near(logits[1:3], dense_model(model, bank[7])(x[1:3]).logits)
    assert_near(logits[3:], dense_model(model, bank[2])(x[3:]).logits)


class Served:
    """A bank with two DoRA adapters and a plain one, and a check against their dense models."""

    def __init__(self, dtype=None):
        self.model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 7)).requires_grad_(False)
        self.bank = lx.Bank.empty(self.model, slots=4, rank=3, dora=True, dtype=dtype)
        for slot in range(3):
            self.bank.set_(slot, randomized(lx.init(self.model, rank=2, dora=slot != 1), slot))

    def check(self, selection=None, model=None, forward=None):
        model, x = model or self.model, torch.randn(3, 2, 6)
        forward = lx.functional(model, row_axis=0) if forward is None else forward
        got = forward(selection or self.bank.select([0, 1, 2]), x.to(model[0].weight.dtype))
        for slot in range(3):
            dense = dense_model(model, self.bank[slot].to(got.dtype))
            assert_near(got[slot], dense(x[slot].to(got.dtype)), 1e-5)

    def compiled(self, backend="aot_eager"):
        forward = lx.functional(self.model, row_axis=0)
        return torch.compile(forward, backend=backend, fullgraph=True)

    def is_cheap(self):
        forward, x = lx.functional(self.model, row_axis=0), torch.ones(3, 2, 6)
        x = x.to(self.model[0].weight.dtype)
        return len({flops(forward, self.bank.select([slot] * 3), x) for slot in (0, 1)}) == 1


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "loaded": lambda model: model.load_state_dict(Served().model.state_dict()),
    "assigned": lambda model: model.load_state_dict(Served().model.state_dict(), assign=True),
    "cast": lambda model: model.double(),
    "data": lambda model: setattr(model[1].weight, "data", torch.randn(7, 5)),
    "through data": lambda model: model[1].weight.data.add_(torch.randn(7, 5)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_gain_follows_the_bases_weights(change):
    served = Served()
    earlier, compiled = served.bank.select([0, 1, 2]), served.compiled()
    served.check(earlier, forward=compiled)
    CHANGES[change](served.model)
    served.check(earlier)
    served.check(earlier, forward=compiled)
    served.check()
    assert served.is_cheap()


def test_the_gain_follows_a_write_to_the_bank_also_past_a_refill():
    served = Served()
    earlier = served.bank.select([0, 1, 2])
    earlier.entries()["0"].magnitude.mul_(2)
    served.check(earlier)
    served.bank.set_(3, served.bank[0])
    served.check(earlier)
    assert served.is_cheap()


def test_a_served_magnitude_that_is_made_trainable_gets_its_gradient():
    served, x = Served(), torch.randn(3, 2, 6)
    bounds = [
        lx.bind(served.model, bank.select([0, 1, 2]), row_axis=0)
        for bank in (served.bank, copy.deepcopy(served.bank))
    ]
    magnitudes = [bound[0].lora_fx.magnitude.requires_grad_() for bound in bounds]
    assert_near(*torch.autograd.grad([bound(x).sum() for bound in bounds], magnitudes))


def test_the_gain_is_of_the_values_that_the_slot_holds():
    served = Served(torch.bfloat16)
    served.bank.set_(0, served.bank[1])
    served.bank.set_(1, served.bank[2])
    served.check()


def test_one_graph_reads_the_gain_through_refills_and_changes_of_the_base(monkeypatch):
    served = Served()
    forward = served.compiled()
    monkeypatch.setattr(gains, "dora_gain", None)  # the one that calls would use
    with max_graphs(1):
        served.check(forward=forward)
        served.bank.set_(1, served.bank[0])
        served.model[0].weight.mul_(2)
        served.check(forward=forward)


@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_another_models_bank_does_not_bring_its_gain(how):
    served, other = Served(), Served()
    forward = served.compiled() if how == "compiled" else None
    with max_graphs(1):
        served.check(forward=forward)
        other.check(model=served.model, forward=forward)


def test_a_stored_bank_and_an_exported_program_hold_no_gain():
    served, x = Served(), torch.randn(3, 2, 6)
    selection = served.bank.select([0, 1, 2])
    module = lx.exportable(served.model, selection, row_axis=0)
    program = torch.export.export(module, (module.tensors(selection), x), strict=True)
    assert not [node for node in program.graph.nodes if "lora_fx" in str(node.target)]
    served.bank = pickle.loads(pickle.dumps(served.bank))
    served.bank.set_(1, served.bank[0])
    served.check(forward=lambda chosen, x: program.module()(module.tensors(chosen), x))
    served.check()


def test_a_bank_that_a_release_stored_takes_todays_order_with_its_selection():
    served = Served()
    for entry in served.bank.select(0).entries().values():
        entry.b.data = entry.b.contiguous()  # as the releases kept it
    served.bank, selection = pickle.loads(
        pickle.dumps((served.bank, served.bank.select([0, 1, 2])))
    )
    assert all(entry.b.mT.is_contiguous() for entry in selection.entries().values())
    served.bank.set_(1, served.bank[0])
    served.check(selection)
