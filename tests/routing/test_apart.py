"""Where rows cannot be followed, a part runs once for each adapter, or the call says why not."""

import inspect
import string

import pytest
import torch
import transformers as T
from torch import nn

import lora_fx as lx
from lora_fx._integrations.transformers import pipelines
from lora_fx.testing import assert_near, dense_model, randomized
from tests.helpers.scalars import P, Q, Wrapper, grads, unit, values
from tests.helpers.zoo import TEXT, batch, build, frozen

SLOWER = "once for each adapter"


def folding(**more):
    return Wrapper(lambda m, x: m.fc(x.reshape(-1, 1)).reshape(x.shape), fc=unit(), **more)


def test_a_model_of_unknown_layout_is_right_and_warns_once():
    p, q, forward = P("fc"), Q("fc"), lx.functional(folding())
    selection, x = lx.stack([p, q]).select([0, 1, -1, 0]), torch.ones(4, 2, 1)
    with pytest.warns(lx.LoraWarning, match=f"{SLOWER}.*'fc'"):
        forward(selection, x)
    y = forward(selection, x)
    assert values(y) == [3, 3, 7, 7, 1, 1, 3, 3]
    y.sum().backward()
    assert (grads(p), grads(q)) == ([8, 4], [6, 4])


def test_a_mixture_a_switch_and_time_first_inputs_take_the_way_out_too():
    bank, forward = lx.stack([P("fc"), Q("fc")]), lx.functional(folding())
    mixture, on = bank.mix([[0, 1]] * 3, [[1, 0], [0.5, 0.5], [1, 0]]), torch.tensor([1, 1, 0]) > 0
    with pytest.warns(lx.LoraWarning, match=SLOWER):
        assert values(forward(mixture, torch.ones(2, 3, 1), enabled=on)) == [3, 5, 1] * 2


def test_rows_that_agree_and_layers_that_none_touches_are_never_refused():
    model = Wrapper(lambda m, x: m.last(x * m.fc(x.view(-1, 1)).mean()), fc=unit(), last=unit())
    bank, x = lx.stack([P("fc"), P("last").detach(), Q("last").detach()]), torch.ones(2, 2, 1)
    forward = lx.functional(model, row_axis={"last": 0})
    assert values(forward(bank.select([0, 0]), x)) == [3] * 4
    with torch.no_grad():
        assert values(forward(bank.select([1, 2]), x)) == [3, 3, 7, 7]
    model.run = lambda m, x: x * m.fc.weight.sum()
    assert values(forward(bank.select([0, 0]), x)) == [3] * 4


def remembering(m, x):
    m.seen.add_(y := m.fc(x.reshape(-1, 1)).sum().detach())
    return x * y


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda m, x: m.fc(x.reshape(-1, 1)).sum(), "which part of its output"),
        (lambda m, x: m.fc(x.reshape(-1, 1)).view(2, 3) @ x[..., 0].T, "which part of its output"),
        (remembering, "stores tensors"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_way_out_never_guesses(run, reason, mode):
    model = Wrapper(run, fc=unit())
    selection = lx.stack([P("fc"), Q("fc")]).select([0, 1])
    with mode():
        model.register_buffer("seen", torch.zeros(()))
        with pytest.raises(lx.RowError, match=reason):
            lx.functional(model)(selection, torch.ones(2, 3, 1))


@pytest.mark.parametrize(("row_axis", "shape"), [(0, (2, 3, 1)), (1, (3, 2, 1))])
def test_ids_for_another_axis_than_the_declared_one_are_refused(row_axis, shape):
    forward = lx.functional(Wrapper(lambda m, x: m.fc(x), fc=unit()), row_axis=row_axis)
    with pytest.raises(lx.RowError, match="which axis of the input"):
        forward(lx.stack([P("fc"), Q("fc")]).select([0, 1, 0]), torch.ones(shape))


def test_a_norm_over_the_batch_is_not_run_twice():
    selection = lx.stack([P("fc"), Q("fc")]).select([0, 1])
    with pytest.raises(lx.RowError, match="normalises over the batch"):
        lx.functional(folding(norm=nn.BatchNorm1d(3)))(selection, torch.ones(2, 3, 1))


def t5_with_positions():
    model = build("t5", num_layers=1, num_decoder_layers=1)
    return model, [randomized(lx.init(model, ["q", "relative_attention_bias"]), s) for s in (0, 1)]


@pytest.mark.parametrize("choices", [[0, 1], [1, 0, 1, 0], [1, 0, 1]])
def test_a_loss_its_gradients_and_the_cache_come_from_parts_that_ran_apart(choices):
    (model, adapters), inputs = t5_with_positions(), batch("t5", rows=len(choices), tokens=4)
    inputs = {"input_ids": inputs["input_ids"], "labels": inputs["decoder_input_ids"]}
    with pytest.warns(lx.LoraWarning, match=SLOWER):
        got = lx.functional(model)(lx.stack(adapters).select(choices), **inputs)
    rows = [{name: x[i : i + 1] for name, x in inputs.items()} for i in range(len(choices))]
    own = [dense_model(model, adapters[c])(**row) for c, row in zip(choices, rows, strict=True)]
    loss = sum(y.loss for y in own) / len(own)
    assert_near((got.logits, got.loss), (torch.cat([y.logits for y in own]), loss))
    tensors = [t for adapter in adapters for t in adapter.parameters()]
    assert_near(*[torch.autograd.grad(y, tensors) for y in (got.loss, loss)])


@torch.no_grad()
def test_a_cache_that_is_passed_in_is_not_filled_twice():
    model, adapters = t5_with_positions()
    cache = T.EncoderDecoderCache(T.DynamicCache(), T.DynamicCache())
    forward, bank = lx.functional(model), lx.stack(adapters)
    with pytest.raises(lx.RowError, match="share the EncoderDecoderCache"):
        forward(bank.select([0, 1, 0]), **batch("t5") | {"use_cache": True}, cache=cache)


def whisper():
    sizes = {"d_model": 16, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "num_mel_bins": 6}
    sizes |= {
        f"{side}_{n}": 1 for side in ("encoder", "decoder") for n in ("layers", "attention_heads")
    }
    sizes |= {"max_source_positions": 8, "max_target_positions": 12, "init_std": 0.3}
    sizes |= {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
    model = frozen(T.WhisperForConditionalGeneration, **TEXT, **sizes)
    model.generation_config.update(no_timestamps_token_id=59, allow_custom_entries=True)
    return model


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}])
@torch.no_grad()
def test_whisper_drops_the_recording_that_has_ended_and_its_adapter_with_it(options):
    model, frames = whisper(), (16, 48)
    decoder = [key for key in lx.init(model) if "decoder" in key]
    adapters = [randomized(lx.init(model, decoder), seed) for seed in range(2)]
    x, mask = torch.randn(2, 6, 48), (torch.arange(48) < torch.tensor(frames)[:, None]).long()
    options = options | {"return_timestamps": True, "max_new_tokens": 4, "return_segments": True}
    with pytest.warns(lx.LoraWarning, match="drops or repeats rows"):
        got = lx.bind(model, lx.stack(adapters).select([0, 1])).generate(
            x, attention_mask=mask, **options
        )
    for row, adapter in enumerate(adapters):
        own = dense_model(model, adapter).generate(x[row : row + 1, :, : frames[row]], **options)
        tokens = own["sequences"][0].tolist()
        assert got["sequences"][row].tolist() == (tokens + [0] * 99)[: got["sequences"].shape[1]]
        assert len(got["segments"][row]) == len(own["segments"][0])
    same = lx.bind(model, lx.stack(adapters).select([1, 1])).generate(
        x, attention_mask=mask, **options
    )
    assert same["sequences"][1, : len(tokens)].tolist() == tokens


