"""`log_probs` against the logits of the dense model."""

from itertools import product

import accelerate
import pytest
import torch
import transformers as T
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, max_graphs, randomized
from tests.helpers.adapters import mixed
from tests.helpers.memory import Largest, kept_bytes
from tests.helpers.scalars import Wrapper, compiled
from tests.helpers.zoo import DECODER, batch, build, frozen

IDS = batch("llama", rows=3, tokens=7)["input_ids"]
LABELS = IDS.flip(1).masked_fill(IDS % 3 == 0, -100)
ON_HEAD = ["q_proj", "lm_head"]


def scores(logits, labels, temperature=1.0):
    logits = getattr(logits, "logits", logits)[:, :-1].float() / temperature
    return F.pad(-F.cross_entropy(logits.mT, labels[:, 1:], reduction="none"), (1, 0))


def assert_same(got, expected, *adapters):
    assert_near(got, expected)
    trained, weights = [t for a in adapters for t in a.parameters()], torch.randn(got.shape)
    found = [
        torch.autograd.grad(y, trained, weights, materialize_grads=True) for y in (got, expected)
    ]
    assert_near(*found, 1e-4)


def small(**options):
    return build("llama", **{"num_hidden_layers": 1, "tie_word_embeddings": False} | options)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda: build("gpt2"), {}),
        (lambda: build("opt"), {"targets": ON_HEAD, "dora": True}),
        (lambda: build("llama"), {"targets": ["embed_tokens"], "tie": True}),
        (lambda: build("gemma", final_logit_softcapping=0.7), {"tokens": [5, 9]}),
        (lambda: frozen(T.GraniteForCausalLM, **DECODER, logits_scaling=3.0), {"full": "lm_head"}),
        (lambda: frozen(T.CohereForCausalLM, **DECODER, logit_scale=2.0), {"targets": ON_HEAD}),
        (lambda: frozen(T.BertLMHeadModel, **DECODER, is_decoder=True), {"bias": "all"}),
    ],
)
def test_it_equals_the_models_own_logits(model, options):
    model = model()
    adapter, forward = randomized(lx.init(model, **options), size=0.1), lx.functional(model)
    got = forward.log_probs(adapter, IDS, labels=LABELS, temperature=0.7)
    assert_same(got, scores(forward(adapter, IDS), LABELS, 0.7), adapter)
    bound, base = lx.bind(model, adapter), scores(model(IDS), IDS)
    assert_same(bound.log_probs(IDS), scores(bound(IDS), IDS), bound.adapter)
    assert_near(bound.log_probs(IDS, enabled=False), base)
    assert_near(forward.log_probs(None, IDS), base)


def masking(z):
    z[:, :, torch.tensor([0, 2])] = -50.0
    z /= 2
    return z


def in_place(z):
    z[..., 61:] = 4.0
    z += SHIFT
    z *= 1.5
    z -= SHIFT.square()
    return z


def row_by_row(z):
    for number, row in enumerate(z):
        z = z + (number + 1) * row[0]
    return z


def through_a_slice(z):
    z[..., :9].mul_(3)
    return z


def looked_at(z):
    with torch.no_grad():
        top = z.max()
    return z - top


SHIFT = torch.linspace(0, 2, 64)
TAILS = {
    "capped": lambda z: 3 * torch.tanh(z.float() / 3),
    "shifted and cut": lambda z: {"logits": (SHIFT + z.to(z.dtype))[..., :61]},
    "masked": lambda z: (masking(z), None),
    "in place": in_place,
}
WHOLE = {
    "by position": lambda z: z * torch.arange(7.0)[:, None],
    "across tokens": lambda z: z.cumsum(1),
    "with itself": lambda z: z * z.sigmoid(),
    "through a slice": through_a_slice,
    "looked at": looked_at,
    "row by row": row_by_row,
    "backwards": lambda z: z[:, [6, 5, 4, 3, 2, 1, 0]],
}


