"""What other trainers write, against the dense formula. Every stack is tried square too."""

import copy
import functools
import json

import peft
import pytest
import torch
import transformers as T
from safetensors.torch import save_file

import lora_fx as lx
from lora_fx.cli import main
from lora_fx.testing import assert_near
from tests.helpers.folders import CONFIG, output, write
from tests.helpers.peft_oracle import trained_with_peft
from tests.helpers.scalars import chain
from tests.helpers.zoo import DECODER, batch, build, frozen

RANK, SCALE, INPUTS = 2, 1.5, batch("llama")
# With a width of 16, these make gate_up_proj square, down_proj square, or neither.
WIDTHS = [8, 16, 12]


@functools.cache
def moe(family, width):
    return build(family, num_hidden_layers=1, intermediate_size=width)


class Tuned:
    """Draws factors, and adds their update to a copy of the model."""

    def __init__(self, model):
        self.model, self.dense, self.tensors = model, copy.deepcopy(model), {}

    def pair(self, matrix, shared=""):
        """`matrix` is a view of a weight, as (out, in) or (experts, out, in)."""
        *lead, out, width = matrix.shape
        a = 0.3 * torch.randn(*([1] if shared == "a" else lead), RANK, width)
        b = 0.3 * torch.randn(*([1] if shared == "b" else lead), out, RANK)
        matrix += SCALE * b @ a
        return a, b

    def put(self, path, a, b):
        self.tensors |= {f"{path}.lora_A.weight": a.contiguous()}
        self.tensors |= {f"{path}.lora_B.weight": b.contiguous()}

    def experts(self):
        """The path of the experts, and their matrices as they compute with them."""
        path, module = next((p, m) for p, m in self.dense.named_modules() if p.endswith("experts"))
        family = self.model.config.model_type
        gate_up, down = module.gate_up_proj, module.down_proj
        if family != "mixtral":
            gate_up, down = gate_up.mT, down.mT
        halves = (gate_up[:, ::2], gate_up[:, 1::2]) if family == "gpt_oss" else gate_up.chunk(2, 1)
        return path, {"gate_up": gate_up, "gate": halves[0], "up": halves[1], "down": down}

    def folder(self, folder, **fields):
        none = {"0.lora_A.weight": None, "0.lora_B.weight": None}
        settings = {"r": RANK, "lora_alpha": SCALE * RANK, "target_modules": "all-linear"}
        return write(folder, none | self.tensors, **settings | fields)

    def check(self, source, **options):
        adapter = lx.load(source, self.model, **options)
        expected = self.dense(**INPUTS).logits
        assert (expected - self.model(**INPUTS).logits).abs().max() > 1e-2
        assert_near(lx.functional(self.model)(adapter, **INPUTS).logits, expected)
        return adapter


def flat(a, b, grouped=False):
    return a.flatten(0, 1), (b.transpose(0, 1) if grouped else b.permute(1, 2, 0)).flatten(1)


def megatron(tuned, path, stacks):
    for name in ("gate_up", "down"):
        tuned.put(f"{path}.{name}_proj", *tuned.pair(stacks[name]))


def tinker(tuned, path, stacks):
    for name, part, shared in (("w1", "gate", "a"), ("w3", "up", "a"), ("w2", "down", "b")):
        tuned.put(f"{path}.{name}", *tuned.pair(stacks[part], shared))
    tuned.put("model.unembed_tokens", *tuned.pair(tuned.dense.lm_head.weight))
    attention = "attn" if tuned.model.config.model_type == "gpt_oss" else "self_attn"
    value = tuned.dense.model.layers[0].self_attn.v_proj
    tuned.put(f"model.layers.0.{attention}.v_proj", *tuned.pair(value.weight))


def some_linears(tuned, path, stacks):
    for expert, name in ((0, "up"), (2, "up"), (2, "gate"), (1, "down")):
        tuned.put(f"{path}.{expert}.{name}_proj", *tuned.pair(stacks[name][expert]))


def lists(tuned, path, stacks):
    for name in ("gate_up", "down"):
        for expert, matrix in enumerate(stacks[name]):
            tuned.put(f"{path}.{name}_projs.{expert}", *tuned.pair(matrix))


def one_square_stack(tuned, path, stacks):
    name = "gate_up" if stacks["gate_up"].shape[1] == 16 else "down"
    tuned.put(f"{path}.{name}_proj", *tuned.pair(stacks[name]))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4"])
