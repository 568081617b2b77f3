"""LoRA files for pipelines, with diffusers' own loader as the oracle in both directions."""

import copy
import runpy
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from pipelines import SCALE_HOLDER, assert_differs, build, dense, generate, trained, unet
from safetensors.torch import load_file, save_file

import lora_fx as lx
from lora_fx.testing import assert_near

FILE = "pytorch_lora_weights.safetensors"


def as_diffusers_loads(pipe, source):
    theirs = copy.deepcopy(pipe)
    theirs.load_lora_weights(copy.deepcopy(source))
    image = generate(theirs)
    assert_differs(image, generate(pipe))
    return image


@pytest.mark.parametrize("family", SCALE_HOLDER)
def test_diffusers_reads_what_is_saved(family, tmp_path):
    pipe = build(family)
    adapter = trained(pipe, rank={"to_q": 3, "*": 2}, alpha={"to_v": -0.7, "*": 5})
    lx.save(lx.bind(pipe, adapter), tmp_path)
    assert_near(as_diffusers_loads(pipe, tmp_path), generate(dense(pipe, adapter)))
    for source in (tmp_path, tmp_path / FILE):
        assert lx.load(source, pipe).fingerprint() == adapter.fingerprint()


@pytest.mark.parametrize("options", [{}, {"dora": True}, {"lora_bias": True}])
def test_convolutions_and_variants(options, tmp_path):
    pipe = build("sd")
    adapter = trained(pipe, ["conv1", "to_v", "fc1"], **options)
    lx.save(adapter, tmp_path)
    assert_near(as_diffusers_loads(pipe, tmp_path), generate(dense(pipe, adapter)))
    assert lx.load(tmp_path / FILE, pipe).fingerprint() == adapter.fingerprint()


def test_a_pipeline_and_its_denoiser_read_each_others_files(tmp_path):
    pipe = build("sdxl")
    bound = lx.bind(pipe, trained(pipe, ["to_v", "q_proj"]))
    lx.save(bound, tmp_path / "all")
    lx.save(bound.unet, tmp_path / "unet")
    for source in (tmp_path / "all", tmp_path / "all" / FILE):
        assert_near(lx.load(source, pipe.unet, component="unet"), bound.unet.adapter, 0)
        with pytest.raises(lx.FileError, match="component="):
            lx.load(source, pipe.unet)
    ours = lx.load(tmp_path / "unet", pipe)
    assert_near(ours, lx.load(tmp_path / "all", pipe, component="unet"), 0)
    assert_near(generate(lx.bind(pipe, ours)), as_diffusers_loads(pipe, tmp_path / "unet"))
    with pytest.raises(lx.FileError, match="text_encoder_2"):
        lx.load(tmp_path / "all", build("sd"))


def test_what_diffusers_cannot_read_warns_and_leaves_no_older_file(tmp_path):
    pipe = build("flux")
    lx.save(trained(pipe, "to_q"), tmp_path)
    for adapter in (trained(pipe, "SelfAttention.q"), trained(pipe, "to_q", full="x_embedder")):
        with pytest.warns(lx.LoraWarning, match="diffusers cannot load"):
            lx.save(adapter, tmp_path)
        assert not (tmp_path / FILE).exists()
        assert lx.load(tmp_path, pipe).fingerprint() == adapter.fingerprint()


def test_save_pretrained_reloads_with_the_adapter(tmp_path):
    pipe = build("sd")
    bound = lx.bind(pipe, trained(pipe))
    bound.unet.save_pretrained(tmp_path / "unet")
    inputs = torch.randn(2, 4, 8, 8), 3, torch.randn(2, 5, 12)
    assert_near(type(pipe.unet).from_pretrained(tmp_path / "unet")(*inputs), bound.unet(*inputs))
    bound.save_pretrained(tmp_path / "all")
    again = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "all", tokenizer=pipe.tokenizer)
    again.family = "sd"
    assert_near(generate(again), generate(bound))


def layers(shapes, down="lora_down.weight", up="lora_up.weight", alpha=None):
    """A state dict for layers that are given as name: (in, out)."""
    state = {}
    for i, (name, (width, out)) in enumerate(shapes.items()):
        state[f"{name}.{down}"] = 0.3 * torch.randn(2, width)
        state[f"{name}.{up}"] = 0.3 * torch.randn(out, 2)
        if alpha is not None:
            state[f"{name}.alpha"] = torch.tensor(alpha + i % 2)
    return state


