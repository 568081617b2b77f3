"""More adapters than slots. Adapter number n adds n to the output, so a mix-up shows."""

import asyncio
import multiprocessing
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from torch import nn

import lora_fx as lx
from lora_fx.testing import dense_model, max_graphs, randomized
from tests.helpers.memory import live_bytes
from tests.helpers.scalars import P, Q, chain, compiled, one, scalar, values
from tests.helpers.threads import PATIENCE, on_threads

MODEL = chain()
FORWARD = lx.functional(MODEL)


class Source:
    """Gives adapter n for the name "n". It notes its calls, and waits at any gate of that name."""

    def __init__(self, **gates):
        self.calls, self.gates, self.broken = [], gates, set()

    def __call__(self, name):
        self.calls.append(name)
        if name in self.gates:
            assert self.gates[name].wait(PATIENCE)
        if name in self.broken:
            raise OSError("the disk is away")
        return lx.combine([P(), Q()]) if name == "unfit" else scalar(1, name)


def make(slots, source=None):
    return lx.Pool(
        lx.Bank.empty(MODEL, slots=slots, rank=1), Source() if source is None else source
    )


def added(selection):
    return [y - 1 for y in values(FORWARD(selection, one(selection.ids.numel())))]


def served(pool, *names):
    with pool.lease(names, PATIENCE) as selection:
        return added(selection)


def settle(pool):
    """Wait until no load and no write is under way."""
    with pool._changed:
        slots = pool._residents._slots
        assert pool._changed.wait_for(
            lambda: not pool._loading and not any(v and v.writing for v in slots), PATIENCE
        )


def held(pool, names):
    lease = pool.lease(names, PATIENCE)
    lease.wait()
    return lease


def test_the_least_recently_used_slot_is_refilled():
    pool = make(2, source := Source())
    got = [served(pool, *names) for names in (["1"], ["2", None], ["1", "1"], ["3"], ["1"], ["2"])]
    assert got == [[1], [2, 0], [1, 1], [3], [1], [2]]
    assert source.calls == ["1", "2", "3", "2"]
    assert (pool.stats.hits, pool.stats.loads, pool.stats.evictions) == (2, 4, 2)
    assert pool.bank.names == ["1", "2"]


def test_names_come_in_selects_shapes():
    pool = make(2, {"p": P(), "q": Q()})
    for names, ids in (("p", 0), (None, -1), ([["p", "q"], [None, "p"]], [[0, 1], [-1, 0]])):
        with pool.lease(names) as selection:
            assert selection.ids.tolist() == ids


def test_leases_are_served_in_order_of_arrival():
    pool = make(1)
    first = held(pool, "1")
    # The second asks for what is in the slot already, and the third for what was just evicted.
    queue = [pool.lease([name]) for name in "2113"]
    settle(pool)
    assert served(pool, None) == [0]
    for done, ready in (([first], [0]), (queue[:1], [1, 2]), (queue[1:3], [3])):
        for lease in done:
            lease.release()
        settle(pool)
        assert [i for i in range(ready[0], 4) if queue[i].ready()] == ready
    assert added(queue[3].wait()) == [3]


def test_a_timeout_says_what_it_waited_for_and_leaves_the_queue():
    gate = threading.Event()
    pool = make(2, Source(**{"9": gate}))
    first, wide = held(pool, "1"), pool.lease(["2", "3"], timeout=PATIENCE)
    settle(pool)
    with (
        pytest.raises(TimeoutError, match="hold the bank's 2 slots"),
        pool.lease("1", timeout=0.01),
    ):
        pass
    with pytest.raises(lx.LoraError, match=r"not yet given \['9'\]"):
        pool.lease("9", timeout=0).ready()
    gate.set()
    wide.release()
    assert (served(pool, "4"), first.slots) == ([4], {"1": 0})


def test_a_slow_load_happens_once_and_holds_up_nobody_else():
    source = Source(**{"7": threading.Event()})
    pool = make(1, source)
    slow = [pool.lease(["7"]) for _ in range(5)]
    assert (served(pool, "1"), served(pool, "2")) == ([1], [2])
    assert not any(lease.ready() for lease in slow)
    with pytest.raises(lx.LoraError, match="no slots yet"):
        slow[0].slots  # noqa: B018
    source.gates["7"].set()
    assert [added(lease.wait()) for lease in slow] == [[7]] * 5
    assert source.calls.count("7") == 1


