"""What lora_fx assumes of torch's private parts. A failure here means that torch has changed.

FSDP's are pinned in tests/distributed/, and torchao's in tests/integrations/.
"""

import dis
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import lora_fx as lx
from lora_fx._model.tree import unwrap
from lora_fx._torch import bags, dynamo, tensors
from lora_fx._torch import modules as _torch
from lora_fx.testing import max_graphs
from tests.helpers.scalars import P, chain, compiled, one, unit

PACKAGE = Path(lx.__file__).parent


def test_a_module_keeps_its_parts_in_these_tables():
    layer = nn.BatchNorm1d(1)
    state = vars(nn.Sequential(layer))
    assert (state["_modules"], list(layer._parameters)) == ({"0": layer}, ["weight", "bias"])
    assert "running_mean" in layer._buffers.keys() - layer._non_persistent_buffers_set
    assert isinstance(layer, _torch.BatchNorm)
    assert isinstance(nn.InstanceNorm1d(1), _torch.RunningNorm)


def test_where_wrappers_keep_what_they_wrap():
    layer = unit()
    assert unwrap(torch.compile(checkpoint_wrapper(layer))) is layer
    layer.compile()
    assert _torch.COMPILED_CALL in vars(layer)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_runs(kind):
    model, calls = chain(), []
    getattr(model[0], f"register_{kind}_hook")(lambda *_: calls.append(kind))
    lx.functional(model)(P(), one().requires_grad_()).backward()
    assert calls == [kind]


def test_dynamo_does_not_replay_an_overlay():
    """If it did, other threads would see the model's layers being rewritten."""
    forward = lx.functional(chain())
    compiled(forward)(P(), one())
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(type(forward).forward.__code__)
    used = {(i.opname, i.argval) for i in dis.get_instructions(entry.code)}
    assert not [
        pair
        for pair in used
        if pair[0] in ("STORE_ATTR", "STORE_SUBSCR", "DELETE_ATTR")
        or any(word in str(pair[1]) for word in ("clear", "update", "setattr", "setitem"))
    ]


def test_an_overlay_is_seen_by_every_path_and_then_is_gone():
    layer = unit()
    others = [layer]

    def call(x):
        try:
            dynamo.begin_overlay()
            dynamo.overlay(layer, ("forward", "weight"), (lambda x: 5 * x, 7 * x))
            inside = others[0](x), others[0].weight
        finally:
            dynamo.end_overlay()
        return [*inside, layer(x)]

    before = dict(vars(layer))
    assert [y.item() for y in compiled(call, "eager")(one())] == [5, 7, 1]
    assert vars(layer) == before


def test_a_question_is_asked_once_a_trace_about_the_real_object():
    layer, asked = unit(), []

    def question(trace, about):
        asked.append((about, trace.has_met(layer), trace.is_in_autograd_function()))
        return "yes"

    call = compiled(lambda x: layer(x) * len(dynamo.ask_while_tracing(question, layer)), "eager")
    assert [call(one()).item() for _ in range(2)] == [3, 3]
    assert asked == [(layer, True, False)]


def test_telling_compiled_code_from_eager():
    seen = []

    def broken(x):
        try:
            torch._dynamo.graph_break()
            return seen.append(dynamo.dynamo_is_watching())
        finally:
            pass

    wrapped = torch.compile(broken, backend="eager")
    wrapped(one())
    assert (seen, dynamo.dynamo_is_watching()) == ([True], False)
    assert [dynamo.uncompiled(f) for f in (wrapped, broken)] == [broken, None]


def test_a_marked_function_is_inlined_but_starts_no_graph():
    double = dynamo.never_a_graph(callees=True)(lambda x: 2 * x)

    def broken(x):
        try:
            torch._dynamo.graph_break()
            return double(x)
        finally:
            pass

    with max_graphs(0):
        torch.compile(broken, backend="eager")(one())
    with max_graphs(1) as graphs:
        assert compiled(lambda x: double(x), "eager")(one()).item() == 2
    assert graphs.count == 1


