"""Continuous batching, in transformers' real engine. The oracle is each request's dense model."""

import contextlib
import copy
import gc
import importlib
import queue
import random
import threading
import time
from collections import Counter

import peft
import pytest
import torch
import transformers as T
from transformers.generation.continuous_batching import cache, continuous_api, requests, scheduler

import lora_fx as lx
from lora_fx._integrations.transformers import batching_internals as internals
from lora_fx._integrations.transformers import batching_release, batching_steps
from lora_fx._many import tickets
from lora_fx._routing import gains
from lora_fx.testing import dense_model, max_graphs, randomized
from tests.helpers.counting import counting
from tests.helpers.memory import live_bytes
from tests.helpers.paths import EXAMPLES
from tests.helpers.peft_oracle import folder_of_kinds
from tests.helpers.threads import PATIENCE, on_threads
from tests.helpers.zoo import build

NEW = 6
SMALL = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 64, "return_logprobs": True}


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """The engine collects garbage when it stops, which takes a second with transformers loaded."""
    gc.freeze()
    yield
    gc.unfreeze()


def prompt(length, seed=0):
    draw = random.Random(seed)
    return [draw.randrange(3, 61) for _ in range(length)]


@torch.no_grad()
def logprobs_of(model, tokens, new):
    """For each new token, the model's log-probabilities of all that could have stood there."""
    logits = model(torch.tensor([tokens + new]), use_cache=False).logits[0]
    return logits[len(tokens) - 1 : -1].log_softmax(-1)


class Server:
    """A model, a pool of adapters named "0", "1" and so on, and a check of what is served."""

    def __init__(self, family="llama", count=4, slots=4, model=None, source=None, **parts):
        self.model = model or build(family)
        self.adapters = {
            str(i): randomized(lx.init(self.model, rank=2 + i % 3, **parts), i).detach()
            for i in range(count)
        }
        bank = lx.Bank.empty(self.model, slots=slots, rank=4, **parts)
        self.pool, self.asked = lx.Pool(bank, source or self.adapters), {}

    @contextlib.contextmanager
    def running(self, generation=(), options=(), **config):
        generation = {"max_new_tokens": NEW, "eos_token_id": -1} | dict(generation)
        with lx.continuous_batching(
            self.model,
            self.pool,
            generation_config=T.GenerationConfig(**generation),
            continuous_batching_config=T.ContinuousBatchingConfig(**SMALL | config),
            **{"timeout": PATIENCE} | dict(options),
        ) as self.manager:
            try:
                yield self.manager
            except BaseException:
                self.manager.stop(hard_stop=True)
                raise
        self.pool._writer.submit(int).result()  # a refill may outlast the lease that began it
        assert self.pool._residents.is_idle()
        assert not self.pool._queue

    def add(self, name, tokens, **options):
        request = self.manager.add_request(tokens, adapter=name, **options)
        self.asked[request] = self.adapters.get(name), tokens
        return request

    def add_together(self, *pairs, **options):
        """Let these requests reach the scheduler at once, with their adapters loaded if all fit."""
        names = {name for name, _ in pairs if name in self.adapters}
        fits = 0 < len(names) <= len(self.pool.bank)
        with self.manager.pause(), self.pool.lease(sorted(names) if fits else None):
            return [self.add(name, tokens, **options) for name, tokens in pairs]

    def next(self):
        result = self.manager.get_result(timeout=5 * PATIENCE)  # a step may compile
        assert result is not None
        return result

    def results(self, count):
        done = {}
        while len(done) < count:
            if (result := self.next()).is_finished():
                done[result.request_id] = result
        return done

    def check(self, result, greedy=True, new=NEW):
        adapter, tokens = self.asked[result.request_id.partition("__child#")[0]]
        assert result.error is None
        assert (result.prompt_ids, len(result.generated_tokens)) == (tokens, new)
        alone = self.model if adapter is None else dense_model(self.model, adapter)
        expected = logprobs_of(alone, tokens, result.generated_tokens)
        chosen = expected[range(new), result.generated_tokens]
        torch.testing.assert_close(torch.tensor(result.logprobs), chosen, atol=2e-3, rtol=0)
        assert not greedy or result.generated_tokens == expected.argmax(-1).tolist()

    def serve(self, *pairs, sequences=1, greedy=True):
        self.add_together(*pairs)
        done = self.results(len(pairs) * sequences)
        for result in done.values():
            self.check(result, greedy)
        return done


