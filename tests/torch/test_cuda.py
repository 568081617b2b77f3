"""What only a GPU can show. Without one, the same tests run on the CPU, with aot_eager and gloo.

`pytest -m cuda` needs only torch, transformers and pytest, so import nothing else here.
"""

import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import lora_fx as lx
from benchmarks.graphs import captured, never_waiting, own_stream
from lora_fx.testing import (
    Case,
    assert_near,
    check_compiled,
    check_dense,
    check_laws,
    check_packed,
    check_rows,
    dense_model,
    max_graphs,
    randomized,
)
from tests.helpers.zoo import batch, build

pytestmark = pytest.mark.cuda

ON_GPU = torch.cuda.is_available()
DEVICE, BACKEND = ("cuda", "inductor") if ON_GPU else ("cpu", "aot_eager")
CUDA_GRAPHS = {"mode": "reduce-overhead"} if ON_GPU else {"backend": "aot_eager"}
# A GPU's kernels for attention and for experts want rows of whole 16 bytes.
SIZES = {"num_hidden_layers": 1, "hidden_size": 32, "initializer_range": 0.1}


def llama(dtype=torch.float32):
    return build("llama", **SIZES).to(DEVICE, dtype)


def mixture(implementation, dtype):
    options = {"moe_intermediate_size": 16, "experts_implementation": implementation}
    return build("qwen3_moe", **SIZES, **options).to(DEVICE, dtype)


def text(**sizes):
    return {"input_ids": batch("llama", **sizes)["input_ids"].to(DEVICE), "use_cache": False}


def blocks():
    """Two small blocks that never wait for the device, as a model that builds a mask may."""
    torch.manual_seed(0)
    two = [nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)) for _ in range(2)]
    return nn.Sequential(*two).to(DEVICE).requires_grad_(False)


def noise(*shape):
    return torch.randn(shape).to(DEVICE)


def adapters_for(model, count, **options):
    return [randomized(lx.init(model, **options), seed, size=0.1) for seed in range(count)]


def by_rows(model, adapters, x):
    """The dense formula, with an adapter or None for each row."""
    models = [model if adapter is None else dense_model(model, adapter) for adapter in adapters]
    return torch.stack([own(row) for own, row in zip(models, x, strict=True)])


def gradients(y, tensors):
    return torch.autograd.grad(y.float().square().sum(), list(tensors), materialize_grads=True)


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.bfloat16, {}), (torch.float32, {"dora": True, "full": "norm"})]
)
def test_the_laws(dtype, options):
    model = llama(dtype)
    adapter = randomized(lx.init(model, **options), size=0.05)
    check_laws(Case(model, adapter, (), text()), backend=BACKEND)


def test_what_was_trained_is_what_is_saved(tmp_path):
    model = llama(torch.bfloat16)
    (adapter,), forward = adapters_for(model, 1), lx.functional(model)
    lx.save(adapter, tmp_path)
    assert_near(forward(lx.load(tmp_path, model), **text()), forward(adapter, **text()), 0)


# Refills under CUDA graphs.


@pytest.fixture
def graph_calls(monkeypatch):
    """How often CUDA graphs have been recorded and replayed."""
    calls = Counter()

    def count(name):
        method = getattr(torch.cuda.CUDAGraph, name)

        def counted(*args, **kwargs):
            calls[name] += 1
            return method(*args, **kwargs)

        monkeypatch.setattr(torch.cuda.CUDAGraph, name, counted)

    count("capture_begin")
    count("replay")
    return calls


def assert_only_replays(step, graph_calls):
    """After three steps, further ones compile nothing and record nothing."""
    with max_graphs(1):
        for number in range(7):
            if number == 3:
                graph_calls.clear()
            torch.compiler.cudagraph_mark_step_begin()
            step(number)
    assert graph_calls["capture_begin"] == 0
    assert (graph_calls["replay"] >= 4) is ON_GPU


@pytest.mark.parametrize("how", ["whole", "by block"])
@torch.no_grad()
def test_cuda_graphs_see_a_refill(how, graph_calls):
    model, plain, x = blocks(), blocks(), noise(3, 2, 16)
    bank, adapters = lx.Bank.empty(model, slots=2, rank=8), adapters_for(model, 8)
    bank.set_(0, adapters[-1])
    if how == "whole":
        forward = torch.compile(lx.functional(model, row_axis=0), fullgraph=True, **CUDA_GRAPHS)
    else:
        lx.compile_blocks(model, fullgraph=True, **CUDA_GRAPHS)
        forward = lx.functional(model, row_axis=0)

    def step(number):
        bank.set_(1, adapters[number])
        ids = [(row + number) % 3 - 1 for row in range(3)]
        expected = by_rows(plain, [[adapters[-1], adapters[number], None][i] for i in ids], x)
        assert_near(forward(bank.select(ids), x), expected)

    assert_only_replays(step, graph_calls)


