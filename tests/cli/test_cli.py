"""The command line."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers as T

import lora_fx as lx
from lora_fx.cli import main
from lora_fx.testing import assert_near, randomized
from tests.helpers.folders import write
from tests.helpers.zoo import batch, build


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        capsys.readouterr()
        return main(argv), *capsys.readouterr()

    return run


def saved(family="llama", **options):
    model = build(family, num_hidden_layers=1)
    model.save_pretrained("model")
    adapter = randomized(lx.init(model, **{"rank": 3, "alpha": 5} | options))
    lx.save(adapter, "adapter")
    return model, adapter


def test_help_needs_no_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lora_fx", "--help"],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "inspect" in result.stdout, "torch" in result.stderr) == (
        0,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"full": "norm"}),
        ("mixtral", {"parameters": ["gate_up_proj", "down_proj"], "rank": {"down_proj": 2}}),
    ],
)
def test_inspect(run, family, options):
    _, adapter = saved(family, **options)
    status, out, _ = run("inspect", "adapter", "--json")
    norms = {
        k: pytest.approx((f.scale * f.b @ f.a).norm().item(), rel=1e-5)
        for k, f in adapter.items()
        if isinstance(f, lx.Factors)
    }
    assert (
        status,
        {layer["path"]: layer["update_norm"] for layer in json.loads(out)["layers"]},
    ) == (0, norms)
    assert f"{len(norms)} layers" in run("inspect", "adapter")[1]


def test_check(run):
    saved()
    status, out, err = run("check", "model", "adapter", "--backend", "eager", "--json")
    assert (status, json.loads(out)["graphs"], "compiling" in err) == (0, 2, True)


def test_a_failed_check_exits_with_1(run, monkeypatch):
    saved()
    monkeypatch.setattr(
        "lora_fx._api.check", lambda *_, **__: lx.Report("eager", unreached=["layer"])
    )
    status, out, _ = run("check", "model")
    assert (status, "FAILED" in out) == (1, True)


def test_merge_and_what_it_will_not_overwrite(run, tmp_path):
    model, adapter = saved()
    assert run("merge", "model", "adapter", "out")[0] == 0
    (tmp_path / "out" / "notes.txt").write_text("mine")
    for target in (["out"], ["model", "--force"], ["adapter", "--force"], [".", "--force"]):
        assert run("merge", "model", "adapter", *target)[0] == 2
    assert run("merge", "model", "adapter", "out", "--force")[0] == 0
    assert (tmp_path / "out" / "notes.txt").exists()
    for folder, expected in (("out", adapter), ("model", None)):
        got = T.AutoModelForCausalLM.from_pretrained(folder)(**batch("llama"))
        assert_near(got, lx.functional(model)(expected, **batch("llama")))


def test_force_replaces_the_model_and_nothing_else(run, tmp_path):
    model, adapter = saved()
    out = tmp_path / "out"
    model.save_pretrained(out, max_shard_size="5KB")
    for path in out.iterdir():
        path.chmod(0o600)
    mine = ["model_backup.safetensors", "model-00007-of-00077.safetensors", "model.safetensors.bak"]
    for name in mine:
        (out / name).write_text("mine")
    assert run("merge", "model", "adapter", "out", "--force")[0] == 0
    written = ["config.json", "generation_config.json", "model.safetensors"]
    assert sorted(os.listdir(out)) == sorted(mine + written)
    assert {(out / name).stat().st_mode & 0o777 for name in written} == {0o600}
    got = T.AutoModelForCausalLM.from_pretrained(out)(**batch("llama"))
    assert_near(got, lx.functional(model)(adapter, **batch("llama")))
    (out / "pytorch_model.bin").write_text("mine")
    status, _, err = run("merge", "model", "adapter", "out", "--force")
    assert (status, "would hide" in err) == (2, True)


def test_a_base_saved_without_its_head_is_not_merged(run, tmp_path):
    model, _ = saved("qwen2")
    model.model.save_pretrained("headless")
    status, _, err = run("merge", "headless", "adapter", "out")
    assert (status, "random:\n  - lm_head.weight" in err) == (2, True)
    assert not (tmp_path / "out").exists()


def test_dequantize_is_passed_to_merge(run, monkeypatch):
    saved()
    asked, merge = [], lx.merge
    monkeypatch.setattr(
        "lora_fx._api.merge", lambda *args, **kw: asked.append(kw) or merge(*args, **kw)
    )
    for flags in ([], ["--dequantize"]):
        status, _, err = run("merge", "model", "adapter", "out", "--force", *flags)
        assert (status, "is not quantized" in err) == (0, bool(flags))
    assert asked == [{"dequantize": False}, {"dequantize": True}]


def test_inspect_refuses_a_rank_that_the_tensors_do_not_have(run, tmp_path):
    write(tmp_path, {"0.lora_A.weight": torch.ones(8, 3), "0.lora_B.weight": torch.ones(5, 8)}, r=4)
    status, out, err = run("inspect", ".")
    assert (status, out, "says rank 4, but A is (8, 3)" in err) == (2, "", True)


def test_names_from_a_file_reach_the_terminal_as_text(run, tmp_path):
    name = "\x1b[2J\x9b\nred"
    tensors = {f"{name}.{end}": torch.ones(1, 1) for end in ("lora_A.weight", "lora_B.weight", "x")}
    write(tmp_path / name, tensors, base_model_name_or_path=name)
    status, out, _ = run("inspect", name)
    assert (status, out.count(r"\x1b[2J\x9b\nred")) == (0, 3)
    write(tmp_path / name, tensors, r=2)
    assert (out + run("inspect", name)[2]).replace("\n", "").isprintable()


def test_merging_a_classifier_builds_its_head(run):
    model, adapter = saved("bert", full="classifier")
    model.bert.config.num_labels = 2
    model.bert.save_pretrained("encoder")
    assert run("merge", "encoder", "adapter", "out")[0] == 0
    with torch.no_grad():
        got = T.AutoModelForSequenceClassification.from_pretrained("out")(**batch("bert"))
    assert_near(got, lx.functional(model)(adapter, **batch("bert")))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["inspect", "absent"], "no file or folder"),
        (["inspect", "~nouser/x"], "no file or folder"),
        (["merge", "model", "~nouser/x", "~nouser/y"], "no file or folder"),
        (["inspect", "model"], "holds no adapter_model"),
        (["check", "adapter/adapter_model.safetensors"], "cannot load the model"),
        (["check", "model", "--backend", "fast"], "unknown backend"),
        (["merge", "model", "adapter", "model/config.json"], "is a file"),
    ],
)
def test_bad_input_gives_one_message(run, argv, message):
    saved()
    status, out, err = run(*argv)
    assert (status, out, message in err, "Traceback" in err) == (2, "", True, False)


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert '".[transformers]"' in run("check", "model")[2]


def test_extract_finds_the_adapter_that_was_merged(run):
    model, adapter = saved(full="model.norm")
    lx.merge(model, adapter).save_pretrained("tuned")
    status, out, err = run("extract", "model", "tuned", "found", "--rank", "3", "--json")
    assert (status, "'model.norm.weight'" in err) == (0, True)
    assert max(json.loads(out)["compression_error"].values()) < 1e-4
    again = ["extract", "model", "tuned", "found", "--rank", "3", "--full", "model.norm"]
    assert [run(*again)[0], run(*again, "--force")[0]] == [2, 0]
    forward, inputs = lx.functional(model), batch("llama")
    assert_near(forward(lx.load("found", model), **inputs), forward(adapter, **inputs), 1e-4)
    assert run("extract", "model", "tuned", "model", "--rank", "3", "--force")[0] == 2
