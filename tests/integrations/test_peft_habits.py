"""What a PEFT user does by habit gives PEFT's result, or an error that says what to do."""

import copy
import json

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import lora_fx as lx
from lora_fx.cli import main
from lora_fx.testing import assert_near, randomized
from tests.helpers.scalars import P, Wrapper, compiled, one, unit
from tests.helpers.zoo import batch, build


def with_peft(model, **options):
    torch.manual_seed(1)
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | options
    config = peft.LoraConfig(init_lora_weights=False, **options)
    return peft.get_peft_model(copy.deepcopy(model), config).eval()


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("ranks", [{}, {"v_proj": 9}])
def test_a_state_dict_takes_the_scaling_that_it_was_trained_with(rslora, ranks):
    model, inputs = build("llama"), batch("llama")
    wrapped = with_peft(model, use_rslora=rslora, rank_pattern=ranks)
    state = peft.get_peft_model_state_dict(wrapped)
    adapter = lx.load(state, model, alpha=12, rslora=rslora)
    assert_near(lx.functional(model)(adapter, **inputs).logits, wrapped(**inputs).logits)
    with pytest.raises(lx.FileError, match="pass alpha=, and rslora=True if"):
        lx.load(state, model)


def test_a_given_alpha_keeps_a_folders_rslora(tmp_path):
    model = build("llama")
    with_peft(model, use_rslora=True).save_pretrained(tmp_path)
    assert {f.scale.item() for f in lx.load(tmp_path, model, alpha=6).values()} == {3}
    for options in ({"rslora": True}, {"alpha": 6, "rslora": "yes"}, {"compute_dtype": "float32"}):
        with pytest.raises(lx.OptionError, match=list(options)[-1]):
            lx.load(tmp_path, model, **options)


def test_the_command_reads_bare_rslora_weights(tmp_path, capsys):
    state = peft.get_peft_model_state_dict(with_peft(build("llama"), use_rslora=True))
    save_file(state, path := tmp_path / "adapter_model.safetensors")
    assert main(["inspect", str(path), "--alpha", "12", "--rslora", "--json"]) == 0
    assert {layer["scale"] for layer in json.loads(capsys.readouterr().out)["layers"]} == {6}


def test_a_loaded_adapter_can_take_pefts_arithmetic_on_a_half_precision_base(tmp_path):
    model, inputs = build("llama").bfloat16(), batch("llama")
    wrapped = with_peft(model)
    wrapped.save_pretrained(tmp_path)
    forward, theirs = lx.functional(model), wrapped(**inputs).logits
    exact = lx.load(tmp_path, model, compute_dtype=torch.float32)
    assert torch.equal(forward(exact, **inputs).logits, theirs)
    assert not torch.equal(forward(lx.load(tmp_path, model), **inputs).logits, theirs)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_bound", [False, True])
def test_adapter_names_are_not_swallowed(is_bound, is_compiled):
    model, inputs = build("llama"), batch("llama")
    adapter = randomized(lx.init(model))
    run, args = (lx.bind(model, adapter), ()) if is_bound else (lx.functional(model), (adapter,))
    run = torch.compile(run, backend="eager") if is_compiled else run
    with pytest.raises(lx.UnsupportedError, match="adapter_names=.*lx.stack"):
        run(*args, **inputs, adapter_names=["default", "other", "__base__"])
    assert_near(run(*args, **inputs, adapter_names=None).logits, run(*args, **inputs).logits)


def test_a_model_that_reads_adapter_names_gets_them():
    class Counting(nn.Sequential):
        def forward(self, x, **options):
            return self[0](x) * len(options["adapter_names"])

    model, x = Counting(nn.Linear(2, 2)).requires_grad_(False), torch.ones(1, 2)
    assert_near(lx.functional(model)(lx.init(model), x, adapter_names=["a", "b"]), 2 * model[0](x))


def test_a_base_that_peft_has_rewritten_is_named_as_the_cause(tmp_path):
    wrapped = with_peft(build("llama")).requires_grad_(False)
    wrapped.save_pretrained(tmp_path)
    base, cause = wrapped.get_base_model(), r"PEFT has wrapped this layer.*unload\(\)"
    with pytest.raises(lx.FileError, match=cause):
        lx.load(tmp_path, base)
    with pytest.raises(lx.TargetError, match=cause):
        lx.init(base, "q_proj")
    with pytest.warns(lx.LoraWarning, match=cause):
        lx.init(base)
    assert len(lx.load(tmp_path, wrapped.unload())) == 2 * base.config.num_hidden_layers


