"""Compiling: the switch is never missed, and nothing recompiles that need not."""

import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lora_fx as lx
from lora_fx.testing import Case, assert_near, check_compiled, dense_model, max_graphs, randomized
from tests.helpers.scalars import P, Q, Wrapper, chain, compiled, grads, one, unit
from tests.helpers.zoo import batch, build


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_disabling_after_a_compiled_call_gives_the_base(backend):
    forward, p, q = compiled(lx.functional(unit()), backend), P(""), Q("")
    with max_graphs(2) as graphs:
        calls = [(p, True), (p, False), (q, True), (p, True)]
        assert [forward(a, one(), enabled=on).item() for a, on in calls] == [3, 1, 7, 3]
    assert graphs.count == 2


def test_strengths_share_a_graph():
    forward = compiled(lx.functional(chain()))
    with max_graphs(1):
        assert [forward(lx.scale(P(), s), one()).item() for s in (1, 0.5, 0)] == [3, 2, 1]


def test_a_tensor_switch_is_one_graph_and_selects():
    forward, p = compiled(lx.functional(chain())), P()
    with max_graphs(1):
        assert [forward(p, one(), enabled=torch.tensor(on)).item() for on in (True, False)] == [
            3,
            1,
        ]
    y = forward(p, torch.tensor([[1.0], [torch.inf]]), enabled=torch.tensor([True, False]))
    assert y.flatten().tolist() == [3, torch.inf]
    y.sum().backward()
    assert grads(p) == [2, 1]


@pytest.mark.parametrize("bind", [False, True])
def test_the_off_graph_is_the_bases_graph(bind):
    model, inputs, graphs = build("llama"), batch("llama"), []
    adapter = randomized(lx.init(model))

    def record(graph, _):
        graphs.append([str(n.target) for n in graph.graph.nodes if n.op.startswith("call")])
        return graph.forward

    compiled(model, record)(**inputs)
    if bind:
        compiled(lx.bind(model, adapter), record)(**inputs, enabled=False)
    else:
        compiled(lx.functional(model), record)(adapter, **inputs, enabled=False)
    assert graphs[0] == graphs[1]


def test_inductor_forward_and_backward_on_a_real_model():
    model = build("llama", num_hidden_layers=1)
    check_compiled(Case(model, randomized(lx.init(model)), (), batch("llama")), "inductor")


def test_new_sizes_recompile_no_more_than_the_base():
    model = build("llama", num_hidden_layers=1)
    adapter, sizes = (
        randomized(lx.init(model)),
        [(2, 5), (3, 5), (3, 7), (40, 90), (1, 1), (1, 6), (4, 1)],
    )
    base, forward = compiled(model, "eager"), compiled(lx.functional(model), "eager")
    with max_graphs(8) as floor:
        for size in sizes:
            base(**batch("llama", *size))
    with max_graphs(floor.count):
        for size in sizes:
            inputs = batch("llama", *size)
            assert_near(forward(adapter, **inputs), dense_model(model, adapter)(**inputs))


@pytest.mark.parametrize("bind", [False, True])
def test_twelve_models_compile_in_one_process(bind):
    for depth in range(1, 13):
        model = chain(depth)
        if bind:
            assert compiled(lx.bind(model, P()), "eager")(one()).item() == 3
        else:
            assert compiled(lx.functional(model), "eager")(P(), one()).item() == 3


def compile_in_place(module):
    module.compile(backend="aot_eager")
    return module


def compile_forward(module):
    module.forward = torch.compile(module.forward, backend="aot_eager")
    return module


@pytest.mark.parametrize("outer", [None, "aot_eager"])
@pytest.mark.parametrize("where", ["model", "block", "layer"])
@pytest.mark.parametrize("how", [compiled, compile_in_place, compile_forward])
def test_a_model_that_was_compiled_first(how, where, outer):
    def maybe(level, module):
        return how(module) if level == where else module

    block = maybe("block", Wrapper(lambda m, x: m.fc(x), fc=maybe("layer", unit())))
    model = maybe("model", Wrapper(lambda m, x: m.block(x), block=block))
    assert model(one()).item() == 1
    assert list(lx.init(model, "block.fc")) == ["block.fc"]
    forward, p = compiled(lx.functional(model), outer), P("block.fc")
    assert [forward(a, one()).item() for a in (p, None, Q("block.fc"))] == [3, 1, 7]
    bound = lx.bind(model, p)
    assert [bound(one(), enabled=on).item() for on in (True, False)] == [3, 1]
    assert model(one()).item() == 1


