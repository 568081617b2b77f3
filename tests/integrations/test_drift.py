"""A release that moves a private name gets an error from the feature that needs it, and no other.

The tests of TRL and of continuous batching have their own cases.
"""

import copy
import re
import sys
import tomllib

import accelerate
import bitsandbytes
import diffusers
import pytest
import torch
import transformers as T
from accelerate.utils import fsdp_utils
from diffusers.hooks import group_offloading
from packaging.requirements import Requirement
from torch import nn
from transformers import conversion_mapping, initialization
from transformers.integrations import moe
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

import lora_fx as lx
from lora_fx._integrations.accelerate import checkpoints
from lora_fx._libraries import OLDEST, TESTED
from lora_fx.cli import main
from lora_fx.testing import assert_near, dense_model, randomized
from tests.helpers import pipelines
from tests.helpers.paths import ROOT
from tests.helpers.zoo import batch, build

IDS = batch("llama")


def refused(library, detail):
    version, last = re.escape(library.__version__), TESTED[library.__name__][1]
    pattern = f"{library.__name__} {version}: .*{detail}.* tested with .*{last}"
    return pytest.raises(lx.UnsupportedError, match=pattern)


def rename(values, name):
    for state in map(vars, values):
        if name in state:
            state[f"{name}_moved"] = state.pop(name)


def assert_runs(model, **options):
    adapter = randomized(lx.init(model, **options))
    expected = dense_model(model, adapter)(**IDS)
    assert_near(lx.functional(model)(adapter, **IDS), expected)
    assert_near(lx.bind(model, adapter)(**IDS), expected)
    return adapter


def test_the_code_the_extras_and_the_manual_agree_on_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    asked = [Requirement(line) for group in groups for line in group]
    manual = (ROOT / "docs" / "reference" / "api.md").read_text()
    for library, tested in TESTED.items():
        name, oldest = library.replace("_", "-"), OLDEST[library]
        assert {str(each.specifier) for each in asked if each.name == name} == {f">={oldest}"}
        assert f"| {name} | {oldest} | {' to '.join(dict.fromkeys(tested))} |" in manual


def test_transformers_4_is_refused_at_every_entrance(monkeypatch, tmp_path, capsys):
    model = build("llama")
    lx.save(adapter := lx.init(model), tmp_path)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.6")
    for entrance in (
        lambda: lx.init(model),
        lambda: lx.init(nn.Sequential(model), "q_proj"),
        lambda: lx.functional(model),
        lambda: lx.bind(model, adapter),
        lambda: lx.merge(model, adapter),
        lambda: lx.load(tmp_path, model),
    ):
        with pytest.raises(lx.UnsupportedError, match="transformers 4.57.6: .* 5 or later"):
            entrance()
    assert main(["check", str(tmp_path)]) == 2
    assert "transformers 4.57.6" in capsys.readouterr().err
    plain, x = nn.Sequential(nn.Linear(3, 2)).requires_grad_(False), torch.ones(3)
    own = randomized(lx.init(plain))
    assert_near(lx.bind(plain, own)(x), lx.merge(plain, own)(x))


def test_only_saving_needs_the_mark_on_loaded_weights(monkeypatch, tmp_path):
    build("llama").save_pretrained(tmp_path / "base")
    model = T.LlamaForSequenceClassification.from_pretrained(tmp_path / "base")
    model.requires_grad_(False)
    lx.save(lx.init(copy.deepcopy(model)), tmp_path / "copy")  # a copy has no marks either
    rename([*model.parameters(), *model.modules()], "_is_hf_initialized")
    monkeypatch.setattr(
        initialization,
        "zeros_",
        lambda t: t if hasattr(t, "_is_hf_initialized_moved") else t.zero_(),
    )
    adapter = assert_runs(model)
    lx.load(tmp_path / "copy", model)
    bound, out = lx.bind(model, adapter), tmp_path / "out"
    for value in (adapter, lx.combine([adapter, adapter], [1, 1]), bound):
        with refused(T, "_is_hf_initialized"):
            lx.save(value, out)
    with refused(T, "_is_hf_initialized"):
        bound.save_pretrained(out)
    assert not out.exists()


def scaled(function):
    return lambda *args, **kwargs: 1.01 * function(*args, **kwargs)


def add_a_step(implementation, monkeypatch):
    table = moe.ALL_EXPERTS_FUNCTIONS
    if implementation == "eager":
        find = table.get_interface
        monkeypatch.setattr(table, "get_interface", lambda *args: scaled(find(*args)))
    elif implementation == "auto":  # which chooses this one only on a GPU
        add_a_step("batched_mm", monkeypatch)
    else:
        monkeypatch.setitem(table._global_mapping, implementation, scaled(table[implementation]))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm", "auto"])
def test_a_step_that_is_added_to_the_experts(implementation, monkeypatch):
    add_a_step(implementation, monkeypatch)
    model = build("mixtral", experts_implementation=implementation, num_hidden_layers=1)
    adapter = lx.init(model, experts=True)
    for _ in range(2):
        with refused(T, "MixtralExperts computes something else"):
            lx.functional(model)(adapter, **IDS)
    with refused(T, "MixtralExperts"):
        lx.bind(model, adapter)(**IDS)
    assert_runs(model)


