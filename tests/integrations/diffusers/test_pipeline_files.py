"""LoRA files for pipelines, with diffusers' own loader as the oracle in both directions."""

import copy
import runpy
import sys

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_fx as lx
from lora_fx.testing import assert_near
from tests.helpers.paths import EXAMPLES
from tests.helpers.pipelines import (
    SCALE_HOLDER,
    assert_differs,
    build,
    dense,
    generate,
    models,
    trained,
    unet,
)

FILE = "pytorch_lora_weights.safetensors"


def updates(adapter):
    return {key: (f.scale * f.b @ f.a).detach() for key, f in adapter.items()}


def as_diffusers_loads(pipe, source):
    theirs = copy.deepcopy(pipe)
    theirs.load_lora_weights(copy.deepcopy(source))
    image = generate(theirs)
    assert_differs(image, generate(pipe))
    return image


@pytest.mark.parametrize("family", SCALE_HOLDER)
def test_diffusers_reads_what_is_saved(family, tmp_path):
    pipe = build(family)
    ranks = {"to_q": 3, "*": 2} | ({"fc1": 4} if family in ("sd", "flux") else {})
    adapter = trained(pipe, rank=ranks, alpha={"to_v": -0.7, "*": 5})
    lx.save(lx.bind(pipe, adapter), tmp_path)
    assert_near(as_diffusers_loads(pipe, tmp_path), generate(dense(pipe, adapter)))
    assert lx.load(tmp_path, pipe).fingerprint() == adapter.fingerprint()
    for source in (tmp_path / FILE, load_file(tmp_path / FILE)):  # with the header, and without
        assert_near(updates(lx.load(source, pipe)), updates(adapter))


def test_comfyui_knows_the_names_and_needs_no_alpha(tmp_path):
    pipe, block = build("sd"), "mid_block.attentions.0.transformer_blocks.0"
    layers = {
        f"unet.{block}.attn1.to_q": f"unet.{block}.attn1.processor.to_q_lora",
        f"unet.{block}.attn2.to_out.0": f"unet.{block}.attn2.processor.to_out_lora",
        f"unet.{block}.ff.net.2": f"unet.{block}.ff.net.2.lora",
        "text_encoder.encoder.layers.1.mlp.fc1": (
            "text_encoder.text_model.encoder.layers.1.mlp.fc1.lora_linear_layer"
        ),
    }
    adapter = trained(pipe, list(layers), rank=4, alpha=8)
    lx.save(adapter, tmp_path)
    state = load_file(tmp_path / FILE)
    got = {
        k: state.pop(f"{n}.up.weight") @ state.pop(f"{n}.down.weight") for k, n in layers.items()
    }
    assert_near(dict(sorted(got.items())), updates(adapter))
    assert not state


@pytest.mark.parametrize("options", [{}, {"dora": True}, {"lora_bias": True}])
def test_convolutions_and_variants(options, tmp_path):
    pipe = build("sd")
    adapter = trained(pipe, ["conv1", "to_v", "to_out.0", "fc1"], **options)
    lx.save(adapter, tmp_path)
    expected = generate(dense(pipe, adapter))
    assert_near(as_diffusers_loads(pipe, tmp_path), expected)
    assert_near(generate(lx.bind(pipe, lx.load(tmp_path / FILE, pipe))), expected)


def test_a_pipeline_and_its_denoiser_read_each_others_files(tmp_path):
    pipe = build("sdxl")
    bound = lx.bind(pipe, trained(pipe, ["to_v", "q_proj"]))
    lx.save(bound, tmp_path / "all")
    lx.save(bound.unet, tmp_path / "unet")
    for source in (tmp_path / "all", tmp_path / "all" / FILE):
        own = lx.load(source, pipe.unet, component="unet")
        assert_near(updates(own), updates(bound.unet.adapter))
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
        ("flux kohya", "lora_unet_double_blocks_1_nothing.diff"),
        ("flux comfyui", "text_encoders.t5xxl.transformer.encoder.block.0.q.lora_up.weight"),
        ("wan comfyui", "diffusion_model.blocks.0.norm1.diff"),
        ("qwen comfyui", "diffusion_model.img_in.alpha"),
    ],
)
def test_what_a_converter_drops_is_refused(name, key):
    pipe, state = build(name.split()[0]), FORMATS[name]()
    with pytest.raises(lx.FileError, match=key.rpartition(".")[2]):
        lx.load(state | {key: torch.ones(4, 2)}, pipe)
    # Zeros change nothing.
    assert_near(lx.load(state | {key: torch.zeros(4, 2)}, pipe), lx.load(state, pipe), 0)


