"""Files in a model's original names, with diffusers' converters for whole checkpoints as oracle."""

import copy

import diffusers as D
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

import lora_fx as lx
from lora_fx.testing import assert_near
from tests.helpers.pipelines import build, generate, models


def changes(model, adapter):
    """What the adapter adds to each tensor of the model."""
    before, after = model.state_dict(), lx.merge(model, adapter).state_dict()
    return {k: after[k] - t for k, t in before.items() if not torch.equal(after[k], t)}


def as_a_checkpoint(model, tensors):
    return SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"](tensors)


def flux2():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 12}
    model = D.Flux2Transformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(2, 2, 2, 2), **sizes
    )
    layers = {
        "final_layer.adaLN_modulation.1": (32, 16),
        "final_layer.linear": (4, 16),
        "double_blocks.0.txt_attn.qkv": (48, 16),
        "double_blocks.0.img_mlp.0": (96, 16),
        "single_blocks.0.linear1": (144, 16),
        "double_stream_modulation_img.lin": (96, 16),
    }
    return model, layers, "diffusion_model."


def hunyuan():
    counts = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "text_embed_dim": 12}
    model = D.HunyuanVideoTransformer3DModel(**counts, **sizes, rope_axes_dim=(2, 2, 4))
    layers = {
        "final_layer.adaLN_modulation.1": (32, 16),
        "double_blocks.0.img_attn_qkv": (48, 16),
        "double_blocks.0.txt_mod.linear": (96, 16),
        "txt_in.individual_token_refiner.blocks.0.self_attn_qkv": (48, 16),
        "txt_in.individual_token_refiner.blocks.0.adaLN_modulation.1": (32, 16),
    }
    return model, layers, ""


def wan():
    layers = {
        "blocks.1.cross_attn.o": (24, 24),
        "blocks.1.ffn.0": (20, 24),
        "time_projection.1": (144, 24),
        "text_embedding.2": (24, 24),
        "head.head": (64, 24),
    }
    return build("wan").transformer, layers, "diffusion_model."


@pytest.mark.parametrize("family", [flux2, hunyuan, wan])
def test_factors_go_where_the_weights_of_a_checkpoint_go(family):
    (model, layers, prefix), state, updates = family(), {}, {}
    for layer, (out, width) in layers.items():
        a, b = torch.randn(6, width), torch.randn(out, 6)
        state |= {f"{prefix}{layer}.lora_A.weight": a, f"{prefix}{layer}.lora_B.weight": b}
        updates[f"{layer}.weight"] = b @ a
    got = changes(model, lx.load(state, model))
    assert_near(sorted(got.items()), sorted(as_a_checkpoint(model, updates).items()))


WAN_DIFFERENCES = {
    "blocks.0.norm3.diff": ("blocks.0.norm3.weight", (24,)),
    "blocks.0.norm3.diff_b": ("blocks.0.norm3.bias", (24,)),
    "blocks.0.self_attn.norm_q.diff": ("blocks.0.self_attn.norm_q.weight", (24,)),
    "blocks.0.diff_m": ("blocks.0.modulation", (1, 6, 24)),
    "blocks.1.modulation.diff": ("blocks.1.modulation", (1, 6, 24)),
    "blocks.1.ffn.0.diff_b": ("blocks.1.ffn.0.bias", (20,)),
    "head.head.diff": ("head.head.weight", (64, 24)),
    "head.head.diff_b": ("head.head.bias", (64,)),
    "patch_embedding.diff": ("patch_embedding.weight", (24, 16, 1, 2, 2)),
}


@pytest.mark.parametrize("with_factors", [False, True])
def test_whole_differences_of_any_tensor(with_factors, tmp_path):
    pipe, state, expected = build("wan"), {}, {}
    for key, (name, shape) in WAN_DIFFERENCES.items():
        state[key] = expected[name] = 0.1 * torch.randn(shape)
    if with_factors:
        a, b, layer = torch.randn(2, 24), torch.randn(20, 2), "blocks.1.ffn.0"
        state |= {f"{layer}.lora_down.weight": a, f"{layer}.lora_up.weight": b}
        state[f"{layer}.alpha"], expected[f"{layer}.weight"] = torch.tensor(0.5), b @ a / 4
    adapter = lx.load({f"diffusion_model.{key}": t for key, t in state.items()}, pipe)
    oracle = copy.deepcopy(pipe)
    for name, change in as_a_checkpoint(pipe.transformer, expected).items():
        oracle.transformer.get_parameter(name).data += change
    assert_near(generate(lx.bind(pipe, adapter)), generate(oracle))
    with pytest.warns(lx.LoraWarning, match="cannot load|PEFT will refuse"):
        lx.save(adapter, tmp_path)
    assert lx.load(tmp_path, pipe).fingerprint() == adapter.fingerprint()


