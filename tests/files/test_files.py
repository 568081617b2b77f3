"""Loading is strict and forgiving in the right places; saving never loses the old adapter."""

import difflib
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import lora_fx as lx
from lora_fx._files import save as saving
from lora_fx.testing import assert_near, randomized
from tests.helpers.folders import CONFIG, WEIGHTS, output, write
from tests.helpers.paths import FIXTURES, PROGRAMS
from tests.helpers.peft_oracle import trained_with_peft
from tests.helpers.scalars import P, Q, chain, compiled, one, unit
from tests.helpers.zoo import batch, build


def test_a_layer_one_level_deeper_is_an_error_with_a_way_out(tmp_path):
    lx.save(P(), tmp_path)
    deeper = nn.ModuleDict({"body": chain()})
    deeper.forward = lambda x: deeper.body(x)
    with pytest.raises(lx.FileError, match=r"(?s)'0'.*did you mean 'body.0'.*rename="):
        lx.load(tmp_path, deeper)
    for rename in ({"": "body"}, {"0": "body.0"}, lambda path: f"body.{path}"):
        assert output(tmp_path, deeper, rename=rename) == 3


def test_compiled_and_plain_models_share_files(tmp_path):
    lx.save(compiled(lx.bind(compiled(chain()), P())), tmp_path)
    assert (output(tmp_path), output(tmp_path, compiled(chain()))) == (3, 3)


@pytest.mark.parametrize(
    "key",
    [
        "base_model.model._orig_mod.0.lora_{}.weight",
        "_orig_mod.base_model.model.0._checkpoint_wrapped_module.lora_{}.weight",
        "module.base_model.model.module.0.lora_{}.default.weight",
        "0.lora_{}.weight",
    ],
)
def test_wrapper_prefixes_and_the_old_bin(tmp_path, key):
    (write(tmp_path) / WEIGHTS).unlink()
    torch.save({key.format("A"): one(), key.format("B"): 2 * one()}, tmp_path / "adapter_model.bin")
    assert output(tmp_path) == output(tmp_path / "adapter_model.bin") == 3


def test_a_layers_own_rank_sets_its_scale(tmp_path):
    factors = {"0.lora_A.weight": torch.ones(4, 1), "0.lora_B.weight": torch.full((1, 4), 0.5)}
    assert output(write(tmp_path, factors, r=2, lora_alpha=8, rank_pattern={"0": 4, ".*": 2})) == 5


def test_loading_pissa_leaves_the_base_and_other_adapters_alone(tmp_path):
    model = chain()
    p = lx.load(write(tmp_path / "p"), model)
    assert output(write(tmp_path / "pissa", init_lora_weights="pissa"), model) == pytest.approx(2)
    assert [lx.functional(model)(p, one(), enabled=on).item() for on in (True, False)] == [3, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_have_them(tmp_path, encoding):
    old = {"enable_lora": None, "merge_weights": False, "modules_to_save": None, "loftq_config": {}}
    folder = write(
        tmp_path / "mes modèles (1)",
        lora_alpha=1.0,
        base_model_name_or_path="é",
        future=None,
        **old,
    )
    text = (folder / CONFIG).read_text("utf-8").replace("\n", "\r\n")
    (folder / CONFIG).write_bytes(text.encode(encoding))
    assert output(folder) == output(str(folder / WEIGHTS)) == output(folder / CONFIG) == 3


def test_one_error_lists_every_cause(tmp_path):
    tensors = {
        "0.lora_A.weight": torch.ones(1, 5),
        "7.lora_A.weight": one(),
        "7.lora_B.weight": one(),
        "1.lora_A.weight": one() * torch.nan,
        "1.weight": one(),
    }
    with pytest.raises(lx.FileError) as caught:
        lx.load(write(tmp_path, tensors, use_qalora=True, novelty=3, peft_version="9.0"), chain(2))
    for cause in (
        "QA-LoRA",
        "'novelty'",
        "non-finite",
        "lora_B is missing",
        "'7'",
        "unused",
        "(1, 5)",
    ):
        assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"peft_type": None, "adapter_type": "lora"}, "another tool"),
        ({"r": 2}, "says rank 2"),
        ({"r": "1"}, "positive integer"),
        ({"lora_alpha": None}, "pass alpha="),
        ({"lora_alpha": float("inf")}, "finite"),
        ({"use_rslora": "false"}, "true or false"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"layer_replication": [[0, 1]]}, "stack of layers"),
        ({"kasa_config": {}}, "KaSA"),
        ({"enable_lora": [True, False, True]}, "fused-QKV"),
        *[
            ({"init_lora_weights": name}, "changed the base")
            for name in ("pissa_niter_4", "loftq", "lora_ga", "corda")
        ],
        ({"target_modules": ["0", "1"]}, "'1' is in target_modules"),
        ({"target_modules": "[01]"}, "'1' is in target_modules"),
        ({"modules_to_save": ["1"]}, "'1.weight' is trained whole"),
        ({"trainable_token_indices": [1]}, "no token rows"),
        ({"rank_pattern": {"(": 1}}, "not a valid regular expression"),
    ],
)
def test_configs_that_are_refused(tmp_path, fields, message):
    with pytest.raises(lx.FileError, match=message):
        lx.load(write(tmp_path, **fields), chain(2))


