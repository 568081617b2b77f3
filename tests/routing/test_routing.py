"""An adapter, a switch and a strength for each token, and mixtures."""

import pytest
import torch
import transformers as T
from torch import nn

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, max_graphs, randomized
from lora_fx.testing._blocks import Chain
from tests.helpers.adapters import mixed
from tests.helpers.memory import Largest
from tests.helpers.scalars import P, Q, Wrapper, chain, compiled, grads, one, unit, values
from tests.helpers.zoo import TEXT, batch, build, frozen, static_cache

BACKENDS = [None, "aot_eager"]


def gradients(y, adapters):
    probe = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    trained = [t for adapter in adapters for t in adapter.parameters()]
    return torch.autograd.grad((y * probe).sum(), trained, materialize_grads=True)


def packed(lengths, slots):
    """Texts of these lengths, one padding-free row of them all, and each token's slot."""
    texts = [batch("llama", 1, n, seed)["input_ids"] for seed, n in enumerate(lengths)]
    collate = T.DataCollatorWithFlattening(return_tensors="pt")
    inputs = collate([{"input_ids": text[0].tolist()} for text in texts])
    del inputs["labels"]
    return texts, inputs, torch.tensor(slots).repeat_interleave(torch.tensor(lengths))[None]


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_choice_of_tokens_is_one_graph(backend):
    forward, bank = compiled(lx.functional(chain()), backend), lx.stack({"p": P(), "q": Q()})
    choices = [[["p", "q", None], ["q", "q", "p"]], torch.tensor([[1, -1, -1], [0, 0, 0]])]
    with max_graphs(1):
        got = [values(forward(bank.select(ids), torch.ones(2, 3, 1))) for ids in choices]
    assert got == [[3, 7, 1, 7, 7, 3], [7, 1, 1, 3, 3, 3]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_ids_switches_and_strengths_combine_by_row_and_by_token(backend):
    forward, bank = compiled(lx.functional(chain()), backend), lx.stack([P(), Q()])
    x, on = torch.ones(2, 3, 1), torch.tensor([[True, False, True], [False, True, True]])
    strengths = torch.tensor([[0.5, 1, 2], [1, 0, 0.5]], requires_grad=True)
    assert values(forward(P(), x, enabled=on)) == [3, 1, 3, 1, 3, 3]
    assert values(forward(lx.scale(P(), strengths), x)) == [2, 3, 5, 3, 1, 2]
    y = forward(lx.scale(bank.select([0, 1]), strengths), x, enabled=on)
    assert values(y) == [2, 1, 5, 1, 1, 4]
    assert values(*torch.autograd.grad(y.sum(), strengths)) == [2, 0, 2, 0, 6, 6]
    y = forward(bank.select([[0, 1, 0]] * 2), x, enabled=torch.tensor([False, True]))
    assert values(y) == [1, 1, 1, 3, 7, 3]


@pytest.mark.parametrize(
    ("ids", "enabled"),
    [
        ([[0, 1]] * 2, True),
        ([[0, 1, 0]], True),
        ([[0, 1, 0]] * 2, torch.ones(2, 4, dtype=torch.bool)),
        ([[0, 1, 0]] * 2, torch.ones(3, dtype=torch.bool)),
    ],
)
def test_a_choice_of_another_shape_is_refused(ids, enabled):
    selection = lx.stack([P(), Q()]).select(ids)
    with pytest.raises(lx.RowError, match="tokens"):
        lx.functional(chain())(selection, torch.ones(2, 3, 1), enabled=enabled)


@pytest.mark.parametrize(
    ("family", "full"),
    [("llama", ["norm", "lm_head", "embed_tokens"]), ("gpt2", "c_fc"), ("gemma", "embed_tokens")],
)
def test_a_packed_sequence_is_as_it_is_alone(family, full):
    model = build(family)
    tables = lambda path, module: isinstance(module, nn.Embedding)  # noqa: E731
    banks = [mixed(model, None), [randomized(lx.init(model, full=full), s, 0.1) for s in (0, 1)]]
    banks[0] += [] if family == "llama" else [randomized(lx.init(model, "lm_head"))]
    banks.append([randomized(lx.init(model, tables, rank=rank), rank) for rank in (2, 3)])
    banks[1].append(randomized(lx.init(model, exclude=full)))
    for adapters in banks[family == "gemma" :]:
        adapters = adapters[:5]
        slots = [*range(len(adapters)), -1, 0]
        texts, inputs, ids = packed([7, 2, 5, 1, 9, 4, 3][: len(slots)], slots)
        got = lx.functional(model)(lx.stack(adapters).select(ids), **inputs, use_cache=False).logits
        alone = [model if i < 0 else dense_model(model, adapters[i]) for i in slots]
        expected = torch.cat([m(text).logits for m, text in zip(alone, texts, strict=True)], 1)
        assert_near(got, expected)
        assert_near(gradients(got, adapters), gradients(expected, adapters))


@pytest.mark.parametrize("how", ["reentrant", "checkpointed", "bound", "blocks", "compiled"])
def test_packed_training_however_the_model_is_run(how):
    model = build("llama", num_hidden_layers=1)
    adapters = [randomized(lx.init(model, ["q_proj", "down_proj"], rank=4), s) for s in range(2)]
    texts, inputs, ids = packed([7, 9, 5], [1, 0, 1])
    alone = [
        dense_model(model, adapters[i])(t).logits for i, t in zip([1, 0, 1], texts, strict=True)
    ]
    forward, selection = lx.functional(model), lx.stack(adapters).select(ids)
    if how in ("reentrant", "checkpointed"):
        model.train().activation_checkpointing_enable({"use_reentrant": how == "reentrant"})
    elif how == "blocks":
        lx.compile_blocks(model, backend="aot_eager", fullgraph=True)
    elif how == "compiled":
        forward = compiled(forward, "aot_eager")
    if how == "bound":
        got = lx.bind(model, selection)(**inputs, use_cache=False).logits
    else:
        got = forward(selection, **inputs, use_cache=False).logits
    trained = [t for adapter in adapters for t in adapter.parameters()]
    expected = torch.autograd.grad(torch.cat(alone, 1).square().sum(), trained)
    got.square().sum().backward()
    assert_near(got, torch.cat(alone, 1))
    assert_near([t.grad for t in trained], expected)


def test_compiled_blocks_do_not_compile_again_for_each_length():
    model = nn.Sequential(*(Chain(nn.Linear(4, 4)) for _ in range(2))).requires_grad_(False)
    adapters = [randomized(lx.init(model, rank=4), seed) for seed in range(3)]
    dense, forward = [dense_model(model, a) for a in adapters], lx.functional(model, row_axis=0)
    lx.compile_blocks(model, backend="aot_eager", fullgraph=True)
    with max_graphs(2):
        for length in (19, 33, 12, 70):
            x, ids = torch.randn(1, length, 4, requires_grad=True), torch.randint(3, (1, length))
            expected = torch.stack([dense[i](t) for i, t in zip(ids[0], x[0], strict=True)])
            assert_near(forward(lx.stack(adapters).select(ids), x)[0], expected)


@pytest.mark.parametrize("kept", [1, 3, 9, torch.tensor([4, 0, 2]), torch.arange(5).flip(0)])
def test_the_head_follows_logits_to_keep(kept):
    model, inputs = build("qwen2"), batch("qwen2", rows=2)
    parts = [{"targets": ["v_proj", "lm_head"]}, {"full": "lm_head"}]
    bank = lx.stack([randomized(lx.init(model, **part)) for part in parts])
    selection, forward = bank.select([[0, 1, 1, -1, 0], [1, 0, -1, 0, 1]]), lx.functional(model)
    every = forward(selection, **inputs).logits
    expected = every[:, kept] if torch.is_tensor(kept) else every[:, -kept:]
    assert_near(forward(selection, **inputs, logits_to_keep=kept).logits, expected)


def test_tokens_are_found_where_a_model_folds_them_or_puts_time_first():
    selection, x = lx.stack([P("fc"), Q("fc")]).select([[0, 1], [-1, 0]]), torch.ones(2, 2, 1)
    folded = Wrapper(lambda m, x: m.fc(x.reshape(-1, 1)).reshape(x.shape), fc=unit())
    time_first = Wrapper(lambda m, x: m.fc(x.transpose(0, 1)).transpose(0, 1), fc=unit())
    for model, axis in ((folded, 0), (time_first, 1)):
        with pytest.raises(lx.RowError, match="row_axis"):
            lx.functional(model)(selection, x)
        assert values(lx.functional(model, row_axis=axis)(selection, x)) == [3, 7, 1, 3]


@pytest.mark.parametrize(
    ("family", "options", "path"),
    [
        ("bert", {}, "pooler"),
        ("t5", {}, "decoder"),
        ("mixtral", {"targets": None, "parameters": "gate.weight"}, "gate"),
    ],
)
def test_a_layer_that_does_not_follow_the_tokens_raises(family, options, path):
    model, inputs = build(family), batch(family)
    if family == "t5":  # as many as the encoder's, so that no shape gives it away
        inputs["decoder_input_ids"] = inputs["input_ids"]
    on = inputs["input_ids"] % 2 == 0
    with pytest.raises(lx.RowError, match=path):
        lx.functional(model, row_axis=0)(lx.init(model, **options), **inputs, enabled=on)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.Conv1d(3, 3, 1), {"targets": ""}),
        (nn.GRU(3, 3, batch_first=True), {"targets": None, "full": ""}),
        (nn.LayerNorm((3, 3)), {"targets": None, "full": ""}),
    ],
)
def test_a_layer_that_mixes_tokens_raises(layer, options):
    adapter = lx.init(layer.requires_grad_(False), **options)
    on = torch.tensor([[True, False, True]] * 2)
    with pytest.raises(lx.RowError, match="cannot differ by token"):
        lx.functional(layer, row_axis=0)(adapter, torch.ones(2, 3, 3), enabled=on)


