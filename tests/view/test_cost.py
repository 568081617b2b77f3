"""What a call costs besides the model, in counts; and that an interrupt leaves nothing behind."""

import functools
import itertools
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

import lora_fx as lx
from tests.helpers.counting import counting, python_calls
from tests.helpers.scalars import P, Wrapper, chain, one, unit
from tests.helpers.zoo import batch, build


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_loop_of_generating_and_training_is_audited_once(checkpointed):
    model, ids = build("llama"), batch("llama")["input_ids"]
    bound = lx.bind(model, lx.init(model))
    optimizer = torch.optim.SGD([p for p in bound.parameters() if p.requires_grad], 0.1)

    def step():
        bound.eval().generate(ids, max_new_tokens=2)
        bound(ids, enabled=False)
        if checkpointed:  # as TRL does round each generation
            bound.gradient_checkpointing_enable()
        bound.train()(ids, labels=ids).loss.backward()
        optimizer.step()
        if checkpointed:
            bound.gradient_checkpointing_disable()

    step()
    with counting() as counts:
        step(), step()
        assert counts()[1] == 0
        assert checkpointed or counts() == (0, 0)


@pytest.mark.parametrize("bind", [False, True])
def test_a_thread_that_runs_the_base_causes_no_search(bind):
    inside, leave = threading.Semaphore(0), threading.Semaphore(0)

    def run(m, x):
        if x.item() == 2:
            inside.release()
            assert leave.acquire(timeout=30)
        return m.fc(x)

    model = nn.Sequential(Wrapper(run, fc=unit()))
    call = lx.bind(model, P("0.fc")) if bind else functools.partial(lx.functional(model), P("0.fc"))
    call(one()), call(one(), enabled=False)
    with counting() as counts:
        for _ in range(3):
            other = threading.Thread(target=lambda: call(2 * one(), enabled=False))
            other.start()
            assert inside.acquire(timeout=30)
            assert call(one()).item() == 3
            leave.release()
            other.join()
            assert call(one()).item() == 3
        assert counts() == (0, 0)


def test_what_a_forward_records_causes_no_search():
    def run(m, x):
        y = m.fc(x)
        m.calls, m.last, m.state = m.calls + 1, y, (y, [y], {"y": y})
        m.log.append({"loss": y.item()})
        return y

    model = Wrapper(run, fc=unit())
    model.calls, model.log, forward = 0, [], lx.functional(model)
    forward(P("fc"), one()), forward(P("fc"), one())
    with counting() as counts:
        assert [forward(P("fc"), one()).item() for _ in range(5)] == [3] * 5
        assert (counts(), model.calls, len(model.log)) == ((0, 0), 7, 7)


def test_a_bound_model_that_is_called_block_by_block():
    def cost(depth):
        model = nn.Sequential(*[chain() for _ in range(depth)])
        bound = lx.bind(model, lx.init(model))

        def by_block():
            return [block(one()) for block in bound]

        by_block()
        with counting() as counts:
            calls = python_calls(by_block)
        assert counts() == (0, 0)
        return calls

    assert cost(72) < 2.1 * cost(36)


def test_many_sets_of_targets_are_each_audited_once():
    forward, adapters = lx.functional(chain(50)), [P(str(i)) for i in range(50)]
    with counting() as counts:
        assert {forward(adapter, one()).item() for adapter in adapters * 2} == {3}
        assert counts() == (50, 50)


BY_NAME = {
    "rank": lambda model, paths: lx.init(model, rank=dict.fromkeys(paths, 2)),
    "alpha": lambda model, paths: lx.init(model, alpha=dict.fromkeys(paths, 2)),
    "targets": lambda model, paths: lx.init(model, paths, bias="lora_only"),
    "exclude": lambda model, paths: lx.init(model, exclude=paths[1:]),
    "full": lambda model, paths: lx.init(model, None, full=paths),
    "row_axis": lambda model, paths: lx.functional(model, row_axis=dict.fromkeys(paths, 0)),
    "scale": lambda model, paths: lx.scale(lx.init(model), dict.fromkeys(paths, 0.5)),
}


@pytest.mark.parametrize("option", BY_NAME)
def test_an_option_for_each_layer_takes_linear_time(option):
    def cost(count):
        model, paths = chain(count), [str(i) for i in range(count)]
        return python_calls(lambda: BY_NAME[option](model, paths))

    cost(2)
    assert cost(400) < 4.2 * cost(100)


def interrupted(function, line):
    """Run it, with Ctrl-C at this line of all that it runs. Returns whether it got that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(lines)


@pytest.mark.parametrize("entry", ["functional", "bind", "bind, off"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_moment_of_a_first_call(entry):
    def first_call(line):
        model, x = chain(), one()
        is_bound = entry != "functional"
        call = lx.bind(model, P()) if is_bound else functools.partial(lx.functional(model), P())
        lines = interrupted(lambda: call(x, enabled=entry != "bind, off"), line)
        assert [call(x).item(), call(x, enabled=False).item(), model(x).item()] == [3, 1, 1]
        assert not torch.overrides._get_current_function_mode_stack()
        assert torch.is_grad_enabled()
        return lines

    first_call(-1)
    total = first_call(-1)
    for line in [*range(0, total - 500, 23), *range(max(total - 500, 0), total)]:
        first_call(line)


def traced_bytecodes(function, *args):
    """How many instructions Dynamo steps through to compile the call."""
    steps, step = itertools.count(), InstructionTranslatorBase.step

    def counted(self):
        next(steps)
        return step(self)

    with mock.patch.object(InstructionTranslatorBase, "step", counted), torch.no_grad():
        torch.compile(function, backend="eager", fullgraph=True)(*args)
    return next(steps)


@pytest.mark.parametrize(("bind", "most"), [(False, 600), (True, 700)])
def test_the_bytecodes_that_dynamo_traces_for_each_layer(bind, most):
    def cost(count):
        model = chain(count)
        adapter = lx.init(model)
        call = (lx.bind(model, adapter),) if bind else (lx.functional(model), adapter)
        return traced_bytecodes(*call, one())

    small, large = cost(2), cost(6)
    assert (large - small) / 4 < most
    assert small - 2 * (large - small) / 4 < 3000  # for the call itself