def test_a_refusal_can_be_overridden(tmp_path):
    write(tmp_path, novelty=3, peft_version="9.0", lora_alpha=None, target_modules=["0", "1"])
    assert output(tmp_path, chain(2), ignore=["novelty", "target_modules"], alpha=2) == 5


def test_biases_that_old_peft_lost_or_spelt_otherwise(tmp_path):
    model = chain()
    model[0].bias = nn.Parameter(torch.zeros(1), requires_grad=False)
    with pytest.raises(lx.FileError, match="lost them"):
        lx.load(write(tmp_path, bias="lora_only"), model)
    assert output(write(tmp_path, {"0.bias": torch.ones(1)}, bias="lora_only"), model) == 4


def test_a_pattern_cannot_hang_the_load(tmp_path):
    name = "a" * 60
    tensors = {f"{name}.lora_A.weight": one(), f"{name}.lora_B.weight": one()}
    with pytest.raises(lx.FileError, match="took more than"):
        lx.load(write(tmp_path, tensors, alpha_pattern={"(a+)+b": 2}), chain())


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, _: data[:-3], "truncated"),
        (lambda data, _: b"", "empty"),
        (lambda data, _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data, _: b"<!DOCTYPE html>", "web page"),
        (lambda data, mark: pickled({"a": Runs(mark)}), "would run code"),
    ],
)
def test_damaged_weights_name_the_cause(tmp_path, damage, message):
    path = write(tmp_path) / WEIGHTS
    path.write_bytes(damage(path.read_bytes(), tmp_path / "ran"))
    with pytest.raises(lx.FileError, match=message):
        lx.load(tmp_path, chain())
    assert not (tmp_path / "ran").exists()


def test_missing_files_name_the_cause(tmp_path):
    write(tmp_path / "second")
    with pytest.raises(lx.FileError, match=r"subfolder=.*second"):
        lx.load(tmp_path, chain())
    assert output(tmp_path, subfolder="second") == 3
    (tmp_path / "second" / CONFIG).unlink()
    with pytest.raises(lx.FileError, match="alpha is unknown"):
        lx.load(tmp_path / "second", chain())
    with pytest.raises(lx.FileError, match="no file or folder"):
        lx.load(tmp_path / "absent", chain())


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (lambda: "[" * 100_000 + "]" * 100_000, "nested too deeply"),
        (lambda: "[" * 800 + "]" * 800, "unknown field|nested too deeply"),
        (lambda: " " * 2**25, "33,554,432 bytes"),
    ],
)
def test_a_config_past_the_limits(tmp_path, field, message):
    text = f'{{"peft_type": "LORA", "peft_version": "9", "r": 1, "x": {field()}}}'
    (write(tmp_path) / CONFIG).write_text(text)
    with pytest.raises(lx.FileError, match=message):
        lx.load(tmp_path, chain())


