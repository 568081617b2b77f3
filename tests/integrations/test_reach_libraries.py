"""Law 5 inside the real libraries, whose own code reaches layers in its own ways."""

import copy
import functools

import diffusers
import pytest
import torch
import transformers

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, randomized
from tests.helpers.zoo import DECODER, STACK, batch, build

ENTRIES = ["functional", "bind", "merge"]


def adapted(entry, model, adapter):
    if entry == "functional":
        return functools.partial(lx.functional(model), adapter)
    return (lx.bind if entry == "bind" else lx.merge)(model, adapter)


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=6,
        pooled_projection_dim=5,
        axes_dims_rope=(2, 2, 4),
    )
    inputs = {
        "hidden_states": torch.randn(2, 4, 4),
        "encoder_hidden_states": torch.randn(2, 3, 6),
        "pooled_projections": torch.randn(2, 5),
        "timestep": torch.tensor([0.2, 0.7]),
        "img_ids": torch.randn(4, 3),
        "txt_ids": torch.randn(3, 3),
    }
    return model.eval().requires_grad_(False), inputs


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=6,
        attention_head_dim=2,
    )
    inputs = {"sample": torch.randn(1, 4, 4, 4), "encoder_hidden_states": torch.randn(1, 3, 6)}
    return model.eval().requires_grad_(False), inputs | {"timestep": 5}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("disk", [False, True])
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@torch.no_grad()
def test_diffusers_group_offload(level, disk, entry, tmp_path):
    model, inputs = flux()
    adapter = randomized(lx.init(model, ["to_q", "to_out.0", "x_embedder"]), size=0.1)
    expected, base = dense_model(model, adapter)(**inputs), model(**inputs)
    forward = lx.functional(model)
    forward(adapter, **inputs)
    model.enable_group_offload(
        torch.device("cpu"),
        offload_type=level,
        num_blocks_per_group=1,
        offload_to_disk_path=str(tmp_path) if disk else None,
    )
    run = adapted(entry, model, adapter)
    for _ in range(2):
        assert_near(run(**inputs), expected)
        assert_near(model(**inputs), base, 0)
    assert_near(forward(adapter, **inputs), expected)


@pytest.mark.parametrize("make", [flux, unet])
@torch.no_grad()
def test_diffusers_fused_projections(make):
    model, inputs = make()
    adapter = randomized(lx.init(model, ["to_k", "to_out.0"]), size=0.1)
    expected, bound = dense_model(model, adapter)(**inputs), lx.bind(model, adapter)
    runs = [adapted("functional", model, adapter), bound]
    assert_near([run(**inputs) for run in runs], [expected] * 2)
    for module in (model, bound):
        module.fuse_qkv_projections()
    later = [lambda e=entry, **inputs: adapted(e, model, adapter)(**inputs) for entry in ENTRIES]
    for run in (*runs, *later, torch.compile(bound, backend="eager")):
        with pytest.raises(lx.UnsupportedError, match=r"to_k.*unfuse_qkv_projections"):
            run(**inputs)
    for module in (model, bound):
        module.unfuse_qkv_projections()
    assert_near([run(**inputs) for run in runs], [expected] * 2)


def test_generate_batch_after_the_base_has_kept_its_manager():
    model, prompts = build("llama", eos_token_id=None), batch("llama")["input_ids"].tolist()
    adapter = randomized(lx.init(model)).detach()
    settings = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1, pad_token_id=0)
    cache = transformers.ContinuousBatchingConfig(num_blocks=16, block_size=4, max_batch_tokens=32)

    def tokens(module, **options):
        results = module.generate_batch(
            prompts, copy.deepcopy(settings), copy.deepcopy(cache), progress_bar=False, **options
        )
        return [result.generated_tokens for result in results.values()]

    def alone(module):
        return module.generate(torch.tensor(prompts), max_new_tokens=4)[:, -4:].tolist()

    base, expected = alone(model), alone(dense_model(model, adapter))
    assert tokens(model, persistent_manager=True) == base != expected
    bound = lx.bind(model, adapter)
    assert tokens(bound, persistent_manager=True) == expected
    assert tokens(bound, enabled=False) == base
    assert tokens(lx.merge(model, adapter)) == expected
    with pytest.raises(lx.UnsupportedError, match="enabled=False"):
        bound.disable_adapters()


@pytest.mark.parametrize("entry", ENTRIES[:2])
def test_bigbird_swaps_its_attention_on_a_short_input(entry):
    config = transformers.BigBirdConfig(vocab_size=61, block_size=2, num_random_blocks=1, **STACK)
    model = transformers.BigBirdModel(config).eval().requires_grad_(False)
    adapter, ids = randomized(lx.init(model)), batch("llama")["input_ids"]
    expected, base = dense_model(model, adapter)(ids), copy.deepcopy(model)(ids)
    run = adapted(entry, model, adapter)
    for _ in range(2):
        assert_near(run(ids), expected)
        assert_near(run(ids, enabled=False), base, 0)
    assert_near(model(ids), base, 0)


@pytest.mark.parametrize("bind", [False, True])
def test_llava_with_and_without_an_image(bind):
    small = {"num_hidden_layers": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**STACK | small, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**DECODER | small),
        image_token_index=60,
        vision_feature_layer=-1,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval().requires_grad_(False)
    adapter = randomized(lx.init(model, "q_proj"))
    dense, text = dense_model(model, adapter), {"input_ids": torch.tensor([[5, 6, 7]])}
    inputs = {"input_ids": torch.tensor([[5, 60, 60, 60, 60]]), "use_cache": False}
    inputs["pixel_values"] = torch.randn(1, 3, 8, 8)
    run, lead = (lx.bind(model, adapter), ()) if bind else (lx.functional(model), (adapter,))
    assert_near(run(*lead, **text).logits, dense(**text).logits)  # the tower is idle
    run(*lead, **inputs)  # the plain model too has to install its hooks before it compiles
    whole = torch.__version__ >= "2.12"  # torch 2.11 cannot make one graph of the plain model
    run = torch.compile(run, backend="eager", fullgraph=whole)
    assert_near(run(*lead, **inputs).logits, dense(**inputs).logits)