def letters():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    return T.BertTokenizer({word: i for i, word in enumerate(words)})


@pytest.fixture
def unwrapped(monkeypatch):
    """The pipelines' classes as they are before anything is bound."""
    for cls in (T.Pipeline, T.pipelines.base.ChunkPipeline):
        monkeypatch.setattr(cls, "get_iterator", inspect.unwrap(cls.get_iterator))
    pipelines._wrap.cache_clear()
    yield
    pipelines._wrap.cache_clear()


@pytest.mark.usefixtures("unwrapped")
def test_a_bound_model_that_is_put_in_a_pipeline_later_is_followed():
    model, texts, options = build("bert", num_hidden_layers=1), ["a b", "c"], {"batch_size": 2}
    adapters = [randomized(lx.init(model), seed).detach() for seed in range(2)]
    pipe = T.pipeline("zero-shot-classification", model, tokenizer=letters(), device="cpu")

    def scores(model):
        pipe.model = model
        return torch.tensor([own["scores"] for own in pipe(texts, ["x", "y"], **options)])

    expected = torch.stack([scores(lx.merge(model, a))[row] for row, a in enumerate(adapters)])
    assert_near(scores(lx.bind(model, lx.stack(adapters).select([0, 1]))), expected)


def test_a_pipeline_takes_a_name_and_a_switch_for_each_input():
    model, texts = build("llama", num_hidden_layers=1), ["a b", "c d", "e f", "g h"]
    adapters = {name: randomized(lx.init(model), seed) for seed, name in enumerate("pq")}

    def tokens(model, **more):
        pipe = T.pipeline("text-generation", model, tokenizer=letters(), device="cpu")
        return pipe(texts, max_new_tokens=2, do_sample=False, return_tensors=True, **more)

    each = {name: tokens(lx.merge(model, adapter)) for name, adapter in adapters.items()}
    bound, on = lx.bind(model, lx.AdapterDict(adapters)), torch.tensor([True, True, True, False])
    got = tokens(bound, adapter=list("qppq"), enabled=on, batch_size=2)
    assert got == [each["q"][0], each["p"][1], each["p"][2], tokens(model)[3]]
    assert tokens(bound, adapter="p") == each["p"] != each["q"]
    with pytest.raises(lx.RowError, match="each of 4 inputs"):
        tokens(bound, adapter=["p", "q"], batch_size=2)


@pytest.mark.usefixtures("unwrapped")
@pytest.mark.parametrize("task", ["text-classification", "zero-shot-classification"])
def test_a_pipeline_gives_each_input_its_adapter_whatever_the_batch_size(task):
    model, texts = build("bert", num_hidden_layers=1), ["a b c", "d", "e f"]
    adapters = [randomized(lx.init(model), seed).detach() for seed in range(2)]
    options = {"candidate_labels": ["x", "y", "z"]} if "zero" in task else {}

    def scores(model, texts, **more):
        found = T.pipeline(task, model, tokenizer=letters(), device="cpu")(texts, **options, **more)
        return torch.tensor([own.get("score") or own["scores"] for own in found])

    pairs = zip((1, 0, 1), texts, strict=True)
    expected = torch.cat([scores(lx.merge(model, adapters[c]), [text]) for c, text in pairs])
    bound = lx.bind(model, lx.stack(adapters).select([1, 0, 1]))
    for size in (1, 2, 3):
        assert_near(scores(bound, texts, batch_size=size), expected)
    with pytest.raises(lx.RowError, match="each of 6 inputs"):
        scores(bound, texts * 2, batch_size=3)
