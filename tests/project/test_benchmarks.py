"""The benchmarks run and their contestants agree. No timing is asserted."""

import json
import signal
import time

import pytest
import torch

import lora_fx as lx
from benchmarks import packed, report
from benchmarks.__main__ import main, workloads
from benchmarks.race import row
from benchmarks.results import Results
from benchmarks.serving import _compiled_mix
from benchmarks.setting import Setting, with_peft
from lora_fx.testing import assert_near, max_graphs
from tests.helpers.zoo import batch, build

DESCRIPTION = {"device": "a CPU", "model": "a model", "dtype": "float32", "torch": "2"}


def saved(folder, name="results.json"):
    return json.loads((folder / name).read_text())


def test_quick_mode(tmp_path):
    assert main(["--quick", "--out", str(tmp_path)]) == 0
    results = saved(tmp_path)["workloads"]
    assert list(results) == list(workloads())
    assert {"decode", "python", "bind", "packed", "train", "memory"} <= set(results)
    assert all(results.values())
    assert main(["--quick", "--wide", "bind", "packed", "--out", str(tmp_path)]) == 0
    assert saved(tmp_path)["workloads"] == results
    assert list(saved(tmp_path)["wide"]) == ["bind", "packed"]
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert "| One adapter, 1 x 1 |" in (tmp_path / "results.md").read_text()


def offline_rows(folder, *argv, status=0):
    assert main(["--offline", "--quick", "--out", str(folder), *argv]) == status
    return saved(folder)["workloads"]


def test_the_offline_run_agrees_with_peft_in_every_row_that_a_cpu_can_run(tmp_path):
    results = offline_rows(tmp_path)
    assert list(results) == ["decode", "mixed", "experts", "train", "packed", "train_experts"]
    for *measured, captured in results.values():
        assert captured["skipped"] == "it needs a CUDA device"
        assert measured
        assert all(row["gap"] < row["effect"] / 2 and row["peers"] for row in measured)
    raced = [name for name, rows in results.items() if "ours with no kernels" in rows[0]["peers"]]
    assert raced == ["mixed", "experts", "packed", "train_experts"]
    assert saved(tmp_path)["setting"]["dtype"] == "bfloat16"


def test_the_offline_run_keeps_its_rows_when_one_fails_and_time_runs_out(tmp_path, monkeypatch):
    def dense(setting):
        if not (tmp_path / "results.json").exists():
            raise ZeroDivisionError
        setting.deadline = time.monotonic()
        signal.raise_signal(signal.SIGALRM)

    monkeypatch.setattr("benchmarks.offline.dense", dense)
    failed, *others = (r for rows in offline_rows(tmp_path, status=1).values() for r in rows)
    assert "ZeroDivisionError" in failed["error"]
    late = [row["skipped"] for row in others if not row["workload"].endswith("CUDA graph")]
    assert late == ["the run ended before it"] * 10


def test_a_run_that_is_out_of_time_leaves_the_results_of_an_earlier_one(tmp_path):
    first = offline_rows(tmp_path, "train_experts")
    assert "ours" in first["train_experts"][0]
    assert offline_rows(tmp_path, "train_experts", "--deadline", "0") == first


def test_a_workload_that_fails_is_recorded_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "padded_batch", lambda wrapped, x, lengths: lambda: x)
    assert main(["--quick", "packed", "bind", "--out", str(tmp_path)]) == 1
    results = saved(tmp_path)["workloads"]
    assert "PEFT, one padded batch and ours differ" in results["packed"][0]["error"]
    assert "ours" in results["bind"][0]
    assert "packed, failed: AssertionError" in (tmp_path / "results.md").read_text()


def test_the_page_has_the_best_peer_and_the_summary_has_the_target():
    times = {"base": [2.0], "ours": [3.0], "PEFT eager": [9.0], "PEFT compiled": [2.5]}
    loss = row("A loss", times, "ours", "base", list(times)[2:], 1.1, target_over="PEFT compiled")
    page = report.page({"setting": DESCRIPTION, "workloads": {"some": [loss]}})
    assert "| A loss | base, 2 s | 1.50x | 1.25x, PEFT compiled |" in page
    assert not any(word in page.lower() for word in ("target", "missed", "peft eager"))
    assert "1.10x over PEFT compiled (1.200x), MISSED" in report.summary([loss])


def test_separate_runs_add_up(tmp_path):
    old, kept, new = (row(t, {"a": [1.0], "base": [1.0]}, "a", "base") for t in ("x", "y", "z"))
    first = Results(tmp_path, DESCRIPTION)
    first.add("one", old)
    first.add("two", kept)
    second = Results(tmp_path, DESCRIPTION)
    second.add("one", new)
    second.add("two", {"workload": "y", "skipped": "no time"})
    assert saved(tmp_path)["workloads"] == {"one": [old, new], "two": [kept]}
    second.finish("one")
    Results(tmp_path, DESCRIPTION | {"torch": "3"}).add("one", old)
    assert saved(tmp_path)["workloads"] == {"one": [old]}
    assert saved(tmp_path, "results.previous.json")["workloads"] == {"one": [new], "two": [kept]}


@torch.no_grad()
def test_pefts_mixed_batch_shares_the_weights_and_one_graph():
    setting, model, inputs = Setting("", "cpu", True), build("llama"), batch("llama", rows=2)
    adapters = setting.adapters(model, 2)
    theirs = _compiled_mix(setting, with_peft(model, adapters), ["1", "0"])
    assert {p.data_ptr() for p in model.parameters()} < {p.data_ptr() for p in theirs.parameters()}
    with max_graphs(1):
        got = theirs(**inputs)
    assert_near(got, lx.functional(model)(lx.stack(adapters).select([1, 0]), **inputs))


@pytest.mark.parametrize("argv", [["nothing"], ["--wide", "memory"], ["--offline"]])
def test_bad_arguments(argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