def spy(monkeypatch, owner, name, note):
    """A list with `note(result, *args)` for each call of a method."""
    notes, method = [], getattr(owner, name)

    def watched(*args, **kwargs):
        result = method(*args, **kwargs)
        notes.append(note(result, *args))
        return result

    watched.__wrapped__ = method
    monkeypatch.setattr(owner, name, watched)
    return notes


@pytest.fixture
def steps(monkeypatch):
    """For each step, each request's adapter and number of tokens."""

    def note(_, processor):
        batch = processor.inputs_and_outputs.requests_in_batch
        return [(batching_steps.ticket_of(r.state).claim.name, r.query_length) for r in batch]

    return spy(monkeypatch, internals.Processor, "_route_tokens", note)


@pytest.fixture
def matches(monkeypatch):
    """How many tokens each new request found in the cache."""
    return spy(monkeypatch, cache.PagedAttentionCache, "search_prefix_match", lambda n, *_: n)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


MIXED = [(name, prompt(3 + 4 * i, i)) for i, name in enumerate(["0", None, "1", "2", "0", "3"])]


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("llama", {}),
        ("llama", {"dora": True}),
        ("llama", {"tokens": [5, 7, 11, 13]}),
        ("qwen2", {"full": ["lm_head"]}),
        ("qwen2", {"targets": ["embed_tokens", "v_proj", "lm_head"], "lora_bias": False}),
        ("qwen2", {"lora_bias": True, "targets": ["q_proj", "v_proj"]}),
        ("gemma", {}),
        ("gpt2", {}),
        ("mixtral", {}),
    ],
    ids=str,
)
def test_adapters_and_the_base_share_each_step(family, parts, steps):
    server = Server(family, **parts)
    with server.running(max_batch_tokens=128):
        server.serve(*MIXED)
    assert len(steps) == NEW
    assert all({name for name, _ in step} == {None, *"0123"} for step in steps)


@pytest.mark.parametrize("kind", ["fifo", "prefill_first"])
@pytest.mark.parametrize("parts", [{}, {"targets": ["q_proj", "lm_head"]}], ids=str)
def test_chunked_prefill(kind, parts, steps):
    server = Server("qwen2", **parts)
    with server.running(max_batch_tokens=5, scheduler_type=kind):
        server.serve(*MIXED)
    assert any(
        len({name for name, _ in step}) > 1 and max(n for _, n in step) > 1 for step in steps
    )


def test_an_evicted_request_resumes_on_its_own_version(monkeypatch):
    server = Server()

    def update(_, state):
        name = batching_steps.ticket_of(state).claim.name
        if name is not None:
            server.pool.update(name, randomized(server.adapters[name], 99))

    evictions = spy(monkeypatch, requests.RequestState, "create_equivalent_initial_request", update)
    with server.running(num_blocks=12, safety_margin=0.0):
        server.add_together(*[(name, prompt(7)) for name in [*"0123", None]], max_new_tokens=14)
        for result in server.results(5).values():
            server.check(result, new=14)
    assert len(evictions) > 1


@pytest.mark.parametrize("blocks", [64, 7])
def test_forks_keep_their_adapter_until_the_last_has_ended(blocks, monkeypatch):
    """In the small cache, forks find no room and start from their prompts."""
    server, sampling = Server(slots=2), {"do_sample": True, "num_return_sequences": 3, "top_k": 0}
    restarts = spy(monkeypatch, requests.RequestState, "create_equivalent_initial_request", slice)
    with server.running(sampling, num_blocks=blocks, seed=0):
        pairs = [(name, prompt(10)) for name in [*"0123", None]]
        done = server.serve(*pairs, sequences=3, greedy=False)
    assert len({tuple(result.generated_tokens) for result in done.values()}) > 10
    assert bool(restarts) == (blocks == 7)


def test_streaming_gives_each_token_as_it_comes():
    server = Server()
    with server.running():
        ids = server.add_together(*MIXED, streaming=True)
        results = [server.next() for _ in range(NEW * len(ids))]
    for request in ids:
        own = [result for result in results if result.request_id == request]
        server.check(own[-1])
        tokens = own[-1].generated_tokens
        assert [r.generated_tokens for r in own] == [tokens[: n + 1] for n in range(NEW)]


