"""The low-rank product in each of its forms, against the formula written out for each span."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from lora_fx import Factors, LoraWarning
from lora_fx._many.refill import arranged
from lora_fx._routing.choice import Choice
from lora_fx._routing.products import one_matrix, product
from lora_fx._value.entries import map_tensors
from lora_fx.testing import assert_near, max_graphs
from tests.helpers.forms import FORMS, force
from tests.helpers.memory import Largest


@pytest.fixture(params=FORMS)
def form(request, monkeypatch):
    force(monkeypatch, request.param)
    return request.param


def bank(slots, rank=4, width=12, out=20, **options):
    a, b = torch.randn(slots, rank, width, **options), torch.randn(slots, out, rank, **options)
    return Factors(a.requires_grad_(), b.requires_grad_(), torch.rand(slots, **options) + 0.5)


def choice_of(ids, weights=None):
    return Choice(ids.clamp(min=0), ids >= 0, weights, ids.ndim == 2)


def formula(x, f, ids, weights):
    return torch.stack(
        [
            sum(
                (
                    w * f.scale[i] * span @ f.a[i].T @ f.b[i].T
                    for i, w in zip(*c, strict=True)
                    if i >= 0
                ),
                span.new_zeros(*span.shape[:-1], f.b.shape[1]),
            )
            for span, *c in zip(x, ids.view(len(x), -1), weights.view(len(x), -1), strict=True)
        ]
    )


def with_gradients(y, *inputs):
    probe = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return [y, *torch.autograd.grad((y * probe).sum(), inputs)]


@pytest.mark.parametrize("members", [(), (3,)])
@pytest.mark.parametrize(("slots", "tokens"), [(5, ()), (5, (2, 3)), (300, (1,))])
def test_each_form_is_the_formula(form, slots, tokens, members):
    f, x = bank(slots), torch.randn(37, *tokens, 12, requires_grad=True)
    ids = torch.randint(-1, slots - 1, (37, *members))  # the last slot is idle
    ids[3] = -1
    weights, y = torch.randn(ids.shape, requires_grad=True), torch.randn(37, *tokens, 20)
    got = product(x, f, choice_of(ids, weights), y)
    assert torch.equal(got[3], y[3])
    inputs = x, f.a, f.b, weights
    expected = with_gradients(y + formula(x, f, ids, weights), *inputs)
    for mine, theirs in zip(with_gradients(got, *inputs), expected, strict=True):
        assert_near(mine, theirs)


@pytest.mark.parametrize("tokens", [(), (1,), (2, 3)])
def test_a_dense_mixture_is_two_products_in_any_order_of_its_slots(tokens, monkeypatch):
    monkeypatch.setattr("lora_fx._routing.forms.choose_form", None)
    f, x, y = bank(5), torch.randn(7, *tokens, 12, requires_grad=True), torch.randn(7, *tokens, 20)
    f.a.data[2] = torch.nan  # no span chose it
    ids = torch.tensor([4, 0, 3, 0])[torch.rand(7, 4).argsort()]
    weights = torch.randn(7, 4, requires_grad=True)
    got, expected = product(x, f, choice_of(ids, weights), y), y + formula(x, f, ids, weights)
    assert_near(*[with_gradients(each, x, f.a, f.b, weights) for each in (got, expected)])


@pytest.mark.parametrize("name", ["_SUMS", "_DOTS"])
def test_a_torch_that_lacks_a_kernel_of_bags_gets_another_form(name, monkeypatch):
    monkeypatch.setattr(f"lora_fx._torch.bags.{name}", None)
    f, x, ids = bank(3), torch.randn(24, 12), torch.arange(24) % 4 - 1
    with pytest.warns(LoraWarning, match=r"no _embedding_bag.*tested with torch 2\.11 to"):
        got = product(x, f, choice_of(ids))
    assert_near(got, formula(x, f, ids, torch.ones(24)))


def test_each_form_applies_one_whole_matrix(form):
    stack, x = torch.randn(3, 20, 12, requires_grad=True), torch.randn(9, 2, 12, requires_grad=True)
    ids = torch.tensor([0, 2, -1, 2, 2, 0, -1, 0, 2])
    expected = (x @ stack[ids].mT) * (ids >= 0).view(-1, 1, 1)
    got = one_matrix(x, stack, choice_of(ids), False, True)
    assert_near(with_gradients(got, x, stack), with_gradients(expected, x, stack))


@pytest.mark.parametrize("bad", ["a", "b", "x", "gradient"])
def test_a_nan_stays_with_its_slot_and_is_not_lost(form, bad):
    f, x, ids = bank(3), torch.randn(24, 12), torch.arange(24) % 4 - 1
    grad, own = torch.randn(24, 20), ids == 0

    def run():
        leaf = x.clone().requires_grad_()
        y = product(leaf, f, choice_of(ids))
        return y, *torch.autograd.grad(y, (leaf, f.a, f.b), grad)

    clean = run()
    if bad in "ab":
        getattr(f, bad).data[0, 0, 0] = torch.nan
    else:
        (x if bad == "x" else grad)[ids <= 0, 0] = torch.inf
    got = run()
    assert_near([got[0][~own], got[1][~own]], [clean[0][~own], clean[1][~own]])
    assert_near([got[2][1:], got[3][1:]], [clean[2][1:], clean[3][1:]])
    assert bad == "gradient" or not got[0][own].isfinite().all(-1).any()
    assert bad == "a" or not got[2][0].isfinite().all()
    assert bad == "b" or not got[3][0].isfinite().all()


@pytest.mark.parametrize("forced", ["copies", "copies in blocks", None])
def test_one_graph_serves_every_choice_and_length(forced, monkeypatch):
    if forced:
        force(monkeypatch, forced)
    f = bank(5)
    run = torch.compile(
        lambda x, ids: product(x, f, choice_of(ids)), backend="aot_eager", fullgraph=True
    )
    with max_graphs(1):
        for count in (37, 3, 130):
            x, ids = torch.randn(count, 12), torch.randint(-1, 5, (count,))
            for tensor in (x, ids):
                torch._dynamo.mark_dynamic(tensor, 0)
            expected = formula(x, f, ids, torch.ones(count))
            assert_near(with_gradients(run(x, ids), f.a, f.b), with_gradients(expected, f.a, f.b))


def test_a_compute_dtype_holds_in_each_form_under_autocast(form):
    f = bank(3)._replace(compute_dtype=torch.float32)
    x, ids = torch.randn(24, 12), torch.arange(24) % 3
    expected = with_gradients(formula(x, f, ids, torch.ones(24)), f.a, f.b)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(with_gradients(product(x, f, Choice(ids)), f.a, f.b), expected, 1e-6)


def test_function_transforms_and_second_derivatives():
    f, x, ids = bank(3), torch.randn(24, 12), torch.arange(24) % 3

    def ours(b):
        return product(x, f._replace(b=b), Choice(ids))

    def theirs(b):
        return formula(x, f._replace(b=b), ids, torch.ones(24))

    def results(run):
        (first,) = torch.autograd.grad(run(f.b).square().sum(), f.b, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), (f.a, f.b))
        mapped = torch.vmap(run)(torch.stack([f.b, -f.b]))
        return second, mapped, torch.func.jvp(run, (f.b,), (f.b.flip(0),))

    for got, expected in zip(results(ours), results(theirs), strict=True):
        assert_near(got, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("slots", [2, 64])
def test_memory_follows_the_tokens_and_the_slots(slots, dtype):
    f, x = bank(slots, 32, 64, 96, dtype=dtype), torch.randn(4096, 64, dtype=dtype)
    with Largest() as largest:
        product(x, f, choice_of(torch.randint(-1, slots, (4096,)))).sum().backward()
    assert largest.size <= 3 * 4096 * 96  # a copy for each token would be 32 * 4096 * 96


@pytest.mark.parametrize("shape", [(32, 1), (32, 100), (3000, 1)])
def test_a_whole_weight_takes_no_more_room_than_the_output_and_the_bank(shape):
    stack = torch.randn(8, 301, 64, dtype=torch.float64, requires_grad=True)
    x, ids = torch.randn(*shape, 64, dtype=torch.float64), torch.randint(-1, 8, shape[:1])
    with Largest() as largest:
        y = one_matrix(x, stack, choice_of(ids), False, True)
        y.sum().backward()
    assert largest.size <= 4 * max(y.numel(), stack.numel())
    assert_near(y[ids == 3], x[ids == 3] @ stack[3].T)


@pytest.mark.parametrize(("spans", "slots"), [(4, 64), (512, 8), (512, 64)])
def test_no_form_reads_ids_on_an_accelerator(spans, slots):
    with FakeTensorMode(), torch.no_grad():  # a fake tensor has no values, so reading one raises
        f, x = bank(slots, device="cuda"), torch.randn(spans, 12, device="cuda")
        ids = torch.randint(slots, (spans,), device="cuda")
        assert product(x, f, choice_of(ids)).shape == (spans, 20)


@pytest.mark.parametrize("members", [(), (2,)])
@pytest.mark.parametrize(("slots", "crowd"), [(4, 0), (9, 0), (4, 27), (6, 27)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bank_of_any_dtype_keeps_a_nan_to_its_slot(slots, crowd, members, dtype, form):
    f, x = bank(slots, rank=8, width=16, out=24, dtype=dtype), torch.randn(45, 16)
    ids = torch.randint(-1, 4, (45, *members), generator=torch.Generator().manual_seed(0))
    ids[9 : 9 + crowd] = 2  # too many for one block
    weights, own = torch.randn(ids.shape), (ids == 0).view(45, -1).any(1)
    wide = Factors(f.a.float(), f.b.float(), f.scale.float())
    with torch.no_grad():
        expected = formula(x, wide, ids, weights)
        f = f._replace(scale=wide.scale)
        assert_near(product(x, f, choice_of(ids, weights)), expected)
        f.a[0, 0, 0] = torch.nan
        got = product(x, f, choice_of(ids, weights))
    assert_near(got[~own], expected[~own])
    assert own.any()
    assert got[own].isnan().all()


def test_bags_have_derivatives_in_both_modes_and_of_second_order(monkeypatch):
    force(monkeypatch, "bags")
    f, x = bank(3, 2, 3, 4, dtype=torch.float64), torch.randn(5, 3, dtype=torch.float64)
    ids = torch.tensor([[0, 2], [-1, -1], [2, 2], [-1, 0], [2, 0]])
    weights = torch.randn(5, 2, dtype=torch.float64)

    def run(x, a, b, weights):
        return product(x, f._replace(a=a, b=b), choice_of(ids, weights))

    inputs = x.requires_grad_(), f.a, f.b, weights.requires_grad_()
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("tokens", [(), (2,)])
@pytest.mark.parametrize("runs", [[2, -1, 0, 3], [2, 0, -1, 2]])
@torch.no_grad()
def test_a_spare_output_is_added_to_in_place_and_any_other_is_kept(form, runs, tokens):
    ids = torch.tensor(runs).repeat_interleave(torch.tensor([5, 1, 9, 3]))
    f, x, y = bank(5), torch.randn(18, *tokens, 12), torch.randn(18, *tokens, 20)
    weights, before = torch.randn(18), y.clone()
    expected = y + formula(x, f, ids, weights)
    assert_near(product(x, f, choice_of(ids, weights), y), expected)
    assert torch.equal(y, before)
    got = product(x, f, choice_of(ids, weights), y, spare=True)
    assert_near(got, expected)
    assert torch.equal(got[ids < 0], before[ids < 0])
    assert (got is y) == (form in ("bags", "groups"))


@pytest.mark.parametrize("ids", [torch.arange(32), torch.arange(512) // 128])
@torch.no_grad()
def test_decode_and_packed_prefill_copy_no_factors_of_a_serving_bank(ids):
    f, x = arranged(map_tensors(torch.detach, bank(32, 16, 256, 192))), torch.randn(len(ids), 256)
    y, choice = torch.zeros(len(ids), 192), choice_of(ids)
    with Largest() as largest:
        product(x, f, choice, y, spare=True)
    assert largest.size <= y.numel()
    assert_near(y, formula(x, f, ids, torch.ones(len(ids))))


def test_a_batch_with_nothing_on_still_gives_the_factors_zero_gradients(form):
    f, x, y = bank(3), torch.randn(24, 12), torch.randn(24, 20)
    got = product(x, f, choice_of(torch.full((24,), -1)), y)
    assert torch.equal(got, y)
    assert not any(grad.any() for grad in torch.autograd.grad(got.sum(), (f.a, f.b)))
