"""The Triton kernels against the dense formula, on a GPU or else in Triton's interpreter."""

import random
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import lora_fx as lx
from lora_fx._routing.choice import Choice
from lora_fx._routing.kernels import dispatch, operators
from lora_fx._routing.products import product
from lora_fx.testing import Case, assert_near, check_dense, check_rows, max_graphs, randomized
from tests.helpers.interpreter import interpret
from tests.helpers.zoo import batch, build

pytestmark = pytest.mark.cuda

ON_GPU = torch.cuda.is_available()
DEVICE, BACKEND = ("cuda", "inductor") if ON_GPU else ("cpu", "aot_eager")
HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture
def kernels(monkeypatch):
    """Sends `DEVICE` to the kernels as if none had run yet, and lists the launches by name."""
    pytest.importorskip("triton", reason="Triton has no build for this system")
    from lora_fx._routing.kernels import launch

    monkeypatch.delenv(dispatch.SWITCH, raising=False)
    monkeypatch.setattr(dispatch, "DEVICE_TYPE", DEVICE)
    monkeypatch.setattr(dispatch, "_passed", set())
    monkeypatch.setattr(dispatch, "_failed", set())
    if not ON_GPU:
        interpret(monkeypatch)
    launches = []

    def note(name, start):
        monkeypatch.setattr(launch, name, lambda *args: (launches.append(name), start(*args)))

    for name in ("shrink", "expand", "outer"):
        note(name, getattr(launch, name))
    return launches


@pytest.fixture
def trusted(kernels, monkeypatch):
    """The same without the check on first use, which would hide a fault behind the plain form."""
    monkeypatch.setattr(dispatch.trial, "run", lambda *_: None)
    return kernels


def noise(*shape, dtype=FULL):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_()


def bank(slots=3, rank=4, width=12, out=20):
    scale = torch.rand(slots, device=DEVICE) + 0.5
    return lx.Factors(noise(slots, rank, width), noise(slots, out, rank), scale)


def choice_of(ids, weights=None):
    ids = torch.as_tensor(ids, device=DEVICE)
    return Choice(ids.clamp(min=0), ids >= 0, weights, ids.ndim == 2)


def formula(x, f, ids, weights=None):
    """Each span times its own dense update, in fp64."""
    ids = torch.as_tensor(ids, device=DEVICE).reshape(len(x), -1)
    dense = (f.scale.double().view(-1, 1, 1) * f.b.double() @ f.a.double())[ids]
    amounts = (ids >= 0) * (1 if weights is None else weights.double().reshape(ids.shape))
    return torch.einsum("s...i,smoi,sm->s...o", x.double(), dense, amounts.double())


def with_gradients(y, *inputs):
    probe = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return [y, *torch.autograd.grad(y, inputs, probe, materialize_grads=True)]


def assert_each_near(got, expected, limit=1e-5):
    for mine, theirs in zip(got, expected, strict=True):
        assert_near(mine.double(), theirs.double(), limit)


def scattered(tensor, draw):
    """The same values with the axes in any order in memory, and gaps that hold NaN."""
    order = draw.sample(range(tensor.ndim), tensor.ndim)
    step, pad = draw.choice([1, 1, 2]), draw.choice([0, 3])
    sizes = [tensor.shape[axis] for axis in order]
    filler = torch.nan if tensor.is_floating_point() else 1
    room = tensor.new_full((*sizes[:-1], sizes[-1] * step + pad), filler)
    view = room[..., pad::step].permute([order.index(axis) for axis in range(tensor.ndim)])
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


SHAPES = [(5, (), ()), (21, (1,), ()), (3, (2, 6), ()), (4, (), (3,)), (2, (9,), (2,))]
DTYPES = [(FULL, FULL), (BRAIN, FULL), (BRAIN, BRAIN), (HALF, HALF)]  # x and y; the factors