def test_a_state_dict():
    state = {"base_model.model.0.lora_A.weight": one(), "base_model.model.0.lora_B.weight": one()}
    adapter = lx.load(state, chain(), alpha=2)
    for tensor in state.values():
        tensor.zero_()
    assert (len(state), lx.functional(chain())(adapter, one()).item()) == (2, 3)
    assert output({"unet.0.lora_A.weight": one(), "unet.0.lora_B.weight": 2 * one()}) == 3
    with pytest.raises(lx.FileError, match="a state dict has no config.*alpha="):
        lx.load(state, chain())
    for source, options in ((P(), {}), ({"a": 1}, {}), (state, {"revision": "v2"})):
        with pytest.raises(lx.OptionError, match="state dict"):
            lx.load(source, chain(), **options)


def test_a_loaded_adapter_does_not_follow_its_file(tmp_path):
    adapter = lx.load(write(tmp_path), chain())
    with (tmp_path / WEIGHTS).open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(bytes(8))
    assert lx.functional(chain())(adapter, one()).item() == 3


def blocks(name, count, width=1):
    return nn.ModuleDict({name: nn.Sequential(*[nn.Linear(width, 1) for _ in range(count)])})


def test_the_error_for_wrong_names_fits_a_screen(tmp_path, monkeypatch):
    adapter = P(*[f"transformer_blocks.{i}" for i in range(448)])
    lx.save(adapter, tmp_path)
    compared, compare = [], difflib.get_close_matches
    monkeypatch.setattr(
        difflib, "get_close_matches", lambda a, b, n: compared.extend(b) or compare(a, b, n)
    )
    model = blocks("transformer_layers", 448)
    for attempt in (lambda: lx.load(tmp_path, model), lambda: lx.bind(model, adapter)):
        with pytest.raises(lx.LoraError, match=r"(?s)mean 'transformer_layers.0'.*438 more") as e:
            attempt()
        assert (len(str(e.value)) < 2000, "rename=" in str(e.value)) == (True, True)
    assert len(compared) < 448


@pytest.mark.parametrize(("count", "width"), [(2, 1), (3, 2)])
def test_rename_is_not_offered_for_a_smaller_or_wider_model(tmp_path, count, width):
    adapter, model = P("body.0", "body.1", "body.2"), blocks("body", count, width)
    lx.save(adapter, tmp_path)
    for attempt in (lambda: lx.load(tmp_path, model), lambda: lx.bind(model, adapter)):
        with pytest.raises(lx.LoraError, match="'body.2'") as caught:
            attempt()
        assert "rename=" not in str(caught.value)


def test_a_rare_cause_is_listed_among_many_of_another_kind(tmp_path):
    lx.save(P(*[f"body.{i}" for i in range(40)]), tmp_path)
    with pytest.raises(lx.FileError, match=r"(?s)no such layer.*expected a \(rank, 2\).*30 more"):
        lx.load(tmp_path, blocks("body", 1, 2))


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "0", "all", "lm_head", "pissa"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["0", "embed_tokens", "r"]), inner)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    model, folder = build("qwen2", num_hidden_layers=1), tmp_path_factory.mktemp("rich")
    options = {
        "dora": True,
        "bias": "lora_only",
        "full": "norm",
        "tokens": [3, 4],
        "compute_dtype": torch.float32,
    }
    lx.save(randomized(lx.init(model, "q_proj", rank=2, **options)), folder / "ours")
    trained_with_peft(
        model, target_modules=["q_proj"], modules_to_save=["norm"], trainable_token_indices=[3]
    ).save_pretrained(folder / "theirs")
    return model, folder


@pytest.mark.filterwarnings("ignore:loaded .*, but")
@settings(max_examples=500)
@given(data=st.data())
def test_any_damage_loads_or_raises_our_error(rich, data):
    model, root = rich
    folder = shutil.copytree(
        root / data.draw(st.sampled_from(["ours", "theirs"])), root / "damaged", dirs_exist_ok=True
    )
    kind = data.draw(st.sampled_from(["field", "tensor", CONFIG, WEIGHTS]))
    if kind == "field":
        config = json.loads((folder / CONFIG).read_text())
        config[data.draw(st.sampled_from(sorted(config)))] = data.draw(JSON)
        (folder / CONFIG).write_text(json.dumps(config))
    elif kind == "tensor":
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
        shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 16]), max_size=3))
        dtype = data.draw(st.sampled_from([torch.float32, torch.int64, torch.bool]))
        tensors[data.draw(st.sampled_from(sorted(tensors)))] = torch.ones(shape, dtype=dtype)
        save_file(tensors, folder / WEIGHTS)
    else:
        content = (folder / kind).read_bytes()
        at, patch = data.draw(st.integers(0, len(content))), data.draw(st.binary(max_size=2))
        rest = content[at + len(patch) :] if data.draw(st.booleans()) else b""
        (folder / kind).write_bytes(content[:at] + patch + rest)
    try:
        adapter = lx.load(folder, model)
    except lx.FileError:
        return
    assert lx.functional(model)(adapter, **batch("qwen2")).logits.shape == (3, 5, 61)