def test_a_cancelled_request_gives_up_its_slot_or_its_place():
    server = Server(slots=1)
    with server.running(num_blocks=4096) as manager:
        running = server.add("0", prompt(5), max_new_tokens=10_000, streaming=True)
        server.next()
        waiting, last = server.add("1", prompt(5)), server.add("2", prompt(5))
        manager.cancel_request(waiting)
        until(lambda: len(server.pool._queue) == 1)
        manager.cancel_request(running)
        server.check(server.results(1)[last])
    assert server.pool.stats.loads == 2


def test_serving_goes_on_when_all_that_an_eviction_left_is_cancelled(monkeypatch):
    server = Server()

    def cancel_the_rest(_, state):
        for request in set(ids) - {state.request_id}:
            server.manager.cancel_request(request)

    spy(monkeypatch, requests.RequestState, "create_equivalent_initial_request", cancel_the_rest)
    with server.running(num_blocks=6, safety_margin=0.0) as manager:
        with manager.pause(), server.pool.lease(["0", "1"]):
            ids = [server.add(name, prompt(7), max_new_tokens=14) for name in "01"]
        server.check(server.next(), new=14)


def test_more_adapters_than_slots_and_requests_for_one_run_together(steps):
    server = Server(count=7, slots=2)
    with server.running() as manager:
        with manager.pause(), server.pool.lease(["5", "6"]):
            for i in range(15):
                server.add(str(i % 5), prompt(5, i))
            base = server.add(None, prompt(5))
        done = server.results(16)
    for result in done.values():
        server.check(result)
    assert max(len({name for name, _ in step} - {None}) for step in steps) <= 2
    assert server.pool.stats.loads == 2 + 5
    assert list(done).index(base) < 7  # it waited for no slot


def test_a_popular_adapter_does_not_keep_the_slot():
    server = Server(slots=1)
    with server.running():
        ids = server.add_together(("0", prompt(5)))
        ids += server.add_together(("1", prompt(5)), ("0", prompt(6)))
        assert list(server.results(3)) == ids


def test_a_long_queue_is_not_loaded_all_at_once(monkeypatch):
    monkeypatch.setattr(tickets, "_AHEAD", 1)
    server = Server(count=12, slots=2)
    with server.running() as manager:
        with manager.pause():
            for name in server.adapters:
                server.add(name, prompt(5))
            assert len(server.pool._residents.newest) + len(server.pool._loading) <= 2 + 2 + 1
        for result in server.results(12).values():
            server.check(result)


def test_blocks_are_shared_only_between_equal_values(matches):
    server, tokens = Server(), prompt(14)
    server.adapters["copy"] = server.adapters["0"].clone()
    with server.running():
        for name in ["0", "1", None, "0", "copy", None, "1"]:
            server.serve((name, tokens))
        assert matches == [0, 0, 0, 12, 12, 12, 12]
        server.adapters["0"] = randomized(server.adapters["0"], 9)
        server.pool.update("0", server.adapters["0"])
        server.serve(("0", tokens))
        server.serve(("2", tokens), ("3", tokens))  # equal blocks are also joined when complete
    assert matches[7:] == [0, 0, 0]


def test_generated_blocks_are_shared_also_after_a_short_prompt(matches):
    server = Server()
    with server.running():
        (first,) = server.serve(("0", prompt(2))).values()
        for name in "01":
            server.serve((name, prompt(2) + first.generated_tokens))
    assert matches == [0, 4, 0]


def test_an_adapter_that_cannot_be_served_fails_its_own_request():
    server = Server(slots=2)
    good = server.adapters["0"]
    server.adapters["wide"] = lx.init(server.model, rank=9)
    server.adapters["nan"] = good.map(lambda t: t * torch.nan)
    causes = {"../nobody": "no adapter named", "wide": "rank", "nan": "NaN"}
    with server.running({"do_sample": True, "num_return_sequences": 2, "top_k": 0}):
        bad = {server.add(name, prompt(5)): name for name in causes}
        server.add("0", prompt(5))
        server.add("1", prompt(999))
        done = server.results(10)
        server.serve(("1", prompt(5)), ("2", prompt(5)), sequences=2, greedy=False)
    for request, result in done.items():
        name = bad.get(request.partition("__")[0])
        if name is not None:
            assert repr(name) in result.error
            assert causes[name] in result.error
        elif len(result.prompt_ids) == 999:
            assert "KV cache" in result.error
        else:
            server.check(result, greedy=False)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