@pytest.mark.parametrize("is_plain", [False, True])
def test_pefts_methods_name_ours_and_stay_hidden_from_hasattr(is_plain):
    model = nn.Sequential(nn.Linear(2, 2)) if is_plain else build("llama", num_hidden_layers=1)
    bound = lx.bind(model, lx.init(model.requires_grad_(False)))
    for name, ours in {
        "merge_and_unload": "lx.merge",
        "disable_adapter": "enabled=False",
        "set_adapter": "lx.AdapterDict",
        "add_adapter": "lx.init",
        "load_adapter": "lx.load",
        "add_weighted_adapter": "lx.combine",
        "get_base_model": "use the base",
        "print_trainable_parameters": "bound.adapter",
    }.items():
        for module in (bound, torch.compile(bound, backend="eager")):
            assert hasattr(module, name) == hasattr(model, name)
            with pytest.raises(lx.UnsupportedError, match=f"{name}.*{ours}"):
                getattr(module, name)("other")
    with pytest.raises(AttributeError, match="no attribute 'peft_config'"):
        print(bound.peft_config)


def test_a_model_keeps_a_child_that_is_named_like_pefts_method_and_may_probe_for_one():
    def run(m, x):
        return m.add_adapter(x) + hasattr(m, "merge_and_unload")

    bound = lx.bind(Wrapper(run, add_adapter=unit()), P("add_adapter"))
    assert (bound(one()).item(), compiled(bound)(one()).item()) == (3, 3)


def test_set_adapter_does_not_pretend_to_choose_among_several():
    model = build("llama", num_hidden_layers=1)
    bound = lx.bind(model, lx.AdapterDict({"default": lx.init(model), "other": lx.init(model)}))
    with pytest.raises(lx.UnsupportedError, match="adapter=name"):
        bound.set_adapter("default")


def trained_from(start, model, folder, **options):
    """A `PeftModel` that has moved from its start, which is saved in `folder`."""
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=start, **options)
    wrapped = peft.get_peft_model(copy.deepcopy(model), config)
    config.init_lora_weights = True  # as PEFT asks, so that loading the start does not redo it
    wrapped.save_pretrained(folder)
    config.init_lora_weights = start
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, wrapped.parameters()):
            parameter.add_(0.1 * torch.randn_like(parameter))
    return wrapped


def test_the_way_out_for_loftq(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64)).requires_grad_(False), torch.randn(3, 64)
    trained = trained_from("loftq", model, tmp_path, loftq_config=peft.LoftQConfig(loftq_iter=2))
    trained.save_pretrained(tmp_path)
    with pytest.raises(lx.FileError, match=r"from_pretrained.*lx.load\(wrapped\).*unload"):
        lx.load(tmp_path, model)
    wrapped = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
    adapter, base = lx.load(wrapped), wrapped.unload()
    assert_near(lx.functional(base)(adapter, x), trained(x))
    assert not torch.allclose(lx.functional(model)(adapter, x), trained(x), atol=1e-2)


def test_the_ways_out_for_a_start_that_cannot_be_redone(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64)).requires_grad_(False), torch.randn(3, 64)
    start = str(tmp_path / "start")
    wrapped = trained_from("pissa_niter_1", model, start)
    expected = wrapped(x)
    wrapped.save_pretrained(tmp_path)
    with pytest.raises(lx.FileError, match="path_initial_model_for_weight_conversion.*unload"):
        lx.load(tmp_path, model)
    wrapped.save_pretrained(tmp_path, path_initial_model_for_weight_conversion=start)
    assert_near(lx.functional(model)(lx.load(tmp_path, model), x), expected)
    adapter, base = lx.load(wrapped), wrapped.unload()
    assert_near(lx.functional(base)(adapter, x), expected)


@pytest.mark.parametrize("kind", ["ties", "dare_ties_svd"])
def test_pefts_other_ways_to_combine_load(kind):
    model, x = nn.Sequential(nn.Linear(8, 8)).requires_grad_(False), torch.randn(3, 8)
    wrapped = with_peft(model, target_modules=["0"])
    wrapped.add_adapter("other", copy.deepcopy(wrapped.peft_config["default"]))
    wrapped.add_weighted_adapter(["default", "other"], [1.0, 0.5], "both", kind, density=0.5)
    adapter = lx.load(wrapped, model, subfolder="both")
    wrapped.set_adapter("both")
    assert_near(lx.functional(model)(adapter, x), wrapped(x))
    assert not torch.allclose(model(x), wrapped(x), atol=1e-2)
