"""Per-example gradients against a loop over rows, and private steps against Opacus."""

import copy

import opacus
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.peft_oracle import trained_with_peft
from tests.helpers.scalars import P, Wrapper, chain, compiled, one, unit, values
from tests.helpers.zoo import batch, build


def looped(loss_fn, adapter, *inputs):
    trained = list(adapter.parameters())
    rows = [loss_fn(adapter, *[x[i : i + 1] for x in inputs]).sum() for i in range(len(inputs[0]))]
    each = [torch.autograd.grad(loss, trained, materialize_grads=True) for loss in rows]
    return [torch.stack(column) for column in zip(*each, strict=True)]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_scalar_case(reentrant):
    def run(m, x):
        return m.fc(x) if reentrant is None else checkpoint(m.fc, x, use_reentrant=reentrant)

    forward, p = lx.functional(Wrapper(run, fc=unit())), P("fc")
    x = torch.tensor([[1.0], [3.0]], requires_grad=True)
    grads = lx.per_example_grads(lambda a, x: forward(a, x)[:, 0], p, x)
    assert (values(grads["fc"].a), values(grads["fc"].b), p["fc"].a.grad) == ([2, 6], [1, 3], None)


def test_a_factor_that_two_layers_share_gets_the_gradient_of_both():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)).requires_grad_(False)
    own = randomized(lx.init(model, rank=2))
    adapter = lx.Adapter({"0": own["0"], "1": own["1"]._replace(a=own["0"].a)})
    forward, x = lx.functional(model), torch.randn(5, 4)

    def loss(adapter, x):
        return forward(adapter, x).square().sum(1)

    grads = lx.per_example_grads(loss, adapter, x)
    assert_near(list(grads.parameters()), looped(loss, adapter, x))


@pytest.mark.parametrize(
    ("family", "options", "mode"),
    [
        ("llama", {}, "compiled"),
        ("llama", {"dora": True}, "checkpointed"),
        ("llama", {"targets": "q_proj", "tokens": list(range(3, 40)), "full": "norm"}, "compiled"),
        ("llama", {"targets": "embed_tokens", "tie": True}, None),
        ("gemma", {"targets": "embed_tokens", "full": "lm_head"}, None),
        ("gpt2", {"targets": ["c_attn", "wpe"], "lora_bias": True, "bias": "all"}, "bound"),
        ("opt", {"bias": "lora_only"}, None),
        ("bert_mlm", {"full": "cls"}, None),
        ("mixtral", {"parameters": ["gate_up_proj", "gate.weight"]}, None),
    ],
)
def test_equal_to_a_loop_over_rows(family, options, mode):
    model, ids = build(family), batch(family, rows=4)["input_ids"]
    adapter, mask = (
        randomized(lx.init(model, **options), size=0.1),
        torch.arange(5) < torch.tensor([[5], [2], [4], [3]]),
    )
    if mode == "checkpointed":
        model.train().activation_checkpointing_enable()

    def loss_with(forward):
        def loss_fn(adapter, ids, mask):
            logits = forward(adapter, ids, attention_mask=mask.long(), use_cache=False).logits
            return (F.cross_entropy(logits.mT, ids, reduction="none") * mask).sum(1)

        return loss_fn

    forward = lx.functional(model)
    expected = looped(loss_with(forward), adapter, ids, mask)
    if mode == "compiled":
        forward = compiled(forward)
    elif mode == "bound":
        forward = lambda a, *args, **kwargs: lx.bind(model, a)(*args, **kwargs)  # noqa: E731
    assert_near(
        list(lx.per_example_grads(loss_with(forward), adapter, ids, mask).parameters()), expected
    )


def test_convolutions_and_attention():
    model = Wrapper(
        lambda m, x: m.conv(m.attention(x, x, x)[0]),
        attention=nn.MultiheadAttention(6, 2, batch_first=True),
        conv=nn.Conv1d(4, 2, 3),
    )
    adapter, x = (
        randomized(lx.init(model.requires_grad_(False), ["attention", "conv"])),
        torch.randn(3, 4, 6),
    )

    def loss_fn(adapter, x):
        return lx.functional(model)(adapter, x).square().sum((1, 2))

    assert_near(
        list(lx.per_example_grads(loss_fn, adapter, x).parameters()), looped(loss_fn, adapter, x)
    )


