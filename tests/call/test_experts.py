"""Adapters on fused experts: right, never dense, and with a choice for each row or token."""

import itertools

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations import moe
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import lora_fx as lx
from lora_fx._check.compare import gradients
from lora_fx._files.encode import Encoded
from lora_fx.testing import (
    Case,
    assert_near,
    check_dense,
    check_packed,
    check_rows,
    check_scale_untrained,
    dense_model,
    max_graphs,
    randomized,
)
from tests.helpers.forms import FORMS, force
from tests.helpers.peft_oracle import peft_gradients, trained_with_peft
from tests.helpers.scalars import compiled
from tests.helpers.zoo import DECODER, EXPERTS, batch, build

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
FAMILIES = ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3"]
IMPLEMENTATIONS = ["eager", "batched_mm", "grouped_mm", "auto"]
EVERY_WAY = [*itertools.product(FAMILIES, IMPLEMENTATIONS[:3]), ("llama4", "eager")]


def built(family, implementation="auto", **options):
    model = build(family, experts_implementation=implementation, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):  # they start as zeros
            parameter.normal_(std=0.2)
    return model


def adapters_for(model, count=1, targets=None, **options):
    """Their scales differ, and so do the ranks of the two stacks."""
    options = {"rank": {"experts.down_proj": 4, "*": 8}, "experts": True} | options
    fresh = [lx.init(model, targets, alpha=3 + 2 * seed, **options) for seed in range(count)]
    return [randomized(adapter, seed, size=0.2) for seed, adapter in enumerate(fresh)]


