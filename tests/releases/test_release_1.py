"""What release 9c1d0de wrote still opens. programs/make_release_1_fixtures.py made the files."""

import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import lora_fx as lx
from lora_fx.testing import assert_near
from tests.helpers.paths import FIXTURES, ROOT

FOLDER = FIXTURES / "release_1"
EXPECTED = torch.load(FOLDER / "expected.pt")
IDS = EXPECTED["ids"]


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def fresh_adapter(model):
    return lx.init(model, ["body.0", "body.2"], rank=2, dropout=0.25, full="body.3", tokens=[4])


def test_an_adapter_and_a_functional_model():
    assert_near(unpickled("functional")(unpickled("adapter"), IDS), EXPECTED["on"])


@pytest.mark.parametrize("name", ["bank", "stack"])
def test_a_bank(name):
    forward, bank = unpickled("functional"), unpickled(name)
    assert_near(forward(bank.select(["second", "first"]), IDS), EXPECTED["rows"])
    assert_near(forward(bank["first"], IDS), EXPECTED["on"])


def test_a_bank_can_still_be_refilled():
    bank = unpickled("bank")
    bank.set_(1, unpickled("adapter"), "third")
    assert_near(unpickled("functional")(bank.select("third"), IDS), EXPECTED["on"])


def test_a_selection():
    assert_near(unpickled("functional")(unpickled("selection"), IDS), EXPECTED["rows"])
    assert_near(unpickled("bound_selection")(IDS), EXPECTED["rows"])


def test_a_bound_model():
    bound, model = unpickled("bound"), unpickled("model")
    for module in (bound, torch.compile(bound, backend="eager", fullgraph=True)):
        assert_near(module(IDS), EXPECTED["on"])
        assert_near(module(IDS, enabled=False), model(IDS), 0)
    assert_near(bound[2](bound[1](bound[0](IDS))), EXPECTED["on"])
    assert_near(lx.functional(model)(bound.adapter, IDS), EXPECTED["on"])
    assert_near(pickle.loads(pickle.dumps(bound))(IDS), EXPECTED["on"])


def test_a_bound_state_dict():
    model = unpickled("model")
    bound = lx.bind(model, fresh_adapter(model))
    bound.load_state_dict(torch.load(FOLDER / "bound_state.pt"))
    assert_near(bound(IDS), EXPECTED["on"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint():
    model = unpickled("model")
    adapter, bound = fresh_adapter(model), lx.bind(model, fresh_adapter(model))
    forward, optimizer = lx.functional(model), torch.optim.AdamW(adapter.parameters())
    state = {"lora": lx.TrainingState(adapter, optimizer), "bound": bound}
    dcp.load(state, checkpoint_id=FOLDER / "checkpoint")
    assert_near(bound(IDS), EXPECTED["on"])
    optimizer.zero_grad()
    forward(adapter, IDS).square().mean().backward()
    optimizer.step()
    assert_near(forward(adapter, IDS), EXPECTED["resumed"])


def test_a_report_and_private_training():
    assert unpickled("report") == lx.Report("eager", graphs=2)
    private = unpickled("private")
    again = lx.PrivateTraining(
        private.adapter, dataset_size=9, batch_size=3, clip=1, noise_multiplier=2
    )
    for _ in range(5):
        again.finish()
    assert private.epsilon(1e-3) == again.epsilon(1e-3) > 0


def test_a_process_that_has_not_imported_lora_fx():
    program = f"""
import pickle, torch
expected = torch.load({str(FOLDER / "expected.pt")!r})
bound = pickle.load(open({str(FOLDER / "bound.pickle")!r}, "rb"))
torch.testing.assert_close(bound(expected["ids"]), expected["on"])
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
