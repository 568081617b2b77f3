import gc
import os
import runpy
import sys
from importlib.util import find_spec

import huggingface_hub.constants
import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.helpers.devices import WithoutDriver
from tests.helpers.paths import EXAMPLES
from tests.helpers.ranks import Ranks

# Each TRL trainer would report its run. The variable is for child processes.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

if find_spec("hypothesis"):  # `pytest -m cuda` does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=60,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    # Many tests take the default targets on every family. test_experts_init.py tests this warning.
    passed_over = '"all-linear" leaves out the fused experts'
    config.addinivalue_line("filterwarnings", f"ignore:{passed_over}:lora_fx.LoraWarning")
    # Many save ranks by layer, token rows or experts. test_readers.py tests this warning.
    config.addinivalue_line("filterwarnings", "ignore:saved, and PEFT reads it:lora_fx.LoraWarning")


def pytest_ignore_collect(collection_path, config):
    """`-m cuda` opens only the files that have such tests, so it needs no other file's packages."""
    if config.option.markexpr == "cuda" and collection_path.match("test_*.py"):
        return "pytest.mark.cuda" not in collection_path.read_text() or None
    return None


def pytest_terminal_summary(terminalreporter, config):
    if config.option.markexpr == "cuda":
        where = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU, so the CPU"
        terminalreporter.write_line(f"The device for the cuda tests: {where}")


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen classes as leaks at exit


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Dynamo and Trainer collect garbage often, and would walk every imported library each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def fake():
    """Every tensor of the test is fake, so it may be on a CUDA device."""
    with FakeTensorMode(), WithoutDriver(), torch.no_grad():  # backward would need the driver
        yield


@pytest.fixture(scope="module")
def ranks():
    """Processes that the tests of one file share."""
    pool = Ranks()
    yield pool
    for size in list(pool.worlds):
        pool.stop(size)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example, and returns what it printed."""

    def run(name, *argv):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *argv])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run