@pytest.mark.parametrize(("family", "implementation"), EVERY_WAY)
def test_the_dense_formula(family, implementation):
    model, inputs = built(family, implementation), batch(family, tokens=7)
    (adapter,) = adapters_for(model)
    check_dense(Case(model, adapter, (), inputs))
    assert_near(lx.bind(model, adapter)(**inputs), dense_model(model, adapter)(**inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[:3])
def test_a_switch_that_is_off_gives_the_base_bit_for_bit(implementation, dtype):
    options = {"num_experts_per_tok": 3, "moe_intermediate_size": 8}
    model, inputs = built("qwen3_moe", implementation, **options).to(dtype), batch("qwen3_moe")
    broken = adapters_for(model)[0].map(lambda t: t * torch.nan)
    for off in (torch.tensor(False), torch.zeros(3, 5, dtype=torch.bool)):
        assert_near(lx.functional(model)(broken, **inputs, enabled=off), model(**inputs), 0)


def test_scales_are_not_trained():
    model = built("gpt_oss", num_hidden_layers=1)
    check_scale_untrained(Case(model, adapters_for(model)[0], (), batch("gpt_oss")))


@pytest.mark.parametrize("family", FAMILIES)
def test_against_peft(family, tmp_path):
    model = built(family)
    wrapped = trained_with_peft(model, target_modules=["o_proj"], target_parameters=STACKS)
    wrapped.save_pretrained(tmp_path)
    adapter = lx.load(tmp_path, model)
    assert list(adapter) == list(lx.init(model, "o_proj", experts=True))
    got, expected = lx.functional(model)(adapter, **batch(family)), wrapped(**batch(family))
    assert_near(got, expected)
    grads, theirs = iter(gradients(got, adapter)), peft_gradients(wrapped, expected)
    mine = Encoded(adapter.map(lambda _: next(grads)), adapter.origin).tensors
    assert mine.keys() == theirs.keys()
    assert_near([mine[key] for key in theirs], list(theirs.values()), 1e-3)


class Largest(TorchDispatchMode):
    """The most values in any tensor that an operation has allocated."""

    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self.values = max([self.values, *sizes])
        return result

    @classmethod
    def ignore_compile_internals(cls):
        return True


@pytest.mark.parametrize(
    ("family", "implementation", "how"),
    [
        *[("mixtral", name, how) for name in IMPLEMENTATIONS for how in ("functional", "bind")],
        ("gpt_oss", "eager", "compiled"),
        ("qwen3_moe", "batched_mm", "compiled"),
        ("deepseek_v3", "grouped_mm", "compiled"),
        ("mixtral", "auto", "compiled bind"),
        ("gpt_oss", "auto", "bank"),
        ("llama4", "eager", "bank"),
    ],
)
def test_no_tensor_the_size_of_a_stack(family, implementation, how):
    count = {"qwen3_moe": "num_experts", "deepseek_v3": "n_routed_experts"}.get(family)
    inner = "intermediate_size" if count is None else "moe_intermediate_size"
    sizes = {"hidden_size": 64, inner: 64, count or "num_local_experts": 32}
    model = built(family, implementation, **sizes).model
    inputs, (adapter, other) = batch(family, 2, 3), adapters_for(model, 2, "o_proj", rank=4)
    if "compiled" in how:  # one block, which is quicker to trace
        model, x = model.layers[1].mlp, torch.randn(2, 3, 64, requires_grad=True)
        inputs, (adapter,) = {"hidden_states": x}, adapters_for(model, rank=4)
    expected = dense_model(model, adapter)(**inputs)
    bound = lx.bind(model, adapter)
    forward = bound if "bind" in how else lx.functional(model)
    forward = compiled(forward, "aot_eager" if "compiled" in how else None)

    def step():
        if "bind" in how:
            output = forward(**inputs)
            torch.autograd.grad(output[0].std(), [p for p in bound.parameters() if p.requires_grad])
            return output
        value = lx.stack([other, adapter]).select([1, 1]) if how == "bank" else adapter
        output = forward(value, **inputs)
        assert_near(gradients(output, adapter), wanted)
        return output

    wanted = gradients(expected, adapter)
    step()
    with Largest() as largest, max_graphs(0):
        assert_near(step(), expected)
    assert 0 < largest.values <= 32 * 64 * 64 * 3 / 4  # "batched_mm" copies 12 experts of 32


@pytest.mark.parametrize(("family", "implementation"), EVERY_WAY)
def test_an_adapter_for_each_row(family, implementation):
    model = built(family, implementation)
    inputs, adapters = batch(family, rows=4, tokens=4), adapters_for(model, 2)
    check_rows(Case(model, adapters[0], (), inputs), adapters[1:], [1, -1, 0, 1])
    got = lx.bind(model, lx.stack(adapters).select([1, -1, 0, 1]))(**inputs).logits
    assert_near(got[2], dense_model(model, adapters[0])(**inputs).logits[2])


@pytest.mark.parametrize("form", [None, *FORMS])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4"])
def test_an_adapter_or_a_mixture_for_each_token(family, mixed, form, monkeypatch):
    if form is not None:
        force(monkeypatch, form)
    model, lengths = built(family, "eager" if family == "llama4" else "auto"), [5, 2, 3, 4]
    adapters = adapters_for(model, 3)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    inputs = batch(family, rows=1, tokens=14) | {"position_ids": positions}
    ids, weights = torch.tensor([[2, 0], [-1, 1], [0, 1], [1, 1]]), torch.randn(4, 2)
    ids, weights = [t.repeat_interleave(torch.tensor(lengths), 0)[None] for t in (ids, weights)]
    choice = (ids, weights) if mixed else (ids[..., 0],)
    check_packed(Case(model, adapters[0], (), inputs), adapters[1:], *choice)


def test_every_shape_of_choice():
    model, inputs = built("mixtral"), batch("mixtral")
    adapters, forward = adapters_for(model, 3), lx.functional(model)
    bank, strengths = lx.stack(adapters), torch.tensor([0.5, 2.0, -1.0])
    mixture = lx.combine(adapters[1:], [0.3, -0.6])
    for selection, alone in [
        (bank.select(1), [adapters[1]] * 3),
        (bank.select([2, 2, 0]), [adapters[2], adapters[2], adapters[0]]),
        (lx.scale(bank.select(1), strengths), [lx.scale(adapters[1], s) for s in strengths]),
        (lx.scale(adapters[0], strengths), [lx.scale(adapters[0], s) for s in strengths]),
        (bank.mix([1, 2], [0.3, -0.6]), [mixture] * 3),
        (
            bank.mix([[1, 2], [0, -1], [-1, -1]], [[0.3, -0.6], [1, 5], [1, 1]]),
            [mixture, adapters[0], None],
        ),
    ]:
        rows = [(dense_model(model, a) if a else model)(**inputs).logits for a in alone]
        assert_near(forward(selection, **inputs), torch.stack([rows[i][i] for i in range(3)]))


def test_one_graph_serves_every_choice():
    model, inputs = built("qwen3_moe", num_hidden_layers=1), batch("qwen3_moe")
    adapters, eager = adapters_for(model, 3), lx.functional(model)
    forward = compiled(eager)
    with max_graphs(1):
        for _ in range(3):
            ids, weights = torch.randint(-1, 3, (3, 5, 2)), torch.randn(3, 5, 2)
            got, expected = [
                f(lx.stack(adapters).mix(ids, weights), **inputs) for f in (forward, eager)
            ]
            assert_near(got, expected)
            assert_near(gradients(got, adapters[1]), gradients(expected, adapters[1]))


def test_a_serving_bank_through_generate():
    model, ids = built("qwen3_moe"), batch("qwen3_moe")["input_ids"]
    adapters = [
        *adapters_for(model, rank=2),
        *adapters_for(model, targets="q_proj", experts=False, rank=3),
    ]
    bank = lx.Bank.empty(model, slots=3, rank=4, experts=True)
    for slot, adapter in enumerate(adapters):
        bank.set_(slot, adapter)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": 2}
    got = lx.bind(model, bank.select([0, 1, 2])).generate(ids, **options)
    for row, alone in enumerate([*(dense_model(model, a) for a in adapters), model]):
        assert got[row].tolist() == alone.generate(ids, **options)[row].tolist()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_a_trained_base(reentrant):
    model, inputs = built("mixtral").train(), batch("mixtral")
    (adapter,) = adapters_for(model)
    model.requires_grad_()
    plain, stack = (
        lx.functional(model)(adapter, **inputs),
        model.model.layers[0].mlp.experts.down_proj,
    )
    expected = torch.autograd.grad(plain.logits.std(), [stack, *adapter.parameters()])
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    lx.functional(model)(adapter, **inputs).logits.std().backward()
    assert_near([t.grad for t in (stack, *adapter.parameters())], expected)


@pytest.mark.parametrize("compute_dtype", [None, torch.float32])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[:3])
def test_half_precision(implementation, autocast, compute_dtype):
    experts = built("gpt_oss", implementation).model.layers[0].mlp.experts
    (adapter,) = adapters_for(experts, rank=8, compute_dtype=compute_dtype)
    x, chosen, weights = torch.randn(9, 16), torch.rand(9, 3).argsort()[:, :2], torch.rand(9, 2)
    expected = dense_model(experts, adapter)(x, chosen, weights)
    if not autocast:
        experts, x, weights = experts.bfloat16(), x.bfloat16(), weights.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        got = lx.functional(experts)(adapter, x, routing_weights=weights, router_indices=chosen)
    assert got.dtype == x.dtype
    assert_near(got.float(), expected, 3e-2)
    assert_near(gradients(got.float(), adapter), gradients(expected, adapter), 3e-2)


