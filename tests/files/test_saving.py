"""Whatever `save` writes, `load` opens; other readers get it right; and no other file suffers."""

import copy
import json
import os
import stat
import subprocess
import sys
import time
import warnings

import peft
import pytest
import torch
import transformers as T
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import lora_fx as lx
from lora_fx._files import finding
from lora_fx.testing import assert_near, randomized, strategies
from lora_fx.testing._blocks import Chain
from tests.helpers.folders import CONFIG, WEIGHTS, output, write
from tests.helpers.paths import PROGRAMS
from tests.helpers.scalars import P, Q, chain, one, unit
from tests.helpers.zoo import STACK, batch, build

FP32 = (torch.float32,)


def config_in(folder):
    return json.loads((folder / CONFIG).read_text())


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def save_for_us(adapter, folder, **options):
    """Save, and say whether it warned that PEFT cannot run the result."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*PEFT will refuse", lx.LoraWarning)
        lx.save(adapter, folder, **options)
    return any(warning.category is lx.LoraWarning for warning in caught)


def any_adapter(data, model, parts=True):
    """One of the test kit's adapters, with token rows too where the model has room for them."""
    adapter = data.draw(strategies.adapters(model, parts=parts))
    tables = [p for p, m in model.named_modules() if isinstance(m, nn.Embedding)]
    if parts and tables and tables[0] not in adapter:
        ids = data.draw(st.lists(st.integers(0, 10), max_size=3, unique=True))
        if ids:
            width = model.get_submodule(tables[0]).embedding_dim
            rows = torch.tensor(ids)[:, None].add(torch.arange(width)).sin().requires_grad_()
            tokens = lx.Tokens(torch.tensor(ids), rows)
            return lx.Adapter({**adapter, tables[0]: tokens}, origin=adapter.origin)
    return adapter


def derived(data, way, model, folder):
    linear = way in ("scaled", "combined")
    first, second = [any_adapter(data, model, parts=not linear) for _ in range(2)]
    weight, index = data.draw(st.sampled_from((0, -0.7, 3))), data.draw(st.integers(0, 1))
    if way == "loaded":
        save_for_us(first, folder)
        return lx.load(folder, model)
    if way == "scaled":
        return lx.scale(first, weight)
    if way == "combined":
        return lx.combine([first, second], [1, weight], rank=data.draw(st.sampled_from((None, 2))))
    if way == "aligned":
        try:
            return lx.align([first, second])[index]
        except lx.MismatchError:  # no padding stands for an absent magnitude or value
            return lx.align([first, first])[index]
    if way == "banked":
        try:
            return lx.stack([first, second])[index]
        except lx.MismatchError:  # token rows and factors on one embedding
            return lx.stack([first, first])[index]
    return lx.Adapter(dict(first)) if way == "by hand" else first


@pytest.mark.parametrize(
    "way", ["made", "by hand", "loaded", "scaled", "combined", "aligned", "banked"]
)
@settings(max_examples=20)
@given(data=st.data())
def test_whatever_save_writes_load_opens(tmp_path, way, data):
    model, x = data.draw(strategies.models((torch.float32, torch.float64)))
    adapter = derived(data, way, model, tmp_path)
    save_for_us(adapter, tmp_path, uniform=data.draw(st.booleans()))
    forward = lx.functional(model)
    assert_near(forward(lx.load(tmp_path, model), x), forward(adapter, x), 1e-5)


def trained(bound, run):
    optimizer = torch.optim.SGD([p for p in bound.parameters() if p.requires_grad], 0.01)
    bound.train()
    for _ in range(2):
        optimizer.zero_grad()
        run(bound).sin().mean().backward()
        optimizer.step()
    return bound.eval()


