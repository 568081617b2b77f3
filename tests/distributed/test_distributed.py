"""DDP, FSDP and FSDP2 in real processes, each with its own data, against one process.

A function named `on_...` runs on every rank.
"""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, max_graphs, randomized
from tests.helpers.scalars import P, Q, chain, one
from tests.helpers.zoo import batch, build

pytestmark = pytest.mark.xdist_group("distributed")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)
        self.gain = nn.Parameter(torch.rand(width))

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, width=6, depth=3, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head, self.reentrant = nn.Linear(width, 5), reentrant
        self.requires_grad_(False)

    def forward(self, x):
        x = x.to(self.head.weight.dtype)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x.requires_grad_(), use_reentrant=self.reentrant)
        return self.head(x).float()


def start(model, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    return randomized(lx.init(model, rank=3, generator=generator, **options), seed, 0.1)


def data(step, mesh=None):
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step))
    return x if mesh is None else x.chunk(mesh.size())[mesh.get_local_rank()].clone()


def objective(on, off):
    return (on - 1).square().mean() + 0.3 * (on - off).square().mean()


def train(loss_at, parameters, steps, mesh=None, optimizer=None, clip=False):
    """The losses on the whole batch."""
    trained = [t for t in parameters if t.requires_grad]
    optimizer, losses = optimizer or torch.optim.SGD(trained, lr=0.1, momentum=0.5), []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_at(data(step, mesh))
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(trained, 0.2)
        optimizer.step()
        loss = loss.detach()
        if mesh is not None:
            dist.all_reduce(loss.div_(mesh.size()))
        losses.append(loss.item())
    return losses


def train_functional(model, adapter, steps, mesh=None, **options):
    forward = lx.functional(model)

    def loss_at(x):
        return objective(forward(adapter, x), forward(adapter, x, enabled=False))

    return train(loss_at, adapter.parameters(), steps, mesh, **options)


def shard(model, mesh, engine="fsdp2", **options):
    if engine == "fsdp2":
        for block in [m for m in model.modules() if isinstance(m, Block)]:
            fully_shard(block, mesh=mesh, **options)
        return fully_shard(model, mesh=mesh, **options)
    if engine == "ddp":
        return DDP(model)
    units = {Block} if engine == "fsdp one unit" else {Block, lx.Slots}
    policy, orig = ModuleWrapPolicy(units), engine != "fsdp flat"
    return FSDP(model, auto_wrap_policy=policy, use_orig_params=orig, device_id=torch.device("cpu"))


def assert_curves(results, expected, rel=1e-4):
    assert results == [pytest.approx(expected, rel=rel)] * len(results)


class Both(nn.Module):
    """Needs the base's output inside its own forward, beside the adapted one."""

    def __init__(self, bound):
        super().__init__()
        self.bound = bound

    def forward(self, x):
        with torch.no_grad():
            off = self.bound(x, enabled=False)
        return objective(self.bound(x), off)


def on_module(mesh, engine, folder, reentrant=None, dtype=torch.float32, **options):
    model = Net(reentrant=reentrant).to(dtype)
    wrapped = shard(Both(lx.bind(model, start(model, **options))), mesh, engine)
    losses = train(wrapped, wrapped.parameters(), range(20), mesh)
    lx.save(wrapped, folder)
    assert_near(model.state_dict(), Net().to(dtype).state_dict(), 0)
    return losses


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "fsdp flat", "fsdp one unit", "fsdp2"])
@pytest.mark.parametrize("reentrant", [None, False])
def test_on_and_off_in_one_wrapped_forward(ranks, tmp_path, engine, reentrant):
    adapter = start(Net())
    assert_curves(
        ranks.run(2, on_module, engine, tmp_path, reentrant),
        train_functional(Net(), adapter, range(20)),
    )
    assert_near(lx.load(tmp_path, Net()).tensors, adapter.tensors)


def on_parts(mesh, engine, folder, dtype):
    return on_module(mesh, engine, folder, dtype=dtype, dora=True, bias="all", full="head")