class Doubling(Qwen3MoeExperts):
    def forward(self, *args):
        return 2 * super().forward(*args)


@moe.use_experts_implementation
class Decorated(nn.Module):
    def forward(self, x, chosen, weights):
        return x @ self.gate_up_proj.sum(0)[:12].T @ self.down_proj[0].T


@pytest.mark.parametrize(
    "change", ["subclass", "own eager forward", "registered", "replaced stack"]
)
def test_experts_that_may_compute_anything_run_their_own_forward(change, monkeypatch):
    model, inputs = built("qwen3_moe", "eager"), batch("qwen3_moe")
    experts, (adapter,) = model.model.layers[1].mlp.experts, adapters_for(model)
    if change == "registered":

        def halved(*args):
            return moe.batched_mm_experts_forward(*args) / 2

        monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._local_mapping, "halved", halved)
        model.set_experts_implementation("halved")
    elif change == "replaced stack":
        value = torch.randn_like(experts.down_proj).requires_grad_()
        key = "model.layers.1.mlp.experts.down_proj"
        adapter = lx.Adapter({**adapter, key: lx.Replacement(value, True)})
    else:
        experts.__class__ = Doubling if change == "subclass" else Decorated
    check_dense(Case(model, adapter, (), inputs))
    forward = lx.functional(model)
    with pytest.warns(lx.LoraWarning, match=r"layers\.\d\.mlp\.experts"):
        got = forward(lx.stack([adapter] * 2).select([0, 1, 0]), **inputs).logits
    assert_near(got, forward(adapter, **inputs).logits)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_per_example_gradients_take_one_pass(family):
    model, ids = built(family), batch(family, rows=4)["input_ids"]
    (adapter,), forward, calls = adapters_for(model, 1, "q_proj"), lx.functional(model), []

    def losses(value, ids):
        calls.append(len(ids))
        return forward(value, ids).logits.square().mean((1, 2))

    got = lx.per_example_grads(losses, adapter, ids)
    assert calls == [4]
    for row in range(4):
        loss = dense_model(model, adapter)(ids[row : row + 1]).logits.square().mean()
        expected = torch.autograd.grad(loss, list(adapter.parameters()))
        assert_near([t[row] for t in got.parameters()], expected)


