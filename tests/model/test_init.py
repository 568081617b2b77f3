"""Making adapters, and the adapter as a value."""

import copy
import pickle
import re
import warnings

import pytest
import torch
from torch import nn

import lora_fx as lx
from lora_fx.testing import Case, assert_near, check_laws, dense_model, randomized
from tests.helpers.scalars import P, chain, grads, one
from tests.helpers.zoo import batch, build


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dora": True, "targets": ["q_proj", "embed_tokens"]},
        {"lora_bias": True, "bias": "all"},
        {"full": ["lm_head", "norm"]},
        {"tokens": [4, 9, 17]},
        {"targets": "embed_tokens", "tie": True},
        {"targets": None, "parameters": ["down_proj.weight"]},
    ],
)
def test_a_new_adapter_changes_no_output(options):
    model, inputs = build("llama", attention_bias=True), batch("llama")
    assert_near(lx.functional(model)(lx.init(model, **options), **inputs), model(**inputs), 1e-6)


def test_every_way_of_naming_targets():
    model, expected = build("llama"), [f"model.layers.{i}.self_attn.q_proj" for i in range(2)]
    forms = ["q_proj", ["self_attn.q_proj"], re.compile(r".*\.q_proj"), lambda p, _: "q_proj" in p]
    assert [list(lx.init(model, form)) for form in forms] == [expected] * 4
    assert len(lx.init(model)) == 14
    assert len(lx.init(model, exclude="layers.0", full="mlp")) == 4 + 6
    assert "classifier" not in lx.init(build("bert"))


def test_bare_token_ids_go_to_the_input_embedding_and_not_to_its_namesakes():
    model = build("llama")
    model.draft = nn.ModuleDict({"model": nn.ModuleDict({"embed_tokens": nn.Embedding(8, 4)})})
    model.requires_grad_(False)
    assert set(lx.init(model, None, tokens=[5])) == {"model.embed_tokens", "lm_head"}  # tied
    assert "draft.model.embed_tokens" in lx.init(model, None, tokens={"embed_tokens": [5]})


def test_rank_and_alpha_per_layer():
    adapter = lx.init(chain(3), rank={"0": 4, "*": 9}, alpha={"1": 3, "*": 8}, rslora=True)
    assert [(f.a.shape[0], f.scale.item()) for f in adapter.values()] == [
        (4, 4),
        (9, 1),
        (9, pytest.approx(8 / 3)),
    ]
    assert lx.init(chain(), rank=4)["0"].scale == 1


def test_a_generator_decides_the_values_and_leaves_the_global_one_alone():
    model, state = build("llama"), torch.get_rng_state()
    first, second = [lx.init(model, generator=torch.Generator().manual_seed(3)) for _ in range(2)]
    assert_near(first.tensors, second.tensors, 0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["q_prj", "nope"]}, r"(?s)'q_prj'.*did you mean 'q_proj'.*'nope'"),
        ({"targets": re.compile("q_proj")}, "whole path"),
        ({"targets": ".*q_proj"}, "compile a regular expression"),
        ({"targets": "norm"}, "LlamaRMSNorm is not"),
        ({"targets": []}, "nothing is left"),
        ({"targets": 3}, "must be names"),
        ({"rank": 0}, "positive integer"),
        ({"rank": 2.5}, "positive integer"),
        ({"rank": {"qproj": 2}}, "did you mean"),
        ({"alpha": float("nan")}, "finite"),
        ({"dropout": 1}, "below 1"),
        ({"compute_dtype": "float32"}, "torch.dtype"),
        ({"bias": "some"}, "lora_only"),
        ({"dora": True, "lora_bias": True}, "DoRA cannot"),
        ({"tokens": [3, 99]}, "from 0 to 60"),
        ({"parameters": "norm.weight"}, "2 or 3 axes"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(lx.LoraError, match=message):
        lx.init(build("llama"), **options)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Embedding(5, 4, max_norm=1.0), "max_norm"),
        (nn.MultiheadAttention(4, 2, kdim=3), "kdim"),
        (nn.Conv1d(6, 6, 1, groups=3), "multiple"),
        (nn.LazyLinear(3), "lazy"),
    ],
)
def test_layers_that_cannot_be_adapted(layer, message):
    with pytest.raises(lx.LoraError, match=message):
        lx.init(layer, "")


