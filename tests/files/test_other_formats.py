"""Files from older releases and from other tools."""

import copy
import json
import re

import diffusers
import peft
import pytest
import torch
import transformers as T
from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_kohya
from safetensors.torch import load_file, save_file

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.folders import CONFIG, WEIGHTS, write
from tests.helpers.paths import FIXTURES
from tests.helpers.peft_oracle import setting, trained_with_peft
from tests.helpers.zoo import DECODER, STACK, batch, build

TORCHTUNE = FIXTURES / "torchtune"


def edit(folder, rename=lambda key: key, **fields):
    tensors = {rename(key): t.clone() for key, t in load_file(folder / WEIGHTS).items()}
    save_file(tensors, folder / WEIGHTS)
    config = json.loads((folder / CONFIG).read_text()) | fields
    (folder / CONFIG).write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))


VISION = STACK | {"image_size": 8, "patch_size": 4}


class OwnViT(T.ViTForImageClassification):
    """transformers' table passes over classes that it did not define."""


def swin():
    return T.SwinModel(T.SwinConfig(image_size=8, embed_dim=8, depths=[1, 1], num_heads=[2, 2]))


def nemotron():
    experts = {"n_routed_experts": 3, "moe_intermediate_size": 8, "num_experts_per_tok": 2}
    config = T.NemotronHConfig(
        **{k: v for k, v in DECODER.items() if k != "num_hidden_layers"},
        **experts,
        layers_block_type=["attention", "moe"],
        moe_shared_expert_intermediate_size=8,
        head_dim=4,
    )
    return T.NemotronHForCausalLM(config).eval()


