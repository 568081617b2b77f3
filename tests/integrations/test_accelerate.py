"""`Trainer` on two ranks under `accelerate launch`, against one process.

accelerate uses FSDP and DeepSpeed only on accelerators. programs/launched_trainer.py lifts that.
"""

import functools
import json
import os
import socket
import subprocess
import sys

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as T

import lora_fx as lx
from lora_fx.testing import assert_near
from tests.helpers.paths import PROGRAMS, ROOT
from tests.helpers.zoo import build
from tests.programs.launched_trainer import ROWS, STEPS, arguments, losses, start

pytestmark = pytest.mark.xdist_group("accelerate")

FSDP = [
    "--use_fsdp",
    "--fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP",
    "--fsdp_state_dict_type=FULL_STATE_DICT",
]
# The launcher's flags, the class that it wraps a model in, and the cases.
ENGINES = {
    "fsdp2": (
        [*FSDP, "--fsdp_version=2"],
        "FSDPLlamaForCausalLM",
        ["plain", "bf16", "tied rows", "sharded files", "checkpointed", "unfrozen"],
    ),
    "fsdp": (
        [*FSDP, "--fsdp_version=1", "--fsdp_use_orig_params=false"],
        "FullyShardedDataParallel",
        ["plain", "bf16", "sharded files", "checkpointed", "original parameters"],
    ),
    "deepspeed": (["--use_deepspeed"], "DeepSpeedEngine", ["plain", "tied rows"]),
}
RUNS = [(engine, case) for engine, (*_, cases) in ENGINES.items() for case in cases]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """The folder and the results of an engine's cases, which share one launch."""

    @functools.cache
    def launch(engine):
        folder, (flags, _, cases) = tmp_path_factory.mktemp(engine), ENGINES[engine]
        build("llama").save_pretrained(folder / "base")
        where = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
        command = ["accelerate.commands.launch", "--num_processes=2", *where, *flags]
        program = [PROGRAMS / "launched_trainer.py", folder, *cases]
        paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        loopback = "lo" if sys.platform == "linux" else "lo0"
        environment = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
        done = subprocess.run(
            [sys.executable, "-m", *command, *program],
            env=os.environ | environment | {"CUDA_VISIBLE_DEVICES": ""},
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=600,
        )
        return folder, done

    def results(engine):
        folder, done = launch(engine)
        assert done.returncode == 0, done.stderr[-8000:]
        return folder, json.loads((folder / "results.json").read_text())

    return results


def base_in(folder, dtype=torch.float32):
    return T.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=dtype).requires_grad_(
        False
    )


def alone(model, folder):
    settings = arguments(folder, rows=4, save_strategy="no")
    return losses(T.Trainer(model, settings, train_dataset=ROWS))


@pytest.mark.parametrize(("engine", "case"), RUNS)
def test_two_ranks_train_save_and_resume_as_one_process_does(launched, engine, case, tmp_path):
    folder, results = launched(engine)
    result, bound = results[case], start(folder, case)
    assert result["class"] == ENGINES[engine][1]
    assert result["losses"] == pytest.approx(
        alone(bound, tmp_path), rel=1e-3 if case == "bf16" else 1e-5
    )
    # From FSDP's sharded files accelerate loads only the state that the new optimizer has, which
    # is none, for any model. The adapter comes back, so the first step after it is still the same.
    same = STEPS // 2 + 1 if (engine, case) == ("fsdp", "sharded files") else STEPS
    assert result["resumed"][:same] == pytest.approx(result["losses"][:same], rel=1e-6)
    base = base_in(folder, bound.dtype)
    saved = lx.load(folder / case / "last", base)
    if case != "bf16":  # where Adam makes whole steps of the rounding in small gradients
        assert_near(saved.tensors, bound.adapter.tensors, 1e-3)
    if case != "sharded files":  # with which `Trainer` saves no model of any kind
        assert_near(lx.load(folder / case / f"checkpoint-{STEPS}", base).tensors, saved.tensors, 0)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_losses_are_pefts(launched, engine, tmp_path):
    folder, results = launched(engine)
    lx.save(start(folder, "plain"), tmp_path / "start")
    theirs = peft.PeftModel.from_pretrained(base_in(folder), tmp_path / "start", is_trainable=True)
    assert results["plain"]["losses"] == pytest.approx(alone(theirs, tmp_path), rel=1e-5)


@pytest.mark.parametrize(("engine", "case"), [run for run in RUNS if run[0] != "deepspeed"])
def test_fsdp_checkpoints_hold_the_base_only_if_it_trains(launched, engine, case):
    folder, _ = launched(engine)
    checkpoint = folder / case / f"checkpoint-{STEPS}"
    if case == "sharded files":
        files = dcp.FileSystemReader(checkpoint / "pytorch_model_fsdp_0").read_metadata()
        keys = {key.removeprefix("model.") for key in files.state_dict_metadata}
    else:
        keys = set(torch.load(checkpoint / "pytorch_model_fsdp.bin"))
    whole = start(folder, case).state_dict()
    assert keys == {key for key in whole if ".lora_fx." in key or case == "unfrozen"}


def test_zero_3_is_refused_by_name(launched):
    folder, results = launched("deepspeed")
    assert {way: text for way, text in results["zero3"].items() if "ZeRO-3" not in text} == {}
    assert not (folder / "empty").exists()
