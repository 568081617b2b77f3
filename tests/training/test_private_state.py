"""Private training reports a true epsilon when its settings change, and when it is resumed."""

import copy
import io
import pickle

import opacus
import pytest
import torch
from torch.overrides import TorchFunctionMode

import lora_fx as lx
from tests.helpers.scalars import P, chain, grads, one


def private(seed=None, adapter=None, **options):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    settings = {"dataset_size": 200, "batch_size": 20, "clip": 1.0, "noise_multiplier": 1.0}
    return lx.PrivateTraining(adapter or P(), generator=generator, **settings | options)


def run(training, steps):
    """Each step's batch and noise."""
    drawn = []
    for indices in training.batches(steps):
        training.finish()
        drawn.append((tuple(indices), tuple(grads(training.adapter))))
    return drawn


def opacus_epsilon(*steps):
    accountant = opacus.accountants.RDPAccountant()
    for noise, rate in steps:
        accountant.step(noise_multiplier=noise, sample_rate=rate)
    return accountant.get_epsilon(1e-5)


def test_each_step_is_counted_with_the_settings_that_it_had():
    training = private()
    assert training.epsilon(1e-5) == 0
    run(training, 3)
    before = training.epsilon(1e-5)
    training.noise_multiplier, training.batch_size = 3.0, 10
    assert training.epsilon(1e-5) == before == opacus_epsilon(*[(1.0, 0.1)] * 3)
    run(training, 2)
    assert training.epsilon(1e-5) == opacus_epsilon(*[(1.0, 0.1)] * 3, *[(3.0, 0.05)] * 2)
    training.steps = 4
    assert training.epsilon(1e-5) == opacus_epsilon(*[(1.0, 0.1)] * 3, (3.0, 0.05))


def test_a_batch_that_was_drawn_ahead_is_counted_at_its_own_rate():
    training = private()
    batches = training.batches(2)
    assert len(batches) == len(list(batches)) == 2
    training.batch_size = 1
    for _ in range(2):
        training.finish()
    assert training.epsilon(1e-5) == opacus_epsilon(*[(1.0, 0.1)] * 2)


def test_the_noise_covers_the_largest_clip_of_the_step():
    forward, noise = lx.functional(chain()), []
    for clip in (8.0, 0.5):
        training = private(0, clip=8.0)
        training.accumulate(lambda a, x: forward(a, x)[:, 0], one())
        training.clip = clip
        training.finish()
        noise.append(grads(training.adapter))
    assert noise[0] == noise[1]


@pytest.mark.parametrize("seed", [None, 5])
def test_a_state_dict_resumes_exactly(seed):
    first, file = private(seed), io.BytesIO()
    run(first, 3)
    torch.save(first.state_dict(), file)
    second = private(seed, noise_multiplier=2.0)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    first.noise_multiplier = 2.0
    twins = [second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    expected = run(first, 2), 5, first.epsilon(1e-5)
    for twin in twins:
        assert (run(twin, 2), twin.steps, twin.epsilon(1e-5)) == expected


@pytest.mark.parametrize("seed", [None, 5])
def test_restoring_only_the_steps_repeats_no_batch_and_no_noise(seed):
    drawn = []
    for done in (0, 3, 6):
        torch.manual_seed(0)
        training = private(seed)
        training.steps = done
        drawn += run(training, 3)
    assert [len(set(column)) for column in zip(*drawn, strict=True)] == [9, 9]
    assert training.epsilon(1e-5) == opacus_epsilon(*[(1.0, 0.1)] * 9)


def test_a_wrong_state_or_setting_is_refused_and_changes_nothing():
    training = private(0)
    run(training, 2)
    good = private(1).state_dict()
    for bad in ({}, good | {"device": "cuda"}, good | {"generator": torch.zeros(3).byte()}):
        with pytest.raises(lx.OptionError, match="state_dict"):
            training.load_state_dict(bad)
    with pytest.raises(lx.OptionError, match="steps"):
        training.steps = -1
    training.noise_multiplier = -1
    with pytest.raises(lx.OptionError, match="noise_multiplier"):
        training.finish()
    assert training.steps == 2


def test_every_draw_is_made_on_the_generators_device():
    """A CPU build cannot make a CUDA generator, so one stands in that claims another device."""

    class Elsewhere(torch.Generator):
        device = torch.device("meta")

    stand_in, asked = Elsewhere(), []

    class Draws(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if func in (torch.rand, torch.randn):
                asked.append(kwargs.get("device"))
                kwargs |= {"device": "cpu", "generator": None}
            return func(*args, **kwargs)

    training = lx.PrivateTraining(
        P(), dataset_size=9, batch_size=3, clip=1, noise_multiplier=1, generator=stand_in
    )
    with Draws():
        run(training, 1)
    assert asked == [stand_in.device] * 3