def test_an_adapter_for_another_model_lists_every_problem():
    adapter = lx.init(build("llama", hidden_size=24, num_hidden_layers=3), "q_proj")
    for use in (
        lambda m: lx.functional(m)(adapter, **batch("llama")),
        lambda m: lx.bind(m, adapter),
    ):
        with pytest.raises(
            lx.MismatchError, match=r"(?s)layers.0.*\(rank, 16\).*layers.2.*no such layer"
        ):
            use(build("llama"))


@pytest.mark.parametrize("call", [lambda f: f(one()), lambda f: f(P(), one(), enabled=0.5)])
def test_bad_arguments_to_forward(call):
    with pytest.raises(lx.OptionError):
        call(lx.functional(chain()))


def test_init_warns_once_and_never_freezes():
    model = nn.Linear(3, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lx.init(model), lx.init(model)
    assert [w.category for w in caught] == [lx.LoraWarning]
    assert model.weight.requires_grad


def test_an_adapter_is_an_immutable_mapping():
    adapter = lx.init(nn.Sequential(nn.Linear(5, 3)).requires_grad_(False), rank=2)
    assert repr(adapter) == "Adapter(1 entries, rank 2, 16 parameters)"
    assert [(n, t.shape) for n, t in adapter.named_parameters()] == [
        ("0.a", (2, 5)),
        ("0.b", (3, 2)),
    ]
    with pytest.raises(TypeError):
        adapter["1"] = adapter["0"]
    with pytest.raises(AttributeError):
        adapter.tensors = ()
    with pytest.raises(lx.MismatchError, match=r"1\.a"):
        adapter.map(torch.add, P("0", "1"))
    with pytest.raises(lx.OptionError, match=r"got \(2, 5\) and \(2, 3\)"):
        lx.Adapter({"0": lx.Factors(torch.ones(2, 5), torch.ones(2, 3), 1)})


@pytest.mark.parametrize(
    "duplicate",
    [
        lx.Adapter.clone,
        copy.deepcopy,
        lambda a: pickle.loads(pickle.dumps(a)),
        lambda a: a.to(torch.float64),
    ],
)
def test_copies_are_independent_and_trainable(duplicate):
    original = P()
    twin = duplicate(original)
    lx.functional(chain())(twin, one()).backward()
    assert grads(twin) == [2, 1]
    torch.optim.SGD(twin.parameters(), lr=1).step()
    assert (original["0"].b.item(), original["0"].b.grad) == (2, None)


def test_dropout_follows_the_models_mode_and_keeps_the_mean():
    model, x = chain(), one(20_000)
    forward, p = lx.functional(model), P(dropout=0.25)
    y = forward(p, x)
    assert y.unique().tolist() == pytest.approx([1, 1 + 2 / 0.75])
    assert y.mean().item() == pytest.approx(3, abs=0.04)
    model.eval()
    assert forward(p, x).unique().tolist() == [3]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_with_every_option(batch_first, extras, need_weights):
    layer = nn.MultiheadAttention(6, 2, 0, not extras, extras, extras, batch_first=batch_first)
    adapter = randomized(lx.init(layer.requires_grad_(False), dora=extras))
    q, k, v = [torch.randn(3, n, 6).transpose(0, 1 - batch_first) for n in (4, 5, 5)]
    padding, mask = (
        torch.arange(5) > torch.tensor([[2], [4], [3]]),
        torch.rand(6, 4, 5) < torch.arange(5) / 9,
    )
    calls = [
        ((q, k, v, padding), {"attn_mask": mask, "average_attn_weights": extras}),
        ((q, k, k), {"attn_mask": torch.randn(4, 5)}),
        ((q[0], k[0, :3], v[0, :3]), {}),
    ]
    for args, kwargs in calls:
        expected = dense_model(layer, adapter)(*args, need_weights=need_weights, **kwargs)
        assert_near(
            lx.functional(layer)(adapter, *args, need_weights=need_weights, **kwargs), expected
        )


def test_a_registered_layer_kind_obeys_the_laws():
    class Flipped(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(5, 3), requires_grad=False)

        def forward(self, x):
            return x @ self.kernel

    class FlippedRule(lx.Rule):
        weight_name = "kernel"

        def shape(self, module):
            return module.kernel.shape[1], module.kernel.shape[0]

        def to_matrix(self, module, weight):
            return weight.T

        def from_matrix(self, module, matrix):
            return matrix.T

    lx.register(Flipped, FlippedRule())
    model = nn.Sequential(Flipped())
    check_laws(Case(model, randomized(lx.init(model, dora=True)), (torch.randn(4, 5),)))