@pytest.mark.parametrize("targets", ["all-linear", ["v_proj"], ["k_proj"], ["lm_head"]], ids=str)
def test_an_adapter_that_overflows_fails_alone(targets, sampling):
    """The chunks are so short that most of its steps give it no token."""
    server, count = Server("qwen2", targets=targets), 1 + bool(sampling)
    server.adapters["1"] = server.adapters["1"].map(lambda t: t * 1e20)
    with server.running(sampling | {"top_k": 0}, max_batch_tokens=7):
        for _ in range(2):  # the second time, it must find no block of the first
            ids = server.add_together(*MIXED[:4])
            for request, result in server.results(4 * count).items():
                if request.partition("__")[0] == ids[2]:
                    assert "'1' gave activations or logits that are not finite" in result.error
                    assert isinstance(result.exception, lx.MismatchError)
                    assert not result.generated_tokens
                else:
                    server.check(result, greedy=not sampling)


def test_a_request_with_bad_options_fails_alone():
    server = Server(model=build("gpt2", n_positions=24))
    sampling = {"do_sample": True, "temperature": 0.5, "top_k": 1, "top_p": 0.9}
    bad = [{"temperature": t} for t in (0.0, -1.0, torch.nan, "hot")] + [{"top_p": torch.nan}]
    bad += [{"top_k": 2**40}, {"max_new_tokens": "5"}, {"max_new_tokens": -1}]
    with server.running(sampling, per_request_processors=True) as manager:
        with manager.pause():
            causes = {server.add("1", prompt(5), **each): next(iter(each)) for each in bad}
            causes[server.add("1", prompt(25))] = "the model takes 24"
            causes[server.add("1", prompt(20), max_new_tokens=6)] = "all 24 positions"
            fits = server.add("0", prompt(20), max_new_tokens=5)
        done = server.results(len(causes) + 1)
    assert len(done.pop(fits).generated_tokens) == 5
    for request, result in done.items():
        assert causes[request] in result.error
        assert isinstance(result.exception, lx.OptionError)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_long_request_does_not_rescale_the_others_positions(kind):
    rope, length = {"rope_type": kind, "rope_theta": 100.0, "factor": 8.0}, 16
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 2, "long_factor": [8.0] * 2}
        rope, length = rope | {"original_max_position_embeddings": 16}, 128
    model = build("llama", head_dim=4, rope_parameters=rope, max_position_embeddings=length)
    server = Server(model=model)
    with server.running(max_batch_tokens=64):
        short, *long = server.add_together(("0", prompt(5)), ("1", prompt(30)), ("1", prompt(15)))
        done = server.results(3)
    server.check(done[short])
    assert all("16" in done[request].error for request in long)


def test_a_strength_or_a_mixture_is_what_combine_gives():
    """A mixture of ranks 3 and 4 does not fit the bank's 4, so it is kept apart."""
    server, tokens = Server(slots=3), prompt(9)
    adapters, wanted = server.adapters, [{"0": 0.5}, {"1": 0.7, "2": -0.3}, {"0": 1}, {"1": 0.0}]
    with server.running() as manager:
        for _ in range(2):
            for weights in wanted:
                combined = lx.combine([adapters[name] for name in weights], [*weights.values()])
                server.asked[manager.add_request(tokens, adapter=weights)] = combined, tokens
            server.add(None, tokens)
            for request, result in server.results(len(wanted) + 1).items():
                server.check(result)
                expected = server.asked[request][0]
                options = (
                    {None}
                    if expected is None
                    else {a.fingerprint() for a in (expected, adapters["0"])}
                )
                assert (result.fingerprint in options, result.exception) == (True, None)
            adapters["1"] = randomized(adapters["1"], 9)
            server.pool.update("1", adapters["1"])
        manager.add_request(tokens, adapter={"0": 0.5, "nobody": 0.5})
        assert isinstance(server.next().exception, lx.RowError)
        for weights in ({}, {"0": torch.nan}, {None: 1.0}, {"0": "1"}):
            with pytest.raises(lx.OptionError, match="finite numbers"):
                manager.add_request(tokens, adapter=weights)