RENAMED = {
    "swin": (
        swin,
        {
            "q_proj": "self.query",
            "k_proj": "self.key",
            "v_proj": "self.value",
            "o_proj": "output.dense",
            r"mlp\.fc1": "intermediate.dense",
            r"mlp\.fc2": "output.dense",
        },
    ),
    "nemotron_h": (nemotron, {r"model\.layers": "backbone.layers"}),
    "the text half of a larger model": (
        lambda: build("llama"),
        {r"model\.layers": "model.language_model.layers"},
    ),
    "vit": (
        lambda: build("vit"),
        {
            r"\.layers\.": ".encoder.layer.",
            "q_proj": "attention.query",
            "k_proj": "attention.key",
            "v_proj": "attention.value",
            "o_proj": "output.dense",
            r"mlp\.fc1": "intermediate.dense",
            r"mlp\.fc2": "output.dense",
        },
    ),
    "clip": (
        lambda: T.CLIPVisionModel(T.CLIPVisionConfig(**VISION)),
        {r"model\.encoder": "model.vision_model.encoder"},
    ),
    "llava": (
        lambda: T.LlavaForConditionalGeneration(
            T.LlavaConfig(
                vision_config=T.CLIPVisionConfig(**VISION), text_config=T.LlamaConfig(**DECODER)
            )
        ),
        {
            r"model\.language_model": "language_model.model",
            r"model\.vision_tower": "vision_tower.vision_model",
            r"model\.multi_modal": "multi_modal",
        },
    ),
    "qwen2_vl": (
        lambda: T.Qwen2VLForConditionalGeneration(
            T.Qwen2VLConfig(
                text_config=DECODER,
                vision_config={"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2},
            )
        ),
        {r"model\.language_model": "model", r"model\.visual": "visual"},
    ),
}
RENAMED["a subclass"] = (lambda: OwnViT(build("vit").config), RENAMED["vit"][1])


@pytest.mark.parametrize("family", RENAMED)
def test_layer_names_of_transformers_4(tmp_path, family):
    make, steps = RENAMED[family]
    model = make().requires_grad_(False)
    adapter = randomized(lx.init(model, rank=2))
    lx.save(adapter, tmp_path)

    def old_name(key):
        for new, old in steps.items():
            key = re.sub(new, old, key)
        return key

    edit(tmp_path, old_name, target_modules=["query", "q_proj"])
    assert_near(lx.load(tmp_path, model).tensors, adapter.tensors, 0)


@pytest.mark.parametrize("rslora", [False, True])
def test_a_linear_for_each_expert_as_in_transformers_4(tmp_path, rslora):
    model, tensors = (
        build("mixtral", num_hidden_layers=1),
        {"0.lora_A.weight": None, "0.lora_B.weight": None},
    )
    dense, scale = copy.deepcopy(model), 3 / (2**0.5 if rslora else 2)
    block = dense.model.layers[0].mlp
    weights = {"gate": block.gate.weight}
    for e in range(3):
        w1, w3 = block.experts.gate_up_proj[e].chunk(2)
        weights |= {
            f"experts.{e}.w1": w1,
            f"experts.{e}.w3": w3,
            f"experts.{e}.w2": block.experts.down_proj[e],
        }
    for name, weight in weights.items():
        a, b = 0.2 * torch.randn(2, weight.shape[1]), 0.2 * torch.randn(weight.shape[0], 2)
        path = f"model.layers.0.block_sparse_moe.{name}"
        tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
        weight += scale * b @ a
    write(
        tmp_path,
        tensors,
        r=2,
        lora_alpha=3,
        use_rslora=rslora,
        target_modules=["w1", "w2", "w3", "gate"],
    )
    assert_near(
        lx.functional(model)(lx.load(tmp_path, model), **batch("mixtral")),
        dense(**batch("mixtral")),
    )


def test_experts_with_no_gate_as_nemotron_stored_them():
    model, state = nemotron().requires_grad_(False), {}
    dense = copy.deepcopy(model)
    for name in ("up_proj", "down_proj"):
        for e, weight in enumerate(getattr(dense.model.layers[1].mixer.experts, name)):
            a, b = torch.randn(2, weight.shape[1]), torch.randn(weight.shape[0], 2)
            path = f"backbone.layers.1.mixer.experts.{e}.{name}"
            state |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
            weight += 1.5 * b @ a
    got = lx.functional(model)(lx.load(state, model, alpha=3), **batch("llama"))
    assert_near(got.logits, dense(**batch("llama")).logits)


def test_a_fused_layer_that_transformers_has_cut_in_two(tmp_path):
    config = T.Dinov2Config(**VISION | {"num_hidden_layers": 1}, use_swiglu_ffn=True)
    model = T.Dinov2Model(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)  # under the old names, so transformers itself is the oracle
    weights, path = load_file(tmp_path / "model.safetensors"), "encoder.layer.0.mlp.weights_in"
    a, b = torch.randn(2, 16), torch.randn(len(weights[f"{path}.weight"]), 2)
    weights[f"{path}.weight"] = weights[f"{path}.weight"] + 0.1 * b @ a
    (tmp_path / "tuned").mkdir()
    save_file(weights, tmp_path / "tuned" / "model.safetensors")
    tuned = T.Dinov2Model.from_pretrained(tmp_path / "tuned", config=config)
    adapter = lx.load({f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}, model, alpha=0.2)
    assert_near(lx.functional(model)(adapter, **batch("vit")), tuned(**batch("vit")))


@pytest.mark.parametrize("width", [16, 24])
def test_experts_as_peft_0_18_stored_them(tmp_path, width):
    model = build("mixtral", num_hidden_layers=1, intermediate_size=width)
    path, a, b = "model.layers.0.mlp.experts", torch.randn(3 * 2, 16), torch.randn(width, 3 * 2)
    tensors = {
        "0.lora_A.weight": None,
        "0.lora_B.weight": None,
        f"{path}.lora_A.weight": a,
        f"{path}.lora_B.weight": b,
    }
    write(
        tmp_path,
        tensors,
        r=2,
        lora_alpha=2,
        target_modules=None,
        target_parameters=["down_proj"],
        peft_version="0.18.1",
    )
    f = lx.load(tmp_path, model)[f"{path}.down_proj"]
    assert_near(f.b @ f.a, torch.stack([(b[:, e::3] @ a[2 * e : 2 * e + 2]).T for e in range(3)]))


@pytest.mark.parametrize("version", [..., None, "0.21.0", "0.21.1.dev0@abc"])
def test_attention_from_before_peft_0_22(tmp_path, version):
    model, inputs = setting("torch")
    trained_with_peft(model, target_modules=["attention"]).save_pretrained(tmp_path)
    edit(tmp_path, peft_version=version)
    got = lx.functional(model)(lx.load(tmp_path, model), **inputs)
    assert_near(got, peft.PeftModel.from_pretrained(model, tmp_path)(**inputs))


def test_a_head_that_only_the_task_implies(tmp_path):
    model, inputs = setting("distilbert")
    wrapped = trained_with_peft(model, target_modules=["q_lin"], task_type="SEQ_CLS")
    wrapped.save_pretrained(tmp_path)
    edit(tmp_path, modules_to_save=None)
    assert_near(lx.functional(model)(lx.load(tmp_path, model), **inputs), wrapped(**inputs))
    with pytest.raises(lx.FileError, match="num_labels"):
        lx.load(tmp_path, build("distilbert", num_labels=5))


@pytest.mark.parametrize("variant", ["lora", "dora"])
def test_torchtune(variant):
    model = build("llama", num_hidden_layers=1, tie_word_embeddings=False)
    model.load_state_dict(load_file(TORCHTUNE / "base.safetensors"))
    expected = load_file(TORCHTUNE / "expected.safetensors")
    for adapter in (
        lx.load(TORCHTUNE / f"{variant}.pt", model, alpha=5),
        lx.load(TORCHTUNE / f"{variant}_export", model),
    ):
        assert_near(lx.functional(model)(adapter, expected["input_ids"]).logits, expected[variant])
    with pytest.raises(lx.FileError, match="alpha is unknown"):
        lx.load(TORCHTUNE / f"{variant}.pt", model)


@pytest.fixture(scope="module")
def unets():
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    tuned = copy.deepcopy(unet.eval().requires_grad_(False))
    targets = [
        "to_q",
        "to_v",
        "to_out.0",
        "proj_in",
        "conv1",
        "time_emb_proj",
        "downsamplers.0.conv",
        "upsamplers.0.conv",
    ]
    tuned.add_adapter(
        peft.LoraConfig(r=2, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    )
    return unet, tuned, (torch.randn(2, 4, 8, 8), 10, torch.randn(2, 5, 12))


def assert_as_diffusers_loads_it(unets, file, **options):
    unet, _, args = unets
    theirs, loader = copy.deepcopy(unet), diffusers.StableDiffusionXLPipeline
    state, alphas, metadata = loader.lora_state_dict(
        file.parent, weight_name=file.name, unet_config=unet.config, return_lora_metadata=True
    )
    loader.load_lora_into_unet(state, alphas, theirs, metadata=metadata)
    expected = theirs(*args).sample
    assert (expected - unet(*args).sample).abs().max() > 0.01
    assert_near(lx.functional(unet)(lx.load(file, unet, **options), *args).sample, expected)


def test_diffusers_model_file(tmp_path, unets):
    unet, tuned, args = unets
    tuned.save_lora_adapter(tmp_path)
    assert_near(lx.functional(unet)(lx.load(tmp_path, unet), *args).sample, tuned(*args).sample)


@pytest.mark.parametrize("form", ["with config", "bare", "old spelling"])
def test_diffusers_pipeline_file(tmp_path, unets, form):
    state = peft.get_peft_model_state_dict(unets[1])
    if form == "old spelling":
        state = convert_state_dict_to_diffusers({k: t for k, t in state.items() if ".to_" in k})
    config = unets[1].peft_config["default"].to_dict() if form == "with config" else None
    diffusers.StableDiffusionPipeline.save_lora_weights(
        tmp_path, state, unet_lora_adapter_metadata=config
    )
    assert_as_diffusers_loads_it(unets, tmp_path / "pytorch_lora_weights.safetensors")


# The tiny UNet's blocks as Stable Diffusion's original code numbers them.
ORIGINAL = {
    "down_blocks_0_resnets_0": "input_blocks_1_0",
    "down_blocks_0_downsamplers_0_conv": "input_blocks_2_0_op",
    "down_blocks_1_resnets_0": "input_blocks_3_0",
    "down_blocks_1_attentions_0": "input_blocks_3_1",
    "mid_block_resnets_0": "middle_block_0",
    "mid_block_attentions_0": "middle_block_1",
    "mid_block_resnets_1": "middle_block_2",
    "up_blocks_0_upsamplers_0_conv": "output_blocks_1_2_conv",
    **{f"up_blocks_{i // 2}_resnets_{i % 2}": f"output_blocks_{i}_0" for i in range(4)},
    **{f"up_blocks_0_attentions_{i}": f"output_blocks_{i}_1" for i in range(2)},
    "conv1": "in_layers_2",
    "time_emb_proj": "emb_layers_1",
}


@pytest.mark.parametrize("original_names", [False, True])
def test_kohya(tmp_path, unets, original_names):
    state = {f"unet.{k}": t for k, t in peft.get_peft_model_state_dict(unets[1]).items()}
    tensors = {}
    for key, tensor in convert_state_dict_to_kohya(state).items():
        for new, old in ORIGINAL.items() if original_names else ():
            key = key.replace(new, old)
        tensors[key] = torch.tensor(5.0) if key.endswith(".alpha") else tensor
    file = tmp_path / "style.safetensors"
    save_file(tensors, file)
    assert_as_diffusers_loads_it(unets, file)

    encoder = T.CLIPTextModel(T.CLIPTextConfig(**STACK)).requires_grad_(False)
    name = "lora_te_text_model_encoder_layers_1_mlp_fc1"
    text = {
        f"{name}.lora_down.weight": torch.ones(2, 16),
        f"{name}.lora_up.weight": torch.ones(24, 2),
    }
    save_file(tensors | text, file)
    with pytest.raises(lx.FileError, match="component="):
        lx.load(file, unets[0])
    assert lx.load(file, encoder, component="text_encoder")["encoder.layers.1.mlp.fc1"].scale == 1
    save_file({f"{name}.hada_w1_a": torch.ones(1)}, file)
    with pytest.raises(lx.FileError, match="LoHa"):
        lx.load(file, encoder)