def test_a_failure_fails_that_lease_alone_and_evicts_nothing():
    pool = make(2, source := Source())
    served(pool, "1", "2")
    source.broken.add("3")
    with pytest.raises(OSError, match="disk"):
        served(pool, "3", "4")
    with pytest.raises(lx.MismatchError, match=r"(?s)'unfit'.*rank is 2"):
        served(pool, "unfit")
    with pytest.raises(lx.MismatchError, match="rank is 2"):
        pool.update("1", source("unfit"))
    assert (served(pool, "1", "2"), pool.stats) == ([1, 2], (2, 2, 0))
    source.broken.clear()
    assert served(pool, "3") == [3]


def test_a_write_that_fails_frees_its_slot(monkeypatch):
    pool = make(1)
    with monkeypatch.context() as patch:
        patch.setattr("lora_fx._many.refill.write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            served(pool, "1")
    assert served(pool, "1") == [1]


def test_requests_in_flight_finish_on_the_old_version():
    pool, new = make(2), scalar(1, 10)
    old = held(pool, ["1"])
    pool.update("1", new)
    fingerprint = new.fingerprint()
    new["0"].b.data.zero_()  # the pool has its own copy
    with (lease := pool.lease(["1"])) as selection:
        assert (added(old.wait()), added(selection)) == ([1], [10])
        assert (old.fingerprints, lease.fingerprints) == (
            {"1": scalar(1, 1).fingerprint()},
            {"1": fingerprint},
        )
    old.release()
    served(pool, "2", "3")
    assert served(pool, "1") == [10]  # an eviction does not bring back the source's version


def test_an_update_wins_over_a_load_that_began_before_it():
    pool = make(1, source := Source(**{"1": threading.Event()}))
    lease = pool.lease(["1"])
    pool.update("1", scalar(1, 10))
    assert added(lease.wait()) == [10]
    lease.release()
    source.gates["1"].set()
    settle(pool)
    assert served(pool, "1") == [10]


def test_a_lease_is_released_from_any_thread_and_then_refuses_its_selection():
    pool = make(1)
    lease = pool.lease(["1"])
    with ThreadPoolExecutor(1) as other:
        selection = other.submit(lease.wait).result(PATIENCE)
        selection.require_fresh()
        other.submit(lease.release).result(PATIENCE)
    lease.release()
    for use in (selection.require_fresh, lx.scale(selection, 2).require_fresh, lease.ready):
        with pytest.raises(lx.LoraError, match="released"):
            use()
    with pytest.raises(ZeroDivisionError), pool.lease("2"):
        1 / 0  # noqa: B018
    assert served(pool, "3") == [3]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_call_refuses_a_released_lease(fullgraph):
    pool = make(1, {"p": P(), "q": Q()})
    forward = torch.compile(FORWARD, backend="aot_eager", fullgraph=fullgraph)
    with max_graphs(1):
        with pool.lease(["p"]) as old:
            assert values(forward(old, one())) == [3]
            doubled = lx.scale(old, 2)
        assert values(forward(pool.bank.select([0]), one())) == [3]
    with pool.lease(["q"]) as new:
        for stale in (old, doubled):
            with pytest.raises(RuntimeError if fullgraph else lx.LoraError, match="released"):
                forward(stale, one())
        with max_graphs(0):
            assert values(forward(new, one())) == [7]


def test_a_removed_adapter_is_asked_of_the_source_again():
    source = {"q": Q()}
    pool = make(2, source)
    pool.update("p", P())
    pool.update("q", P())
    old = held(pool, ["p"])
    for name in ("p", "q", "never there"):
        pool.remove(name)
    with pytest.raises(lx.RowError, match="no adapter named"):
        served(pool, "p")
    assert (added(old.wait()), served(pool, "q")) == ([2], [6])
    old.release()
    assert [each.name for each in pool.report().loaded] == ["q"]
    assert pool.bank.names == [None, "q"]


def test_a_removal_outdates_a_load_that_began_before_it():
    versions, gate = iter([P(), Q()]), threading.Event()
    started = threading.Event()

    def source(name):
        adapter, is_first = next(versions), not started.is_set()
        started.set()
        assert not is_first or gate.wait(PATIENCE)
        return adapter

    lease = (pool := make(1, source)).lease(["1"], PATIENCE)
    assert started.wait(PATIENCE)
    pool.remove("1")
    gate.set()
    assert added(lease.wait()) == [6]


def test_an_adapter_in_training_is_served_in_one_version_or_not_at_all():
    p = P()
    pool = make(1, {"p": p, "q": Q()})
    assert served(pool, "p") == [2]
    p["0"].b.data += 1
    assert (served(pool, "p"), served(pool, "q")) == ([2], [6])
    with pytest.raises(lx.MismatchError, match="pool.update"):
        served(pool, "p")
    pool.remove("p")
    assert served(pool, "p") == [3]


def test_asyncio_tasks_wait_for_each_other():
    pool = make(1)

    async def serve(name, timeout=None):
        async with pool.lease([name], timeout) as selection:
            await asyncio.sleep(0.01)
            return added(selection)[0]

    async def main():
        assert sorted(await asyncio.gather(*map(serve, "123"))) == [1, 2, 3]
        async with pool.lease("1"):
            with pytest.raises(lx.LoraError, match="for ever"):
                await serve("2")
            with pytest.raises(TimeoutError, match="hold the bank"):
                await asyncio.create_task(serve("2", timeout=0.2))
            cancelled = asyncio.create_task(serve("3"))
            await asyncio.sleep(0.01)
            cancelled.cancel()
        return await serve("4")

    assert on_threads(lambda: asyncio.run(main())) == [4]


def test_a_forked_child_can_lease_also_what_another_thread_held_or_awaited():
    pool = make(1, Source(**{"9": (gate := threading.Event())}))
    (theirs,) = on_threads(lambda: held(pool, ["1"]))
    slow = pool.lease(["9"])

    def child():
        gate.set()
        assert (served(pool, "2"), served(pool, "9")) == ([2], [9])

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(2 * PATIENCE)
    assert (process.exitcode, added(theirs.wait())) == (0, [1])
    theirs.release()
    gate.set()
    assert added(slow.wait()) == [9]


def test_a_lease_inside_a_lease_goes_first_or_raises():
    pool = make(2)

    def nest():
        with pool.lease("1"):
            wide = pool.lease(["2", "3"])
            settle(pool)
            with pool.lease(["4", "1"]) as selection:
                assert added(selection) == [4, 1]
                with pytest.raises(lx.LoraError, match="for ever"), pool.lease("5"):
                    pass
        return added(wide.wait())

    assert on_threads(nest) == [[2, 3]]


def test_of_two_threads_that_need_each_others_slots_one_is_refused():
    pool, both = make(2), threading.Barrier(2)

    def nest(outer):
        try:
            with pool.lease(outer):
                both.wait(PATIENCE)
                with pool.lease(["3"]) as selection:
                    return added(selection)[0]
        except lx.UnsupportedError:
            return -1

    assert sorted(on_threads(lambda: nest("1"), lambda: nest("2"))) == [-1, 3]


def test_names_are_data(tmp_path):
    lx.save(lx.init(MODEL, rank=1), tmp_path)
    with pytest.raises(lx.RowError, match="no adapter named") as caught:
        served(make(1, {"tenant-a": P()}), str(tmp_path))
    assert "tenant" not in str(caught.value)
    odd = "../\x1b[2J" + "x" * 10_000
    assert served(make(1, {odd: P()}), odd) == [2]
    with pytest.raises(lx.RowError) as caught:
        served(make(1, {}), odd)
    assert ("\x1b" in str(caught.value), len(str(caught.value)) < 300) == (False, True)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda pool: pool.lease(["1", "2", "3"]), "3 adapters.*2 slots"),
        (lambda pool: pool.lease([0]), "name or None"),
        (lambda pool: pool.lease([]), "at least one"),
        (lambda pool: pool.lease("1", timeout=-1), "timeout"),
        (lambda pool: pool.update(None, P()), "string"),
        (lambda pool: pool.bank.set_(0, P()), "pool.update"),
        (lambda pool: (pool.lease("1"), lx.Pool(pool.bank, {})), "a pool owns"),
        (lambda pool: (lx.Pool(pool.bank, {}), pool.lease("1")), "a newer pool"),
        (lambda pool: lx.Pool(lx.stack([P()]), {}), "differentiable"),
        (lambda pool: make(1, "adapters/"), "mapping or a function"),
        (lambda pool: served(make(1, lambda name: name), "1"), "expected an lx.Adapter"),
    ],
)
def test_bad_input_is_refused(use, message):
    with pytest.raises(lx.LoraError, match=message):
        use(make(2))