@pytest.mark.parametrize(("tail", "backend"), [*product([*TAILS, *WHOLE], [None, "aot_eager"])])
def test_whatever_a_model_does_after_its_head(tail, backend, recwarn):
    after = (TAILS | WHOLE)[tail]
    layers = {"embed": nn.Embedding(61, 5), "head": nn.Linear(5, 64)}
    model = Wrapper(lambda m, x: after(m.head(m.embed(x))), **layers).requires_grad_(False)
    adapter = randomized(lx.init(model))
    expected = dense_model(model, adapter)(IDS)
    (expected,) = [t for t in tree_leaves(expected) if t is not None]
    got = compiled(lx.functional(model).log_probs, backend)(adapter, IDS)
    assert_same(got, scores(expected, IDS), adapter)
    assert any("holds all the logits" in str(w.message) for w in recwarn) == (tail in WHOLE)


@pytest.mark.parametrize(("bind", "backend"), [(False, None), (True, None), (True, "aot_eager")])
def test_rows_take_their_own_adapters_on_the_head(bind, backend):
    model = small(num_hidden_layers=0 if backend else 1)
    if backend:
        adapters = [randomized(lx.init(model, "lm_head", dora=True))]
    else:
        adapters = [*mixed(model, "lm_head")[2:4], randomized(lx.init(model, ON_HEAD))]
    rows = [0, -1, 0] if backend else [2, 0, 1]
    if bind:
        held = lx.AdapterDict({str(i): adapter for i, adapter in enumerate(adapters)})
        adapters, run = list(held.values()), compiled(lx.bind(model, held).log_probs, backend)
        got = run(IDS, labels=LABELS, adapter=held.select(rows))
    else:
        got = lx.functional(model).log_probs(lx.stack(adapters).select(rows), IDS, labels=LABELS)
    alone = [model if i < 0 else dense_model(model, adapters[i]) for i in rows]
    logits = torch.stack([each(IDS).logits[row] for row, each in enumerate(alone)])
    assert_same(got, scores(logits, LABELS), *adapters)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_packed_sequence_is_scored_as_it_is_alone(backend):
    model, lengths = small(), [4, 2, 8]
    adapters = [randomized(lx.init(model, ON_HEAD, rank=rank), rank) for rank in (2, 3, 5)]
    ids, forward = IDS[:2].reshape(1, -1), lx.functional(model)
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    owners = torch.arange(3).repeat_interleave(torch.tensor(lengths))[None]
    run = compiled(forward.log_probs, backend)
    got = run(lx.stack(adapters).select(owners), ids, position_ids=positions)
    pairs = zip(adapters, ids.split(lengths, 1), strict=True)
    assert_same(
        got, torch.cat([scores(dense_model(model, a)(x), x) for a, x in pairs], 1), *adapters
    )


def test_mixtures_switches_and_per_example_gradients():
    model = small()
    adapters = [randomized(lx.init(model, ON_HEAD), seed) for seed in range(2)]
    forward, on = lx.functional(model), torch.tensor([True, False, True])
    for value in (adapters[0], lx.stack(adapters).mix([0, 1], torch.rand(3, 7, 2))):
        got = forward.log_probs(value, IDS, enabled=on)
        assert_near(got, scores(forward(value, IDS, enabled=on), IDS))
    losses = [
        lambda a, x: forward.log_probs(a, x).sum(1),
        lambda a, x: scores(forward(a, x), x).sum(1),
    ]
    assert_near(*[lx.per_example_grads(loss, adapters[0], IDS).tensors for loss in losses], 1e-4)
    total = [torch.func.grad(lambda a, f=f: f(a, IDS).sum())(adapters[0]).tensors for f in losses]
    assert_near(*total, 1e-4)


@pytest.mark.parametrize(
    ("dtype", "backend"), [(torch.bfloat16, None), (torch.float32, "aot_eager")]
)
def test_it_keeps_and_makes_an_eighth_of_the_logits(dtype, backend):
    model, ids = (
        small(vocab_size=9000, num_hidden_layers=int(not backend)).to(dtype),
        torch.randint(9000, (4, 80)),
    )
    adapter, forward = (
        randomized(lx.init(model, ["embed_tokens", "lm_head"], rank=2)),
        lx.functional(model),
    )
    run, logits = compiled(forward.log_probs, backend), ids.numel() * 9000
    with max_graphs(1):
        run(adapter, ids)
        assert kept_bytes(lambda: run(adapter.clone(), ids), model) < logits * dtype.itemsize / 8
    if backend is None:
        with Largest() as largest:
            run(adapter, ids).sum().backward()
        assert largest.size * 4 <= logits * dtype.itemsize / 8