@pytest.mark.parametrize(
    ("family", "name", "shape", "paths"),
    [
        (
            "sd",
            "lora_unet_mid_block_resnets_0_conv1",
            (16, 16, 3, 3),
            ["unet.mid_block.resnets.0.conv1"],
        ),
        (
            "sdxl",
            "lora_unet_output_blocks_1_1_proj_in",
            (16, 16),
            ["unet.up_blocks.0.attentions.1.proj_in"],
        ),
        ("sd", f"lora_te_{CLIP}mlp_fc1", (20, 12), ["text_encoder.encoder.layers.0.mlp.fc1"]),
        (
            "flux",
            "lora_unet_double_blocks_0_img_attn_qkv",
            (48, 16),
            [f"transformer.transformer_blocks.0.attn.to_{p}" for p in "qkv"],
        ),
    ],
)
def test_kohyas_dora_with_a_magnitude_for_each_output(family, name, shape, paths):
    """The oracle is the trainers' formula, on the fused weight that they see."""
    pipe, oracle, ones = build(family), build(family), [1] * (len(shape) - 2)
    down, up = torch.randn(3, *shape[1:]), torch.randn(shape[0], 3, *ones)
    magnitude = 0.5 + torch.rand(shape[0], 1, *ones)
    state = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(0.6)}
    state = {f"{name}.{k}": t for k, t in (state | {"dora_scale": magnitude}).items()}
    weights = [torch.nn.ModuleDict(models(oracle)).get_submodule(p).weight.data for p in paths]
    fused = torch.cat(weights).flatten(1) + 0.2 * up.flatten(1) @ down.flatten(1)
    fused *= magnitude.flatten(1) / fused.norm(dim=1, keepdim=True)
    for weight, rows in zip(weights, fused.chunk(len(paths)), strict=True):
        weight.copy_(rows.view_as(weight))
    assert_differs(generate(oracle), generate(pipe))
    assert_near(generate(lx.bind(pipe, lx.load(state, pipe))), generate(oracle))

    state[f"{name}.dora_scale"] = torch.ones(1, shape[1], *ones)
    with pytest.raises(lx.FileError, match="normalises each input"):
        lx.load(state, pipe)
    with pytest.raises(lx.FileError, match="no factors"):
        lx.load({f"{name}.dora_scale": magnitude}, pipe)


@pytest.mark.parametrize(
    "layer", ["lora_unet_double_blocks_0_img_attn_proj", "transformer.proj_out"]
)
def test_lokr_is_refused(layer):
    state = {f"{layer}.lokr_w1": torch.ones(2, 2), f"{layer}.lokr_w2": torch.ones(2, 8)}
    pipe = build("flux")
    for model in (pipe, pipe.transformer):
        with pytest.raises(lx.FileError, match=r"(?s)LoKr is not LoRA.*Merge it"):
            lx.load(state, model)


def full_size_flux(**sizes):
    """Some converters know only the real width, so this has that and no values."""
    with torch.device("meta"):
        return diffusers.FluxTransformer2DModel(**sizes)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_kohyas_fused_layer_of_a_single_block(is_sparse):
    down, up = torch.randn(4, 3072), torch.randn(7 * 3072, 4)
    if is_sparse:  # each projection has a rank of its own
        up *= torch.block_diag(*[torch.ones(n * 3072, 1) for n in (1, 1, 1, 4)])
    state = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(3.0)}
    state = {f"lora_unet_single_blocks_0_linear1.{k}": t for k, t in state.items()}
    adapter, x = (
        lx.load(state, full_size_flux(num_layers=0, num_single_layers=1)),
        torch.randn(3072),
    )
    names = ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    parts = [adapter[f"single_transformer_blocks.0.{name}"] for name in names]
    assert len(adapter) == 4
    assert_near(torch.cat([f.scale * f.b @ (f.a @ x) for f in parts]), 0.75 * up @ (down @ x))