@pytest.mark.parametrize("writer", [megatron, tinker, some_linears, lists, one_square_stack])
def test_experts_under_their_own_names(writer, family, width, tmp_path):
    tuned = Tuned(moe(family, width))
    writer(tuned, *tuned.experts())
    adapter = tuned.check(tuned.folder(tmp_path))
    assert all(t.is_contiguous() and t.is_leaf for t in adapter.parameters())


def packed(family, width, turned=False, grouped=(), names=("gate_up", "down")):
    tuned = Tuned(moe(family, width))
    path, stacks = tuned.experts()
    for name in names:
        a, b = tuned.pair(stacks[name])
        a, b = (b.mT, a.mT) if turned != (family == "llama4") else (a, b)
        nested = ".base_layer" * (name == "gate_up" and len(names) == 2)
        tuned.put(path + nested, *flat(a, b, name in grouped))
    return tuned


TARGETS = {"target_parameters": ["gate_up_proj", "down_proj"]}


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4"])
@pytest.mark.parametrize("turned", [False, True])
def test_the_other_stack_shows_the_layout_of_a_square_one(turned, family, width, tmp_path):
    tuned = packed(family, width, turned)
    for version in ({}, {"peft_version": "0.18.0"}, {"peft_version": "0.22.0"}):
        tuned.check(tuned.folder(tmp_path, **TARGETS, **version))
    tuned.check(tuned.tensors, alpha=SCALE * RANK)


@pytest.mark.parametrize("turned", [False, True])
def test_square_stacks_alone_need_a_version_or_a_word(turned, tmp_path):
    tuned = packed("mixtral", 8, turned, names=["gate_up"])
    tuned.folder(tmp_path, target_parameters=["gate_up_proj"])
    with pytest.raises(lx.FileError, match="ambiguous.*config=.*transposed_experts"):
        lx.load(tmp_path, tuned.model)
    tuned.check(tmp_path, config={"transposed_experts": turned})
    tuned.check(tmp_path, config={"peft_version": "0.18.1" if turned else "0.20.0"})


@pytest.mark.parametrize(
    "targets", [{"target_modules": "all-linear"}, {"target_modules": ["q_proj"], **TARGETS}]
)
def test_pefts_state_dict_with_experts(targets):
    model = moe("mixtral", 8)
    wrapped = trained_with_peft(model, **targets)
    adapter = lx.load(peft.get_peft_model_state_dict(wrapped), model, alpha=7)
    assert_near(lx.functional(model)(adapter, **INPUTS).logits, wrapped(**INPUTS).logits)


def test_a_state_dict_that_does_not_show_whether_peft_doubled_alpha_warns():
    model = moe("mixtral", 12)
    wrapped = trained_with_peft(model, target_modules=["w1", "w3"])
    state, expected = peft.get_peft_model_state_dict(wrapped), wrapped(**INPUTS).logits
    with pytest.warns(lx.LoraWarning, match="gate_up_proj.*twice the alpha"):
        doubled = lx.load(state, model, alpha=14)
    for adapter in (doubled, lx.load(wrapped, model)):
        assert_near(lx.functional(model)(adapter, **INPUTS).logits, expected)


@pytest.mark.parametrize(
    ("fields", "grouped"),
    [
        ({"lora_B_layout": "rank_major"}, []),
        ({"lora_B_layout": "grouped_by_expert"}, ["gate_up", "down"]),
        (
            {
                "lora_B_layout": "rank_major",
                "unsloth_fused_expert_lora": {
                    "lora_A_layout": "grouped_by_expert",
                    "parameters": {"down_proj": {"lora_B_layout": "grouped_by_expert"}},
                },
            },
            ["down"],
        ),
    ],
)
def test_unsloths_layout_is_honoured_even_if_ignored(fields, grouped, tmp_path):
    tuned = packed("mixtral", 16, grouped=grouped)
    tuned.check(tuned.folder(tmp_path, **TARGETS, **fields))
    tuned.check(tmp_path, ignore=list(fields))
    with pytest.raises(lx.FileError, match="lora_B_layout must be") as caught:
        lx.load(tmp_path, tuned.model, config={"lora_B_layout": "spiral"})
    assert "ignore=" not in str(caught.value)