def wan(prefix, dot):
    names = [f"{attn}_attn{dot}{p}" for attn in ("self", "cross") for p in "qkvo"]
    shapes = dict.fromkeys(names, (24, 24)) | {f"ffn{dot}0": (24, 20), f"ffn{dot}2": (20, 24)}
    return {f"{prefix}blocks{dot}{i}{dot}{k}": v for i in range(2) for k, v in shapes.items()}


PEFT = {"down": "lora_A.weight", "up": "lora_B.weight"}
CLIP = "text_model_encoder_layers_0_"
FLUX = {"double_blocks.0.img_attn.qkv": (16, 48), "double_blocks.1.txt_mlp.0": (16, 64)}
KOHYA_FLUX = {f"lora_unet_{k.replace('.', '_')}": shape for k, shape in FLUX.items()}
FORMATS = {
    "sd kohya": lambda: layers(
        {
            "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_v": (12, 16),
            f"lora_te_{CLIP}mlp_fc1": (12, 20),
        },
        alpha=3.0,
    ),
    "sdxl kohya": lambda: layers(
        {
            "lora_unet_input_blocks_3_1_transformer_blocks_0_attn2_to_v": (24, 16),
            "lora_unet_output_blocks_1_1_transformer_blocks_0_ff_net_2": (64, 16),
            f"lora_te1_{CLIP}self_attn_v_proj": (12, 12),
            f"lora_te1_{CLIP}self_attn_out_proj": (12, 12),
            f"lora_te1_{CLIP}mlp_fc2": (20, 12),
            f"lora_te2_{CLIP}self_attn_out_proj": (12, 12),
        },
        alpha=3.0,
    ),
    "sd3 diffusers": lambda: layers(
        {"transformer.transformer_blocks.0.attn.to_v": (16, 16)}, **PEFT
    ),
    "flux kohya": lambda: layers(KOHYA_FLUX | {f"lora_te1_{CLIP}mlp_fc1": (12, 20)}, alpha=3.0),
    "flux comfyui": lambda: layers(
        {f"diffusion_model.{k}": shape for k, shape in FLUX.items()}
        | {"text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1": (12, 20)}
    ),
    "flux xlabs": lambda: layers(
        {
            "double_blocks.0.processor.qkv_lora1": (16, 48),
            "double_blocks.1.processor.proj_lora1": (16, 16),
        },
        "down.weight",
        "up.weight",
    ),
    "flux onetrainer": lambda: layers(
        {"lora_transformer_transformer_blocks_0_attn_to_v": (16, 16)}, alpha=5.0
    ),
    "wan comfyui": lambda: (
        layers(wan("diffusion_model.", "."), alpha=3.0)
        | {f"{k}.diff_b": torch.randn(v[1]) for k, v in wan("diffusion_model.", ".").items()}
    ),
    "wan ai-toolkit": lambda: layers(wan("diffusion_model.", "."), **PEFT),
    "wan musubi": lambda: layers(wan("lora_unet_", "_"), alpha=3.0),
    "qwen musubi": lambda: layers(
        {"lora_unet_transformer_blocks_0_attn_to_v": (16, 16)}, alpha=3.0
    ),
    "qwen comfyui": lambda: layers(
        {"diffusion_model.transformer_blocks.0.attn.to_v": (16, 16)}, alpha=3.0, **PEFT
    ),
    "qwen diffsynth": lambda: layers(
        {"transformer_blocks.0.attn.to_v": (16, 16)},
        "lora_A.default.weight",
        "lora_B.default.weight",
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_other_tools_files_give_diffusers_image(name, tmp_path):
    pipe = build(name.split()[0])
    state = FORMATS[name]()
    before = copy.deepcopy(state)
    adapter = lx.load(state, pipe)
    assert_near(state, before, 0)
    assert_near(generate(lx.bind(pipe, adapter)), as_diffusers_loads(pipe, state))
    assert len({t.untyped_storage().data_ptr() for t in adapter.tensors}) == len(adapter.tensors)

    save_file(state, tmp_path / "style.safetensors")
    denoiser = "unet" if hasattr(pipe, "unet") else "transformer"
    has_text = any(path.startswith("text_encoder") for path in adapter)
    options = {"component": denoiser} if has_text else {}
    bare = lx.load(tmp_path / "style.safetensors", getattr(pipe, denoiser), **options)
    assert_near(bare, getattr(lx.bind(pipe, adapter), denoiser).adapter, 0)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("flux kohya", "lora_unet_double_blocks_1_txt_mlp_0.dora_scale"),
        ("flux kohya", "lora_unet_double_blocks_1_txt_mlp_0.diff_b"),
        ("flux comfyui", "text_encoders.t5xxl.transformer.encoder.block.0.q.lora_up.weight"),
        ("wan comfyui", "diffusion_model.blocks.0.norm3.diff"),
        ("qwen comfyui", "diffusion_model.img_in.alpha"),
    ],
)
def test_what_a_converter_drops_is_refused(name, key):
    pipe, state = build(name.split()[0]), FORMATS[name]()
    with pytest.raises(lx.FileError, match=key.rpartition(".")[2]):
        lx.load(state | {key: torch.ones(4, 2)}, pipe)
    if "dora" not in key:  # zeros change nothing
        assert_near(lx.load(state | {key: torch.zeros(4, 2)}, pipe), lx.load(state, pipe), 0)