@pytest.mark.parametrize("seed", range(12))
def test_any_rank_width_strides_and_dtypes_give_the_formula(seed, trusted):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    (spans, tokens, members), (narrow, stored) = SHAPES[seed % 5], DTYPES[seed % 4]
    slots, rank = draw.choice([1, 2, 4]), draw.choice([1, 3, 16, 16, 17, 35])
    width, out = draw.choice([1, 7, 64, 131]), draw.choice([1, 9, 48, 130])
    a, b = noise(slots, rank, width, dtype=stored), noise(slots, out, rank, dtype=stored)
    x, y = noise(spans, *tokens, width, dtype=narrow), noise(spans, *tokens, out, dtype=narrow)
    ids = torch.randint(-1, slots, (spans, *members), device=DEVICE)
    ids[0], ids[-1] = -1, slots - 1
    weights = noise(*ids.shape).abs()  # two that cancel on one slot would leave only rounding
    tensors = a, b, x, y, ids, weights, torch.rand(slots, device=DEVICE) + 0.5
    a, b, x, y, ids, weights, scale = [scattered(tensor, draw) for tensor in tensors]
    f, inputs = lx.Factors(a, b, scale), (x, y, a, b, weights)
    got = with_gradients(product(x, f, choice_of(ids, weights), y), *inputs)
    assert sorted(trusted) == ["expand", "expand", "outer", "outer", "shrink", "shrink"]
    assert got[0].dtype is narrow
    assert torch.equal(got[0][0], y[0])
    expected = with_gradients(y + formula(x, f, ids, weights), *inputs)
    assert_each_near(got, expected, 1e-5 if narrow is FULL else 2 * torch.finfo(narrow).eps)


@torch.no_grad()
def test_decode_shares_a_wide_input_among_programs(trusted):
    f, x, ids = bank(width=700, out=70), noise(3, 1, 700), [2, -1, 0]
    assert operators._parts(3, 4 * 4, 4 * 70) > 1
    assert_each_near([product(x, f, choice_of(ids))], [formula(x, f, ids)])