def folder_server(model, folder, slots=4):
    server = Server(model=model, count=0)
    server.pool = lx.Pool.from_folder(model, folder, slots=slots)
    server.adapters = {path.name: lx.load(path, model).detach() for path in folder.iterdir()}
    return server


@pytest.mark.parametrize(("family", "blocks"), [("llama", 64), ("qwen2", 12)])
def test_a_folder_of_all_kinds_is_served_side_by_side(family, blocks, tmp_path, steps):
    model = build(family)
    names = list(folder_of_kinds(model, tmp_path))
    server = folder_server(model, tmp_path, slots=len(names))
    with server.running(num_blocks=blocks, safety_margin=0.0):
        for _ in range(2):  # the bank grows under the first requests
            for i, name in enumerate([*names, None]):
                server.add(name, [*prompt(4 + i % 5, i), 5, 7])
            for result in server.results(len(names) + 1).values():
                server.check(result)
    apart = {each.name for each in server.pool.report().loaded if each.apart_bytes}
    assert "rank 64" in apart
    assert apart.isdisjoint({"plain", "dora", "lora_bias"})
    assert max(len(step) for step in steps) > 3


def test_a_folder_is_served_though_its_usual_layers_cannot_differ_by_token(tmp_path):
    model = build("deepseek_v3")
    for name, targets in {"a": "all-linear", "b": "all-linear", "o": ["o_proj"]}.items():
        lx.save(randomized(lx.init(model, targets, rank=2), ord(name)), tmp_path / name)
    server = folder_server(model, tmp_path)
    with server.running():
        server.serve(*[(name, prompt(6)) for name in [*"abo", None]])
    assert [each.name for each in server.pool.report().loaded if not each.apart_bytes] == ["o"]


def test_an_adapter_that_cannot_differ_by_token_runs_alone_and_its_failure_is_its_own(
    tmp_path, monkeypatch
):
    model = build("mixtral")
    for name in "ab":
        lx.save(randomized(lx.init(model, rank=8), ord(name)), tmp_path / name)
    lx.save(randomized(lx.init(model, ["q_proj"], rank=2, full=["gate"])), tmp_path / "router")
    server, call = folder_server(model, tmp_path), batching_steps.RoutedModel.__call__
    with server.running():
        server.serve(*[(name, prompt(6)) for name in ("a", "router", "b", None)])
        monkeypatch.setattr(
            batching_steps.RoutedModel, "__call__", lambda s, **k: 1 / 0 if s.own else call(s, **k)
        )
        bad, good = server.add_together(("router", prompt(7)), ("a", prompt(7)))
        done = server.results(2)
    assert isinstance(done[bad].exception, ZeroDivisionError)
    server.check(done[good])


def test_a_slow_load_holds_up_no_other_request():
    gate = threading.Event()
    server = Server(source=lambda name: (name != "0" or gate.wait(PATIENCE)) and adapters[name])
    adapters = server.adapters
    with server.running():
        slow = server.add("0", prompt(5))
        server.serve(("1", prompt(5)), (None, prompt(5)))
        gate.set()
        server.check(server.results(1)[slow])


@pytest.mark.parametrize("slots", [1, 2])
def test_a_request_in_flight_finishes_on_the_old_version(slots):
    server, tokens = Server(slots=slots), prompt(9)
    with server.running() as manager:
        with server.pool.lease("0"), manager.pause():
            server.add("0", tokens)
            server.adapters["0"] = randomized(server.adapters["0"], 9)
            server.pool.update("0", server.adapters["0"])
            server.add("0", tokens)
        old, new = server.results(2).values()
    server.check(old)
    server.check(new)
    assert old.generated_tokens != new.generated_tokens


def test_an_id_serves_one_request_at_a_time():
    server = Server()
    with server.running() as manager:
        with manager.pause():
            server.add("0", prompt(5), request_id="same")
            manager.add_request(prompt(9), "same", adapter="1")
        refused = server.next()
        assert "has not yet ended" in refused.error
        assert not refused.generated_tokens
        server.check(server.next())
        server.add("1", prompt(5), request_id="same")
        server.check(server.next())