def test_experts_that_do_not_fit_are_named(tmp_path):
    tuned = Tuned(moe("mixtral", 12))
    path = tuned.experts()[0]
    for name, a, b, message in [
        ("w1", (2, 2, 16), (2, 12, 2), "not pairs for 3 experts"),
        ("w1", (3, 2, 16), (3, 11, 2), r"\(12, 16\), got \(11, 16\)"),
        ("w1", (3, 4, 16), (3, 12, 4), "says rank 2"),
        ("7.w2", (2, 12), (16, 2), "only 3 experts"),
        ("w9", (3, 2, 16), (3, 12, 2), "no such layer"),
    ]:
        tuned.tensors.clear()
        tuned.put("lm_head", torch.ones(2, 16), torch.ones(61, 2))
        tuned.put(f"{path}.{name}", torch.ones(a), torch.ones(b))
        with pytest.raises(lx.FileError, match=message) as caught:
            lx.load(tuned.folder(tmp_path), tuned.model)
        assert "ignore=" not in str(caught.value)


@pytest.mark.parametrize("parts", ["q k v gate up", "q v up", "k v", "k"])
def test_parts_of_a_layer_that_the_model_holds_joined(parts, tmp_path):
    tuned = Tuned(frozen(T.Phi3ForCausalLM, **DECODER | {"num_hidden_layers": 1}))
    block = tuned.dense.model.layers[0]
    rows = (
        *block.self_attn.qkv_proj.weight.split([16, 8, 8]),
        *block.mlp.gate_up_proj.weight.chunk(2),
    )
    for name, matrix in zip(["q", "k", "v", "gate", "up"], rows, strict=True):
        if name in parts.split():
            holder = "self_attn" if len(name) == 1 else "mlp"
            tuned.put(f"model.layers.0.{holder}.{name}_proj", *tuned.pair(matrix))
    if parts == "k":
        with pytest.raises(lx.FileError, match="only a middle part"):
            lx.load(tuned.folder(tmp_path), tuned.model)
    else:
        tuned.check(tuned.folder(tmp_path))