@pytest.mark.parametrize("members", [(), (2,)])
def test_a_long_prefill_by_token(members, trusted):
    """More rows than any kernel takes at once, in runs that end inside tiles. Slot 3 is idle."""
    f, ids = bank(4), torch.full((530, *members), -1)
    ids[:5], ids[5:23], ids[500:515], ids[515:] = 1, 0, 2, 1
    ids[2:9].view(7, -1)[:, 0] = 2
    h, w = noise(530, 1, ids.numel() // 530, 1, 4), f.b.mT
    choice = choice_of(ids.view(530, -1))
    given = choice.ids, choice.on, f.scale, FULL
    y = operators.expand(h.detach(), w, *given, None, FULL)
    dense = w[choice.ids] * (f.scale[choice.ids] * choice.on)[..., None, None]
    expected = torch.einsum("stmpr,smrw->stw", h, dense)
    assert_each_near(with_gradients(y, f.b), with_gradients(expected, f.b))


@pytest.mark.parametrize("by_span", ["nothing", "on", "strength"])
@pytest.mark.parametrize("ids", [1, [2, 0]])
def test_one_choice_for_the_whole_batch(ids, by_span, trusted):
    f, x, ids = bank(), noise(2, 3, 12), torch.tensor(ids, device=DEVICE)
    on = torch.tensor([True, False] if by_span == "on" else True, device=DEVICE)
    strength = noise(2) if by_span == "strength" else noise()
    mixed, shape = ids.ndim == 1, (2, ids.numel())
    given = [t.unsqueeze(-1) if mixed else t for t in (on, strength)]
    every = torch.where(on.view(-1, 1), ids, -1).expand(shape)
    expected = formula(x, f, every, strength.view(-1, 1).expand(shape))
    got = product(x, f, Choice(ids, *given, mixed))
    assert_each_near(with_gradients(got, f.a, strength), with_gradients(expected, f.a, strength))
    assert trusted


@pytest.mark.parametrize("axis", range(3))
def test_offsets_beyond_2_to_the_31(axis, trusted):
    """Each stride fits 32 bits and its double does not. On a CPU, untouched memory is not used."""
    room, taken = torch.empty(2**31 + 2**12, dtype=HALF, device=DEVICE), iter(range(0, 2**12, 64))

    def far_apart():
        strides = [2**30 if each == axis else 3**each for each in range(3)]
        view = room.as_strided((3, 3, 3), strides, next(taken))
        return view.data.copy_(torch.randn(3, 3, 3)).detach()

    x, a, b, y, probe = [far_apart() for _ in range(5)]
    inputs, ids = [t.requires_grad_() for t in (x, a, b)], [2, 0, 2]
    f = lx.Factors(a, b, torch.ones(3, device=DEVICE))
    got, expected = product(x, f, choice_of(ids), y), y + formula(x, f, ids)
    got, expected = [[t, *torch.autograd.grad(t, inputs, probe)] for t in (got, expected)]
    assert_each_near(got, expected, 2e-3)
    assert trusted


@pytest.mark.parametrize("bad", ["a", "b", "scale", "x", "gradient"])
def test_a_nan_stays_with_its_tenant_and_is_not_lost(bad, trusted):
    """Slot 0 also stands in for the members that are off."""
    ids = torch.tensor([[0, 3], [1, 2], [-1, -1], [-1, 2]], device=DEVICE)
    f, x, grad = bank(4), noise(4, 2, 12), noise(4, 2, 20).detach()

    def run():
        y = product(x, f, choice_of(ids))
        return y, *torch.autograd.grad(y, (x, f.a, f.b), grad)

    clean = run()
    if bad in f._fields:
        getattr(f, bad).data[0] = torch.nan
    else:
        (x.data if bad == "x" else grad)[[0, 2], :, 0] = torch.inf
    y, dx, da, db = got = run()
    for mine, theirs, others in zip(got, clean, [[1, 2, 3]] * 2 + [[1, 2]] * 2, strict=True):
        assert torch.equal(mine[others], theirs[others])  # which also shows that results repeat
    assert bad == "gradient" or not y[0].isfinite().any()
    assert bad == "x" or not dx[0].isfinite().any()
    assert bad == "a" or not da[0].isfinite().all()
    assert bad == "b" or not db[0].isfinite().all()


@torch.no_grad()
def test_a_token_that_is_off_reads_neither_its_input_nor_the_bank(trusted, monkeypatch):
    f, x, y = bank(), noise(3, 2, 12), noise(3, 2, 20)
    if not ON_GPU:
        monkeypatch.delattr("triton.runtime.interpreter.InterpreterBuilder.create_dot")
    assert torch.equal(product(x, f, choice_of([-1] * 3), y), y)
    assert trusted == ["shrink", "expand"]


def test_autocast_and_a_compute_dtype(trusted):
    f, x, y, ids = bank(), noise(3, 12), noise(3, 20, dtype=BRAIN), [0, 2, 0]
    expected = with_gradients(formula(x, f, ids), x, f.a, f.b)
    with torch.autocast(DEVICE, BRAIN):
        exact = product(x, f._replace(compute_dtype=FULL), choice_of(ids))
        assert_each_near(with_gradients(exact, x, f.a, f.b), expected)
        rough = product(x, f, choice_of(ids), y * 0)
    assert rough.dtype is BRAIN
    assert_each_near(with_gradients(rough, x, f.a, f.b), expected, 1e-2)


def test_second_derivatives_and_batched_gradients(trusted):
    f, x, ids, weights = bank(), noise(3, 12), [0, -1, 2], noise(3)
    inputs, probes = (x, f.a, f.b, weights), noise(2, 3, 20).detach()

    def results(y):
        many = torch.autograd.grad(y, f.a, probes.to(y), retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        return *many, *torch.autograd.grad(sum(t.square().sum() for t in first), inputs)

    got = results(product(x, f, choice_of(ids, weights)))
    assert_each_near(got, results(formula(x, f, ids, weights)))
    assert "outer" in trusted


@pytest.mark.parametrize(("rows", "width", "out"), [(3, 12, 20), (2, 16, 20), (2, 12, 24)])
def test_shapes_that_disagree_start_no_kernel(rows, width, out, trusted):
    with pytest.raises((RuntimeError, ValueError, IndexError)):
        product(noise(rows, 1, width), bank(), choice_of([0, 1]), noise(rows, 1, out))
    assert not trusted


def test_no_tokens(trusted):
    assert product(noise(2, 0, 12), bank(), choice_of([0, 1])).shape == (2, 0, 20)


def test_transforms_forward_mode_and_fp64_take_the_plain_form(trusted):
    f, x, ids = bank(), noise(3, 12), [0, -1, 2]

    def results(run):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.flip(0)))).tangent
        mapped = torch.vmap(run)(torch.stack([x, -x]))
        return tangent, mapped, torch.func.grad(lambda x: run(x).sum())(x), run(x.double())

    got = results(lambda x: product(x, f, choice_of(ids)))
    assert_each_near(got, results(lambda x: formula(x, f, ids)))
    assert not trusted


