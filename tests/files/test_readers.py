"""What is written for other readers: `save`'s warning, and `lora-fx convert`."""

import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_fx as lx
from lora_fx.cli import main
from lora_fx.testing import assert_near
from tests.files.test_layouts import INPUTS, Tuned, moe, tinker
from tests.helpers import pipelines
from tests.helpers.folders import CONFIG, WEIGHTS
from tests.helpers.zoo import build
from tests.integrations.diffusers.test_pipeline_files import FILE, FORMATS, as_diffusers_loads


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen2", {"alpha": {"q_proj": 3, "*": 8}}, "llama.cpp.*uniform=True"),
        ("qwen2", {"rank": {"q_proj": 3}, "alpha": 8}, "llama.cpp.*uniform=True"),
        ("qwen2", {"tokens": [3]}, "SGLang drops token rows"),
        ("qwen2", {"full": "lm_head"}, "SGLang drops.*'lm_head.weight'"),
        ("mixtral", {"experts": True}, "SGLang drops.*experts"),
        ("qwen2", {"alpha": 3}, None),
        ("vit", {"rank": {"q_proj": 3}}, None),
    ],
)
def test_save_warns_where_a_server_would_silently_differ(family, options, message, tmp_path):
    adapter = lx.init(build(family, num_hidden_layers=1), **options)
    if message:
        with pytest.warns(lx.LoraWarning, match=message):
            lx.save(adapter, tmp_path)
    if not message or "uniform" in message:
        with warnings.catch_warnings(action="error"):
            lx.save(adapter, tmp_path, uniform=bool(message))


def test_convert_gives_peft_what_it_could_not_read(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tuned = Tuned(moe("mixtral", 16))
    tinker(tuned, *tuned.experts())
    tuned.folder(tmp_path / "tinker")
    tuned.model.save_pretrained("base")
    assert main(["convert", "base", "tinker", "out"]) == 0
    theirs = peft.PeftModel.from_pretrained(
        build("mixtral", num_hidden_layers=1, intermediate_size=16), "out"
    )
    assert_near(theirs(**INPUTS).logits, tuned.dense(**INPUTS).logits)

    assert main(["convert", "base", "tinker", "half", "--dtype", "bfloat16", "--uniform"]) == 0
    assert {t.dtype for t in load_file(f"half/{WEIGHTS}").values()} == {torch.bfloat16}
    assert not json.loads((tmp_path / "half" / CONFIG).read_text())["alpha_pattern"]
    got = lx.functional(tuned.model)(lx.load("half", tuned.model), **INPUTS).logits
    assert_near(got, tuned.dense(**INPUTS).logits, 0.02)

    capsys.readouterr()
    for extra, message in (
        (["tinker"], "already exists"),
        (["new", "--to", "diffusers"], "pipeline"),
    ):
        assert main(["convert", "base", "tinker", *extra]) == 2
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "half", "out", "tinker"]


def test_convert_a_kohya_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipe, state = pipelines.build("sd"), FORMATS["sd kohya"]()
    pipe.save_pretrained("base")
    save_file(state, "style.safetensors")
    start = ["convert", "base", "style.safetensors"]
    assert main([*start, "out", "--to", "diffusers", "--dtype", "float16"]) == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == [FILE]
    assert {t.dtype for t in load_file(f"out/{FILE}").values()} == {torch.float16}
    assert_near(as_diffusers_loads(pipe, "out"), as_diffusers_loads(pipe, state), 1e-3)

    assert main([*start, "unet", "--component", "unet"]) == 0
    inputs = torch.randn(2, 4, 8, 8), 3, torch.randn(2, 5, 12)
    expected = lx.bind(pipe, lx.load(state, pipe)).unet(*inputs).sample
    theirs = peft.PeftModel.from_pretrained(pipelines.build("sd").unet, "unet")
    assert_near(theirs(*inputs).sample, expected)