@pytest.mark.parametrize("engine", ["fsdp flat", "fsdp2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_part_on_either_base_dtype(ranks, tmp_path, engine, dtype):
    model = Net().to(dtype)
    expected = train_functional(model, start(model, dora=True, bias="all", full="head"), range(20))
    assert_curves(
        ranks.run(2, on_parts, engine, tmp_path, dtype),
        expected,
        1e-4 if dtype == torch.float32 else 2e-2,
    )


def on_functional(mesh, engine, sharded, reentrant, folder):
    model = shard(Net(reentrant=reentrant), mesh, engine)
    adapter = lx.distribute(start(model, seed=dist.get_rank()), mesh, shard=sharded)
    losses = train_functional(model, adapter, range(10), mesh, clip=True)
    lx.save(adapter, folder)
    return losses


@pytest.mark.parametrize(
    ("engine", "sharded", "reentrant"),
    [
        ("fsdp2", False, None),
        ("fsdp2", True, False),
        ("fsdp2", True, True),
        ("fsdp", True, False),
        ("fsdp flat", False, None),
    ],
)
def test_a_distributed_adapter_over_a_sharded_base(ranks, tmp_path, engine, sharded, reentrant):
    adapter = start(Net())
    expected = train_functional(Net(), adapter, range(10), clip=True)
    assert_curves(ranks.run(2, on_functional, engine, sharded, reentrant, tmp_path), expected)
    assert_near(lx.load(tmp_path, Net()).tensors, adapter.tensors)


def on_two_axes(_):
    mesh, flat = (
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")),
        init_device_mesh("cpu", (4,)),
    )
    model = shard(Net(), mesh)
    return train_functional(
        model, lx.distribute(start(model, dist.get_rank()), mesh, shard=True), range(4), flat
    )


def test_a_mesh_of_two_axes(ranks):
    assert_curves(ranks.run(4, on_two_axes), train_functional(Net(), start(Net()), range(4)))


def on_scalars(mesh, engine, dtype):
    model = shard(chain().to(dtype), mesh, engine)
    forward, x = lx.functional(model), one().to(dtype)
    p, q = lx.distribute(P(), mesh), lx.distribute(Q(), mesh, shard=True)
    outputs = [forward(p, x).item(), forward(p, x, enabled=False).item(), forward(q, x).item()]
    forward(p, x * (1 + 2 * dist.get_rank())).backward()
    return outputs, [(t.grad.full_tensor().item(), t.grad.dtype) for t in p.parameters()]


@pytest.mark.parametrize("engine", ["fsdp flat", "fsdp2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_scalar_cases(ranks, engine, dtype):
    assert (
        ranks.run(2, on_scalars, engine, dtype)
        == [([3, 1, 7], [(4, torch.float32), (2, torch.float32)])] * 2
    )


def on_merge_then_train(mesh):
    model, x = shard(Net(), mesh), data(0, mesh)
    first, second = [
        lx.distribute(start(model, seed, lora_bias=seed == 1), mesh, shard=True) for seed in (1, 0)
    ]
    expected = dense_model(Net(), start(Net(), 1, lora_bias=True))(x)
    assert_near(model(x), Net()(x))
    merged = lx.merge(model, first)
    assert_near(merged(x), expected)
    losses = train_functional(model, second, range(5), mesh)
    for unit in (merged, *merged.blocks):
        unit.reshard()
    assert all(hasattr(p, "device_mesh") for p in merged.parameters())
    assert merged.blocks[0].gain.to_local().data_ptr() == model.blocks[0].gain.to_local().data_ptr()
    assert_near(merged(x), expected)
    assert_near(lx.functional(model)(first, x), expected)
    assert_near(model(x), Net()(x), 0)
    return losses


@pytest.mark.parametrize("size", [1, 2])
def test_merge_one_adapter_then_train_another(ranks, size):
    assert_curves(
        ranks.run(size, on_merge_then_train), train_functional(Net(), start(Net()), range(5))
    )


def on_accumulate(mesh):
    model, expected = shard(Net(), mesh), start(Net())
    adapter, forward = lx.distribute(start(model), mesh, shard=True), lx.functional(model)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        for step in range(3):
            forward(lx.gather(adapter, sync=step == 2), data(step, mesh)).mean().backward()
            lx.functional(Net())(expected, data(step)).mean().backward()
    assert_near(
        [t.grad.full_tensor() for t in adapter.parameters()],
        [t.grad for t in expected.parameters()],
    )
    return all_reduce.call_count


def test_three_accumulated_steps_cost_one_collective(ranks):
    assert ranks.run(2, on_accumulate) == [1, 1]


def on_refusals(mesh):
    model = shard(Net(), mesh)
    forward, local, x = lx.functional(model), start(model), data(0)
    for adapter in (local, lx.scale(local, 2), lx.stack([local]).select(0)):
        with pytest.raises(lx.UnsupportedError, match="drift"):
            forward(adapter, x)
    assert_near(forward(local.detach(), x), lx.functional(model, synced=True)(local, x))
    with pytest.raises(lx.UnsupportedError, match="bind it first"):
        lx.bind(model, local)
    with pytest.raises(lx.MismatchError, match="layouts"):
        lx.distribute(lx.init(model, rank=1 + dist.get_rank()), mesh)
    with pytest.raises(lx.FileError, match="cannot save"):
        lx.save(lx.distribute(local, mesh), __file__)
    return True


def test_what_would_drift_or_hang_is_refused_on_every_rank(ranks):
    assert ranks.run(2, on_refusals) == [True, True]


def on_bank(mesh):
    model, ids = shard(Net(), mesh), torch.tensor([0, 0, -1, 0, 1, 0, 1, 1])
    mine, alone = (
        [lx.distribute(start(model, s), mesh, shard=True) for s in range(3)],
        [start(Net(), s) for s in range(3)],
    )
    lx.functional(model)(
        lx.stack(mine).select(ids.chunk(2)[dist.get_rank()]), data(0, mesh)
    ).mean().backward()
    lx.functional(Net())(lx.stack(alone).select(ids), data(0)).mean().backward()
    for got, expected in zip(mine[:2], alone[:2], strict=True):
        assert_near(
            [t.grad.full_tensor() for t in got.parameters()],
            [t.grad for t in expected.parameters()],
        )
    return [t.grad is None for t in mine[2].parameters()]


def test_a_bank_whose_ranks_use_different_adapters(ranks):
    assert all(all(unused) for unused in ranks.run(2, on_bank))


def on_compiled_blocks(mesh, bind):
    model = Net()
    adapter = start(model)
    model = lx.bind(model, adapter) if bind else model
    lx.compile_blocks(model, backend="aot_eager", fullgraph=True)
    shard(model, mesh)
    if bind:
        trained = list(model.parameters())

        def run(steps):
            return train(
                lambda x: objective(model(x), model(x, enabled=False)), trained, steps, mesh
            )
    else:

        def run(steps):
            return train_functional(model, lx.distribute(adapter, mesh), steps, mesh)

    with max_graphs(3) as graphs:  # off; on; and on for the first block, whose input needs no grad
        losses = run(range(3))
    adapter = start(Net(), 5, alpha=9)
    with max_graphs(0):
        run(range(2))
    assert graphs.count == 3
    return losses


@pytest.mark.parametrize("bind", [False, True])
def test_compiled_blocks_under_fsdp2(ranks, bind):
    assert_curves(
        ranks.run(2, on_compiled_blocks, bind), train_functional(Net(), start(Net()), range(3))
    )


def on_meta(mesh, bind):
    with torch.device("meta"):
        model = Net()
    adapter = start(model)
    model = shard(lx.bind(model, adapter) if bind else model, mesh)
    model.to_empty(device="cpu")
    set_model_state_dict(
        model, Net().state_dict(), options=StateDictOptions(full_state_dict=True, strict=False)
    )
    if bind:
        return train(
            lambda x: objective(model(x), model(x, enabled=False)),
            model.parameters(),
            range(3),
            mesh,
        )
    return train_functional(model, lx.distribute(adapter, mesh), range(3), mesh)


@pytest.mark.parametrize("bind", [False, True])
def test_a_base_that_is_sharded_before_it_is_filled(ranks, bind):
    assert_curves(ranks.run(2, on_meta, bind), train_functional(Net(), start(Net()), range(3)))


def on_checkpoint(mesh, folder, resume):
    model = shard(Net(), mesh)
    adapter = lx.distribute(start(model, seed=7 * resume, alpha=2 + resume), mesh, shard=True)
    optimizer = torch.optim.AdamW(adapter.parameters(), lr=0.02)
    state = {"lora": lx.TrainingState(adapter, optimizer)}
    if resume:
        dcp.load(state, checkpoint_id=folder)
    else:
        train_functional(model, adapter, range(3), mesh, optimizer=optimizer)
        dcp.save(state, checkpoint_id=folder)
    return train_functional(model, adapter, range(3, 6), mesh, optimizer=optimizer)


def test_resuming_at_another_world_size(ranks, tmp_path):
    expected = ranks.run(2, on_checkpoint, tmp_path, False)[0]
    for size in (1, 4):
        assert_curves(ranks.run(size, on_checkpoint, tmp_path, True), expected)


def on_llama(mesh, bind):
    plain, inputs = build("llama").train(), batch("llama", rows=4)
    adapter = start(plain, targets=["q_proj", "embed_tokens"], tie=True, full="norm")
    ids = inputs["input_ids"].chunk(2)[dist.get_rank()]
    model = lx.bind(plain, adapter.clone()) if bind else copy.deepcopy(plain)
    model.activation_checkpointing_enable()
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    spread = None if bind else lx.distribute(adapter, mesh, shard=True)
    (
        model(ids, labels=ids) if bind else lx.functional(model)(spread, ids, labels=ids)
    ).loss.backward()
    lx.functional(plain)(adapter, **inputs, labels=inputs["input_ids"]).loss.backward()
    trained = (model.adapter if bind else spread).parameters()
    assert_near([t.grad.full_tensor() for t in trained], [t.grad for t in adapter.parameters()])
    with torch.no_grad():
        if not bind:
            assert_near(lx.merge(model, spread)(ids).logits, lx.merge(plain, adapter)(ids).logits)
    return True


@pytest.mark.parametrize("bind", [False, True])
def test_a_real_model_with_tied_weights(ranks, bind):
    assert ranks.run(2, on_llama, bind) == [True, True]


def is_gathered(weight):
    return weight.ndim == 2 and not hasattr(weight, "device_mesh")


class GatheredBytes(TorchDispatchMode):
    """The most memory that a model's unsharded weights have held at any operation."""

    def __init__(self, model):
        super().__init__()
        self.storages, self.peak = {}, 0
        self.layers = [m for m in model.modules() if isinstance(m, nn.Linear)]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default):
            for weight in [m.weight for m in self.layers if is_gathered(m.weight)]:
                self.storages[id(weight.untyped_storage())] = weight.untyped_storage()
            self.peak = max(self.peak, sum(s.nbytes() for s in self.storages.values()))
        return func(*args, **(kwargs or {}))


def on_memory(mesh, with_off):
    model = Net(width=64, depth=12)
    whole = sum(p.nbytes for p in model.parameters())
    adapter, x = lx.distribute(start(shard(model, mesh)), mesh, shard=True), torch.randn(2, 64)
    resident = sum(p.to_local().nbytes for p in model.parameters())
    with GatheredBytes(model) as gathered:
        off = lx.functional(model)(adapter, x, enabled=False) if with_off else 0
        objective(lx.functional(model)(adapter, x), off).backward()
    return resident / whole, gathered.peak / whole


@pytest.mark.parametrize("size", [2, 4])
def test_no_step_gathers_the_whole_base_and_off_adds_no_copy(ranks, size):
    with_off, without = ranks.run(size, on_memory, True), ranks.run(size, on_memory, False)
    assert with_off == without
    assert all(resident < 1.05 / size and 0 < gathered < 0.2 for resident, gathered in with_off)


def on_fsdp_memory(mesh, engine):
    model = Net(width=64, depth=12)
    bound = shard(lx.bind(model, start(model)), mesh, engine)
    peaks = []
    for calls in ([True], [False, True], [True, False]):
        with GatheredBytes(bound) as gathered:
            sum(bound(torch.randn(2, 64), enabled=on).sum() for on in calls).backward()
        peaks.append(gathered.peak)
    return peaks


@pytest.mark.parametrize("engine", ["fsdp", "fsdp flat"])
def test_off_adds_no_copy_under_fsdp(ranks, engine):
    assert all(0 < max(both) <= on for on, *both in ranks.run(2, on_fsdp_memory, engine))


def on_tenants(mesh, how, folder):
    """Each rank has rows for another tenant, and no rank has any for the third."""
    model, names = Net(), ["first", "second", "idle"]
    given = {name: start(model, seed) for seed, name in enumerate(names)}
    adapters, forward = lx.AdapterDict(given), lx.functional(model)
    if how == "fsdp2":
        fully_shard(adapters, mesh=mesh)
    if how in ("ddp", "fsdp2"):
        select = DDP(adapters, find_unused_parameters=True) if how == "ddp" else adapters
        wrapped = lambda x, adapter: forward(select(adapter), x)  # noqa: E731
    elif how == "bound ddp":
        wrapped = DDP(lx.bind(model, adapters), find_unused_parameters=True)
    else:
        wrapped = lx.bind(model, adapters)
        for unit in (*wrapped.blocks, wrapped):
            fully_shard(unit, mesh=mesh)
    ours = torch.optim.SGD(adapters.parameters(), 0.1, weight_decay=0.5)
    theirs = torch.optim.SGD(
        [t for a in given.values() for t in a.parameters()], 0.1, weight_decay=0.5
    )
    for step in range(2):
        with torch.no_grad():  # which leaves FSDP2's root gathered
            wrapped(data(step), adapter="idle")
        wrapped(data(step, mesh), adapter=names[mesh.get_local_rank()]).square().mean().backward()
        for name, x in zip(names, data(step).chunk(2), strict=False):
            (forward(given[name], x).square().mean() / 2).backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    lx.save(wrapped if how.startswith("bound") else adapters, folder)
    dist.barrier()
    for name in names:
        assert_near(lx.load(folder / name, model).tensors, given[name].tensors)
    if "fsdp2" in how:
        adapters["new"] = start(model)
        with pytest.raises(lx.UnsupportedError, match="only some"):
            adapters.select("new")
        adapters["new"] = lx.distribute(given["idle"], mesh, shard=True)
        assert_near(wrapped(data(0), adapter="new"), forward(given["idle"], data(0)))


@pytest.mark.parametrize("how", ["ddp", "fsdp2", "bound ddp", "bound fsdp2"])
def test_an_adapter_dict_whose_ranks_choose_other_tenants(ranks, tmp_path, how):
    ranks.run(2, on_tenants, how, tmp_path)


def on_a_shared_tensor(mesh):
    factors = lx.distribute(P(), mesh)["0"]
    adapter, forward = lx.Adapter({"0": factors, "1": factors}), lx.functional(chain(2))
    grads = lx.per_example_grads(lambda a, x: forward(a, x)[:, 0], adapter, one())
    return [t.item() for t in grads.parameters()]


def test_per_example_gradients_of_a_distributed_tensor_that_layers_share(ranks):
    assert ranks.run(2, on_a_shared_tensor) == [[12, 6, 12, 6]] * 2