@settings(max_examples=30)
@given(data=st.data())
def test_law_8_what_was_trained_is_what_is_saved(tmp_path, data):
    model, x = data.draw(strategies.models(FP32))
    fresh = copy.deepcopy(model)
    bound = trained(lx.bind(model, any_adapter(data, model)), lambda bound: bound(x))
    save_for_us(data.draw(st.sampled_from((bound, bound.adapter))), tmp_path)
    assert_near(lx.bind(fresh, lx.load(tmp_path, fresh))(x), bound(x), 1e-6)


PARTS = {
    "llama": [
        {"tokens": [5, 9]},
        {"full": "embed_tokens", "tie": True},
        {"full": "lm_head", "dora": True},
        {"targets": "embed_tokens", "tie": True},
    ],
    "bert": [{"full": "classifier"}, {"bias": "all", "dropout": 0.5}, {"lora_bias": True}],
    "resnet": [{"targets": "convolution", "full": "normalization"}],
    "mixtral": [{"parameters": ["gate_up_proj", "down_proj"]}],
}


@settings(max_examples=20)
@given(
    case=st.sampled_from([(family, o) for family, options in PARTS.items() for o in options]),
    from_state=st.booleans(),
)
def test_law_8_when_transformers_saves(tmp_path, case, from_state):
    family, options = case
    model, fresh, inputs = build(family), build(family), batch(family)
    bound = lx.bind(model, randomized(lx.init(model, rank=2, **options), size=0.1))
    trained(bound, lambda bound: bound(**inputs).logits)
    bound.save_pretrained(tmp_path, state_dict=bound.state_dict() if from_state else None)
    got = lx.functional(fresh)(lx.load(tmp_path, fresh), **inputs)
    assert_near(got.logits, bound(**inputs).logits, 1e-6)


def test_20_000_layers_each_with_an_alpha_of_its_own(tmp_path):
    count = 20_000
    model = nn.ModuleDict({"a_long_name_as_real_models_have_them": chain(count)})
    paths = [f"a_long_name_as_real_models_have_them.{i}" for i in range(count)]
    entries = {path: lx.Factors(one(), one(), i + 1.0) for i, path in enumerate(paths)}
    lx.save(lx.Adapter(entries), tmp_path)
    again = lx.load(tmp_path, model)
    assert [again[path].scale.item() for path in paths] == list(range(1, count + 1))


def test_an_aligned_adapter_with_token_rows(tmp_path):
    model, inputs = build("llama"), {"input_ids": torch.tensor([[4, 9, 30, 60, 0]])}
    adapters = [randomized(lx.init(model, "q_proj", tokens=t)) for t in ([9], [4, 30], None)]
    for original, aligned in zip(adapters, lx.align(adapters), strict=True):
        lx.save(aligned, tmp_path)
        expected = lx.functional(model)(original, **inputs).logits
        assert_near(lx.functional(model)(lx.load(tmp_path, model), **inputs).logits, expected)
        assert_near(
            peft.PeftModel.from_pretrained(build("llama"), tmp_path)(**inputs).logits, expected
        )


def test_an_aligned_adapter_that_is_mostly_padding(tmp_path):
    model = chain(4)
    small = lx.align([lx.init(model, "0", rank=2, alpha=6), lx.init(model, rank=2)])[0]
    lx.save(small, tmp_path)
    assert (config_in(tmp_path)["lora_alpha"], config_in(tmp_path)["alpha_pattern"]) == (6, {})
    assert lx.load(tmp_path, model).layout == small.layout


def test_a_model_with_a_base_layer_of_its_own(tmp_path):
    model = nn.Sequential(nn.Sequential())
    model[0].add_module("base_layer", nn.Linear(1, 1).requires_grad_(False))
    adapter = randomized(lx.init(model, bias="all"))
    lx.save(adapter, tmp_path)
    assert output(tmp_path, model) == lx.functional(model)(adapter, one()).item()