def test_the_operators_keep_torchs_rules(trusted):
    f, x, h, choice = bank(), noise(2, 1, 12), noise(2, 1, 1, 1, 4), choice_of([[1], [-1]])
    given, tests = (choice.ids, choice.on, f.scale, FULL), ("test_schema", "test_faketensor")
    onto = noise(12, 1, 2).permute(2, 1, 0)
    for operator, args in [
        (operators.shrink, (x, f.a, *given, 1)),
        (operators.expand, (h, f.a, *given, onto, FULL)),
        (operators.outer, (h, x, *given, 3, FULL)),
    ]:
        assert set(torch.library.opcheck(operator, args, test_utils=tests).values()) == {"SUCCESS"}


# Through a model.


def layers(count=1):
    linears = [nn.Linear(12, 12) for _ in range(count)]
    model = nn.Sequential(*linears).to(DEVICE).requires_grad_(False)
    return model, [randomized(lx.init(model, rank=4), seed) for seed in range(2)]


def compiled(forward, **options):
    return torch.compile(forward, backend=BACKEND, fullgraph=True, **options)


def by_token(model, adapters, ids, x):
    outputs = [lx.testing.dense_model(model, adapter)(x) for adapter in adapters] + [model(x)]
    return sum((ids % 3 == slot).unsqueeze(-1) * y for slot, y in enumerate(outputs))


def test_one_full_graph_trains_on_every_choice_and_length(kernels):
    """The first use is in the trace, where the check must run on real tensors."""
    model, adapters = layers()
    trained = [t for adapter in adapters for t in adapter.parameters()]
    forward = compiled(lx.functional(model, row_axis=0), dynamic=True)
    with max_graphs(1):
        for count in (5, 3):
            x, ids = noise(2, count, 12), torch.randint(-1, 2, (2, count), device=DEVICE)
            selection = lx.stack(adapters).select(ids)
            got = with_gradients(forward(selection, x), x, *trained)
            assert_each_near(got, with_gradients(by_token(model, adapters, ids, x), x, *trained))
    assert len(dispatch._passed) == 1
    assert len(kernels) == 6 * (2 + 2)  # two cases in the check, and two steps


def test_experts_with_one_adapter_and_with_a_bank(trusted):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "moe_intermediate_size": 16}
    model = build("qwen3_moe", **sizes, initializer_range=0.1).to(DEVICE)
    adapter = randomized(lx.init(model, None, experts=True), size=0.1)
    inputs = {"input_ids": batch("llama", rows=2, tokens=3)["input_ids"].to(DEVICE)}
    for check in (check_dense, check_rows):
        trusted.clear()
        check(Case(model, adapter, (), inputs | {"use_cache": False}))
        assert trusted