def test_an_id_is_in_use_while_a_fork_has_it():
    server = Server()
    with server.running({"do_sample": True, "num_return_sequences": 2}, num_blocks=4096) as manager:
        server.add("0", prompt(5), request_id="same", max_new_tokens=10_000, streaming=True)
        server.next()
        manager.cancel_request("same")
        until(lambda: "same" not in manager.batch_processor.scheduler.active_requests)
        server.add("1", prompt(5), request_id="same")
        assert "has not yet ended" in server.results(1)["same"].error
        manager.cancel_request("same__child#0")


def test_add_requests_takes_one_name_or_one_for_each():
    server, prompts = Server(), [tokens for _, tokens in MIXED]
    with server.running() as manager:
        for names in ("1", [name for name, _ in MIXED]):
            ids = manager.add_requests(prompts, adapter=names)
            each = ["1"] * len(ids) if names == "1" else names
            asked = zip(map(server.adapters.get, each), prompts, strict=True)
            server.asked = dict(zip(ids, asked, strict=True))
            for result in server.results(len(ids)).values():
                server.check(result)


def test_bad_input_is_refused():
    server = Server()
    model, pool = server.model, server.pool
    for arguments, message in [
        ((torch.nn.Linear(2, 2), pool), "transformers decoder"),
        ((build("t5"), pool), "transformers decoder"),
        ((model.model, pool), "transformers decoder"),
        ((model, pool.bank), "expected an lx.Pool"),
        ((lx.bind(model, server.adapters["0"]), pool), "unbound model"),
        ((build("llama", hidden_size=32), pool), "does not fit"),
    ]:
        with pytest.raises(lx.LoraError, match=message), lx.continuous_batching(*arguments):
            pass
    with server.running() as manager:
        for tokens in ([], [61], [-1], [1.5], "text", [[3]]):
            with pytest.raises(lx.OptionError, match="a prompt must be"):
                manager.add_request(tokens, adapter="0")
        with pytest.raises(lx.OptionError, match="pool.update"):
            manager.add_request([3], adapter=server.adapters["0"])
        with pytest.raises(lx.OptionError, match="marks a fork"):
            manager.add_request([3], request_id="a__child#0")
        with pytest.raises(lx.OptionError, match="1 adapters for 2 prompts"):
            manager.add_requests([[3], [4]], adapter=["0"])
        manager.add_request([3], adapter="0", temprature=2.0)
        assert "temprature" in server.next().error
        server.serve(("0", [3]))


def test_a_hard_stop_gives_back_every_slot():
    server = Server(slots=1)
    with server.running(num_blocks=4096) as manager:
        for name in "012":
            server.add(name, prompt(5), max_new_tokens=10_000, streaming=True)
        server.next()
        manager.stop(hard_stop=True)
        assert all(result.error for result in server.results(3).values())
        assert manager.add_request([3], adapter="3") is None


def test_leaving_the_block_finishes_the_requests_that_wait_for_slots():
    server = Server(slots=1)
    with server.running():
        server.add_together(*MIXED)
    for result in server.results(len(MIXED)).values():
        server.check(result)


def test_a_persistent_manager_keeps_its_cache_while_the_options_stay(matches):
    server, managers = Server(model=build("llama", attn_implementation="eager")), []
    for blocks in (64, 64, 32):
        with server.running(options={"persistent_manager": True}, num_blocks=blocks) as manager:
            server.serve(("0", prompt(9)))
        managers.append(manager)
    assert managers[0] is managers[1] is not managers[2]
    assert matches == [0, 8, 0]


def test_the_model_and_transformers_are_left_as_they_were():
    server = Server(model=build("llama", attn_implementation="eager", eos_token_id=None))
    model = server.model.train()
    classes = [cache.PagedAttentionCache, scheduler.Scheduler, requests.RequestState]
    classes += [continuous_api.ContinuousBatchingManager, continuous_api.ContinuousBatchProcessor]

    def state():
        settings = [vars(model.config), vars(model.generation_config)]
        modules = [(type(m), m.training, list(vars(m))) for m in model.modules()]
        return copy.deepcopy(settings), modules, [dict(vars(cls)) for cls in classes]

    copy.deepcopy(requests.RequestState("", []))  # Python caches a class's slots on its first copy
    before, small = state(), T.ContinuousBatchingConfig(**SMALL)
    with lx.continuous_batching(model, server.pool, continuous_batching_config=small) as manager:
        server.manager = manager
        server.add("0", prompt(5), max_new_tokens=NEW)
        server.check(server.next())
        assert state() == before
    assert state() == before