def greedy(model, bank, prompt, ids, count):
    """Decoding without `generate` or a cache, with each row's last id written out by hand."""
    for _ in range(count):
        logits = lx.functional(model)(bank.select(ids), prompt, use_cache=False).logits
        prompt = torch.cat([prompt, logits[:, -1:].argmax(-1)], 1)
        ids = torch.cat([ids, ids[:, -1:]], 1)
    return prompt


@pytest.fixture
def decoding():
    model = build("qwen2", eos_token_id=None)
    targets = ["k_proj", "v_proj", "up_proj", "lm_head"]
    bank = lx.stack([randomized(lx.init(model, targets), seed).detach() for seed in range(2)])
    ids = torch.tensor([[0, 0, -1, 1, 1], [-1, 1, 1, 1, 0], [1, 0, 0, 0, -1]])
    prompt = batch("qwen2")["input_ids"]
    prompt[0, 3:] = prompt[0, :2]  # something for prompt lookup to find
    return model, bank, prompt, ids


@pytest.mark.parametrize("how", ["cache", "no cache", "static", "embeddings", "lookup", "prefix"])
def test_new_tokens_take_each_rows_last_value(decoding, how):
    model, bank, prompt, ids = decoding
    prompt, ids = (prompt[:1], ids[:1]) if how == "lookup" else (prompt, ids)
    expected, bound = greedy(model, bank, prompt, ids, 6), lx.bind(model, bank.select(ids))
    options = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), "max_new_tokens": 6}
    if how == "no cache":
        options["use_cache"] = False
    elif how == "static":
        options = static_cache() | options
    elif how == "embeddings":
        options["inputs_embeds"] = model.model.embed_tokens(options.pop("input_ids"))
    elif how == "lookup":
        options["prompt_lookup_num_tokens"] = 4
    elif how == "prefix":
        output = lx.functional(model)(bank.select(ids[:, :2]), prompt[:, :2], use_cache=True)
        (cache,) = [value for value in output.values() if isinstance(value, T.Cache)]
        options["cache"] = cache
    assert bound.generate(**options)[:, -6:].tolist() == expected[:, -6:].tolist()
    assert "prepare_inputs_for_generation" not in vars(bound)