@torch.no_grad()
def test_cuda_graphs_see_a_pools_evictions(graph_calls):
    model, x = blocks(), noise(3, 2, 16)
    source = dict(zip("abcde", adapters_for(model, 5), strict=True))
    pool = lx.Pool(lx.Bank.empty(model, slots=2, rank=8), source)
    forward = torch.compile(lx.functional(model, row_axis=0), fullgraph=True, **CUDA_GRAPHS)

    def step(number):
        names = ["abcde"[number % 5], None, "abcde"[(number + 2) % 5]]
        with pool.lease(names, timeout=60) as selection:
            assert_near(forward(selection, x), by_rows(model, map(source.get, names), x))

    assert_only_replays(step, graph_calls)
    assert pool.stats.evictions >= 7


@torch.no_grad()
def test_a_captured_eager_call_sees_a_refill_and_new_ids():
    with own_stream(DEVICE):
        model, x = blocks(), noise(3, 2, 16)
        bank, forward = lx.Bank.empty(model, slots=3, rank=8), lx.functional(model, row_axis=0)
        ids = torch.zeros(3, dtype=torch.long, device=DEVICE)

        def call():
            return forward(bank.select(ids), x)

        replay = captured(call) if ON_GPU else call
        for slot, adapter in enumerate(adapters_for(model, 3)):
            bank.set_(slot, adapter)
            ids.copy_(torch.tensor([slot, -1, slot]))
            assert_near(replay(), by_rows(model, [adapter, None, adapter], x))


def test_generate_with_a_compiled_step_sees_a_refill(graph_calls):
    model, prompts = llama(), text(rows=2)["input_ids"]
    bank, generate = lx.Bank.empty(model, slots=2, rank=8), lx.functional(model).generate
    config = transformers.CompileConfig(fullgraph=True, **{"mode": None} | CUDA_GRAPHS)
    config._compile_all_devices = True
    plain = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    plain |= {"return_dict_in_generate": True, "output_logits": True}
    static = plain | {"cache_implementation": "static", "compile_config": config}
    for adapter in adapters_for(model, 2):
        bank.set_(1, adapter)
        got = generate(bank.select([1, None]), prompts, **static).logits
        alone = [m.generate(prompts, **plain).logits for m in (dense_model(model, adapter), model)]
        assert_near(got, [torch.stack([on[0], off[1]]) for on, off in zip(*alone, strict=True)])
    assert (graph_calls["replay"] > 0) is ON_GPU


# An adapter for each token, and experts.


@pytest.fixture(params=["kernels", "plain"] if ON_GPU else ["plain"])
def form(request, monkeypatch):
    monkeypatch.setenv("LORA_FX_KERNELS", "1" if request.param == "kernels" else "0")


def packed_ids(slots):
    """Six texts of eight tokens in one row, the last of them for the base."""
    return torch.tensor([[slots - 1, 0, 1, 0, 2, -1]]).repeat_interleave(8, 1).to(DEVICE)


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("slots", [3, 20])
def test_packed_texts(slots):
    model, ids = llama(), packed_ids(slots)
    first, *others = adapters_for(model, slots)
    inputs = text(rows=1, tokens=48) | {"position_ids": torch.arange(48, device=DEVICE)[None] % 8}
    case = Case(model, first, (), inputs)
    check_packed(case, others, ids)
    weights = noise(1, 6, 2).repeat_interleave(8, 1)
    check_packed(case, others, torch.stack([ids, ids.roll(8, 1)], -1), weights)


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("slots", [3, 20])
def test_compiled_training_by_token(slots):
    model, x, ids = blocks()[0], noise(1, 48, 16), packed_ids(slots)
    adapters = adapters_for(model, slots)
    forward = torch.compile(lx.functional(model, row_axis=0), backend=BACKEND, fullgraph=True)
    got = forward(lx.stack(adapters).select(ids), x)
    own = [[*adapters, None][slot] for slot in ids[0, ::8].tolist()]
    expected = by_rows(model, own, x.view(6, 8, 16)).view_as(x)
    assert_near(got, expected)
    trained = [t for adapter in adapters for t in adapter.parameters()]
    assert_near(gradients(got, trained), gradients(expected, trained))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_experts(implementation, dtype):
    model = mixture(implementation, dtype)
    case = Case(model, adapters_for(model, 1, targets=None, experts=True)[0], (), text())
    check_dense(case)
    check_rows(case)  # which is refused if the stacks are made dense