class Leases(RuleBasedStateMachine):
    """Beside the pool runs a plain account of who must be served, and with which version."""

    SLOTS = 3
    NAMES = st.sampled_from("12345")

    def __init__(self):
        super().__init__()
        self.source = Source()
        self.pool = make(self.SLOTS, self.source)
        self.newest = {name: int(name) for name in "12345"}  # each version has its own number
        self.waiting, self.holding, self.granted = [], [], 0

    @rule(
        names=st.lists(NAMES | st.none(), min_size=1, max_size=3), broken=st.sets(NAMES, max_size=1)
    )
    def ask(self, names, broken):
        self.source.broken, self.source.calls = broken, []
        before, lease = self.pool.stats, self.pool.lease(names)
        settle(self.pool)
        if broken & set(self.source.calls):
            with pytest.raises(OSError, match="disk"):
                lease.ready()
            assert self.pool.stats == before
        else:
            self.waiting.append((lease, names))

    @precondition(lambda self: self.waiting or self.holding)
    @rule(data=st.data())
    def release(self, data):
        index = data.draw(st.integers(0, len(self.holding) + len(self.waiting) - 1))
        held = index < len(self.holding)
        entry = self.holding.pop(index) if held else self.waiting.pop(index - len(self.holding))
        entry[0].release()

    @rule(name=NAMES)
    def update(self, name):
        self.newest[name] = max(self.newest.values()) + 1
        self.pool.update(name, scalar(1, self.newest[name]))

    @rule(name=NAMES)
    def update_with_what_does_not_fit(self, name):
        with pytest.raises(lx.MismatchError):
            self.pool.update(name, self.source("unfit"))

    @invariant()
    def exactly_the_right_leases_hold_the_right_values(self):
        settle(self.pool)
        blocked = False
        for lease, names in list(self.waiting):
            numbers = [self.newest.get(name, 0) for name in names]
            taken = {n for _, held in self.holding for n in held}
            fits = not blocked and len({*taken, *numbers} - {0}) <= self.SLOTS
            if fits or not any(numbers):
                self.waiting.remove((lease, names))
                self.holding.append((lease, numbers))
                self.granted += len(set(numbers) - {0})
            else:
                blocked = True
                assert not lease.ready()
        for lease, numbers in self.holding:
            assert lease.ready()
            assert added(lease.wait()) == numbers
        assert self.pool.stats.hits + self.pool.stats.loads == self.granted


