"""diffusers' memory savers and caches, turned on before and after binding."""

import re
from unittest import mock

import accelerate
import diffusers
import pytest
import torch
from diffusers.hooks import apply_group_offloading

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model
from tests.helpers.devices import FIRST
from tests.helpers.pipelines import assert_differs, build, dense, generate, trained
from tests.helpers.scalars import P, chain, unit

CPU = torch.device("cpu")
BLOCKS = {"offload_type": "block_level", "num_blocks_per_group": 1}


def broadcast(pipe):
    return diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(-1, 1001),
        current_timestep_callback=lambda: pipe.current_timestep,
    )


def faster(pipe, **options):
    return diffusers.FasterCacheConfig(
        spatial_attention_timestep_skip_range=(-1, 900),
        current_timestep_callback=lambda: pipe.current_timestep,
        **options,
    )


def sequential(pipe, _):
    """The pipeline asks accelerate for the device "cpu:0", on which that fails."""
    real = accelerate.cpu_offload
    with mock.patch("accelerate.cpu_offload", lambda model, _, **more: real(model, CPU, **more)):
        pipe.enable_sequential_cpu_offload(device="cpu")


SETTINGS = {
    "model": lambda pipe, _: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential": sequential,
    "leaves": lambda pipe, _: pipe.enable_group_offload(CPU, offload_type="leaf_level"),
    "blocks on disk": lambda pipe, folder: pipe.transformer.enable_group_offload(
        CPU, offload_to_disk_path=folder, **BLOCKS
    ),
    "leaves on disk, by the function": lambda pipe, folder: apply_group_offloading(
        pipe.transformer, CPU, offload_type="leaf_level", offload_to_disk_path=folder
    ),
    "first block cache": lambda pipe, _: pipe.transformer.enable_cache(
        diffusers.FirstBlockCacheConfig(threshold=10.0)
    ),
    "broadcast cache": lambda pipe, _: pipe.transformer.enable_cache(broadcast(pipe)),
    "faster cache": lambda pipe, _: pipe.transformer.enable_cache(
        faster(pipe, is_guidance_distilled=True)
    ),
    "magnitude cache": lambda pipe, _: pipe.transformer.enable_cache(
        diffusers.MagCacheConfig(num_inference_steps=4, mag_ratios=[1.0] * 4)
    ),
    "sea cache": lambda pipe, _: pipe.transformer.enable_cache(
        diffusers.SeaCacheConfig(threshold=100.0)
    ),
    "taylor cache": lambda pipe, _: pipe.transformer.enable_cache(
        diffusers.TaylorSeerCacheConfig(
            cache_interval=3, disable_cache_before_step=1, taylor_factors_dtype=torch.float32
        )
    ),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_each_gives_the_dense_result(setting, when, tmp_path):
    pipe = build("wan" if setting == "sea cache" else "flux")
    steps = {"num_inference_steps": 4 if "cache" in setting else 1}
    adapter = trained(pipe, ["to_v", "proj_out", *["fc1"] * (pipe.family == "flux")])
    fingerprint, oracle = adapter.fingerprint(), dense(pipe, adapter)
    plain = generate(oracle, **steps)
    SETTINGS[setting](oracle, str(tmp_path / "dense"))
    expected = generate(oracle, **steps)
    if "cache" in setting:
        assert not torch.equal(expected, plain)
    if when == "before":
        SETTINGS[setting](pipe, str(tmp_path / "base"))
    base, bound = generate(pipe, **steps), lx.bind(pipe, adapter)
    if when == "after":
        SETTINGS[setting](bound, str(tmp_path / "base"))
    assert bound.adapter.fingerprint() == fingerprint
    for _ in range(2):
        assert_near(generate(bound, **steps), expected)
    assert bound.adapter.fingerprint() == adapter.fingerprint() == fingerprint
    assert torch.equal(generate(pipe, **steps), base)
    lx.save(bound, tmp_path / "adapter")
    assert lx.load(tmp_path / "adapter", bound).fingerprint() == fingerprint


@pytest.mark.parametrize("when", ["before", "after"])
def test_faster_cache_skips_the_unconditional_half(when):
    def enable(pipe):
        ranges = {"unconditional_batch_timestep_skip_range": (-1, 900)}
        pipe.transformer.enable_cache(faster(pipe, tensor_format="BFCHW", **ranges))

    def cached(adapter):
        pipe = build("cogvideo")
        if when == "before":
            enable(pipe)
        bound = lx.bind(pipe, adapter)
        if when == "after":
            enable(bound)
        return bound

    def run(pipe):
        return generate(pipe, (0, 1), num_inference_steps=4)

    adapter = trained(build("cogvideo"), "to_v")
    oracle = dense(build("cogvideo"), adapter)
    plain = run(oracle)
    enable(oracle)
    assert_differs(expected := run(oracle), plain)
    assert_near(run(cached(adapter)), expected)
    with pytest.raises(lx.RowError):  # the cache halves the batch inside the call
        run(cached(lx.stack([adapter, adapter]).select([0, 1])))


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_cache_of_text_keys_and_values(when):
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (4, 2, 2)}
    model = diffusers.NucleusMoEImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=1, joint_attention_dim=12, mlp_ratio=32, **sizes
    ).requires_grad_(False)
    adapter = trained(model, ["add_v_proj", "encoder_proj", "to_v"])
    x, text = torch.randn(1, 4, 16), torch.randn(1, 5, 12)
    inputs = {"img_shapes": [(1, 2, 2)], "encoder_hidden_states": text, "timestep": torch.ones(1)}
    base, expected = model(x, **inputs)[0], dense_model(model, adapter)(x, **inputs)[0]
    assert_differs(expected, base)
    if when == "before":
        model.enable_cache(diffusers.TextKVCacheConfig())
        model(x, **inputs)
    bound = lx.bind(model, adapter)
    if when == "after":
        bound.enable_cache(diffusers.TextKVCacheConfig())
    for _ in range(2):
        assert_near(bound(x, **inputs)[0], expected)
        assert_near(model(x, **inputs)[0], base)


