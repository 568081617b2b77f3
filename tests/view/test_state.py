"""No hidden state: several adapters at once, threads, recomputation, and odd module trees."""

import threading
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import accelerate
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lora_fx as lx
from lora_fx.testing import Case, assert_near, check_dense, dense_model, randomized
from tests.helpers.scalars import P, Q, Wrapper, chain, compiled, grads, one, unit
from tests.helpers.zoo import batch, build

BACKENDS = [None, "aot_eager"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_adapters_in_one_loss(backend):
    forward, p, q = compiled(lx.functional(chain()), backend), P(), Q()
    loss = forward(p, one()) + forward(q, one())
    loss.backward()
    assert (loss.item(), grads(p), grads(q)) == (10, [2, 1], [3, 2])


def test_switching_flips_no_flag():
    model, p = chain(), P().detach()
    assert [lx.functional(model)(p, one(), enabled=on).item() for on in (True, False, True)] == [
        3,
        1,
        3,
    ]
    assert not any(t.requires_grad for t in (*p.tensors, *model.parameters()))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("path", ["0", "1"])
def test_one_layer_under_two_names(path, backend):
    model = nn.Sequential(*[unit()] * 2)
    assert compiled(lx.functional(model), backend)(P(path), one()).item() == 9
    assert compiled(lx.bind(model, P(path)), backend)(one()).item() == 9
    assert model(one()).item() == 1
    with pytest.raises(lx.MismatchError, match="one shared layer"):
        lx.functional(model)(P("0", "1"), one())


def test_a_thread_paused_between_layers_keeps_its_adapter():
    paused, resume = threading.Event(), threading.Event()

    def run(m, x):
        x = m.first(x)
        if not paused.is_set():
            paused.set()
            assert resume.wait(30)
        return m.second(x)

    forward = lx.functional(Wrapper(run, first=unit(), second=unit()))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(forward, P("first", "second"), one())
        assert paused.wait(30)
        fast = forward(Q("first", "second"), one())
        resume.set()
        assert (slow.result().item(), fast.item()) == (9, 49)


@pytest.mark.parametrize("backend", BACKENDS)
def test_many_threads(backend):
    model, inputs = build("gpt2", n_layer=1), batch("gpt2")
    adapters = [None, *(randomized(lx.init(model), seed) for seed in range(3))]
    expected = [(dense_model(model, a) if a else model)(**inputs) for a in adapters]
    forward = lx.functional(model)
    forward = torch.compile(forward, backend=backend) if backend else forward
    for adapter in adapters[:2]:
        forward(adapter, **inputs)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda i: forward(adapters[i % 4], **inputs), range(200)))
    for i, output in enumerate(outputs):
        assert_near(output, expected[i % 4])


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("how", ["eager", "whole", "bound", "blocks"])
def test_a_loop_over_an_adapted_weight_meets_its_rows(how, dora):
    def run(m, x):
        return m.fc(x) + sum((row * x).sum() for row in m.fc.weight)

    model = nn.Sequential(Wrapper(run, fc=nn.Linear(4, 3))).requires_grad_(False)
    adapter, x = randomized(lx.init(model, dora=dora)), torch.randn(2, 4)
    expected = dense_model(model, adapter)(x)
    if how == "blocks":
        model[0].compile(backend="aot_eager", fullgraph=True)
    call = lx.bind(model, adapter) if how == "bound" else partial(lx.functional(model), adapter)
    assert_near(compiled(call, "aot_eager" if how in ("whole", "bound") else None)(x), expected)


def test_an_exception_leaves_nothing_behind():
    model = chain()
    forward = lx.functional(model)
    with pytest.raises(RuntimeError):
        forward(P(), torch.ones(1, 2))
    assert (model(one()).item(), forward(Q(), one()).item()) == (1, 7)


def checkpointed(reentrant):
    def run(m, x):
        return checkpoint(
            m.second, checkpoint(m.first, x, use_reentrant=reentrant), use_reentrant=reentrant
        )

    return Wrapper(run, first=unit(), second=unit())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_meets_the_adapter_it_ran_with(reentrant, backend):
    forward, x = compiled(lx.functional(checkpointed(reentrant)), backend), one().requires_grad_()
    p, q = P("first", "second"), Q("first", "second")
    (forward(p, x) + forward(q, x)).backward()
    assert (grads(p), grads(q)) == ([6, 3, 6, 3], [21, 14, 21, 14])