def controlled(pipe, **options):
    torch.manual_seed(0)  # the pipeline draws the control image's latents
    image = torch.linspace(0, 1, 64).view(1, 1, 8, 8).expand(1, 3, 8, 8)
    return generate(pipe, control_image=image, **options)


def control_pipeline():
    pipe = diffusers.FluxControlPipeline.from_pipe(build("flux"))
    pipe.set_progress_bar_config(disable=True)
    pipe.family = "flux"
    return pipe


def control_lora():
    block = "transformer.transformer_blocks.0.attn"
    shapes = {"transformer.x_embedder": (8, 16), f"{block}.to_v": (16, 16)}
    state = layers(shapes, **PEFT) | {f"{name}.lora_B.bias": torch.randn(16) for name in shapes}
    return state | {f"{block}.norm_{n}.weight": 3 * torch.rand(8) for n in ("q", "added_k")}


def test_a_flux_control_lora_gives_diffusers_image(tmp_path):
    def as_diffusers_does(source, **options):
        theirs = control_pipeline()
        theirs.load_lora_weights(source)
        return controlled(theirs, **options)

    pipe, state = control_pipeline(), control_lora()
    expected, adapter = as_diffusers_does(state), lx.load(state, pipe)
    assert_differs(as_diffusers_does({k: t for k, t in state.items() if "norm" not in k}), expected)
    bound, merged = lx.bind(pipe, adapter), lx.merge(pipe, adapter)
    for ours in (bound, merged, lx.merge(bound)):
        assert_near(controlled(ours), expected)
    assert_near(controlled(bound, enabled=False), generate(build("flux")))
    assert (pipe.transformer.config.in_channels, pipe.transformer.x_embedder.in_features) == (4, 4)
    assert_near(pipe.transformer.state_dict(), build("flux").transformer.state_dict(), 0)

    norms = {path: 1 for path in adapter if path.endswith(".weight")}
    weaker = as_diffusers_does(state, joint_attention_kwargs={"scale": 0.8})
    assert_near(controlled(lx.bind(pipe, lx.scale(adapter, {"*": 0.8} | norms))), weaker)

    lx.save(bound, tmp_path)
    assert_near(as_diffusers_does(tmp_path), expected)
    for source in (tmp_path, tmp_path / FILE):
        assert lx.load(source, pipe).fingerprint() == adapter.fingerprint()
    bound.transformer.save_pretrained(tmp_path / "model")
    merged.transformer = type(pipe.transformer).from_pretrained(tmp_path / "model")
    assert_near(controlled(merged), expected)


def test_a_flux_control_lora_on_a_base_in_fp8():
    pipe, oracle, state = control_pipeline(), control_pipeline(), control_lora()
    options = {"compute_dtype": torch.float32, "skip_modules_pattern": ("norm",)}
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, **options)
    oracle.transformer.load_state_dict(pipe.transformer.state_dict())
    oracle.load_lora_weights(state)
    assert_near(controlled(lx.bind(pipe, lx.load(state, pipe))), controlled(oracle))


def test_a_flux_control_lora_is_refused_where_it_cannot_take_a_control_image():
    flux, pipe, state = build("flux"), control_pipeline(), control_lora()
    adapter = lx.load(state, pipe)
    for model in (flux, flux.transformer):
        with pytest.raises(lx.FileError, match=r"FluxControlPipeline\.from_pipe"):
            lx.load(state, model)
    for function in (lx.bind, lx.merge):
        with pytest.raises(lx.MismatchError, match=r"FluxControlPipeline\.from_pipe"):
            function(flux, adapter)
    pipe.transformer.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    with pytest.raises(lx.UnsupportedError, match="offload the result"):
        lx.bind(pipe, adapter)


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


def test_the_example(monkeypatch, capsys, tmp_path):
    def run(*argv):
        monkeypatch.setattr(sys, "argv", ["diffusion", "--steps", "3", *map(str, argv)])
        names = runpy.run_path(str(EXAMPLES / "diffusion.py"))
        assert "diffusers gives the same picture" in capsys.readouterr().out
        return names

    run()["tiny_pipeline"]().save_pretrained(tmp_path / "pipeline")
    pipe = run("--model", tmp_path / "pipeline", "--out", tmp_path / "adapter")["pipe"]
    assert str(pipe.name_or_path) == str(tmp_path / "pipeline")
    assert (tmp_path / "adapter" / FILE).exists()