@pytest.mark.parametrize(
    "entry",
    [
        lx.Factors(one(), one(), torch.tensor(torch.nan)),
        lx.Factors(one(), one(), torch.tensor(1e35)),
        lx.Tokens(torch.tensor([1, 1]), one(2)),
        lx.Tokens(torch.tensor([-1]), one()),
    ],
)
def test_what_load_would_refuse_is_not_saved(tmp_path, entry):
    with pytest.raises(lx.FileError, match="not saving"):
        lx.save(lx.Adapter({"0": entry}), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_load_while_other_processes_save(tmp_path):
    folder, stop, model, seen = tmp_path / "adapter", tmp_path / "stop", chain(), []
    lx.save(P(), folder)
    program = [sys.executable, PROGRAMS / "save_in_turn.py", folder, stop]
    with subprocess.Popen(program) as savers:
        try:
            while seen.count(25) < 100 and savers.poll() is None:
                f = lx.load(folder, model)["0"]
                seen.append(1 + (f.scale * f.b * f.a).item())
                time.sleep(0 if 25 in seen else 0.1)  # leave the processor to their imports
        finally:
            stop.touch()
    assert (savers.returncode, set(seen)) == (0, {3, 25})
    assert sorted(os.listdir(folder)) == [CONFIG, WEIGHTS]


def test_a_save_between_opening_the_weights_and_the_config(tmp_path, monkeypatch):
    lx.save(P(), tmp_path)
    pending, read = [lx.Adapter({"0": Q()["0"]._replace(scale=4)})], finding.config_bytes

    def interrupted(path):
        if pending:
            lx.save(pending.pop(), tmp_path)
        return read(path)

    monkeypatch.setattr(finding, "config_bytes", interrupted)
    assert output(tmp_path) == 25


def test_older_weights_in_the_folder_keep_their_alpha(tmp_path):
    old = write(tmp_path, lora_alpha=5) / "adapter_model.bin"
    torch.save(load_file(tmp_path / WEIGHTS), old)
    (tmp_path / WEIGHTS).rename(tmp_path / "best.safetensors")
    for _ in range(2):
        lx.save(Q(), tmp_path)
        assert (output(old), output(tmp_path)) == (11, 7)
    (tmp_path / "copy.safetensors").write_bytes((tmp_path / WEIGHTS).read_bytes())
    assert output(tmp_path, filename="copy.safetensors") == 7
    with pytest.raises(lx.FileError, match=f"saved with {WEIGHTS}, so alpha is unknown"):
        output(tmp_path / "best.safetensors")


def test_a_save_leaves_other_files_and_modes_alone(tmp_path):
    model = build("llama", name_or_path="owner/base")
    mine = {"README.md": "my card", ".lora_fx.notes": "mine", ".model.safetensors.partial": "too"}
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    bound, modes = lx.bind(model, lx.init(model)), {CONFIG: 0o640, WEIGHTS: 0o600}
    lx.save(bound, tmp_path)
    assert mode(tmp_path / WEIGHTS) == mode(tmp_path / CONFIG) == mode(tmp_path / "README.md")
    for name, wanted in modes.items():
        (tmp_path / name).chmod(wanted)
    bound.save_pretrained(tmp_path)
    modes["model.safetensors"] = 0o600
    assert {name: mode(tmp_path / name) for name in modes} == modes
    assert {name: (tmp_path / name).read_text() for name in mine} == mine
    assert sorted(os.listdir(tmp_path)) == sorted([*mine, *modes])


@pytest.mark.parametrize("form", ["sharded", "whole", "pickled"])
def test_a_bound_model_is_not_saved_over_a_model(tmp_path, form):
    model = build("llama")
    if form == "pickled":
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        model.save_pretrained(tmp_path, max_shard_size="5KB" if form == "sharded" else "1GB")
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(lx.FileError, match="holds a model's weights"):
        lx.bind(model, lx.init(model)).save_pretrained(tmp_path)
    assert sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("reader", ["llama.cpp", "older vLLM"])
def test_uniform_is_right_for_readers_that_know_no_patterns(tmp_path, reader):
    model, inputs = build("llama"), batch("llama")
    options = {"rank": {"q_proj": 5, "*": 2}, "alpha": {"v_proj": -3, "*": 7}, "rslora": True}
    adapter = randomized(lx.init(model, ["q_proj", "v_proj", "up_proj"], **options))
    expected = lx.functional(model)(adapter, **inputs).logits

    def as_read(uniform):
        lx.save(adapter, tmp_path, uniform=uniform)
        dense, config, tensors = build("llama"), config_in(tmp_path), load_file(tmp_path / WEIGHTS)
        for path in adapter:
            a, b = [tensors[f"base_model.model.{path}.lora_{side}.weight"] for side in "AB"]
            rank = len(a) if reader == "llama.cpp" else config["r"]
            dense.get_submodule(path).weight += config["lora_alpha"] / rank * b @ a
        return dense(**inputs).logits

    assert (as_read(False) - expected).abs().max() > 0.1
    assert_near(as_read(True), expected)
    assert config_in(tmp_path)["rank_pattern"] == config_in(tmp_path)["alpha_pattern"] == {}
    assert_near(peft.PeftModel.from_pretrained(model, tmp_path)(**inputs).logits, expected)


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
    halves = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()}
    config = T.WhisperConfig(
        vocab_size=11, pad_token_id=0, d_model=8, num_mel_bins=4, max_source_positions=3, **halves
    )
    ids = torch.tensor([[3, 4]])
    inputs = {"input_features": torch.randn(1, 4, 6), "decoder_input_ids": ids}
    return T.WhisperForConditionalGeneration(config), inputs