@pytest.mark.parametrize(("wrap", "dtype"), [(lambda f: f, BRAIN), (compiled, FULL)])
@torch.no_grad()
def test_a_whole_head_is_one_shrink_of_the_rows_that_chose_it(wrap, dtype, trusted):
    model = nn.Sequential(nn.Linear(12, 71)).to(DEVICE, dtype).requires_grad_(False)
    bank, x = lx.Bank.empty(model, None, slots=3, rank=1, full="0"), noise(4, 2, 12, dtype=dtype)
    for slot in (0, 2):
        bank.set_(slot, randomized(lx.init(model, None, full="0"), slot))
    got = wrap(lx.functional(model, row_axis=0))(bank.select([2, None, 1, 0]), x)
    assert trusted == ["shrink"]
    assert torch.equal(got[1:3], model(x)[1:3])
    for row, slot in [(0, 2), (3, 0)]:
        weight, bias = [bank[slot][f"0.{name}"].value.double() for name in ("weight", "bias")]
        assert_each_near(
            [got[row]], [x[row].double() @ weight.T + bias], 4 * torch.finfo(dtype).eps
        )


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_training_by_token_sorts_nothing(wrap, trusted, monkeypatch):
    monkeypatch.setattr(Choice, "sort", None)
    (model, adapters), x = layers(), noise(1, 3, 12)
    ids = torch.tensor([[0, 1, -1]], device=DEVICE)
    got = wrap(lx.functional(model, row_axis=0))(lx.stack(adapters).select(ids), x)
    assert_near(got, by_token(model, adapters, ids, x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_none_of_our_operators(strict, trusted):
    (model, adapters), x = layers(), noise(2, 3, 12).detach()
    ids = torch.tensor([[0, 1, -1]] * 2, device=DEVICE)
    selection = lx.stack(adapters).select(ids)
    module = lx.exportable(model, selection, row_axis=0)
    program = torch.export.export(module, (module.tensors(selection), x), strict=strict)
    assert not [node for node in program.graph.nodes if "lora_fx" in str(node.target)]
    assert_near(program.module()(module.tensors(selection), x), by_token(model, adapters, ids, x))


# The check on first use, and the switch.


@pytest.fixture
def step(kernels):
    """Runs two adapted layers without gradients, checks the result, and counts the launches."""
    (model, adapters), x = layers(2), noise(1, 3, 12)
    ids = torch.tensor([[0, 1, -1]], device=DEVICE)
    selection, expected = lx.stack(adapters).select(ids), by_token(model, adapters, ids, x)

    @torch.no_grad()
    def run(wrap=lambda forward: forward):
        kernels.clear()
        assert_near(wrap(lx.functional(model, row_axis=0))(selection, x), expected)
        return len(kernels)

    return run


def test_the_check_runs_once_and_draws_no_random_numbers(step):
    state = torch.get_rng_state()
    assert [step(), step()] == [4 + 4, 4]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("fault", ["differs", "is NaN", "does not build"])
def test_the_plain_form_takes_over_with_one_warning(fault, step, monkeypatch):
    wrap = compiled if fault == "differs" else lambda forward: forward

    def broken(y, *_):
        if fault == "does not build":
            raise RuntimeError("no ptxas")
        y.fill_(0.0 if fault == "differs" else torch.nan)

    monkeypatch.setattr("lora_fx._routing.kernels.launch.expand", broken)
    with warnings.catch_warnings(record=True, action="always", category=lx.LoraWarning) as caught:
        step(wrap)
        assert step() == step(wrap) == 0
    (message,) = [str(each.message) for each in caught if each.category is lx.LoraWarning]
    assert ("no ptxas" if fault == "does not build" else "off by") in message


def test_a_wrong_gradient_is_caught(kernels, monkeypatch):
    monkeypatch.setattr("lora_fx._routing.kernels.launch.outer", lambda w, *_: w.zero_())
    f, x, ids = bank(), noise(3, 12), [0, -1, 2]
    with pytest.warns(lx.LoraWarning, match="off by"):
        y = product(x, f, choice_of(ids))
    assert_each_near(with_gradients(y, f.a), with_gradients(formula(x, f, ids), f.a))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_use_inside_a_checkpoint_under_autocast(reentrant, kernels):
    f, x, ids = bank(), noise(3, 12), [0, -1, 2]
    with torch.autocast(DEVICE, BRAIN):
        y = checkpoint(lambda x: product(x, f, choice_of(ids)), x, use_reentrant=reentrant)
    y.sum().backward()
    assert_each_near([f.a.grad], torch.autograd.grad(formula(x, f, ids).sum(), f.a))
    assert len(dispatch._passed) == 1 + reentrant


@torch.no_grad()
def test_a_capture_takes_the_plain_form_until_the_kernels_have_been_checked(kernels, monkeypatch):
    f, x, ids = bank(), noise(3, 12), torch.tensor([0, -1, 2], device=DEVICE)

    def call():
        return product(x, f, choice_of(ids))

    def launches_in_a_capture():
        kernels.clear()
        if ON_GPU:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = call()
            ids.copy_(ids.roll(1))
            graph.replay()
        else:
            with monkeypatch.context() as patch:
                patch.setattr(dispatch, "_is_capturing", lambda _: True)
                y = call()
        assert_each_near([y], [formula(x, f, ids)])
        return kernels

    with monkeypatch.context() as patch:  # cuBLAS cannot start inside a capture
        patch.setenv(dispatch.SWITCH, "0")
        call()
    assert launches_in_a_capture() == []
    call()
    assert launches_in_a_capture() == ["shrink", "expand"]


def test_the_switch(step, monkeypatch):
    monkeypatch.setenv("LORA_FX_KERNELS", "0")
    assert step() == step(compiled) == 0
    monkeypatch.setenv("LORA_FX_KERNELS", "off")
    with pytest.raises(lx.OptionError, match="LORA_FX_KERNELS must be 0 .* got 'off'"):
        step()


def test_without_triton_the_plain_form_runs_and_nothing_warns(step, monkeypatch):
    monkeypatch.setattr(dispatch, "_has_triton", lambda: False)
    assert step() == 0