def test_tinkers_parts_of_linear_attention(tmp_path):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 8}
    sizes = {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    kinds = {"layer_types": ["linear_attention", "full_attention"]}
    tuned = Tuned(frozen(T.Qwen3_5ForCausalLM, **DECODER | heads | sizes | kinds))
    weight = tuned.dense.model.layers[0].linear_attn.in_proj_qkv.weight
    for name, matrix in zip("qkv", weight.split([8, 8, 16]), strict=True):
        tuned.put(f"model.layers.0.linear_attn.in_proj_{name}", *tuned.pair(matrix))
    tuned.check(tuned.folder(tmp_path))


def test_tinkers_nemotron_with_no_gate(tmp_path):
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 4, "n_groups": 1, "ssm_state_size": 4}
    experts = {"n_routed_experts": 3, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
    settings = {k: v for k, v in DECODER.items() if k != "num_hidden_layers"} | mamba | experts
    settings |= {"layers_block_type": ["mamba", "moe"], "moe_shared_expert_intermediate_size": 8}
    tuned = Tuned(frozen(T.NemotronHForCausalLM, **settings, chunk_size=4))
    mixer, block = (layer.mixer for layer in tuned.dense.model.layers)
    for name, matrix in zip(("gate", "x"), mixer.in_proj.weight[:32].chunk(2), strict=True):
        tuned.put(f"model.layers.0.mixer.{name}_proj", *tuned.pair(matrix))
    path = "model.layers.1.mixer.experts"
    tuned.put(f"{path}.w1", *tuned.pair(block.experts.up_proj, "a"))
    tuned.put(f"{path}.w2", *tuned.pair(block.experts.down_proj, "b"))
    tuned.put(f"{path}.w3", torch.ones(0), torch.ones(0))
    tuned.check(tuned.folder(tmp_path))


def as_mlx(tuned, folder, kind="lora"):
    tensors = {}
    for key, tensor in tuned.tensors.items():
        key = key.replace("_A.weight", "_a").replace("_B.weight", "_b")
        tensors[key] = tensor.T.contiguous() if tensor.ndim == 2 else tensor
    save_file(tensors, folder / "adapters.safetensors")
    settings = {"rank": RANK, "scale": SCALE, "dropout": 0.0}
    config = {"fine_tune_type": kind, "lora_parameters": settings, "iters": 9, "num_layers": 1}
    (folder / CONFIG).write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("width", WIDTHS)
def test_mlx_experts(width, tmp_path, capsys):
    tuned = Tuned(moe("mixtral", width))
    block, stacks = "model.layers.0.block_sparse_moe", tuned.experts()[1]
    for name in ("gate", "up", "down"):
        tuned.put(f"{block}.switch_mlp.{name}_proj", *tuned.pair(stacks[name]))
    tuned.put(f"{block}.gate", *tuned.pair(tuned.dense.model.layers[0].mlp.gate.weight))
    tuned.check(as_mlx(tuned, tmp_path))
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    assert {layer["scale"] for layer in json.loads(capsys.readouterr().out)["layers"]} == {SCALE}


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_mlx_layers(kind, tmp_path):
    tuned = Tuned(build("llama", num_hidden_layers=1))
    path, weight = (
        "model.layers.0.self_attn.q_proj",
        tuned.dense.model.layers[0].self_attn.q_proj.weight,
    )
    tuned.put(path, *tuned.pair(weight))
    if kind == "dora":
        tuned.tensors[f"{path}.m"] = magnitude = 0.5 + torch.rand(16)
        weight *= (magnitude / weight.norm(dim=1))[:, None]
    else:  # the head is tied to it
        tuned.put("model.embed_tokens", *tuned.pair(tuned.dense.model.embed_tokens.weight.T))
    lx.save(tuned.check(as_mlx(tuned, tmp_path, kind)), tmp_path)
    tuned.check(tmp_path / "adapters.safetensors")  # the save has kept its config
    (tmp_path / "full").mkdir()
    with pytest.raises(lx.FileError, match="fine_tune_type"):
        lx.load(as_mlx(tuned, tmp_path / "full", "full"), tuned.model)


# Configs.


def test_another_tools_note_warns_and_a_newer_pefts_field_is_refused(tmp_path):
    for version in ({}, {"peft_version": "0.22.0"}):
        with pytest.warns(lx.LoraWarning, match="'trained_by'") as caught:
            assert output(write(tmp_path, trained_by="someone", **version)) == 3
        assert "tests" in caught[0].filename
        assert output(tmp_path, ignore=["trained_by"]) == 3
    with pytest.raises(lx.FileError, match="'use_novelty'"):
        output(write(tmp_path, use_novelty=True, peft_version="0.23.0"))


def test_a_config_with_no_alpha_warns(tmp_path):
    (write(tmp_path) / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1}')
    with pytest.warns(lx.LoraWarning, match="no lora_alpha.*alpha="):
        assert output(tmp_path) == 17
    assert output(tmp_path, alpha=1) == 3


def test_an_alpha_of_zero_warns(tmp_path):
    with pytest.warns(lx.LoraWarning, match="lora_alpha is 0.*alpha="):
        assert output(write(tmp_path, lora_alpha=0)) == 1
    assert output(tmp_path, alpha=1) == 3
    lx.save(lx.scale(lx.load(tmp_path, chain(), alpha=1), 0), tmp_path)
    assert output(tmp_path) == 1


@pytest.mark.parametrize(
    ("named", "given", "warns"),
    [
        ("org/Model-7B", "org/Model-7B-Instruct", True),
        ("org/first", "org/second", True),
        ("distilgpt2", "gpt2", True),
        ("org/Model-7B", "/data/Model-13B", True),
        ("unsloth/model-7b-unsloth-bnb-4bit", "org/Model-7B", False),
        ("/cache/models--org--Model-7B/snapshots/0a1b", "org/Model-7B", False),
        ("org/Model-7B", "C:\\models\\Model-7B\\", False),
        ("/workspace/model", "org/Model-7B", False),
        (None, "org/Model-7B", False),
    ],
)
def test_another_base_model_warns(named, given, warns, tmp_path):
    tuned = Tuned(build("qwen2", num_hidden_layers=1, name_or_path=given))
    tuned.put("lm_head", *tuned.pair(tuned.dense.lm_head.weight))
    tuned.folder(tmp_path, base_model_name_or_path=named)
    if warns:
        with pytest.warns(lx.LoraWarning, match=f"{named}.*{given}"):
            tuned.check(tmp_path)
    tuned.check(tmp_path, ignore=["base_model_name_or_path"] * warns)


def test_layers_that_the_model_lacks_can_be_left_out(tmp_path):
    lx.save(lx.init(chain(3), rank=1).map(torch.ones_like), tmp_path)
    with pytest.raises(lx.FileError, match=r"(?s)'2'.*ignore=\['absent_layers'\]"):
        lx.load(tmp_path, chain(2))
    assert output(tmp_path, chain(2), ignore=["absent_layers"]) == 4
    write(tmp_path, {"0.lora_E.weight": torch.ones(1)})
    with pytest.raises(lx.FileError, match="lora_E"):
        lx.load(tmp_path, chain(), ignore=["absent_layers"])