def test_beams_keep_their_rows_choice(decoding):
    model, bank, prompt, ids = decoding
    options = {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 2}
    forward = lx.functional(model)
    got = forward.generate(bank.select(ids), prompt, **options)
    alone = [
        forward.generate(bank.select(i[None]), row[None], use_cache=False, **options)
        for i, row in zip(ids, prompt, strict=True)
    ]
    assert got.tolist() == torch.cat(alone).tolist()
    assert got.tolist() != forward.generate(bank.select(ids[:, -1]), prompt, **options).tolist()


def test_generate_refuses_what_it_cannot_follow(decoding):
    model, bank, prompt, ids = decoding
    with pytest.raises(lx.RowError, match="4 tokens"):
        lx.bind(model, bank.select(ids[:, :4])).generate(prompt, max_new_tokens=2)
    with pytest.raises(lx.RowError, match="prefill_chunk_size"):
        lx.bind(model, bank.select(ids)).generate(prompt, max_new_tokens=2, prefill_chunk_size=2)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [([3, 1, 1], [3, 1, 7, 7, 7]), ([1, 1, 1, 1], [3, 1, 7, 7]), ([3, 4], [3, 1, 7, 3, 1, 7, 7])],
)
def test_a_generate_of_the_models_own(steps, expected):
    class Loop(nn.Sequential):
        def generate(self, x, steps):
            return torch.cat([self(torch.ones(1, count, 1)) for count in steps], 1)

    bound = lx.bind(Loop(unit()), lx.stack([P(), Q()]).select([[0, -1, 1]]), row_axis=0)
    assert values(bound.generate(torch.ones(1, 3, 1), steps)) == expected
    with pytest.raises(lx.RowError, match="step of 3 tokens"):
        bound.generate(torch.ones(1, 3, 1), [3, 3])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mixture_and_the_gradients_of_its_weights(backend):
    forward, p, q = compiled(lx.functional(chain()), backend), P(), Q()
    weights = torch.tensor([0.5, 0.5], requires_grad=True)
    y = forward(lx.stack([p, q]).mix([0, 1], weights), one())
    y.sum().backward()
    assert (values(y), values(weights.grad), grads(p), grads(q)) == (
        [5],
        [2, 6],
        [1, 0.5],
        [1.5, 1],
    )
    bank, x = lx.stack([p, q]), torch.ones(2, 3, 1)
    by_row = bank.mix([[0, 1], [1, -1]], [[1, -1], [0.5, 9]])
    on = torch.tensor([[True, False, True], [True, True, False]])
    assert values(forward(by_row, x, enabled=on)) == [-3, 1, -3, 4, 4, 1]
    assert values(forward(lx.scale(by_row, torch.tensor([0.5, 2])), x)) == [-1] * 3 + [7] * 3