def test_fp32_under_autocast_and_compiled_whole():
    layer, x = nn.Linear(11, 5).requires_grad_(False), torch.randn(3, 7, 11)
    adapter, forward = randomized(lx.init(layer, compute_dtype=torch.float32)), lx.functional(layer)

    def loss_fn(adapter, x):
        return forward(adapter, x).float().sum((1, 2))

    expected = looped(loss_fn, adapter, x)
    for grads_of in (
        lx.per_example_grads,
        torch.compile(lx.per_example_grads, backend="aot_eager"),
    ):
        with torch.autocast("cpu", torch.bfloat16):
            assert_near(list(grads_of(loss_fn, adapter, x).parameters()), expected, 1e-6)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda a, x: lx.functional(chain())(a, x).sum(), "one loss per row"),
        (lambda a, x: lx.functional(chain())(P(), x)[:, 0], "do not depend"),
        (
            lambda a, x: lx.functional(chain().append(nn.BatchNorm1d(1)))(a, x)[:, 0],
            "normalises over the batch",
        ),
    ],
)
def test_losses_that_have_no_per_example_gradient(loss_fn, message):
    with pytest.raises(lx.LoraError, match=message):
        lx.per_example_grads(loss_fn, P(), one(2))


def private(adapter, **options):
    return lx.PrivateTraining(
        adapter,
        **{"dataset_size": 100, "batch_size": 8, "clip": 1.0, "noise_multiplier": 0.0} | options,
    )


def test_the_clipped_sum_is_opacuss():
    model = nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 3)).requires_grad_(False)
    x, y = torch.randn(8, 5, 7) * torch.logspace(-2, 1, 8)[:, None, None], torch.randn(8, 5, 3)
    wrapped = trained_with_peft(model, target_modules=["0", "2"]).train()
    adapter, forward = lx.load(wrapped, model), lx.functional(model)

    def loss_fn(adapter, x, y):
        return (forward(adapter, x) - y).square().mean((1, 2))

    norms = torch.cat([g.flatten(1) for g in looped(loss_fn, adapter, x, y)], 1).norm(dim=1)
    clip = norms.median().item()
    sampled = opacus.GradSampleModule(copy.deepcopy(wrapped))
    theirs = [p for p in sampled.parameters() if p.requires_grad]
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(theirs, lr=0), noise_multiplier=0, max_grad_norm=clip, expected_batch_size=8
    )
    F.mse_loss(sampled(x), y).backward()
    optimizer.step()

    ours = private(adapter, clip=clip)
    for part in (slice(0, 3), slice(3, 3), slice(3, 4), slice(4, 8)):
        ours.accumulate(loss_fn, x[part], y[part])
    ours.finish()
    assert_near([t.grad for t in adapter.parameters()], [p.grad for p in theirs])


def test_an_empty_batch_gives_noise_of_the_right_deviation():
    adapter = lx.init(nn.Linear(600, 400).requires_grad_(False), rank=100)
    training = private(
        adapter, clip=0.5, noise_multiplier=3.0, generator=torch.Generator().manual_seed(0)
    )
    training.accumulate(None, torch.zeros(0, 600))
    training.finish()
    noise = torch.cat([t.grad.flatten() for t in adapter.parameters()]) * 8 / (0.5 * 3.0)
    # Four standard errors of 100,000 draws.
    assert (noise.mean().item(), noise.std().item()) == (
        pytest.approx(0, abs=0.013),
        pytest.approx(1, abs=0.009),
    )


def test_sampling_and_epsilon_are_opacuss():
    training, accountant = private(P(), noise_multiplier=1.1), opacus.accountants.RDPAccountant()
    sizes = []
    for indices in training.batches(400):
        sizes.append(float(len(indices)))
        training.finish()
        accountant.step(noise_multiplier=1.1, sample_rate=0.08)
    assert training.epsilon(1e-5) == accountant.get_epsilon(1e-5)
    assert torch.tensor(sizes).mean().item() == pytest.approx(8, abs=0.55)
    assert torch.tensor(sizes).var().item() == pytest.approx(8 * 0.92, rel=0.3)


def test_a_frozen_a_takes_no_share_of_the_clip_and_no_noise():
    p, forward = P(), lx.functional(chain())
    lx.parameter_groups(p, 0.1, freeze_a=True)
    training = private(p, batch_size=1)
    training.accumulate(lambda a, x: forward(a, x)[:, 0], one())
    training.finish()
    assert (p["0"].a.grad, p["0"].b.grad.item()) == (None, pytest.approx(1))


def test_rows_that_affect_each_other_are_refused():
    forward = lx.functional(Wrapper(lambda m, x: m.fc(x).cumsum(0), fc=unit()))
    with pytest.raises(lx.UnsupportedError, match="other rows"):
        private(P("fc")).accumulate(lambda a, x: forward(a, x)[:, 0], one(3))