@pytest.mark.parametrize("bind", [False, True])
def test_blocks_share_their_graphs(bind):
    model, inputs = build("llama", num_hidden_layers=4), batch("llama")
    adapters = [randomized(lx.init(model), seed) for seed in range(3)]
    expected, base = [dense_model(model, a)(**inputs) for a in adapters], model(**inputs)
    assert len(lx.compile_blocks(model, backend="aot_eager", fullgraph=True)) == 4
    with max_graphs(2) as graphs, torch.no_grad():
        for adapter, dense in zip(adapters, expected, strict=True):
            call, lead = (
                (lx.bind(model, adapter), ()) if bind else (lx.functional(model), (adapter,))
            )
            assert_near(call(*lead, **inputs), dense)
            assert_near(call(*lead, **inputs, enabled=False), base)
    assert graphs.count == 2


@pytest.mark.parametrize("bind", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_after_a_graph_break(reentrant, bind):
    seen = []

    @torch.compiler.disable
    def look():
        seen.append("forward" in original)

    def run(m, x):
        for layer in (m.first, m.second):
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
            look()
        return x

    model, x = Wrapper(run, first=unit(), second=unit()), one().requires_grad_()
    original, p, q = vars(model.first), P("first", "second"), Q("first", "second")
    if bind:
        p, q = lx.bind(model, p), lx.bind(model, q)
        outputs = [torch.compile(bound, backend="aot_eager")(x) for bound in (p, q)]
        p, q = [[t for t in bound.parameters() if t.requires_grad] for bound in (p, q)]
    else:
        forward = torch.compile(lx.functional(model), backend="aot_eager")
        outputs = [forward(p, x), forward(q, x)]
        p, q = list(p.parameters()), list(q.parameters())
    assert [y.item() for y in outputs] == [9, 49]
    sum(outputs).backward()
    assert [t.grad.item() for t in p + q] == [6, 3, 6, 3, 21, 14, 21, 14]
    assert set(seen) == {False}


def test_changes_to_the_model_after_compiling_are_seen():
    model = nn.Sequential(unit(), nn.Dropout(1.0)).eval()
    forward = compiled(lx.functional(model))
    assert forward(P(), one()).item() == 3
    model.train()
    assert forward(P(), one()).item() == 0
    model.eval().double()
    assert forward(P(), one().double()).dtype == torch.float64
    model[0] = unit(5)
    assert forward(P(), one()).item() == 7


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_function_transforms_over_adapters(backend):
    forward, x = lx.functional(chain(2)), one()
    p, q = P("0", "1").detach(), Q("0", "1").detach()

    def loss(adapter):
        return forward(adapter, x).sum()

    grad = compiled(lambda a: torch.func.grad(loss)(a), backend)(p)
    assert [t.item() for t in grad.tensors] == [6, 3, 0, 6, 3, 0]
    both = torch.utils._pytree.tree_map(lambda *ts: torch.stack(ts), p, q)
    assert compiled(lambda a: torch.vmap(loss)(a), backend)(both).tolist() == [9, 49]
    each = compiled(lambda a: torch.vmap(torch.func.grad(loss))(a), backend)(both)
    assert each["0"].a.flatten().tolist() == [6, 21]
    push = compiled(lambda a, t: torch.func.jvp(loss, (a,), (t,)), backend)
    assert [t.item() for t in push(p, p.map(torch.ones_like))] == [9, 18]


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_the_adapter_as_an_input(strict):
    program = torch.export.export(lx.functional(chain()), (P().detach(), one()), strict=strict)
    program.example_inputs, file = None, io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    for module in (program.module(), torch.export.load(file).module()):
        assert [module(a.detach(), one()).item() for a in (P(), Q())] == [3, 7]


def test_a_misfit_under_compile_still_says_why():
    with pytest.raises(lx.MismatchError, match="'other'"):
        torch.compile(lx.functional(chain()), backend="eager")(P("other"), one())
    with pytest.raises(Exception, match="does not fit this model"):
        compiled(lx.functional(chain()))(P("other"), one())


def test_the_guard_names_what_recompiled():
    forward = compiled(lx.functional(chain()), "eager")
    with pytest.raises(AssertionError, match=r"(?s)2 graphs.*enabled"), max_graphs(1):
        _ = [forward(P(), one(), enabled=on) for on in (True, False)]


@pytest.mark.parametrize(
    ("tokens", "rank", "merges"), [(1, 3, False), (4, 3, False), (64, 3, True), (64, 17, True)]
)
def test_the_order_of_products_follows_the_shape(tokens, rank, merges):
    model, x, seen = nn.Linear(10, 14).requires_grad_(False), torch.randn(tokens, 10), []
    adapter = randomized(lx.init(model, rank=rank))

    def record(graph, _):
        seen.append("autograd_function_apply" in graph.print_readable(False))
        return graph.forward

    for backend in (record, "inductor") if merges else (record,):
        got = compiled(lx.functional(model), backend)(adapter, x.requires_grad_())
        results = got, dense_model(model, adapter)(x)
        assert_near(*results)
        inputs = [x, *adapter.parameters()]
        assert_near(*[torch.autograd.grad(y.square().sum(), inputs) for y in results])
    assert seen == [merges]


def test_compiled_blocks_follow_a_bank_through_new_batch_sizes():
    model = build("llama", num_hidden_layers=2)
    bank = lx.stack([randomized(lx.init(model), seed).detach() for seed in range(3)])
    calls = [(bank.select(torch.arange(n) % 4 - 1), batch("llama", n, 7)) for n in (2, 3, 5, 9)]
    forward = lx.functional(model)
    expected = [forward(rows, **inputs) for rows, inputs in calls]
    lx.compile_blocks(model, backend="aot_eager", fullgraph=True)
    with max_graphs(2):  # one for the first size, then one for any
        assert_near([forward(rows, **inputs) for rows, inputs in calls], expected)


def test_off_after_a_graph_break():
    def run(m, x):
        x = m.first(x)
        torch._dynamo.graph_break()
        return m.second(x)

    model, p = Wrapper(run, first=unit(), second=unit()), P("first", "second")
    forward = torch.compile(lx.functional(model), backend="aot_eager")
    assert [forward(p, one(), enabled=on).item() for on in (True, False) * 2] == [9, 1, 9, 1]


class Region(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 5)

    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x + self.fc(x).tanh()


@pytest.mark.parametrize("bind", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", "0.fc", "2.fc"])
def test_each_nested_region_runs_its_own_share_of_the_adapter(targets, bind):
    """Dynamo would reuse the first region's trace for the rest, and the base's for the adapted."""
    model, x = nn.Sequential(*[Region() for _ in range(3)]).requires_grad_(False), torch.randn(2, 5)
    adapter = randomized(lx.init(model, targets))
    forward = lx.bind(model, adapter) if bind else partial(lx.functional(model), adapter)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def off_on_off(x):
        return forward(x, enabled=False), forward(x), forward(x, enabled=False)

    with torch.no_grad():
        assert_near(off_on_off(x), (model(x), lx.merge(model, adapter)(x), model(x)))


@pytest.mark.parametrize("bind", [False, True])
def test_blocks_that_are_made_of_torchs_own_classes_share_a_graph(bind):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 3).requires_grad_(False)
    adapter, x = randomized(lx.init(model)), torch.randn(2, 5, 8)
    expected, base = dense_model(model, adapter)(x), model(x)
    lx.compile_blocks(model, backend="aot_eager", fullgraph=True)
    with max_graphs(2) as graphs:  # the first block's input needs no gradient
        got = lx.bind(model, adapter)(x) if bind else lx.functional(model)(adapter, x)
    assert graphs.count == 2
    assert_near(got, expected)
    assert_near(model(x), base)