def test_a_mixture_on_a_real_model_is_what_combine_gives():
    model, inputs = build("gpt2"), batch("gpt2")
    options = [{"rank": 2, "alpha": 5}, {"lora_bias": True}, {"targets": ["wte", "c_fc"]}]
    adapters = [randomized(lx.init(model, **o), seed, 0.1) for seed, o in enumerate(options)]
    ids, weights = torch.tensor([[0, 1], [2, 0], [1, 1]]), torch.randn(3, 2, requires_grad=True)
    blends = [
        lx.combine([adapters[i] for i in row], w) for row, w in zip(ids, weights, strict=True)
    ]
    expected = torch.stack(
        [dense_model(model, b)(**inputs).logits[r] for r, b in enumerate(blends)]
    )
    trained = [weights, *(t for adapter in adapters for t in adapter.parameters())]
    wanted = torch.autograd.grad(expected.square().sum(), trained)
    for choice in ((ids, weights), [t[:, None].expand(3, 5, 2) for t in (ids, weights)]):
        got = lx.functional(model)(lx.stack(adapters).mix(*choice), **inputs).logits
        assert_near(got, expected)
        assert_near(torch.autograd.grad(got.square().sum(), trained), wanted)


@pytest.mark.parametrize("shape", [(32,), (32, 2)])
@pytest.mark.parametrize("vocabulary", [1000, 1001])
def test_a_whole_head_or_table_is_not_copied_for_each_row(vocabulary, shape):
    model = nn.Sequential(nn.Embedding(vocabulary, 64), nn.Linear(64, vocabulary))
    template = lx.init(model.requires_grad_(False), None, full=["0", "1"])
    adapters = [randomized(template, seed) for seed in range(3)]
    x, ids = torch.randint(vocabulary, (32, 2)), torch.randint(-1, 3, shape)
    forward, selection = lx.functional(model, row_axis=0), lx.stack(adapters).select(ids)
    with Largest() as largest:
        got = forward(selection, x)
        got.sum().backward()
        forward(adapters[0], x, enabled=ids >= 0).sum().backward()
    assert largest.size <= 3 * 64 * vocabulary  # the bank's own size
    each = torch.stack([*(dense_model(model, a)(x) for a in adapters), model(x)])
    slots = ids.view(32, -1).expand(32, 2)
    assert_near(got, each[slots, torch.arange(32)[:, None], torch.arange(2)])