def test_our_own_options_survive(tmp_path):
    model = chain(2)
    factors = {
        **P("0", dropout=0.25, compute_dtype=torch.float32),
        **lx.init(model, "1", rank=3, alpha=1),
    }
    lx.save(lx.Adapter(factors), tmp_path)
    again = lx.load(tmp_path, model)
    assert again.layout == lx.Adapter(factors).layout
    assert again["1"].scale == factors["1"].scale


@pytest.mark.parametrize(
    ("model", "adapter"),
    [(unit(), P("")), (chain(2), lx.Adapter({**P("0", magnitude=one()[0]), **Q("1")}))],
)
def test_what_peft_cannot_run_is_saved_so_that_peft_refuses_it(tmp_path, model, adapter):
    with pytest.warns(lx.LoraWarning, match="PEFT will refuse"):
        lx.save(adapter, tmp_path)
    assert output(tmp_path, model) == lx.functional(model)(adapter, one()).item()
    with pytest.raises((KeyError, ValueError), match="LORA_FX"):
        peft.PeftModel.from_pretrained(model, tmp_path)


def test_a_hand_built_embedding_adapter_is_saved_with_its_model(tmp_path):
    model, x = nn.Sequential(nn.Embedding(5, 3)), torch.tensor([1, 4])
    adapter = lx.Adapter({"0": lx.Factors(torch.randn(2, 5), torch.randn(3, 2), 0.5)})
    lx.save(adapter, tmp_path, model=model)
    expected = lx.functional(model)(adapter, x)
    assert_near(peft.PeftModel.from_pretrained(model, tmp_path)(x), expected)


def test_a_full_disk_or_a_diverged_adapter_leaves_the_old_one(tmp_path, monkeypatch):
    lx.save(P(), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(lx.FileError, match="non-finite"):
        lx.save(Q().map(lambda t: t / 0), tmp_path)

    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving, "save_file", fill_the_disk)
    with pytest.raises(lx.FileError, match="No space"):
        lx.save(Q(), tmp_path)
    assert output(tmp_path) == 3
    assert sorted(os.listdir(tmp_path)) == [CONFIG, WEIGHTS, "notes.txt"]


def test_a_crash_at_any_step_leaves_the_old_one(tmp_path):
    for step in range(4):
        lx.save(P(), tmp_path / str(step))
    subprocess.run(
        [sys.executable, PROGRAMS / "crash_in_save.py", tmp_path], check=True, timeout=120
    )
    assert [output(tmp_path / str(step)) for step in range(4)] == [3, 3, 3, 14]
    lx.save(Q(), tmp_path / "2")
    assert (output(tmp_path / "2"), sorted(os.listdir(tmp_path / "2"))) == (7, [CONFIG, WEIGHTS])


def format_1_model():
    model = nn.Sequential(
        nn.Embedding(7, 4), nn.Conv1d(3, 3, 1), nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 7)
    )
    for i, parameter in enumerate(model.requires_grad_(False).parameters()):
        parameter.copy_((torch.arange(parameter.numel()) + i).sin().view_as(parameter))
    return model.eval()


def test_format_1_still_opens():
    """The fixture was written by the first release and must never be written again."""
    model, folder = format_1_model(), FIXTURES / "format_1"
    adapter = lx.load(folder, model)
    got = lx.functional(model)(adapter, torch.tensor([[1, 2, 6]]))
    assert_near(got, load_file(folder / "expected.safetensors")["output"])
    assert (adapter["2"].dropout, adapter["2"].compute_dtype) == (0.25, torch.float32)
    assert list(adapter) == ["0", "1", "1.bias", "2", "2.bias", "3.bias", "3.weight", "4", "4.bias"]