def test_a_step_is_seen_when_the_first_call_is_compiled(monkeypatch):
    add_a_step("grouped_mm", monkeypatch)
    block = build("mixtral", experts_implementation="grouped_mm").model.layers[0].mlp
    forward = torch.compile(lx.functional(block), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="MixtralExperts computes something else"):
        forward(lx.init(block, experts=True), torch.randn(2, 3, 16))


def test_a_step_that_is_added_to_llama_4s_experts(monkeypatch):
    forward = Llama4TextExperts.forward

    def clamped(self, x):
        return forward(self, x.clamp(-20, 20))

    clamped.__qualname__, clamped.__module__ = forward.__qualname__, forward.__module__
    subclass = type("Clamped", (Llama4TextExperts,), {"forward": clamped})
    model = build("llama4", num_hidden_layers=1)
    model.model.layers[0].feed_forward.experts.__class__ = subclass
    with refused(T, "computes something else"):
        lx.functional(model)(lx.init(model, experts=True), **IDS)


def test_a_helper_of_the_experts_that_has_moved(monkeypatch):
    monkeypatch.delattr(moe, "_grouped_mm")
    model = build("mixtral", experts_implementation="eager", num_hidden_layers=1)
    with refused(T, "_grouped_mm"):
        lx.functional(model)(lx.init(model, experts=True), **IDS)


@pytest.mark.parametrize("strict", [False, True])
def test_the_trial_of_the_experts_leaves_no_trace(strict):
    block = build("mixtral", experts_implementation="batched_mm").model.layers[0].mlp
    adapter, x = randomized(lx.init(block, experts=True)), torch.randn(2, 3, 16)
    state = torch.get_rng_state()
    program = torch.export.export(lx.functional(block), (adapter, x), strict=strict)
    assert torch.equal(state, torch.get_rng_state())
    assert_near(program.module()(adapter, x), dense_model(block, adapter)(x))


def test_only_older_names_need_the_table_of_conversions(monkeypatch, tmp_path):
    model = build("llama")
    lx.save(lx.init(model), tmp_path)
    shorter = build("llama", num_hidden_layers=1)
    monkeypatch.delattr(conversion_mapping, "get_model_conversion_mapping")
    assert len(lx.load(tmp_path, model)) == 14
    with refused(T, "get_model_conversion_mapping"):
        lx.load(tmp_path, shorter)


def test_accelerates_hooks_under_another_name():
    model = accelerate.cpu_offload(build("llama"), torch.device("cpu"))
    rename(model.modules(), "_hf_hook")
    with refused(accelerate, "_hf_hook"):
        lx.init(model)


def test_accelerates_request_for_the_adapter_alone(monkeypatch):
    model = build("llama")
    bound = lx.bind(model, lx.init(model))
    monkeypatch.delattr(fsdp_utils, "_get_model_state_dict")
    assert "lm_head.weight" in bound.state_dict()
    monkeypatch.setattr(checkpoints, "fsdp_version", lambda: 2)
    with refused(accelerate, "_get_model_state_dict"):
        bound.state_dict()


@pytest.mark.parametrize("name", ["_diffusers_hook", "GroupOffloadingHook"])
def test_diffusers_hooks_under_another_name(name, monkeypatch):
    model = nn.Sequential(nn.Linear(3, 2)).requires_grad_(False)
    adapter = lx.init(model)
    group_offloading.apply_group_offloading(model, "cpu", offload_type="leaf_level")
    rename(model.modules(), name)
    monkeypatch.delattr(group_offloading, name, raising=False)
    with refused(diffusers, name):
        lx.merge(model, adapter)
    plain = nn.Sequential(nn.Linear(3, 2)).requires_grad_(False)
    assert_near(lx.merge(plain, adapter)[0].weight, plain[0].weight)


def test_a_4_bit_weight_that_is_repacked_without_the_flag():
    layer = bitsandbytes.nn.Linear4bit(64, 32, quant_type="nf4").to("cpu")
    adapter, weight = lx.init(model := nn.Sequential(layer)), layer.weight
    repack = bitsandbytes.functional._convert_weight_packed_for_cpu
    weight.data, state = repack(weight.data, weight.quant_state)
    rename([state], "packing_format_for_cpu")
    with refused(bitsandbytes, "packing_format_for_cpu"):
        lx.merge(model, adapter, dequantize=True)


def test_a_pipelines_list_of_offloads_under_another_name():
    pipe = pipelines.build("sd")
    adapter = pipelines.trained(pipe)
    pipe.enable_model_cpu_offload(device="cpu")
    rename([pipe], "_all_hooks")
    with refused(diffusers, "_all_hooks"):
        lx.bind(pipe, adapter)


def test_a_block_caches_state_under_another_name():
    model = pipelines.build("flux").transformer.requires_grad_(False)
    adapter = lx.init(model)
    model.enable_cache(diffusers.FirstBlockCacheConfig())
    hooks = model.transformer_blocks[0]._diffusers_hook.hooks.values()
    rename([hook.state_manager for hook in hooks], "_state_cache")
    with refused(diffusers, "_state_cache"):
        lx.bind(model, adapter)


def test_a_pipelines_list_of_components_under_another_name(monkeypatch):
    monkeypatch.delattr(diffusers.loaders.lora_base.LoraBaseMixin, "_lora_loadable_modules")
    with refused(diffusers, "_lora_loadable_modules"):
        lx.init(pipelines.build("sd"))