def test_layers_and_alphas_that_diffusers_loses_are_run():
    state = layers(
        {"lora_unet_final_layer_linear": (16, 4), "lora_unet_img_in": (3, 16)}, alpha=3.0
    )
    adapter = lx.load(state, build("flux"))
    head, first = adapter["transformer.proj_out"], adapter["transformer.x_embedder"]
    assert (head.scale, first.scale) == (1.5, 2)
    assert torch.equal(head.b, state["lora_unet_final_layer_linear.lora_up.weight"])
    assert not first.a[:, 3:].any()  # as on Flux Fill, whose input is wider


def test_original_block_numbers_that_diffusers_confuses():
    model = unet(
        layers_per_block=2,
        block_out_channels=(4, 4, 4, 4),
        down_block_types=("DownBlock2D",) * 4,
        up_block_types=("UpBlock2D",) * 4,
    )
    shapes = {f"lora_unet_input_blocks_{i}_0_emb_layers_1": (16, 4) for i in (1, 10)}
    state = layers(shapes | {"lora_unet_output_blocks_2_1_conv": (36, 4)})
    assert set(lx.load(state, model)) == {
        "down_blocks.0.resnets.0.time_emb_proj",
        "down_blocks.3.resnets.0.time_emb_proj",
        "up_blocks.0.upsamplers.0.conv",
    }


def test_a_peft_state_dict_still_needs_its_alpha():
    pipe = build("flux")
    state = layers({"base_model.model.transformer_blocks.0.attn.to_v": (16, 16)}, **PEFT)
    for model in (pipe, pipe.transformer):
        with pytest.raises(lx.FileError, match="alpha is unknown"):
            lx.load(state, model)
        assert [f.scale for f in lx.load(state, model, alpha=3).values()] == [1.5]


def test_a_file_for_another_model_is_refused():
    for name, family in [("wan musubi", "flux"), ("flux kohya", "wan"), ("flux xlabs", "sd")]:
        with pytest.raises(lx.FileError):
            lx.load(FORMATS[name](), build(family))


def test_the_second_denoiser_of_wan(tmp_path):
    pipe = build("wan")
    pipe.register_modules(transformer_2=copy.deepcopy(pipe.transformer))
    adapter = lx.load(FORMATS["wan musubi"](), pipe, component="transformer_2")
    assert all(path.startswith("transformer_2.") for path in adapter)
    with pytest.warns(lx.LoraWarning, match="load_into_transformer_2"):
        lx.save(adapter, tmp_path)
    assert lx.load(tmp_path, pipe).fingerprint() == adapter.fingerprint()
    lx.save(lx.bind(pipe, adapter).transformer_2, tmp_path)
    assert all(key.startswith("transformer.") for key in load_file(tmp_path / FILE))


def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["diffusion", "--steps", "3"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "diffusion.py"))
    assert "diffusers gives the same picture" in capsys.readouterr().out
