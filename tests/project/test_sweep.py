"""The sweep runs and notices faults, and what it has found stays fixed."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
import transformers as T
from torch import nn

import lora_fx as lx
from lora_fx._call import functional
from lora_fx.testing import assert_near, dense_model, randomized
from sweep.build import build
from sweep.examine import examine
from sweep.inputs import joined
from sweep.runner import run_each
from tests.helpers.paths import ROOT
from tests.helpers.zoo import build as from_zoo


def outcomes(record):
    return {check: result["outcome"] for check, result in record["checks"].items()}


def test_the_command_saves_resumes_and_fails_on_a_wrong_result(tmp_path):
    (tmp_path / "gpt2.json").write_text(json.dumps({"outcome": "wrong", "reason": "saved before"}))
    names = ["gpt2", "qwen3_moe", "vit", "whisper", "patchtst"]
    options = ["--resume", "--compile-every=0", f"--out={tmp_path}"]
    command = [sys.executable, "-m", "sweep", *names, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "- `gpt2` saved before" in done.stdout, done.stderr
    saved = {name: json.loads((tmp_path / f"{name}.json").read_text()) for name in names}
    expected = ["wrong", "passes", "passes", "refused", "not built"]
    assert [record["outcome"] for record in saved.values()] == expected
    assert saved["qwen3_moe"]["experts"]
    assert outcomes(saved["qwen3_moe"])["generate_rows"] == "passes"
    assert "`whisper` rows: RowError" in (tmp_path / "report.md").read_text()


def test_it_notices_an_update_that_is_a_little_too_weak(monkeypatch):
    unpack = functional.unpack

    def weak(*packed):
        return {key: f._replace(scale=0.98 * f.scale) for key, f in unpack(*packed).items()}

    monkeypatch.setattr(functional, "unpack", weak)
    record = examine("llama", compiles=False)
    assert record["outcome"] == "wrong"
    found = outcomes(record)
    assert {found[check] for check in ("on", "gradients", "generate", "rows")} == {"wrong"}
    assert found["off"] == found["merge"] == "passes"


def test_the_runner_outlives_a_crash_and_a_hang_and_knows_whose_they_are():
    def job(name, announce):
        if name != "dies alone":
            announce("on")
        if name == "hangs":
            time.sleep(600)
        return {"outcome": "passes"} if name == "fine" else os._exit(7)

    records = dict(run_each(job, ["dies", "dies alone", "fine"], jobs=2, timeout=60))
    assert records["dies"]["reason"] == "on: the process ended with status 7"
    got = [records[name]["outcome"] for name in ("dies", "dies alone", "fine")]
    assert got == ["crashed", "not built", "passes"]
    assert "no answer" in dict(run_each(job, ["hangs"], jobs=1, timeout=0.2))["hangs"]["reason"]


def by_row(model, targets, rows):
    bank = lx.stack([randomized(lx.init(model, targets), seed) for seed in range(2)])
    return bank.select([row % 2 for row in range(rows)])


@pytest.mark.parametrize(
    ("name", "target", "count"),
    [
        ("whisper", "encoder.embed_positions", 64),  # as many rows as positions
        ("marian", "decoder.embed_positions", 5),  # as the decoder's tokens
        ("mlcd", "out_proj", 17),  # as patches, which come first in this one layer
        ("dab-detr", "bbox_predictor.layers.0", 2),  # as layers, whose outputs it stacks
        ("siglip", "head.attention", 3),  # as images, of which a row may have any number
    ],
)
def test_an_axis_as_long_as_the_batch_is_not_taken_for_the_rows(name, target, count):
    model, rows = build(name)
    batch = joined([rows[row % 3] for row in range(count)])
    with pytest.raises(lx.RowError, match=target):
        lx.functional(model)(by_row(model, target, count), **batch)


def test_tokens_picked_by_a_mask_are_not_taken_for_the_rows():
    model, _ = build("higgs_audio_v2")
    audio = model.config.audio_token_id
    ids = torch.tensor([[50, 51, audio], [audio, audio, audio]])  # both texts are in one row
    with pytest.raises(lx.RowError, match="no equal shares"):
        lx.functional(model)(by_row(model, "mlp.up_proj", 2), input_ids=ids)


def test_a_bound_model_generates_when_its_own_code_switches_pefts_layers():
    model, rows = build("granite_speech")
    adapter, ids = randomized(lx.init(model)), rows[0]["input_ids"]
    bound = lx.bind(model, adapter)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    for enabled, plain in [(True, dense_model(model, adapter)), (False, model)]:
        got = bound.generate(ids, enabled=enabled, **options)
        assert_near(got.logits, plain.generate(ids, **options).logits)
    assert bound._hf_peft_config_loaded  # for Trainer


def test_a_position_that_the_model_repeats_for_each_row_is_refused():
    model, rows = build("prophetnet")
    selection, ids = by_row(model, "decoder.position_embeddings", 3), joined(rows)["input_ids"]
    with pytest.raises(lx.RowError, match="position_embeddings"):
        lx.functional(model).generate(selection, ids, min_new_tokens=2, max_new_tokens=2)


@pytest.mark.parametrize("way", ["functional", "bind"])
def test_positions_that_all_rows_share_follow_the_beams(way):
    model, rows = build("bart")
    adapters = [randomized(lx.init(model, "embed_positions"), seed) for seed in range(3)]
    selection, ids = lx.stack(adapters).select([0, 1, 2]), joined(rows)["input_ids"]
    options = {"num_beams": 2, "min_new_tokens": 3, "max_new_tokens": 3}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    if way == "bind":
        got = lx.bind(model, selection).generate(ids, **options)
    else:
        got = lx.functional(model).generate(selection, ids, **options)
    for row, adapter in enumerate(adapters):
        alone = dense_model(model, adapter).generate(ids[row : row + 1], **options).logits
        assert_near([step[2 * row : 2 * row + 2] for step in got.logits], list(alone))


def test_a_merge_keeps_the_tie_flag_where_it_scales_the_output(tmp_path):
    model, rows = build("switch_transformers")
    adapter = randomized(lx.init(model, "lm_head"))
    expected, merged = dense_model(model, adapter)(**rows[0]).logits, lx.merge(model, adapter)
    merged.save_pretrained(tmp_path)
    assert_near(merged(**rows[0]).logits, expected)
    assert_near(type(model).from_pretrained(tmp_path)(**rows[0]).logits, expected)


def test_a_merge_unties_a_model_that_computes_its_ties(tmp_path):
    model, _ = build("deimv2")
    adapter = randomized(lx.init(model))
    merged = lx.merge(model, adapter)
    merged.save_pretrained(tmp_path)
    reloaded = T.Deimv2ForObjectDetection.from_pretrained(tmp_path)
    assert model.config.tie_word_embeddings
    for key, f in adapter.items():
        expected = model.get_submodule(key).weight + f.scale * f.b @ f.a
        assert_near(reloaded.get_submodule(key).weight, expected)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_layers_of_no_width_are_passed_over_or_refused():
    model = from_zoo("deepseek_v3", n_shared_experts=0)
    assert not any("shared_experts" in key for key in lx.init(model, experts=True))
    with pytest.raises(lx.TargetError, match="weight is empty"):
        lx.init(model, "shared_experts.up_proj")


def test_the_dense_oracle_takes_a_weight_normed_layer():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)).requires_grad_(False)
    adapter, x = randomized(lx.init(model)), torch.randn(2, 5)
    before, f = model(x), adapter[""]
    assert_near(dense_model(model, adapter)(x), before + x @ (f.b @ f.a).T)
    assert torch.equal(model(x), before)