@pytest.mark.parametrize(
    "make", [whisper, lambda: (T.BertModel(T.BertConfig(vocab_size=61, **STACK)), batch("bert"))]
)
def test_auto_peft_model_opens_an_adapter_with_no_task(tmp_path, make):
    original, inputs = make()
    original.save_pretrained(tmp_path / "base")
    model = type(original).from_pretrained(tmp_path / "base").requires_grad_(False)
    bound = lx.bind(model, randomized(lx.init(model, rank=2)))
    for options in ({}, {"model": bound}):
        lx.save(bound, tmp_path / "adapter", **options)
        # PEFT would ask the hub for a tokenizer if the folder had none.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(peft.auto, "check_file_exists_on_hf_hub", lambda **_: False)
            theirs = peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")
        assert type(theirs.get_base_model()) is type(model)
        assert_near(theirs(**inputs)[0], bound(**inputs)[0])


@pytest.mark.parametrize(
    ("base", "listed"),
    [("owner/base", True), ("1.5", True), ("/models/base", False), ("x\n---\n<b>: y", False)],
)
def test_the_model_card(tmp_path, base, listed):
    lx.save(lx.init(build("llama", name_or_path=base)), tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    expected = {"library_name": "peft", "tags": ["lora"]} | ({"base_model": base} if listed else {})
    assert (card.data.to_dict(), base in card.text) == (expected, False)
    assert config_in(tmp_path)["base_model_name_or_path"] == base


def test_trainer_can_write_its_card_over_ours(tmp_path):
    model = build("llama", name_or_path="owner/base")
    arguments = T.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = T.Trainer(lx.bind(model, lx.init(model)), arguments)
    trainer.save_model()
    trainer.create_model_card(license="mit")  # without one it would ask the hub for the base's
    data = ModelCard.load(tmp_path / "README.md").data
    assert (data.library_name, data.base_model, data.license) == ("peft", "owner/base", "mit")


@pytest.mark.parametrize(
    "family", ["falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h", "jamba"]
)
@pytest.mark.parametrize("name", ["out_proj", "conv1d", "in_proj"])
def test_save_warns_of_just_the_layers_that_peft_bans(tmp_path, family, name):
    model = build("llama", num_hidden_layers=1)
    model.config.model_type = family
    model.add_module(name, unit())
    warned = save_for_us(lx.init(model, name), tmp_path)
    assert warned == (family != "jamba" and name != "in_proj")
    if warned:
        with pytest.raises(ValueError, match="incompatible with Mamba"):
            peft.PeftModel.from_pretrained(model, tmp_path)
    else:
        assert name in str(peft.PeftModel.from_pretrained(model, tmp_path).targeted_module_names)


def test_mamba_is_saved_with_a_warning_and_loads(tmp_path):
    config = T.MambaConfig(vocab_size=61, hidden_size=8, state_size=4, num_hidden_layers=1)
    model = T.MambaForCausalLM(config).eval().requires_grad_(False)
    adapter = randomized(lx.init(model, rank=2))
    with pytest.warns(lx.LoraWarning, match="out_proj': PEFT bans this layer in a mamba model"):
        lx.save(adapter, tmp_path)
    assert config_in(tmp_path)["peft_type"] == "LORA"  # other readers can run it
    assert_near(lx.load(tmp_path, model).tensors, adapter.tensors, 0)


def test_a_registered_kind_of_layer_is_saved_with_a_warning(tmp_path):
    class Dense(nn.Module):
        in_features = out_features = 1
        bias = None

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(one(), requires_grad=False)

        def forward(self, x):
            return x @ self.weight.T

    lx.register(Dense, lx.Rule())
    model = nn.Sequential(Dense())
    with pytest.warns(lx.LoraWarning, match="kind of layer that PEFT does not know"):
        lx.save(P(), tmp_path, model=model)
    assert output(tmp_path, model) == 3


def test_save_warns_where_peft_would_adapt_the_wrong_layers(tmp_path):
    layer = unit()
    conv, attention = T.pytorch_utils.Conv1D(2, 2), nn.MultiheadAttention(2, 1)
    for layers, options, message in [
        ([layer, layer], {}, "'0' has a second name"),
        ([nn.Embedding(3, 1), chain()], {"full": lambda path, _: path == "0"}, "'1.0' for '0'"),
        ([attention, conv], {"targets": ["0", "1"]}, "transposes"),
    ]:
        model = nn.Sequential(*layers).requires_grad_(False)
        with pytest.warns(lx.LoraWarning, match=message):
            lx.save(lx.init(model, **options), tmp_path)


def is_plain(module):
    """PEFT knowingly differs on a layer whose weight is read, or that has its own forward."""
    return type(module).__name__ not in ("Bypass", "Halved")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@settings(max_examples=50)
@given(data=st.data())
def test_peft_runs_what_is_saved_without_a_warning(tmp_path, monkeypatch, data):
    # The kit's chain tells its layers by class, and PEFT's wrappers have other classes.
    monkeypatch.setattr(Chain, "forward", lambda self, x: nn.Sequential(*self.layers)(x))
    model, x = data.draw(
        strategies.models(FP32).filter(lambda m: all(map(is_plain, m[0].modules())))
    )
    adapter = derived(data, data.draw(st.sampled_from(("made", "aligned"))), model, tmp_path)
    if not save_for_us(adapter, tmp_path, model=model, uniform=data.draw(st.booleans())):
        theirs = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
        for layer in theirs.modules():  # the model reads this, and PEFT's wrapper hides it
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.kernel_size = getattr(layer.base_layer, "kernel_size", ())
        assert_near(theirs(x), lx.functional(model)(adapter, x))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_peaks_near_the_size_of_the_file(tmp_path):
    a = torch.ones(256, 4096)
    adapters = {
        "small": {"0": lx.Factors(a[:1], a[:1].T, 1.0)},
        "factors": {str(i): lx.Factors(a, a.T, 1.0) for i in range(8)},
        "one tensor": {"0.weight": lx.Replacement(torch.ones(4096, 4096))},
    }
    for name, entries in adapters.items():
        save_for_us(lx.Adapter(entries), tmp_path / name)
    program = [sys.executable, PROGRAMS / "peak_of_load.py"]
    peaks = subprocess.check_output([*program, *(tmp_path / name for name in adapters)]).split()
    assert [int(peak) < 1.2 * 2**26 for peak in peaks] == [True, True]