TestLeases = Leases.TestCase
TestLeases.settings = settings(max_examples=40, stateful_step_count=30)


def test_2000_requests_from_16_threads_over_200_adapters_and_8_slots():
    model = nn.Sequential(nn.Embedding(50, 12), nn.Linear(12, 17), nn.Tanh(), nn.Linear(17, 50))
    model, prompt = model.requires_grad_(False), torch.arange(9)
    adapters = {str(i): randomized(lx.init(model, rank=1 + i % 4), i).detach() for i in range(200)}
    expected = {name: dense_model(model, a)(prompt) for name, a in adapters.items()}
    expected[None] = model(prompt)
    assert len({tuple(y.argmax(-1).tolist()) for y in expected.values()}) > 190
    pool = lx.Pool(lx.Bank.empty(model, slots=8, rank=4), lambda name: adapters[name].clone())
    forward = compiled(lx.functional(model, row_axis=0), "eager")

    def wrong_answers(seed, count):
        draw, wrong = random.Random(seed), 0
        for _ in range(count):
            names = [str(draw.randrange(200)), draw.choice([None, *"0123"])]
            with pool.lease(names, PATIENCE) as selection:
                logits = forward(selection, prompt.repeat(2, 1))
            right = torch.stack([expected[name] for name in names])
            wrong += not torch.allclose(logits, right, atol=1e-4)
        return wrong

    memory = []
    with max_graphs(1):
        assert wrong_answers(0, 1) == 0
        for count in (25, 100):
            jobs = [lambda s=s, n=count: wrong_answers(s + n, n) for s in range(16)]
            assert on_threads(*jobs) == [0] * 16
            with pool.lease([*"01234567"]):  # the same residents at both measurements
                settle(pool)
            memory.append(live_bytes())
    one_adapter = sum(t.nbytes for t in adapters["3"].tensors)
    assert memory[1] <= memory[0] + 2 * one_adapter  # a thread may be about to drop its last one
    assert pool.stats.evictions > 1500