@pytest.mark.parametrize("per_block", [False, True])
def test_reentrant_checkpointing_with_a_frozen_input_names_the_cause(per_block):
    block = Wrapper(lambda m, x: m.fc(x), fc=unit())
    if per_block:
        block.compile(backend="eager")
    model = Wrapper(lambda m, x: checkpoint(m.block, x, use_reentrant=True), block=block)
    with pytest.raises(lx.UnsupportedError, match="use_reentrant=False"):
        lx.functional(model)(P("block.fc"), one())


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_dropout_mask(reentrant):
    layer, x = nn.Linear(40, 7).requires_grad_(False), torch.randn(5, 40, requires_grad=True)
    adapter = randomized(lx.init(Wrapper(None, fc=layer), dropout=0.5))
    runs = [lambda m, x: m.fc(x), lambda m, x: checkpoint(m.fc, x, use_reentrant=reentrant)]
    results = []
    for run in runs:
        torch.manual_seed(1)
        own = adapter.clone()
        lx.functional(Wrapper(run, fc=layer))(own, x).square().sum().backward()
        results.append([t.grad for t in own.parameters()])
    assert_near(*results, 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_parent_that_reads_the_weight(backend):
    model, p = Wrapper(lambda m, x: x @ m.child.weight.T, child=unit()), P("child")
    forward = compiled(lx.functional(model), backend)
    y = forward(p, one())
    y.backward()
    assert (y.item(), grads(p)) == (3, [2, 1])
    with torch.no_grad():
        model.eval()
        assert forward(p, one()).item() == 3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("targets", ["linear1", "out_proj", "self_attn", "layers.1.linear2"])
def test_the_transformer_fast_path_does_not_skip_the_adapter(targets, backend):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval().requires_grad_(False), torch.randn(3, 5, 8)
    adapter, padding = (
        randomized(lx.init(model, targets)),
        torch.arange(5) >= torch.tensor([[5], [3], [4]]),
    )
    expected = dense_model(model, adapter)(x.requires_grad_(), src_key_padding_mask=padding)
    with torch.no_grad():
        got = compiled(lx.functional(model), backend)(adapter, x, src_key_padding_mask=padding)
        assert_near(got[~padding], expected[~padding])
        assert_near(lx.bind(model, adapter).layers[1](x), dense_model(model, adapter).layers[1](x))


def test_a_layer_reached_through_a_list_or_a_closure():
    model = Wrapper(lambda m, x: m.again(m.steps[0](x)), fc=unit())
    fc = model.fc
    model.steps, model.again = [fc], lambda x: fc(x)
    assert lx.functional(model)(P("fc"), one()).item() == 9
    assert lx.bind(model, P("fc"))(one()).item() == 9
    assert torch.compile(lx.functional(model), backend="eager")(P("fc"), one()).item() == 9


@pytest.mark.parametrize("holder", [OrderedDict, namedtuple("Pair", "fc"), SimpleNamespace])
def test_a_layer_reached_through_a_record(holder):
    model = Wrapper(
        lambda m, x: (m.held["fc"] if holder is OrderedDict else m.held.fc)(x), fc=unit()
    )
    model.held, p = holder(fc=model.fc), P("fc")
    outputs = [lx.functional(model)(p, one()), lx.bind(model, p)(one()), lx.merge(model, p)(one())]
    assert [y.item() for y in (*outputs, model(one()))] == [3, 3, 3, 1]


def test_tensors_that_a_module_derives_from_the_adapters_stay_with_the_call():
    normed = nn.utils.weight_norm(nn.Linear(4, 4))
    model = Wrapper(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.LSTM(4, 4), fc=normed).requires_grad_(
        False
    )
    adapter, x = randomized(lx.init(model, None, full=["rnn", "fc"])), torch.randn(3, 2, 4)
    weights = {key: entry.value for key, entry in adapter.items()}
    expected, _ = torch.func.functional_call(model, weights, (x,)), model(x)
    before = model.rnn._flat_weights, model.fc.weight
    assert_near(lx.functional(model)(adapter, x), expected)
    assert_near(lx.bind(model, adapter)(x), expected)
    assert model.rnn._flat_weights is before[0]
    assert model.fc.weight is before[1]


def test_a_traced_graph_module():
    assert lx.functional(torch.fx.symbolic_trace(chain()))(P(), one()).item() == 3


def test_an_adapter_unfrozen_after_binding_is_still_guarded():
    bound = lx.bind(checkpointed(True), P("first").detach())
    bound.first.lora_fx.requires_grad_(True)
    with pytest.raises(lx.UnsupportedError, match="no gradients"):
        bound(one())


def test_a_layers_replaced_forward_is_run_or_refused():
    model = chain()
    model[0].forward = lambda x: 10 * x
    assert (lx.functional(model)(P(), one()).item(), lx.bind(model, P())(one()).item()) == (12, 12)
    with pytest.raises(lx.UnsupportedError, match="forward replaced"):
        lx.functional(model)(lx.init(model, None, full="0"), one())


def test_a_forward_that_leaves_the_model_aside_warns():
    model = chain()
    model.forward = torch.neg
    with pytest.warns(lx.LoraWarning, match="reached none"):
        assert lx.functional(model)(P(), one()).item() == -1


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_the_forward_stores_stays_the_models(backend):
    def run(m, x):
        m.last = m.norm(m.fc(x))
        return m.last

    model = Wrapper(run, fc=unit(), norm=nn.BatchNorm1d(1, momentum=1.0).requires_grad_(False))
    y = compiled(lx.functional(model), backend)(P("fc"), torch.tensor([[1.0], [3.0]]))
    assert torch.equal(model.last, y)
    assert model.norm.running_mean.item() == 6


def test_statistics_of_a_module_trained_whole_are_the_adapters():
    model = nn.Sequential(unit(), nn.BatchNorm1d(1, momentum=1.0)).requires_grad_(False)
    adapter, x = lx.init(model, "0", full="1"), torch.tensor([[1.0], [3.0]])
    lx.functional(model)(adapter, x)
    assert (adapter["1.running_mean"].value.item(), model[1].running_mean.item()) == (2, 0)
    with pytest.raises(lx.UnsupportedError, match="running statistics"):
        lx.functional(model)(adapter, x, enabled=torch.tensor(True))
    grad = torch.func.grad(lambda a: lx.functional(model.eval())(a, x).sum())(adapter)
    assert grad["1.bias"].value.item() == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_hooks_see_the_adapted_output(backend):
    model = chain()
    model[0].register_forward_hook(lambda module, args, y: y * module.in_features * 10)
    assert compiled(lx.functional(model), backend)(P(), one()).item() == 30


def test_hidden_states_are_captured_once_each():
    model, inputs = build("llama"), batch("llama") | {"output_hidden_states": True}
    adapter = randomized(lx.init(model))
    expected = dense_model(model, adapter)(**inputs)
    for _ in range(2):
        assert_near(lx.functional(model)(adapter, **inputs), expected)
    assert len(model(**inputs).hidden_states) == 3


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("offload", [None, "layers", "blocks"])
def test_accelerates_device_hooks(offload, dora):
    model, inputs = build("qwen2"), batch("qwen2")
    adapter = randomized(lx.init(model, dora=dora))
    expected, base = dense_model(model, adapter)(**inputs), model(**inputs)
    if offload:
        preload = ["Qwen2DecoderLayer"] if offload == "blocks" else None
        accelerate.cpu_offload(model, torch.device("cpu"), preload_module_classes=preload)
    else:
        accelerate.hooks.attach_execution_device_hook(model, "cpu")
    assert_near(lx.functional(model)(adapter, **inputs), expected)
    assert_near(lx.bind(model, adapter)(**inputs), expected)
    assert_near(model(**inputs), base, 0)
    assert lx.init(model).tensors[0].device.type == "cpu"


@pytest.mark.parametrize("targets", ["lm_head", "embed_tokens", ["lm_head", "embed_tokens"]])
def test_tied_weights_are_adapted_apart(targets):
    model = build("llama", pad_token_id=None)
    check_dense(Case(model, randomized(lx.init(model, targets)), (), batch("llama")))


class Dilated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, x, gap):
        self.conv.dilation = self.conv.padding = (gap, gap)
        return self.conv(x)


