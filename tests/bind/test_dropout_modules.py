"""A bound model's dropout can be found and turned off as any model's can."""

import pickle

import pytest
import torch
from torch import nn
from trl.trainer.utils import disable_dropout_in_model

import lora_fx as lx
from lora_fx.testing import max_graphs
from tests.helpers.scalars import P, Q, chain, compiled, one, scalar, values


def outputs(model):
    return set(values(model(one(200))))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_trl_turns_the_dropout_off(backend):
    adapter = P(dropout=0.5)
    bound, other = lx.bind(chain(), adapter).train(), lx.bind(chain(), adapter).train()
    run = compiled(bound, backend)
    assert outputs(run) == {1, 5}
    disable_dropout_in_model(bound)
    assert outputs(run) == {3}
    assert outputs(other) == {1, 5}
    assert bound.adapter["0"].dropout == 0.5  # it is saved as it was configured, as in PEFT


def test_trl_turns_a_banks_dropout_off():
    bank = lx.stack([P(dropout=0.5), Q(dropout=0.75)])
    bound = lx.bind(chain(), bank.select(torch.tensor([0, 1] * 100))).train()
    assert outputs(bound) == {1, 5, 25}
    disable_dropout_in_model(bound)
    assert outputs(bound) == {3, 7}


def test_the_dropout_module_is_obeyed():
    bound = lx.bind(chain(), P(dropout=0.5)).train()
    (dropout,) = [m for m in bound.modules() if isinstance(m, nn.Dropout)]
    dropout.p = 0.75
    assert outputs(bound) == {1, 9}
    dropout.eval()
    assert outputs(bound) == {3}


def test_state_dicts_and_old_pickles_are_as_they_were():
    bound = lx.bind(chain(), P(dropout=0.5)).train()
    assert list(bound.state_dict()) == list(lx.bind(chain(), P()).state_dict())
    bound[0].lora_fx._modules.clear()  # as release 0.1 pickled it
    old = pickle.loads(pickle.dumps(bound))
    assert outputs(old) == {1, 5}
    disable_dropout_in_model(old)
    assert outputs(old) == outputs(pickle.loads(pickle.dumps(old))) == {3}


def test_adapters_of_one_layout_still_share_a_graph():
    model = chain()
    with max_graphs(1):
        for a, b in ((1, 2), (2, 3), (3, 4)):
            bound = lx.bind(model, scalar(a, b, dropout=0.5)).train()
            disable_dropout_in_model(bound)
            assert outputs(compiled(bound)) == {1 + a * b}