def test_compiled_experts():
    """The block alone, so that the router's input and its choices are the same in both runs."""
    block = mixture("grouped_mm", torch.bfloat16).model.layers[0].mlp
    block.gate.weight.copy_(torch.eye(5, 32))
    x = noise(3, 5, 32).bfloat16()
    x[..., :5] = torch.rand(3, 5, 5).argsort()  # no two experts are near a tie
    (adapter,) = adapters_for(block, 1, targets=None, experts=True)
    check_compiled(Case(block, adapter, (x,)), BACKEND)


# No waiting for the device.

CHOICES = {
    "one adapter": lambda bank, ids: None,
    "names": lambda bank, ids: bank.select(["0", None]),
    "rows": lambda bank, ids: bank.select(ids[:, 0]),
    "tokens": lambda bank, ids: bank.select(ids),
    "mixture": lambda bank, ids: bank.mix(two := torch.stack([ids, ids.flip(1)], -1), two / 9 + 1),
    "strengths": lambda bank, ids: lx.scale(bank.select(ids), (ids + 2) / 2),
}


def without_waiting(call):
    """The second call's result, which is the first's. Only a GPU can tell whether it waited."""
    first = call()
    with never_waiting() if ON_GPU else nullcontext():
        second = call()
    assert_near(second, first)
    return second


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("slots", [3, 20])
@pytest.mark.parametrize("choice", CHOICES)
def test_a_step_never_waits_for_the_device(choice, slots):
    model, x, ids = blocks(), noise(2, 24, 16), packed_ids(slots).view(2, 24)
    adapters, forward = adapters_for(model, slots), lx.functional(model, row_axis=0)
    trained, on = list(adapters[0].parameters()), torch.tensor([True, False], device=DEVICE)
    ids[0, 0] = 0

    def step():
        bank = lx.stack({str(slot): adapter for slot, adapter in enumerate(adapters)})
        selection = CHOICES[choice](bank, ids)
        y = forward(adapters[0] if selection is None else selection, x, enabled=on)
        return y, gradients(y, trained)

    y, grads = without_waiting(step)
    assert_near(y[1], model(x)[1])
    assert all(grad.any() for grad in grads)


@torch.no_grad()
def test_experts_never_wait_for_the_device():
    """With `grouped_mm` the frozen product itself waits, except on some GPUs."""
    block, x = mixture("batched_mm", torch.float32).model.layers[0].mlp, noise(3, 5, 32)
    (adapter,), forward = adapters_for(block, 1, targets=None, experts=True), lx.functional(block)
    assert_near(without_waiting(lambda: forward(adapter, x)), dense_model(block, adapter)(x))


# One rank of NCCL.


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    store = tmp_path_factory.mktemp("ranks") / "store"
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, "lo0" if sys.platform == "darwin" else "lo")
        options = {"device_id": torch.device("cuda", 0)} if ON_GPU else {}
        backend = "nccl" if ON_GPU else "gloo"
        dist.init_process_group(backend, f"file://{store}", rank=0, world_size=1, **options)
        try:
            yield init_device_mesh(DEVICE, (1,))
        finally:
            dist.destroy_process_group()


def sharded(model, mesh):
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    return model


def train(forward, parameters):
    optimizer = torch.optim.SGD([t for t in parameters if t.requires_grad], lr=0.5)
    for _ in range(2):
        forward(**text(), labels=text()["input_ids"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("engine", ["DDP", "FSDP2, bound", "FSDP2, functional"])
def test_one_rank_trains_as_the_dense_formula_does(engine, mesh, tmp_path):
    model, plain = llama(), llama()
    (adapter,) = adapters_for(model, 1)
    expected = adapter.clone()
    train(lambda **inputs: dense_model(plain, expected)(**inputs), expected.parameters())
    if engine == "FSDP2, functional":
        trained = lx.distribute(adapter, mesh, shard=True)
        forward = partial(lx.functional(sharded(model, mesh)), trained)
    else:
        wrap = DistributedDataParallel if engine == "DDP" else partial(sharded, mesh=mesh)
        trained = forward = wrap(lx.bind(model, adapter))
    train(forward, trained.parameters())
    lx.save(trained, tmp_path)
    assert_near(list(lx.load(tmp_path, plain).parameters()), list(expected.parameters()))
    with torch.no_grad():
        assert_near(forward(**text(), enabled=False), plain(**text()))