def test_later_steps_are_not_surveyed_again():
    server = Server()
    with server.running():
        server.serve(*MIXED)
        with counting() as counts:
            server.serve(*MIXED)
            gc.collect()
            server.serve(("1", prompt(5)))
            assert counts() == (0, 0)


def test_compiled_and_padded_steps_read_the_ids_from_one_buffer():
    server = Server(model=build("llama", num_hidden_layers=1), targets=["down_proj"])
    config = T.CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=False)
    with server.running(options={"warmup": False}, decode_compile_config=config) as manager:
        address = manager.model.ids.data_ptr()
        server.serve(*MIXED[:3])  # padded to four
        with max_graphs(0):
            server.serve(("3", prompt(3, 7)), ("3", prompt(7, 8)), ("3", prompt(11, 9)))
        assert manager.model.ids.data_ptr() == address


def test_a_padded_step_of_base_requests_has_graphs_of_its_own_with_no_adapter_in_them():
    server, graphs = Server(model=build("llama", num_hidden_layers=1), targets=["down_proj"]), []

    def backend(graph, inputs):
        graphs.append(any(getattr(t, "shape", ())[:2] == (4, 4) for t in inputs))  # (slots, rank)
        return graph

    config = T.CompileConfig(backend=backend, mode=None, fullgraph=False, dynamic=False)
    with server.running(options={"warmup": False}, decode_compile_config=config) as manager:
        key = manager.batch_processor.inputs_and_outputs._get_graph_key  # of a CUDA graph
        requests = [prompt(3, 7), prompt(7, 8), prompt(11, 9)]
        server.serve(*[(None, tokens) for tokens in requests])
        assert graphs
        assert not any(graphs)
        for_base = key()
        server.serve(*zip((None, "1", None), requests, strict=True))
        assert any(graphs)
        assert key()[:-1] == for_base[:-1]
        assert key() != for_base
        with max_graphs(0):
            server.serve(*[(None, tokens) for tokens in requests])


@pytest.mark.parametrize("path", batching_release.METHODS)
@pytest.mark.parametrize("change", ["gone", "other arguments"])
def test_a_release_that_moves_a_method_is_refused(path, change, monkeypatch):
    module, cls, name = path.split(".")
    owner = getattr(
        importlib.import_module(f"transformers.{batching_release.PACKAGE}.{module}"), cls
    )
    if change == "gone":
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, lambda self, something_new: None)
    with pytest.raises(lx.UnsupportedError, match=name), Server(count=0).running():
        pass


@pytest.mark.parametrize("where", ["everywhere", "in the steps"])
def test_a_release_that_renames_the_cache_keyword_gives_no_token(where, monkeypatch):
    call = batching_steps.RoutedModel.__call__

    def renaming(self, *, cache, **batch):
        is_renamed = where == "everywhere" or isinstance(cache, batching_steps.Cache)
        return call(self, **batch, **{"paged_cache" if is_renamed else "cache": cache})

    monkeypatch.setattr(batching_steps.RoutedModel, "__call__", renaming)
    server, message = Server(count=1), f"transformers {T.__version__}: it does not pass its cache"
    if where == "everywhere":
        with pytest.raises(lx.UnsupportedError, match=message), server.running():
            pass
        return
    with server.running():
        server.add("0", prompt(5))
        result = server.next()
    assert message in result.error
    assert not result.generated_tokens


def offer_every_request(monkeypatch):
    method = scheduler.Scheduler._get_waiting_candidates
    monkeypatch.setattr(internals.Scheduler, "_get_waiting_candidates", method)


def share_by_another_way(monkeypatch):
    for name in ("mark_complete_blocks", "search_prefix_match"):
        monkeypatch.setattr(batching_steps.Cache, name, getattr(cache.PagedAttentionCache, name))


def drop_the_ticket_from_forks(monkeypatch):
    spy(monkeypatch, requests.RequestState, "fork", lambda s, *_: s.logit_processor_kwargs.clear())


