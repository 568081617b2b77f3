"""Every example runs, at a tiny size."""

import os
import re
import subprocess
import sys

import pytest
import transformers

from tests.helpers.paths import EXAMPLES, TESTS

TINY = ["--model", "tiny", "--steps", "2"]
RUNS = [
    ("demo", ["--backend", "eager"], "switches: 2"),
    ("serve_rows", [], "scientist  'The weather"),
    ("sweep", [], "learning rate 1e-01: held-out loss"),
    ("packed", [], "scientist  'The weather"),
    ("trainer", [], "Adapter(14 entries"),
    ("dpo", ["--backend", "eager"], "step 1/2, loss 0.693"),
    ("private", [], "epsilon = "),
    ("qlora", ["--scheme", "nf4"], "merged into"),
    ("qlora", ["--scheme", "int8"], "merged into"),
    ("hypernetwork", [], "(0.5, 0.5)"),
]


def test_no_example_is_left_out():
    """Each is in `RUNS`, or a test elsewhere names its file or passes its name to `run`."""
    tests = "".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    others = {path.stem for path in EXAMPLES.glob("*.py")} - {"common", *(r[0] for r in RUNS)}
    assert [name for name in others if not re.search(rf'{name}\.py"|run\(\s*"{name}"', tests)] == []


@pytest.mark.parametrize(("name", "argv", "expected"), RUNS)
def test_example(run, name, argv, expected):
    assert expected in run(name, *TINY, *argv)


def test_the_demo_without_a_network(run, monkeypatch):
    def offline(*_, **__):
        raise OSError("We couldn't connect to the hub to load the files")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", offline)
    assert "No network" in run("demo", "--steps", "1", "--backend", "eager")


@pytest.mark.parametrize("program", ["fsdp2.py", "tensor_parallel.py"])
def test_under_torchrun(tmp_path, program):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launch, *loopback, EXAMPLES / program, *TINY, "--out", tmp_path]
    environment = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", **os.environ}
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "adapter_model.safetensors").exists()
