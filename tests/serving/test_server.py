"""`lora-fx serve` on loopback, through the real `openai` client. The oracle is PEFT's answer."""

import gc
import http.client
import json
import logging
import math
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from functools import cache, partial

import openai
import pytest
import tokenizers
import torch
import transformers as T
from transformers.generation.continuous_batching.requests import RequestState

import lora_fx as lx
from lora_fx._integrations.transformers import batching_steps
from lora_fx._serving import app
from lora_fx._serving.sampling import Sampling
from lora_fx.cli import main
from tests.helpers.memory import live_bytes
from tests.helpers.paths import ROOT, blocks
from tests.helpers.peft_oracle import QV, folder_of_kinds, trained_with_peft
from tests.helpers.threads import PATIENCE, on_threads
from tests.helpers.zoo import build

KEY, PROMPT, NEW = "the key", "Once upon", 12
LIMITS = ["--slots", "4", "--max-length", "4000", "--cache-tokens", "4096", "--max-body", "9000"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SOAK = int(os.environ.get("LORA_FX_SOAK", 96))  # requests; the full soak has 2,000


def byte_tokenizer():
    """A token for each byte, so that a random model's characters often span several."""
    pieces = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return T.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **special)


TOKENIZER = byte_tokenizer()


def save_base(model, folder, tokenizer=TOKENIZER):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def connect(port, key=KEY):
    own = openai.DefaultHttpxClient(trust_env=False)  # no proxy
    url = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(
        base_url=url, api_key=key, max_retries=0, timeout=PATIENCE, http_client=own
    )


@contextmanager
def serving(base, folder, *options):
    """The command, on a thread. Gives its port, and a list that gets its exit status."""
    servers, status = [], []
    with pytest.MonkeyPatch.context() as patch:  # only the main thread may handle signals
        patch.setattr(app, "run", lambda server: (servers.append(server), server.run()))
        argv = ["serve", base, "--adapters", str(folder), "--port", "0", "--api-key", KEY, *options]
        (thread := threading.Thread(target=lambda: status.append(main(argv)), daemon=True)).start()
        until(lambda: not thread.is_alive() or (servers and servers[0].started))
    host, port = servers[0].servers[0].sockets[0].getsockname()
    try:
        assert host == "127.0.0.1"
        yield port, status
    finally:
        servers[0].should_exit = True
        thread.join(PATIENCE)