@pytest.mark.parametrize("subclass", [False, True])
def test_a_whole_embeddings_padding_row_gets_no_gradient(subclass):
    class Doubled(nn.Embedding):
        def forward(self, x):
            return 2 * super().forward(x)

    model = (Doubled if subclass else nn.Embedding)(5, 3, padding_idx=1).requires_grad_(False)
    adapter, x = lx.init(model, None, full=""), torch.tensor([[1, 2, 1], [3, 1, 2]])
    forward, on = lx.functional(model, row_axis=0), torch.tensor([True, False])
    for y in (forward(lx.stack([adapter]).select([0, -1]), x), forward(adapter, x, enabled=on)):
        (grad,) = torch.autograd.grad(y.sum(), list(adapter.parameters()))
        assert grad[:, 0].tolist() == [0, 0, 1 + subclass, 0, 0]


def test_mambas_time_step_has_rows_and_tokens():
    model = frozen(T.MambaForCausalLM, **TEXT, hidden_size=8, num_hidden_layers=1, state_size=4)
    adapters = [randomized(lx.init(model, ["dt_proj", "in_proj"]), s, 1.0) for s in range(2)]
    x, bank = batch("llama", rows=2)["input_ids"], lx.stack(adapters)
    expected = torch.stack([dense_model(model, a)(x).logits[i] for i, a in enumerate(adapters)])
    for ids in ([0, 1], [[0] * 5, [1] * 5]):
        got = lx.functional(model)(bank.select(ids), x).logits
        assert_near(got, expected)
    assert_near(gradients(got, adapters), gradients(expected, adapters))


@pytest.mark.parametrize("by_token", [False, True])
def test_an_export_takes_any_number_of_rows_and_tokens(by_token):
    model = nn.Sequential(nn.Linear(8, 12)).requires_grad_(False)
    bank = lx.stack([randomized(lx.init(model, rank=4), seed).detach() for seed in range(3)])
    forward = lx.functional(model, row_axis=0)

    class Served(nn.Module):
        def forward(self, x, ids):
            return forward(bank.select(ids), x)

    def inputs(*shape):
        return torch.randn(*shape, 8), torch.randint(-1, 3, shape[: 1 + by_token])

    sizes = [torch.export.Dim(name, min=2) for name in ("rows", "tokens")]
    dynamic = dict(enumerate(sizes)), dict(enumerate(sizes[: 1 + by_token]))
    program = torch.export.export(Served(), inputs(3, 5), dynamic_shapes=dynamic).module()
    for given in (inputs(6, 6), inputs(2, 40)):
        assert_near(program(*given), Served()(*given))
