import os

import huggingface_hub.constants
import pytest
import torch
from hypothesis import HealthCheck, settings

# Each TRL trainer would report its run. The variable is for child processes.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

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
    # Many tests take the default targets on every family. test_experts.py tests this warning.
    passed_over = '"all-linear" leaves out the fused experts'
    config.addinivalue_line("filterwarnings", f"ignore:{passed_over}:lora_fx.LoraWarning")


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