class Site:
    def __init__(self, root):
        self.model = build(
            "llama",
            vocab_size=259,
            num_hidden_layers=1,
            max_position_embeddings=4096,
            tie_word_embeddings=False,
        )
        self.root, self.folder = root, root / "adapters"
        self.base = save_base(self.model, root / "base")
        self.oracles = folder_of_kinds(self.model, self.folder) | {self.base: self.model}
        plain = lx.load(self.folder / "plain", self.model)
        lx.save(plain.map(lambda t: t * 1e20), self.folder / "diverged")
        shutil.copytree(self.folder / "plain", self.folder / "cut")
        os.truncate(self.folder / "cut" / "adapter_model.safetensors", 100)
        wider = build("llama", vocab_size=300, num_hidden_layers=1)
        lx.save(lx.init(wider, QV, full=["lm_head"]), self.folder / "wider")
        # Its head makes one token the likeliest whatever comes in, so it never ends by itself.
        endless = lx.Factors(
            torch.zeros(1, 16), torch.zeros(259, 1), 1.0, bias=torch.eye(259)[40] * 99
        )
        lx.save(lx.Adapter({"lm_head": endless}), self.folder / "endless")
        self.answer = cache(self.answer)

    def answer(self, name, prompt=PROMPT):
        """The greedy tokens, their text, and the log-probabilities at each of them."""
        ids, options = torch.tensor([TOKENIZER.encode(prompt)]), {"output_logits": True}
        made = self.oracles[name].generate(
            ids, max_new_tokens=NEW, return_dict_in_generate=True, **options
        )
        tokens = made.sequences[0, ids.shape[1] :].tolist()
        return (
            tokens,
            TOKENIZER.decode(tokens, skip_special_tokens=True),
            torch.cat(made.logits).log_softmax(-1),
        )

    def complete(self, name="plain", **options):
        options = {"prompt": PROMPT, "max_tokens": NEW, "temperature": 0} | options
        return self.client.completions.create(model=name, **options)

    def text(self, name="plain", **options):
        made = self.complete(name, **options)
        return "".join(each.choices[0].text for each in (made if options.get("stream") else [made]))

    def send(self, method, path, body=None, **options):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(method, path, body, {"Authorization": f"Bearer {KEY}"}, **options)
        return closing(connection)

    def raw(self, *args, **options):
        with self.send(*args, **options) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        return float(re.search(rf"(?m)^{re.escape(name)} (.*)$", self.raw("GET", "/metrics")[1])[1])

    def is_idle(self):
        return not (self.metric("lora_fx_queue_length") or self.metric("lora_fx_pool_slots_held"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    with serving(site.base, site.folder, *LIMITS, "--max-queue", "40") as (site.port, status):
        site.client = connect(site.port)
        yield site
    assert status == [0]


def test_each_kind_of_adapter_gets_pefts_answer_among_the_others(site):
    assert {model.id for model in site.client.models.list()} == {
        site.base,
        *os.listdir(site.folder),
    }
    assert site.client.models.retrieve("q and v").id == "q and v"
    jobs = [partial(site.complete, name, logprobs=2) for name in site.oracles]
    jobs += [partial(site.text, name, stream=True) for name in site.oracles]
    results = on_threads(*jobs)
    for name, whole, streamed in zip(
        site.oracles, results, results[len(site.oracles) :], strict=False
    ):
        (tokens, text, logprobs), (choice,) = site.answer(name), whole.choices
        assert (choice.text, streamed, whole.model) == (text, text, name)
        assert choice.finish_reason == ("stop" if tokens[-1] == 2 else "length")
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (9, len(tokens))
        assert choice.logprobs.token_logprobs == pytest.approx(logprobs.amax(-1).tolist(), abs=1e-3)
    assert len({site.answer(name)[1] for name in site.oracles}) > 10
    assert results[0].system_fingerprint == lx.load(site.folder / "plain", site.model).fingerprint()


def test_chat_uses_the_template_and_streams_what_it_would_return(site):
    messages = [{"role": "developer", "content": "Be brief"}]
    messages += [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    tokens, text, logprobs = site.answer("dora", "system: Be brief\nuser: Hi\nassistant:")
    options = {"temperature": 0, "max_completion_tokens": NEW, "logprobs": True, "top_logprobs": 3}
    create = partial(
        site.client.chat.completions.create, model="dora", messages=messages, **options
    )
    (choice,) = (whole := create()).choices
    assert (choice.message.role, choice.message.content) == ("assistant", text)
    top = torch.tensor([[t.logprob for t in each.top_logprobs] for each in choice.logprobs.content])
    torch.testing.assert_close(top, logprobs.topk(3).values, atol=1e-3, rtol=0)
    assert [e.token for e in choice.logprobs.content] == [TOKENIZER.decode([t]) for t in tokens]
    *chunks, last = create(stream=True, stream_options={"include_usage": True})
    parts = [chunk.choices[0] for chunk in chunks]
    assert ("".join(part.delta.content for part in parts), parts[0].delta.role) == (
        text,
        "assistant",
    )
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
        choice.finish_reason
    ]
    assert sum(len(part.logprobs.content) for part in parts) == len(tokens)
    assert (last.choices, last.usage) == ([], whole.usage)


def test_the_guides_client_streams_an_answer(site, monkeypatch, capsys):
    (program,) = blocks(ROOT / "docs" / "guides" / "serve.md", "py")
    monkeypatch.setattr(openai, "OpenAI", lambda **_: site.client)
    exec(program.replace('"legal"', '"plain"').replace("=60", f"={NEW}"), {})
    assert capsys.readouterr().out == site.answer("plain", "user: What is a lease?\nassistant:")[1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_may_span_tokens_and_is_never_sent(site, stream):
    for name in ("plain", "dora", "head"):
        text = site.answer(name)[1]
        for stop in (text[3:6], text[:1], text[-2:] + "never"):
            assert site.text(name, stop=["never", stop], stream=stream) == text.partition(stop)[0]
    stopped = site.complete("endless", stop="FFF", max_tokens=3000)
    assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("stop", 3)
    until(site.is_idle)


def test_each_request_has_its_own_sampling(site):
    def texts(**options):
        return [choice.text for choice in site.complete(n=4, **options).choices]

    options = [
        {},
        {"temperature": 1, "top_p": 1e-6},
        *({"temperature": 1, "seed": s} for s in (1, 2)),
    ]
    greedy, narrow, first, second = on_threads(*[partial(texts, **each) for each in options])
    assert greedy == narrow == [site.answer("plain")[1]] * 4
    assert (len({*first, *second}), texts(temperature=1, seed=1)) == (8, first)
    both = site.complete(prompt=[TOKENIZER.encode(p) for p in (PROMPT, "a")], n=2)
    expected = [site.answer("plain", prompt)[1] for prompt in (PROMPT, PROMPT, "a", "a")]
    assert [(c.index, c.text) for c in both.choices] == list(enumerate(expected))
    assert both.usage.prompt_tokens == 10


def test_a_request_that_is_evicted_from_the_cache_goes_on_with_its_own_draws(site, monkeypatch):
    evicted, reset = [], RequestState.create_equivalent_initial_request
    options = {"model": "plain", "prompt": PROMPT, "max_tokens": 40, "n": 4, "seed": 3}
    expected = site.client.completions.create(**options, logprobs=0).choices
    monkeypatch.setattr(RequestState, reset.__name__, lambda s: evicted.append(s) or reset(s))
    with serving(site.base, site.folder, "--cache-tokens", "128") as (port, _):
        got = connect(port).completions.create(**options, logprobs=0).choices
    assert evicted
    for own, other in zip(got, expected, strict=True):
        assert own.text == other.text
        assert own.logprobs.token_logprobs == pytest.approx(other.logprobs.token_logprobs, abs=1e-3)


@pytest.mark.parametrize(("temperature", "top_p"), [(0.5, 1.0), (1.5, 0.7)])
def test_tokens_are_drawn_as_transformers_would(temperature, top_p):
    logits, sampling = (
        torch.tensor([0.5, -torch.inf, 2, 0, 1]),
        Sampling(temperature, top_p, None, ""),
    )
    expected = T.TopPLogitsWarper(top_p)(None, logits[None] / temperature)[0].softmax(0)
    drawn = torch.stack([sampling(logits) for _ in range(3000)]).bincount(minlength=5) / 3000
    torch.testing.assert_close(drawn, expected, atol=0.025, rtol=0)
    assert torch.equal(drawn == 0, expected == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_the_status_tells_an_unknown_model_from_a_broken_one_and_a_bad_request(site, stream):
    outside = ("../base", "plain/../dora", str(site.folder / "plain"), "", ".", "\0")
    cases = [(404, "no such model", {"name": name}) for name in ("nobody", *outside)]
    cases += [
        (500, "cut/adapter_model.safetensors is truncated", {"name": "cut"}),
        (500, "not finite", {"name": "diverged", "temperature": 1}),
        (500, "vocabulary of 300 tokens", {"name": "wider"}),
        (400, "presence_penalty", {"presence_penalty": 0.5}),
        (400, "echo", {"echo": True}),
        (400, "top_k", {"extra_body": {"top_k": 5}}),
        (400, "temperature", {"temperature": -1}),
        (400, "max_tokens", {"max_tokens": "5"}),
        (400, "limit of 4000", {"prompt": "x" * 3990}),
        (400, "at least one token", {"prompt": ""}),
        (400, "from 0 to 258", {"prompt": [259]}),
        (400, "40 choices", {"n": 41}),
        (413, "9,000 bytes", {"prompt": "x" * 9000}),
    ]
    for status, message, options in cases:
        with pytest.raises(openai.APIStatusError) as caught:
            site.complete(stream=stream, **options)
        body = caught.value.body
        assert (caught.value.status_code, set(body)) == (
            status,
            {"message", "type", "param", "code"},
        )
        assert (message in body["message"], site.root.name in str(body)) == (True, False)
    assert site.text(presence_penalty=0, user="me", logit_bias={}) == site.answer("plain")[1]


def test_what_no_client_library_would_send(site):
    chat = {"model": "plain", "messages": [{"role": "user", "content": "Hi"}]}
    image = [{"role": "user", "content": [{"type": "image_url"}]}]
    calls = [{"role": "assistant", "content": "", "tool_calls": [{}]}]
    changes = [{"messages": m} for m in ([], image, calls)] + [{"top_logprobs": 2}, {"tools": [{}]}]
    changes += [{"top_p": torch.nan}, {"stop": "\ud800"}]
    for body in ("", "{", "[]", "[" * 5000, *(json.dumps(chat | each) for each in changes)):
        status, text = site.raw("POST", "/v1/chat/completions", body)
        assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")
    assert site.raw("POST", "/v1/completions", iter([b" " * 9001]), encode_chunked=True)[0] == 413
    assert "error" in json.loads(site.raw("GET", "/v1/embeddings")[1])
    assert site.raw("GET", "/health")[0] == 200
    with pytest.raises(openai.AuthenticationError):
        connect(site.port, "another").models.list()
    assert site.metric('lora_fx_requests_total{status="401"}') == 1


def test_a_subfolder_changes_while_requests_in_flight_keep_their_weights(site):
    place = site.folder / "tenant"
    shutil.copytree(site.folder / "endless", place)
    with site.complete("tenant", max_tokens=3000, stream=True) as old:
        lx.save(lx.load(site.folder / "dora", site.model), place)
        assert site.text("tenant") == site.answer("dora")[1]
        shutil.rmtree(place)
        with pytest.raises(openai.NotFoundError):
            site.complete("tenant")
        steps = site.complete("endless", max_tokens=20).usage.completion_tokens
        assert site.metric("lora_fx_queue_length") == 1
        text, chunks = "", iter(old)
        while len(text) < 3 * NEW + 2 * steps:
            text += next(chunks).choices[0].text
    assert set(text) == {"F"}
    until(site.is_idle)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_and_a_client_that_hangs_up_frees_it(site, stream):
    made = partial(site.metric, 'lora_fx_tokens_total{kind="completion"}')
    before = site.text() and made()
    body = {"model": "endless", "prompt": "a", "max_tokens": 3000, "n": 40, "stream": stream}
    with site.send("POST", "/v1/completions", json.dumps(body)):
        until(lambda: site.metric("lora_fx_pool_slots_held") == 1)
        with pytest.raises(openai.RateLimitError):
            site.complete()
    until(site.is_idle)
    assert made() - before < 40 * 3000 / 2
    assert site.text() == site.answer("plain")[1]


@pytest.mark.filterwarnings("ignore")  # pytest would keep each one, and each log record
def test_a_soak_of_cancellations_swaps_and_broken_files(site, monkeypatch):
    right = {name: site.answer(name)[1] for name in site.oracles}
    versions = {name: lx.load(site.folder / name, site.model) for name in ("plain", "dora", "head")}

    def client(number, turn):
        draw, verdicts, own = random.Random(8 * turn + number), Counter(), f"swapped {number}"
        for _ in range(6):
            name, what, stream = draw.choice([*right]), draw.randrange(10), draw.random() < 0.5
            if what == 0:
                with site.complete("endless", max_tokens=3000, stream=True) as chunks:
                    verdicts[next(iter(chunks)).choices[0].text[0] == "F"] += 1
            elif what == 1:
                with pytest.raises(openai.InternalServerError) as caught:
                    site.complete(draw.choice(["cut", "diverged", "wider"]), stream=stream)
                verdicts[caught.value.code == "broken_model"] += 1
            elif what == 2:
                lx.save(versions[name := draw.choice([*versions])], site.folder / own)
                verdicts[site.text(own, stream=stream) == right[name]] += 1
            else:
                verdicts[site.text(name, stream=stream) == right[name]] += 1
        return verdicts

    def measured(rounds):
        for turn in rounds:
            assert on_threads(*[partial(client, n, turn) for n in range(8)]) == [{True: 6}] * 8
        until(site.is_idle)
        for name in ("plain", "dora", "rank 2", "q and v"):  # the same residents each time
            site.text(name)
        until(site.is_idle)
        return live_bytes(), len(gc.get_objects()), site.metric("process_resident_memory_bytes")

    monkeypatch.setattr(logging.getLogger("uvicorn.access"), "disabled", True)
    rounds = range(math.ceil(SOAK / 48))
    early, late = measured(rounds[: len(rounds) // 2]), measured(rounds[len(rounds) // 2 :])
    print(early, late)
    assert late[0] <= early[0] + sum(t.nbytes for t in versions["head"].tensors)
    assert late[1] <= early[1] + 2000


def test_sigterm_lets_requests_finish(site):
    command = [sys.executable, "-m", "lora_fx", "serve", site.base, "--adapters", site.folder]
    environment = os.environ | {"LORA_FX_API_KEY": KEY}
    with subprocess.Popen(
        [*command, "--port", "0", *LIMITS],
        cwd=ROOT,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            found = (re.search(r"http://127.0.0.1:(\d+)", line) for line in process.stderr)
            port = next(filter(None, found))[1]
            with pytest.raises(openai.AuthenticationError):
                connect(port, "another").models.list()
            create = connect(port).completions.create
            chunks = create(model="endless", prompt="a", max_tokens=200, stream=True)
            process.send_signal(signal.SIGTERM)
            assert "".join(chunk.choices[0].text for chunk in chunks) == "F" * 200
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def test_the_server_ends_with_its_engine(site, monkeypatch):
    with serving(site.base, site.folder, *LIMITS) as (port, status):
        monkeypatch.setattr(batching_steps.RoutedModel, "__call__", lambda *_, **__: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="the server's log"):
            connect(port).completions.create(model=site.base, prompt="a")
        until(lambda: status == [1])


def test_a_completion_keeps_the_space_that_sentencepiece_would_drop(tmp_path):
    words = {f"\u2581w{i}": i for i in range(61)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    inner.pre_tokenizer, inner.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    tokenizer, model = T.PreTrainedTokenizerFast(tokenizer_object=inner), build("gpt2")
    trained_with_peft(model, fan_in_fan_out=True).save_pretrained(tmp_path / "adapters" / "a")
    whole = tokenizer.decode(model.generate(torch.tensor([[5, 6]]), max_new_tokens=4)[0])
    base = save_base(model, tmp_path / "base", tokenizer)
    with serving(base, tmp_path / "adapters") as (port, _):
        made = connect(port).completions.create(
            model=base, prompt="w5 w6", temperature=0, max_tokens=4
        )
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            connect(port).chat.completions.create(
                model="a", messages=[{"role": "user", "content": "w5"}]
            )
    assert f"w5 w6{made.choices[0].text}" == whole


def test_what_cannot_be_served_is_refused_at_the_start(site, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(app, "run", lambda _: pytest.fail("it started"))
    mamba = T.MambaForCausalLM(T.MambaConfig(vocab_size=259, hidden_size=8, num_hidden_layers=1))
    site.model.save_pretrained(tmp_path / "bare")
    for base, options, message in [
        (save_base(mamba, tmp_path / "mamba"), [], "cannot run a MambaForCausalLM: "),
        (save_base(build("t5"), tmp_path / "t5"), [], "takes a transformers decoder"),
        (str(tmp_path / "bare"), [], "tokenizer"),
        (site.base, ["--max-length", "5000"], "4096 positions"),
        (site.base, ["--slots", "0"], "--slots"),
        (site.base, ["--api-key", ""], "key is empty"),
        (site.base, ["--adapters", str(tmp_path / "none")], "no folder"),
    ]:
        assert main(["serve", base, "--adapters", str(site.folder), *options]) == 2
        assert message in capsys.readouterr().err
    update = batching_steps.Cache.update
    monkeypatch.setattr(
        batching_steps.Cache, "update", lambda *a, **k: [-t for t in update(*a, **k)]
    )
    assert main(["serve", site.base, "--adapters", str(site.folder), *LIMITS]) == 2
    assert "not the model's own" in capsys.readouterr().err