def test_pefts_all_linear_takes_the_router_too_and_may_differ_by_row():
    model, inputs = built("qwen3_moe"), batch("qwen3_moe")
    wrapped = trained_with_peft(model, target_modules="all-linear")
    adapter = lx.load(wrapped, model)
    assert list(adapter) == list(lx.init(model, experts=True, parameters="gate.weight"))
    got = lx.functional(model)(lx.stack([adapter] * 2).select([1, -1, 0]), **inputs).logits
    assert_near([got[::2], got[1]], [wrapped(**inputs).logits[::2], model(**inputs).logits[1]])


def test_a_class_that_is_not_known_stays_right():
    config = transformers.JetMoeConfig(**DECODER | EXPERTS, kv_channels=4)
    model = transformers.JetMoeForCausalLM(config).eval().requires_grad_(False)
    check_dense(Case(model, adapters_for(model, rank=2)[0], (), batch("jetmoe")))


def test_experts_that_get_only_some_of_the_tokens_run_once_for_each_adapter():
    """Four of the six tokens are text. That is a multiple of the rows, but they have 3 and 1."""
    config = transformers.Ernie4_5_VLMoeTextConfig(
        **DECODER | {"hidden_size": 32},
        moe_intermediate_size=[8, 4],
        moe_num_experts=4,
        moe_k=2,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]},
    )
    model = transformers.Ernie4_5_VLMoeTextModel(config).eval().requires_grad_(False)
    adapters, inputs = adapters_for(model, 2), batch("ernie", 2, 3)
    inputs["moe_mm_token_type_ids"] = torch.tensor([[0, 0, 0], [0, 1, 1]])
    check_dense(Case(model, adapters[0], (), inputs))
    forward = lx.functional(model)
    with pytest.warns(lx.LoraWarning, match="equal shares"):
        got = forward(lx.stack(adapters).select([0, 1]), **inputs)[0]
    assert_near(got, torch.stack([forward(a, **inputs)[0][i] for i, a in enumerate(adapters)]))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[:3])
def test_torch_func(implementation):
    model, inputs = built("mixtral", implementation), batch("mixtral")
    (adapter,), forward = adapters_for(model), lx.functional(model)
    got = torch.func.grad(lambda a: forward(a, **inputs).logits.std())(adapter)
    loss = dense_model(model, adapter)(**inputs).logits.std()
    assert_near(list(got.parameters()), torch.autograd.grad(loss, list(adapter.parameters())))


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_call_never_waits_for_the_device(implementation, tokens):
    """A tensor on the meta device has no values, so waiting for one raises."""
    experts = built("gpt_oss", implementation).model.layers[0].mlp.experts
    bank = lx.stack([a.to("meta") for a in adapters_for(experts, 3, rank=8)])
    forward = lx.functional(experts.to("meta", torch.bfloat16), row_axis=0)
    x = torch.empty(tokens, 16, dtype=torch.bfloat16, device="meta")
    chosen = torch.empty(tokens, 2, dtype=torch.long, device="meta")
    y = forward(bank.select(torch.arange(tokens) % 3), x, chosen, x[:, :2])
    assert (y.shape, y.dtype, y.requires_grad) == (x.shape, x.dtype, True)