@pytest.mark.parametrize(
    "change", [offer_every_request, share_by_another_way, drop_the_ticket_from_forks]
)
def test_a_release_that_goes_round_an_override_gives_errors_and_no_token(change, monkeypatch):
    change(monkeypatch)
    server, forks = Server(slots=1), {"do_sample": True, "num_return_sequences": 2}
    sharing = change is not offer_every_request
    with server.running(forks, allow_block_sharing=sharing) as manager:
        server.add_together(("0", prompt(9)), ("1", prompt(9)))
        until(lambda: not manager.is_running())
        results = server.results(4).values()
    assert all(
        "cannot work with transformers" in r.error and not r.generated_tokens for r in results
    )


def test_2000_requests_from_16_threads_over_200_adapters_and_8_slots():
    model = build("llama", num_hidden_layers=1)
    server = Server(model=model, count=200, slots=8, source=lambda name: adapters[name].clone())
    adapters, prompts, right = server.adapters, [prompt(9), prompt(9)[:6], prompt(3, 1)], {}
    for name in [None, *adapters]:
        alone = dense_model(model, adapters[name]) if name else model
        for index, tokens in enumerate(prompts):
            first = alone(torch.tensor([tokens])).logits[0, -1].argmax().item()
            second = alone(torch.tensor([[*tokens, first]])).logits[0, -1].argmax().item()
            right[name, index] = [first, second]
    assert len({tuple(right[name, 0]) for name in adapters}) > 100
    inboxes = [queue.Queue() for _ in range(16)]

    def sort_results(count):
        for _ in range(count):
            result = server.next()
            inboxes[int(result.request_id)].put(result)

    def client(number, count):
        draw, verdicts = random.Random(number + count), Counter()
        for _ in range(count):
            name = draw.choice([*[str(draw.randrange(200))] * 6, "0", None])
            index = draw.randrange(3)
            manager.add_request(prompts[index], str(number), 2, adapter=name)
            result = inboxes[number].get(timeout=PATIENCE)
            verdicts[result.generated_tokens == right[name, index]] += 1
        return verdicts

    memory = []
    with server.running() as manager:
        for count in (25, 100):
            clients = [lambda i=i, n=count: client(i, n) for i in range(16)]
            verdicts = on_threads(*clients, lambda n=count: sort_results(16 * n))
            assert verdicts[:16] == [{True: count}] * 16
            until(lambda: not manager._tickets.poll())
            with server.pool.lease([*"01234567"]):  # the same residents at both measurements
                memory.append((live_bytes(), len(gc.get_objects())))
    one_adapter = sum(t.nbytes for t in adapters["2"].tensors)
    assert memory[1][0] <= memory[0][0] + 2 * one_adapter
    assert memory[1][1] <= memory[0][1] + 500
    assert server.pool.stats.evictions > 1000


def test_the_example_serves_a_folder_that_peft_wrote(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    model, tokenizer = importlib.import_module("common").load("tiny")
    ids = tokenizer("On Monday we", add_special_tokens=False, return_tensors="pt")["input_ids"]
    lines = []
    for rank in (2, 3, 4):
        config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        theirs = peft.get_peft_model(copy.deepcopy(model), config)
        theirs.save_pretrained(tmp_path / f"rank{rank}")
        new = theirs.generate(ids, max_new_tokens=16)[0, ids.shape[1] :]
        text = repr(tokenizer.decode(new, skip_special_tokens=True))[1:-1]
        lines.append(f"'rank{rank}'      On Monday we{text}\n")
    output = run("serve_pool", "--model", "tiny", "--adapters", str(tmp_path), "--slots", "2")
    assert len({line[7:] for line in lines}) == 3
    assert all(line in output for line in lines)
    assert "tokens a second\nPoolStats(hits=" in output
    assert "'pirate'     The weather" in run("serve_pool", "--model", "tiny", "--steps", "1")


def test_the_engines_copy_of_the_model_uses_doras_stored_gain(monkeypatch):
    server = Server(model=build("llama", num_hidden_layers=1), dora=True)
    monkeypatch.delattr(gains, "dora_gain")  # so no step can work it out
    with server.running():
        server.serve(*MIXED)
