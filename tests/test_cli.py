"""The command line."""

import json
import subprocess
import sys

import pytest
import torch
import transformers as T
from zoo import batch, build

import lora_fx as lx
from lora_fx.cli import main
from lora_fx.testing import assert_near, randomized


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