@pytest.mark.parametrize("way", ["functional", "bind", "block"])
def test_a_setting_that_a_parent_gives_its_layer_holds_in_that_very_call(way):
    model, x = Dilated().requires_grad_(False), torch.randn(1, 2, 6, 6)
    adapter = randomized(lx.init(model, "conv"))
    dense = dense_model(model, adapter)
    if way == "block":
        model.compile(backend="aot_eager", fullgraph=True)
    run = lx.bind(model, adapter) if way == "bind" else partial(lx.functional(model), adapter)
    for gap in (2, 1, 3):
        assert_near(run(x, gap), dense(x, gap))


def test_a_setting_that_a_hook_gives_its_layer_holds_in_that_very_call():
    model, x = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1)), torch.randn(1, 2, 6, 6)
    model[0].register_forward_pre_hook(lambda conv, _: setattr(conv, "padding_mode", "circular"))
    adapter = randomized(lx.init(model.requires_grad_(False), "0"))
    expected = dense_model(model, adapter)(x)
    assert_near(lx.functional(model)(adapter, x), expected)


def test_a_layer_may_be_parametrized_after_binding():
    model, x = nn.Sequential(nn.Linear(3, 4)).requires_grad_(False), torch.randn(2, 3)
    adapter = randomized(lx.init(model))
    bound = lx.bind(model, adapter)
    nn.utils.parametrizations.weight_norm(bound[0])
    assert_near(bound(x), dense_model(model, adapter)(x))
    assert_near(bound(x, enabled=False), model(x))
