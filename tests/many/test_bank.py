"""An adapter per row."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lora_fx as lx
from lora_fx.testing import Case, assert_near, check_rows, dense_model, max_graphs, randomized
from tests.helpers.adapters import mixed
from tests.helpers.paths import PROGRAMS
from tests.helpers.scalars import P, Q, Wrapper, chain, compiled, grads, one, scalar, unit, values
from tests.helpers.zoo import batch, build, static_cache

BACKENDS = [None, "aot_eager"]


@pytest.mark.parametrize("backend", [*BACKENDS, "inductor"])
def test_every_choice_of_rows_is_one_graph(backend):
    forward, bank = compiled(lx.functional(chain()), backend), lx.stack({"p": P(), "q": Q()})
    choices = [
        ["p", "q", None],
        torch.tensor([1, 1, 0], dtype=torch.int32),
        [-1, 0, "q"],
        ["q"] * 3,
    ]
    with max_graphs(1):
        got = [values(forward(bank.select(ids), one(3))) for ids in choices]
    assert got == [[3, 7, 1], [7, 7, 3], [1, 3, 7], [7, 7, 7]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_id_strengths_and_switches(backend):
    forward, bank = compiled(lx.functional(chain()), backend), lx.stack([P(), Q()])
    assert values(forward(bank.select(torch.tensor(1)), one(2))) == [7, 7]
    strengths, on = (
        torch.tensor([0.5, 2.0, 1.0], requires_grad=True),
        torch.tensor([True, True, False]),
    )
    y = forward(lx.scale(bank.select([0, 1, 1]), strengths), one(3), enabled=on)
    assert (values(y), values(*torch.autograd.grad(y.sum(), strengths))) == ([2, 13, 1], [2, 6, 0])
    assert values(forward(lx.scale(P(), strengths), one(3))) == [2, 5, 3]


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_row_has_its_own_head(backend):
    def with_head(adapter, weight):
        return lx.Adapter({**adapter, "1.weight": lx.Replacement(torch.full((1, 1), weight))})

    bank = lx.stack([with_head(P(), 10.0), with_head(Q(), 100.0), P()])
    forward = compiled(lx.functional(chain(2)), backend)
    assert values(forward(bank.select([0, 1, None, 2]), one(4))) == [30, 700, 1, 3]
    with pytest.raises(lx.MismatchError, match="one shape"):
        lx.stack([bank[0], lx.Adapter({"1.weight": lx.Replacement(torch.ones(2, 1))})])


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("llama", "norm"),
        ("gpt2", "ln_f"),
        ("opt", "final_layer_norm"),
        ("t5", None),
        ("bert", "classifier"),
        ("vit", "classifier"),
    ],
)
def test_mixed_adapters_on_real_models_with_as_many_tokens_as_rows(family, head):
    depth = {"gpt2": "n_layer", "t5": "num_layers"}.get(family, "num_hidden_layers")
    model, inputs = build(family, **{depth: 1}), batch(family, rows=6, tokens=6)
    adapters = mixed(model, head)
    ids = [i % (len(adapters) + 1) - 1 for i in range(6)]
    undeclared = Case(model, adapters[0], (), inputs, lambda model, row_axis: lx.functional(model))
    if family == "t5":
        inputs["encoder_outputs"] = None
    check_rows(undeclared, adapters[1:], ids)
    selection = lx.stack(adapters).select(ids)
    expected = lx.functional(model)(selection, **inputs).logits
    assert_near(lx.bind(model, selection)(**inputs).logits, expected)
    with torch.no_grad():
        assert_near(compiled(lx.functional(model), "eager")(selection, **inputs).logits, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_stays_in_its_rows(backend):
    model, x = chain(2), one(3).requires_grad_()
    adapters = [scalar(torch.nan, torch.nan, ("0", "1")), Q("0", "1")]
    y = compiled(lx.functional(model), backend)(lx.stack(adapters).select([0, 1, None]), x)
    y.sum().backward()
    assert y[0].isnan()
    assert (values(y[1:]), values(x.grad[1:]), grads(adapters[1])) == (
        [49, 1],
        [49, 1],
        [21, 14] * 2,
    )


@pytest.mark.parametrize(
    "ids", [[2], [-2], ["r"], torch.tensor([0, 2]), torch.tensor([0.0]), [], [True]]
)
def test_bad_ids_are_refused(ids):
    with pytest.raises(lx.RowError):
        lx.stack({"p": P(), "q": Q()}).select(ids)


def test_a_bad_id_inside_an_inductor_graph_raises_and_the_process_lives():
    script = PROGRAMS / "bad_ids.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=400)
    assert (result.returncode, result.stdout.split()) == (0, ["raised"] * 12 + ["right"]), (
        result.stderr
    )


def test_rows_are_never_guessed():
    selection, x = lx.stack([P("fc"), Q("fc")]).select([0, 1]), torch.ones(2, 2, 1)
    folded = Wrapper(lambda m, x: m.fc(x.reshape(-1, 1)).reshape(x.shape), fc=unit())
    time_first = Wrapper(lambda m, x: m.fc(x.transpose(0, 1)).transpose(0, 1), fc=unit())
    for model, axis in ((folded, 0), (time_first, {"fc": 1})):
        with pytest.raises(lx.RowError, match="row_axis"):
            lx.functional(model)(selection, x)
        assert values(lx.functional(model, row_axis=axis)(selection, x)) == [3, 3, 7, 7]
    with pytest.raises(lx.RowError, match="2 rows"):
        lx.functional(folded, row_axis=0)(selection, torch.ones(4, 3, 1))


def test_positions_are_not_taken_for_rows():
    model = Wrapper(lambda m, x: x + m.place(torch.arange(x.shape[1])), place=nn.Embedding(2, 1))
    bank = lx.stack([lx.init(model.requires_grad_(False), "place")] * 2)
    with pytest.raises(lx.RowError):
        lx.functional(model)(bank.select([0, 1]), torch.ones(2, 2, 1))
    model.place = nn.Embedding(6, 1)
    bank = lx.stack([lx.init(model.requires_grad_(False), "place")] * 2)
    with pytest.warns(lx.LoraWarning, match="once for each adapter"):
        lx.functional(model, row_axis=0)(bank.select([0, 1]), torch.ones(2, 6, 1))


def test_learned_queries_are_not_taken_for_rows():
    model = Wrapper(lambda m, x: x @ m.fc(2 * m.queries).T, fc=unit())
    model.queries = nn.Parameter(one(2), requires_grad=False)
    with pytest.raises(lx.RowError):
        lx.functional(model)(lx.stack([P("fc"), Q("fc")]).select([0, 1]), one(2))
    x = torch.tensor([[1.0], [3.0]])
    each = lx.per_example_grads(lambda a, x: lx.functional(model)(a, x).sum(1), P("fc"), x)
    assert values(each["fc"].b) == [4, 12]


def test_torchs_time_first_transformer_needs_no_declaration():
    model = nn.TransformerEncoderLayer(8, 2, 12).eval().requires_grad_(False)
    adapters, x = [randomized(lx.init(model), seed) for seed in range(3)], torch.randn(3, 3, 8)
    got = lx.functional(model)(lx.stack(adapters).select([0, 1, 2]), x)
    assert_near(
        list(got.unbind(1)), [dense_model(model, a)(x)[:, i] for i, a in enumerate(adapters)]
    )


def test_experts_take_one_adapter_for_the_batch():
    model, inputs = build("mixtral"), batch("mixtral")
    adapters = [randomized(lx.init(model, parameters="gate_up_proj"), seed) for seed in range(2)]
    bank, forward = lx.stack(adapters), lx.functional(model)
    assert_near(forward(bank.select(1), **inputs), forward(adapters[1], **inputs))


@pytest.mark.parametrize("family", ["llama", "opt", "t5"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}, "static"])
def test_rows_keep_their_adapters_through_generate(family, options):
    model, ids = build(family), batch(family)["input_ids"]
    adapters = [randomized(lx.init(model, rank=rank), rank).detach() for rank in (2, 3)]
    plain = {"max_new_tokens": 5, "min_new_tokens": 5} | ({} if options == "static" else options)
    bound = lx.bind(model, lx.stack(adapters).select([1, None, 0]))
    got = bound.generate(ids, **plain | (static_cache() if options == "static" else {}))
    alone = [dense_model(model, adapters[1]), model, dense_model(model, adapters[0])]
    assert (
        got.tolist()
        == torch.cat(
            [m.generate(row[None], **plain) for m, row in zip(alone, ids, strict=True)]
        ).tolist()
    )


def test_two_beams_each():
    class Beams(nn.Sequential):
        def generate(self, x):
            return self(x.repeat_interleave(2, 0))

    selection = lx.stack([P(), Q()]).select([0, 1])
    assert values(lx.bind(Beams(unit()), selection, row_axis=0).generate(one(2))) == [3, 3, 7, 7]


@pytest.mark.parametrize("stack_all", [False, True])
def test_training_leaves_an_absent_adapter_alone(stack_all):
    forward, adapters = lx.functional(chain()), [P(), Q(), P()]
    optimizer = torch.optim.AdamW([t for a in adapters for t in a.parameters()], weight_decay=0.5)
    forward(
        lx.stack(adapters if stack_all else adapters[:2]).select([0, 1]), one(2)
    ).sum().backward()
    assert (grads(adapters[0]), grads(adapters[1])) == ([2, 1], [3, 2])
    optimizer.step()
    assert [t.item() for t in adapters[2].parameters()] == [1, 2]
    assert not any(t in optimizer.state for t in adapters[2].parameters())


@pytest.mark.parametrize("fused", [False, True])
def test_a_stale_bank_raises(fused):
    p = P()
    bank = lx.stack([p, Q()])
    lx.functional(chain())(bank.select([0, 1]), one(2)).sum().backward()
    torch.optim.AdamW(p.parameters(), fused=fused).step()
    with pytest.raises(lx.MismatchError, match="each step"):
        bank.select([0, 1])
    with pytest.raises(lx.UnsupportedError, match="differentiable"):
        bank.clear_(0)


def test_stacking_and_selecting_inside_a_graph():
    forward, p, q = lx.functional(chain()), P(), Q()
    step = compiled(lambda p, q, ids: forward(lx.stack([p, q]).select(ids), one(2)))
    step(p, q, torch.tensor([1, 0])).sum().backward()
    assert (grads(p), grads(q)) == ([2, 1], [3, 2])


def test_a_refill_leaves_nothing_of_the_old_adapter():
    model, inputs = build("bert"), batch("bert", rows=1)
    parts = {"dora": True, "bias": "lora_only", "full": "classifier", "tokens": [5, 6]}
    bank, forward = lx.Bank.empty(model, slots=2, rank=6, **parts), lx.functional(model)
    large = randomized(lx.init(model, rank=6, **parts))
    small = randomized(lx.init(model, "query", rank=2, alpha=7, dropout=0.1))
    assert_near(forward(bank.select([1]), **inputs), model(**inputs))
    for name, adapter in (
        ("large", large),
        ("nan", large.map(lambda t: t * torch.nan)),
        ("small", small),
    ):
        bank.set_(1, adapter, name)
        if name != "nan":
            assert_near(forward(bank.select([name]), **inputs), forward(adapter, **inputs))
            assert_near(bank[name].tensors, adapter.tensors, 0)
    with pytest.raises(lx.RowError, match="'large'"):
        bank.select(["large"])
    bank.clear_("small")
    assert_near(forward(bank.select([1]), **inputs), model(**inputs))
    assert bank.names == [None, None]


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (lx.combine([P(), Q()]), "rank is 2"),
        (P("0", "1"), "'1' is not in the bank"),
        (scalar(1, 1e6), "too large for torch.float16"),
        (P(magnitude=torch.ones(1)), "dora=True"),
        (P(compute_dtype=torch.float32), "compute_dtype"),
    ],
)
def test_an_adapter_that_does_not_fit_leaves_the_slot_unchanged(adapter, message):
    model = chain(2)
    bank = lx.Bank.empty(model, "0", slots=1, rank=1, dtype=torch.float16)
    bank.set_(0, Q(), "q")
    with pytest.raises(lx.MismatchError, match=message):
        bank.set_(0, adapter, "new")
    assert lx.functional(model)(bank.select("q"), one()).item() == 7


def test_a_bank_is_stored_in_the_bases_precision():
    bank = lx.Bank.empty(chain().bfloat16(), slots=2, rank=1)
    bank.set_(0, P())
    assert (bank[0]["0"].a.dtype, bank[0]["0"].scale.dtype) == (torch.bfloat16, torch.float32)


def test_what_a_call_in_flight_sees_of_a_refill():
    paused, resume = threading.Event(), threading.Event()

    def run(m, x):
        x = m.first(x)
        paused.set()
        assert resume.wait(30)
        return m.second(x)

    model, paths = Wrapper(run, first=unit(), second=unit()), ("first", "second")
    bank = lx.stack([P(*paths).detach(), P(*paths).detach()])
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(lx.functional(model), bank.select([0, 1, None]), one(3))
        assert paused.wait(30)
        bank.set_(0, Q(*paths))
        resume.set()
        assert values(call.result()) == [21, 9, 1]  # only the refilled slot's row is a mixture


def live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor]
    return sum(t.numel() * t.element_size() for t in tensors)


def test_a_thousand_adapters_pass_through_one_graph_with_flat_memory():
    model, x = nn.Sequential(nn.Linear(13, 11)).requires_grad_(False), torch.randn(32, 13)
    bank, forward = (
        lx.Bank.empty(model, slots=32, rank=8),
        compiled(lx.functional(model), "inductor"),
    )
    memory = []
    with max_graphs(1):
        for i in range(1000):
            f = randomized(lx.init(model, rank=1 + i % 8, alpha=1 + i % 5), i)["0"]
            bank.set_(i % 32, lx.Adapter({"0": f}), f"adapter {i}")
            y = forward(bank.select([f"adapter {i}", *range(31)]), x)
            assert_near(y[0], model(x[0]) + f.scale * f.b @ f.a @ x[0])
            if i in (79, 999):
                memory.append(live_bytes())
    assert memory[1] <= memory[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stacked_and_refilled_banks_share_a_graph(dtype):
    model, x = nn.Linear(6, 5).requires_grad_(False), torch.randn(2, 1, 6)
    adapters = [randomized(lx.init(model, rank=3), seed).detach().to(dtype) for seed in range(2)]
    refilled = lx.Bank.empty(model, slots=2, rank=3, dtype=dtype)
    for slot, adapter in enumerate(adapters):
        refilled.set_(slot, adapter)
    forward = torch.compile(lx.functional(model, row_axis=0), backend="aot_eager", fullgraph=True)
    wide = [adapter.to(torch.float32) for adapter in adapters]
    expected = torch.stack([dense_model(model, a)(x[i]) for i, a in enumerate(wide)])
    with max_graphs(1):
        for bank in (lx.stack(adapters), refilled):
            assert_near(forward(bank.select([0, 1]), x), expected)
            assert all(t.is_contiguous() for t in bank[1].tensors)
