"""Adapters and banks on several devices. CUDA tensors here are fake: they have no values."""

import pytest
import torch
from torch import distributed as dist
from torch._dynamo.utils import get_static_address_type

import lora_fx as lx
from lora_fx._value.entries import tensors_of
from lora_fx.testing import assert_near
from tests.helpers.devices import CPU, FIRST, SECOND, Traffic
from tests.helpers.ranks import Ranks
from tests.helpers.scalars import P, chain, one


def spread(devices, rank=2, **more):
    def factors(device):
        return lx.Factors(torch.ones(rank, 4, device=device), torch.ones(4, rank, device=device), 2)

    return lx.Adapter({str(i): factors(device) for i, device in enumerate(devices)} | more)


def linears(devices):
    layers = [torch.nn.Linear(4, 4, bias=False) for _ in devices]
    for layer, device in zip(layers, devices, strict=True):
        layer.weight = torch.nn.Parameter(torch.ones(4, 4, device=device), requires_grad=False)
    return torch.nn.Sequential(*layers)


def devices_of(value):
    entries = value.entries() if isinstance(value, lx.Selection) else value
    return [{t.device for t in tensors_of(entry).values()} for entry in entries.values()]


def test_every_tensor_of_an_entry_stays_on_its_layers_device(fake):
    adapter, other = spread([FIRST, SECOND]), spread([FIRST], rank=3)
    bank = lx.Bank.empty(linears([FIRST, SECOND]), slots=2, rank=4, dora=True, dtype=torch.bfloat16)
    bank.set_(0, spread([CPU, CPU]))
    with Traffic() as traffic:
        results = [
            adapter.clone(),
            adapter.detach(),
            adapter.map(torch.neg),
            adapter.to(torch.bfloat16),
            lx.scale(adapter, 0.5),
            lx.scale(adapter, [0.5, 1.0]),
            lx.scale(adapter, {"1": 0.5}),
            lx.combine([adapter, other], [0.5, 2]),
            lx.combine([adapter, other], torch.ones(2, dtype=torch.float64)),
            *lx.align([adapter, other]),
            lx.stack([adapter, other]).select(torch.zeros(2, dtype=torch.long, device=FIRST)),
            bank.select(torch.zeros(2, dtype=torch.long, device=FIRST)),
            bank[0],
        ]
    assert [devices_of(result) for result in results] == [[{FIRST}, {SECOND}]] * len(results)
    assert torch.float64 not in traffic.dtypes


def test_token_ids_and_buffers_move_with_the_rest(fake):
    buffer = lx.Replacement(torch.ones(4, device=SECOND), trained=False)
    rows = lx.Tokens([1], torch.ones(1, 4, device=SECOND))
    adapter = spread([FIRST], mean=buffer, rows=rows)
    assert devices_of(adapter.clone()) == [{FIRST}, {SECOND}, {SECOND}]
    assert devices_of(adapter.map(lambda t: t.to(CPU))) == [{CPU}] * 3
    assert devices_of(lx.Adapter({"mean": buffer}).to(FIRST)) == [{FIRST}]


def test_narrowing_an_adapter_leaves_no_float64_scale():
    wide = P().to(torch.float64)
    assert [a["0"].scale.dtype for a in (wide, wide.to(torch.float16))] == [
        torch.float64,
        torch.float32,
    ]


@pytest.mark.parametrize(("source", "copies"), [(CPU, 2), (FIRST, 0)])
def test_a_refill_makes_one_copy_for_each_dtype_however_many_layers(fake, source, copies):
    bank = lx.Bank.empty(linears([FIRST] * 12), slots=2, rank=4, dora=True, dtype=torch.bfloat16)
    adapter = spread([source] * 9)
    with Traffic() as traffic:  # a fake tensor raises if its value is read
        bank.set_(1, adapter)
        bank.clear_(0)
    assert traffic.copies == copies


def test_a_frozen_head_is_shared_by_detach_and_copied_by_clone():
    head = torch.ones(5, 4)
    adapter = lx.Adapter({**P(), "head.weight": lx.Replacement(head, trained=False)})
    pointers = [a["head.weight"].value.data_ptr() for a in (adapter.detach(), adapter.clone())]
    assert pointers[0] == head.data_ptr() != pointers[1]


def test_per_example_gradients_do_not_copy_a_frozen_head():
    head, forward = torch.full((1, 1), 10.0), lx.functional(chain(2))
    adapter = lx.Adapter({**P(), "1.weight": lx.Replacement(head, trained=False)})
    grads = lx.per_example_grads(lambda a, x: forward(a, x)[:, 0], adapter, one(2))
    assert grads["0"].a.flatten().tolist() == [20, 20]
    assert grads["1.weight"].value.data_ptr() == head.data_ptr()


def test_only_a_serving_banks_tensors_are_static_inputs_of_a_graph():
    seen = []

    def backend(graph, inputs):
        seen.extend(get_static_address_type(t) for t in inputs)
        return graph

    selection = lx.Bank.empty(chain(), slots=2, rank=1).select([0, 1])
    torch.compile(lambda s: s.tensors[0][s.ids], backend=backend)(selection)
    assert sorted(seen, key=str) == [None, "unguarded"]
    assert {get_static_address_type(t) for t in selection.tensors} == {"unguarded"}
    assert {get_static_address_type(t) for t in lx.stack([P()]).select(0).tensors} == {None}


@torch.no_grad()
def test_freezing_does_not_turn_a_bank_into_constants():
    bank, inputs = lx.Bank.empty(chain(), slots=1, rank=1), []
    bank.select(0)
    run = torch.compile(lambda s: s.tensors[0] * one(), backend=lambda g, x: inputs.extend(x) or g)
    with torch._inductor.config.patch(freezing=True):
        run(bank.select(0))
    assert len(inputs) == 1


def on_any_placement(mesh):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    a, b = torch.arange(15.0).view(3, 5), torch.arange(12.0).view(4, 3)
    grid = init_device_mesh("cpu", (1, 2))
    cases = [(mesh, [p]) for p in (Shard(0), Shard(1), Replicate())]
    for where, placements in (*cases, (grid, [Shard(0), Shard(1)]), (grid, [Shard(0), Shard(0)])):
        leaves = [distribute_tensor(t, where, placements).requires_grad_() for t in (a, b)]
        adapter = lx.Adapter({"": lx.Factors(*leaves, 1.0)})
        f = lx.gather(adapter)[""]
        assert_near([f.a, f.b], [a, b], 0)
        ((f.b @ f.a).sum() * (1 + 2 * dist.get_rank())).backward()
        expected = [2 * b.sum(0)[:, None].expand(3, 5), 2 * a.sum(1).expand(4, 3)]
        assert_near([t.grad.full_tensor() for t in leaves], expected)
        assert all(t.grad.placements == t.placements for t in leaves)
        assert adapter.fingerprint() == lx.Adapter({"": lx.Factors(a, b, 1.0)}).fingerprint()
        selection = lx.stack([adapter]).select(0)
        selection.require_fresh()
        torch.optim.AdamW(leaves, fused=True).step()
        with pytest.raises(lx.MismatchError, match="each step"):
            selection.require_fresh()


def test_dtensors_are_gathered_whole_however_they_are_sharded():
    ranks = Ranks()
    ranks.run(2, on_any_placement)
    ranks.stop(2)