BLOCK = "transformer.transformer_blocks.0.attn"


@pytest.mark.parametrize(
    ("family", "key", "paths"),
    [
        (
            "flux",
            "lora_unet_double_blocks_0_img_attn_qkv.diff",
            [f"{BLOCK}.to_{p}.weight" for p in "qkv"],
        ),
        (
            "flux",
            "diffusion_model.double_blocks.0.img_attn.proj.diff_b",
            [f"{BLOCK}.to_out.0.bias"],
        ),
        (
            "flux",
            "diffusion_model.double_blocks.0.txt_attn.norm.key_norm.scale.diff",
            [f"{BLOCK}.norm_added_k.weight"],
        ),
        (
            "flux",
            "lora_unet_double_blocks_0_img_attn_norm_query_norm.diff",
            [f"{BLOCK}.norm_q.weight"],
        ),
        (
            "qwen",
            "diffusion_model.transformer_blocks.0.attn.norm_q.diff",
            [f"{BLOCK}.norm_q.weight"],
        ),
        ("sd3", "transformer.proj_out.diff_b", ["transformer.proj_out.bias"]),
        (
            "sd",
            "lora_unet_mid_block_resnets_0_norm1.w_norm",
            ["unet.mid_block.resnets.0.norm1.weight"],
        ),
        (
            "sdxl",
            "lora_unet_input_blocks_1_0_out_layers_0.diff_b",
            ["unet.down_blocks.0.resnets.0.norm2.bias"],
        ),
        (
            "sdxl",
            "lora_unet_input_blocks_1_0_in_layers_2.diff",
            ["unet.down_blocks.0.resnets.0.conv1.weight"],
        ),
        (
            "sd",
            "lora_te_text_model_final_layer_norm.diff",
            ["text_encoder.final_layer_norm.weight"],
        ),
    ],
)
def test_differences_under_other_names(family, key, paths):
    pipe = build(family)
    whole = torch.nn.ModuleDict(models(pipe))
    difference = torch.randn_like(torch.cat([whole.get_parameter(path) for path in paths]))
    got = changes(whole, lx.load({key: difference}, pipe))
    assert sorted(got) == sorted(paths)
    assert_near(torch.cat([got[path] for path in paths]), difference)


def test_the_difference_of_a_narrow_layer_follows_a_strength():
    model, weight, bias = build("wan").transformer, torch.randn(64, 24), torch.randn(64)
    state = {"diffusion_model.head.head.diff_b": bias, "diffusion_model.head.head.diff": weight}
    got = changes(model, lx.scale(lx.load(state, model), 0.5))
    assert_near(got, {"proj_out.weight": weight / 2, "proj_out.bias": bias / 2})


def test_the_last_norm_of_flux_is_swapped_once():
    layer, a, b = "lora_unet_final_layer_adaLN_modulation_1", torch.randn(2, 16), torch.randn(32, 2)
    state = {"lora_down.weight": a, "lora_up.weight": b, "diff_b": torch.randn(32)}
    model = build("flux").transformer
    got = changes(model, lx.load({f"{layer}.{key}": t for key, t in state.items()}, model))
    assert_near(got["norm_out.linear.weight"], (b @ a).roll(16, 0))
    assert_near(got["norm_out.linear.bias"], state["diff_b"].roll(16))


def test_a_file_for_a_sister_model():
    """Wan's model for images to video has more layers in its cross-attention."""
    pipe, state = build("wan"), {"norm_k_img.diff": torch.ones(24)}
    for name in ("q", "k_img", "v_img"):
        state |= {
            f"{name}.lora_A.weight": torch.ones(2, 24),
            f"{name}.lora_B.weight": torch.ones(24, 2),
        }
    state = {f"diffusion_model.blocks.0.cross_attn.{key}": t for key, t in state.items()}
    with pytest.raises(lx.FileError, match=r"(?s)add_k_proj.*norm_added_k.*'absent_layers'"):
        lx.load(state, pipe)
    assert list(lx.load(state, pipe, ignore=["absent_layers"])) == [
        "transformer.blocks.0.attn2.to_q"
    ]