@pytest.mark.parametrize("when", ["before", "after"])
def test_layerwise_casting_leaves_the_adapter_alone(when):
    def cast(pipe):
        options = {"compute_dtype": torch.float32, "skip_modules_pattern": ("norm",)}
        pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, **options)

    pipe, rounded = build("flux"), build("flux")
    adapter = trained(pipe, ["to_v", "proj_out"])
    cast(rounded)
    stored = {k: t.float() for k, t in rounded.transformer.state_dict().items()}
    oracle = build("flux")
    oracle.transformer.load_state_dict(stored)
    bound = lx.bind(rounded if when == "before" else pipe, adapter)
    if when == "after":
        cast(bound)
    assert_near(generate(bound, enabled=False), generate(oracle))
    assert_near(generate(bound), generate(dense(oracle, adapter)))
    assert bound.adapter.fingerprint() == adapter.fingerprint()
    assert bound.transformer.proj_out.weight.dtype == torch.float8_e4m3fn


def test_values_on_disk_are_read_from_there(tmp_path):
    pipe, plain = build("flux"), build("flux")
    SETTINGS["blocks on disk"](pipe, str(tmp_path / "base"))

    def make(model):
        generator = torch.Generator().manual_seed(0)
        return lx.init(model, "to_v", dora=True, full="norm_out", generator=generator)

    assert make(pipe).fingerprint() == make(plain).fingerprint()
    adapter = trained(pipe, "to_v")
    expected = generate(dense(plain, adapter))
    assert_differs(expected, generate(pipe))
    assert_near(generate(lx.merge(pipe, adapter)), expected)
    lx.bind(pipe, adapter).transformer.save_pretrained(tmp_path / "saved")
    plain.transformer = type(plain.transformer).from_pretrained(tmp_path / "saved")
    assert_near(generate(plain), expected)


def test_a_bound_pipelines_hooks_are_its_own():
    pipe = build("flux")
    SETTINGS["first block cache"](pipe, None)
    bound = lx.bind(pipe, trained(pipe, "to_v"))
    bound.transformer.disable_cache()
    pipe.transformer.disable_cache()
    assert torch.equal(generate(pipe), generate(build("flux")))


def test_a_plain_pipeline_offloads_a_denoiser_that_was_bound_alone(tmp_path):
    pipe = build("flux")
    base = pipe.transformer.requires_grad_(False)
    adapter = trained(base, "to_v")
    pipe.transformer = lx.bind(base, adapter)
    expected = generate(pipe)
    sequential(pipe, None)
    assert_near(generate(pipe), expected)
    lx.save(pipe.transformer, tmp_path)
    assert lx.load(tmp_path, base).fingerprint() == adapter.fingerprint()
    assert_near(generate(pipe), expected)


@pytest.mark.parametrize("level", [{"offload_type": "leaf_level"}, BLOCKS])
@pytest.mark.usefixtures("fake")
def test_an_adapter_is_made_where_group_offload_brings_its_layer(level, monkeypatch):
    def move(module, device, **_):  # torch's own `to` cannot move fake parameters
        for parameter in module.parameters():
            parameter.data = parameter.data.to(device)

    monkeypatch.setattr(torch.nn.Module, "to", move)
    model = torch.nn.Sequential(torch.nn.Sequential(chain(), chain()), unit())
    apply_group_offloading(model, FIRST, **level)
    adapter = lx.init(model, ["0.0.0", "0.1.0"], dora=True, full=re.compile("1"))
    assert {tensor.device for tensor in adapter.tensors} == {FIRST}
    assert all(tensor.is_leaf and tensor.requires_grad for tensor in adapter.parameters())
    x = torch.ones(2, 1, device=FIRST)
    assert lx.functional(model)(adapter, x).device == lx.bind(model, adapter)(x).device == FIRST


def test_an_adapter_is_loaded_where_group_offload_brings_its_layer(tmp_path):
    model = torch.nn.Sequential(torch.nn.Sequential(chain()))
    lx.save(P("0.0.0"), tmp_path)
    apply_group_offloading(model, CPU, **BLOCKS)
    group = model[0][0]._diffusers_hook.get_hook("group_offloading").group
    group.onload_device = torch.device("meta")  # the only other device that is always there
    assert all(tensor.is_meta for tensor in lx.load(tmp_path, model).tensors)