def test_the_probes_of_torchs_state():
    t, seen = one(), []
    assert [tensors.version(t), tensors.version(t.add_(1))] == [0, 1]
    torch.vmap(lambda x: seen.append(tensors.is_transformed()) or x)(t)
    for x in (one(), one().requires_grad_()):
        checkpoint(
            lambda x: seen.append(tensors.in_dead_checkpoint()) or x * 2, x, use_reentrant=True
        )
    assert (seen, tensors.is_transformed(), tensors.in_dead_checkpoint()) == (
        [True, True, False],
        False,
        False,
    )
    with pytest.raises(RuntimeError, match="because"):
        tensors.assert_in_graph(torch.tensor(False), "because")


def test_importing_needs_no_extra_and_sets_no_option():
    program = """
import sys, torch, torch._dynamo.config as dynamo, torch._inductor.config as inductor
before = dynamo.get_config_copy(), inductor.get_config_copy()
import lora_fx; lora_fx.init
assert before == (dynamo.get_config_copy(), inductor.get_config_copy())
assert not {"transformers", "peft", "opacus", "hypothesis", "huggingface_hub"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_kernels_of_embedding_bag_give_sums_and_dot_products():
    table, vectors, weights = torch.randn(5, 3), torch.randn(3, 3), torch.randn(3)
    rows, starts, owners = torch.tensor([[4, 1, 1], [0, 2, 2], [0, 0, 2]])  # bag 1 is empty
    sums = torch.zeros(3, 3).index_add(0, owners, weights[:, None] * table[rows])
    torch.testing.assert_close(bags.bag_sums(table, rows, starts, weights), sums)
    dots = (table[rows] * vectors[owners]).sum(1)
    torch.testing.assert_close(bags.bag_dots(table, rows, starts, owners, vectors), dots)


DRIFT = """
import functools, pytest, torch, torch._dynamo.comptime, torch._dynamo.source
owner, _, name = {name!r}.rpartition(".")
owner = functools.reduce(getattr, owner.split(".")[1:], torch)
moved = getattr(owner, name)
delattr(owner, name)
import lora_fx as lx
from tests.helpers.scalars import P, chain, one
lx.functional  # the package loads on first use
setattr(owner, name, moved)  # torch itself still needs it

forward, bank = lx.functional(chain()), lx.Bank.empty(chain(), slots=1, rank=1)
bank.set_(0, P())
for run in (functools.partial(forward, P()), lx.bind(chain(), P())):
    with pytest.raises(Exception, match=f"it has no .*{{name}}.*tested with torch 2.11") as raised:
        torch.compile(run, backend="eager")(one())
    assert raised.type is lx.UnsupportedError or name == "get_eval_frame_callback"
    assert run(one()).item() == forward(bank.select(0), one()).item() == 3
"""


@pytest.mark.parametrize(
    "name",
    ["torch._dynamo.comptime.comptime", "torch._C._dynamo.eval_frame.get_eval_frame_callback"],
)
def test_a_name_that_dynamo_lacks_stops_compiling_alone(name):
    subprocess.run([sys.executable, "-c", DRIFT.format(name=name)], check=True, cwd=PACKAGE.parent)


def test_a_record_of_dynamos_that_has_changed_names_the_releases_tested(monkeypatch):
    monkeypatch.setattr(dynamo, "_nested_regions", lambda trace: trace.output.no_such_cache)
    with pytest.raises(Exception, match="no_such_cache.*tested with torch 2.11"):
        compiled(lx.functional(chain()))(P(), one())


def test_dynamo_guards_what_makes_a_linear_layer_usual():
    model = chain()
    forward = torch.compile(lx.functional(model), backend="eager")
    assert forward(P(), one()).item() == 3
    model[0].forward = lambda x: 10 * x
    assert forward(P(), one()).item() == 12
    del model[0].forward
    model[0].bias = nn.Parameter(torch.ones(1))
    assert forward(P(), one()).item() == 4
    nn.utils.parametrizations.weight_norm(model[0]).parametrizations.weight.original0.data.mul_(2)
    assert forward(P(), one()).item() == 5