def test_masked_tokens_are_skipped():
    model, ids = small(vocab_size=9000), torch.randint(9000, (4, 80))
    adapter, forward, work = lx.init(model), lx.functional(model), []
    for kept in (80, 8, 0):
        with Largest() as counter:
            got = forward.log_probs(adapter, ids, labels=ids.where(torch.arange(80) < kept, -100))
            got.sum().backward()
        work.append(counter.total)
    assert work[1] < work[0] / 5
    assert not got.any()


@pytest.mark.parametrize(
    "how", ["autocast", "checkpoints", "compiled model", "graph break", "offloaded"]
)
def test_the_ways_in_which_a_model_runs(how):
    model = small(num_hidden_layers=int(how not in ("compiled model", "graph break"))).train()
    adapter = randomized(lx.init(model, ["embed_tokens", "lm_head"]))
    with torch.autocast("cpu", enabled=how == "autocast"):
        expected = scores(lx.functional(model)(adapter, IDS), IDS)
    if how == "checkpoints":
        model.gradient_checkpointing_enable()
    elif how == "graph break":
        model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    elif how == "offloaded":
        accelerate.cpu_offload(model, torch.device("cpu"))
    inner = torch.compile(model, backend="aot_eager") if how == "compiled model" else model
    run = lx.functional(inner).log_probs
    run = torch.compile(run, backend="aot_eager") if how == "graph break" else run
    with torch.autocast("cpu", enabled=how == "autocast"):
        got = run(adapter, IDS)
    if how == "autocast":
        assert_near(got, expected, 1e-2)
        got.sum().backward()
    else:
        assert_same(got, expected, adapter)


def test_what_has_no_answer_is_refused():
    forward = lx.functional(small())
    for options in ({"labels": IDS[:, 1:]}, {"labels": IDS + 61}, {"temperature": 0}):
        with pytest.raises(lx.OptionError, match=next(iter(options))):
            forward.log_probs(None, IDS, **options)
    with pytest.raises(lx.UnsupportedError, match="logits for each of"):
        forward.log_probs(None, IDS, logits_to_keep=2)
    for family in ("t5", "bert_mlm"):
        with pytest.raises(lx.UnsupportedError, match="causal language model"):
            lx.functional(build(family)).log_probs(None, IDS)


def test_a_model_keeps_a_method_of_that_name():
    class Policy(nn.Linear):
        def log_probs(self, x):
            return self(x).log_softmax(-1)

    model = Policy(3, 4).requires_grad_(False)
    assert lx.bind(model, lx.init(model)).log_probs(torch.ones(3)).shape == (4,)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return 2 * z

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.filterwarnings("ignore:log_probs is exact")
def test_autograd_functions_round_the_head_lose_no_gradient_silently():
    def model(run):
        layers = {"embed": nn.Embedding(61, 5), "mix": nn.Linear(5, 5), "head": nn.Linear(5, 61)}
        made = Wrapper(lambda m, x: run(m.head, m.mix(m.embed(x))), **layers).requires_grad_(False)
        return lx.functional(made), randomized(lx.init(made))

    forward, adapter = model(lambda head, h: checkpoint(head, h, use_reentrant=True))
    found = []
    for y in (forward.log_probs(adapter, IDS), scores(forward(adapter, IDS), IDS)):
        y.sum().backward()
        found.append([t.grad.clone() for t in adapter.parameters()])
    assert_near([2 * grad for grad in found[0]], found[1])
    forward, adapter = model(lambda head, h: Doubled.apply(head(h)))
    got = forward.log_probs(adapter, IDS)
    assert_near(got, scores(forward(adapter, IDS), IDS))
    with pytest.raises(RuntimeError, match="invalid gradient"):
        got.sum().backward()
