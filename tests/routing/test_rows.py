"""Where a layer's input keeps the rows: what is known of real models, and what can be declared."""

import pytest
import torch
import transformers as T
from torch import nn

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.scalars import P, Q, Wrapper, one, unit, values
from tests.helpers.zoo import DECODER, STACK, TEXT, batch, build, frozen

VISION = STACK | {"image_size": 8, "patch_size": 4}


def assert_rows_are_as_alone(model, targets, inputs, output, **options):
    adapters = [randomized(lx.init(model, targets), seed) for seed in range(2)]
    forward = lx.functional(model, **options)
    got = forward(lx.stack(adapters).select([1, None, 0]), **inputs)[output]
    alone = [forward(a, **inputs)[output] for a in (adapters[1], None, adapters[0])]
    assert_near(got, torch.stack([y[row] for row, y in enumerate(alone)]))


@pytest.mark.parametrize(
    "cls", [T.SmolVLMForConditionalGeneration, T.Idefics3ForConditionalGeneration]
)
def test_the_text_side_of_a_multimodal_model_has_rows(cls):
    text = DECODER | {"model_type": "llama"}
    model = frozen(cls, text_config=text, vision_config=VISION, image_token_id=2, pad_token_id=0)
    inputs = batch("llama")
    inputs["input_ids"][0, :2] = inputs["input_ids"][2, 0] = 2  # two images, none and one
    inputs["pixel_values"] = torch.randn(3, 2, 3, 8, 8)
    inputs["pixel_values"][1] = inputs["pixel_values"][2, 1] = 0

    def text_side(path, module):
        return isinstance(module, nn.Linear) and ("text_model" in path or path == "lm_head")

    assert_rows_are_as_alone(model, text_side, inputs, "logits")
    with pytest.raises(lx.RowError, match="vision_model"):
        assert_rows_are_as_alone(model, "all-linear", inputs, "logits")


def test_clips_text_side_has_rows_and_its_images_can_be_declared():
    model = frozen(T.CLIPModel, text_config=TEXT | STACK, vision_config=VISION, projection_dim=6)
    inputs = batch("bert") | batch("vit")
    assert_rows_are_as_alone(
        model, lambda p, m: isinstance(m, nn.Linear) and p.startswith("text"), inputs, "text_embeds"
    )
    declared = {"vision_model": 0, "visual_projection": 0}
    assert_rows_are_as_alone(model, "all-linear", inputs, "image_embeds", row_axis=declared)


def test_no_declaration_is_advised_for_a_tower():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "out_hidden_size": 16}
    model = frozen(
        T.Qwen3VLModel,
        text_config=DECODER | {"head_dim": 8},
        vision_config=vision | {"deepstack_visual_indexes": [], "num_position_embeddings": 16},
        image_token_id=2,
    )
    ids = torch.tensor([[2, 5, 6, 7], [2, 2, 2, 8]])
    images = {
        "pixel_values": torch.randn(16, 12),
        "image_grid_thw": torch.tensor([[1, 2, 2], [1, 2, 6]]),
    }
    bank = lx.stack([lx.init(model, "qkv")] * 2)
    with pytest.raises(lx.RowError, match="call of its own") as refusal:
        lx.functional(model)(bank.select([0, 1]), input_ids=ids, **images)
    assert "row_axis" not in str(refusal.value)


@pytest.mark.parametrize("row_axis", [0, {"experts": 0}])
def test_a_declaration_overrides_what_a_name_suggests(row_axis):
    model = Wrapper(lambda m, x: m.experts[0](x), experts=nn.ModuleList([unit()]))
    selection = lx.stack([P("experts.0"), Q("experts.0")]).select([0, 1])
    with pytest.raises(lx.RowError):
        lx.functional(model)(selection, one(2))
    assert values(lx.functional(model, row_axis=row_axis)(selection, one(2))) == [3, 7]


def test_declaring_a_whole_model_does_not_turn_its_relative_positions_into_rows():
    model, inputs = build("t5"), batch("t5", rows=5, tokens=5)
    bank = lx.stack(
        [lx.init(model, "encoder.block.0.layer.0.SelfAttention.relative_attention_bias")]
    )
    for row_axis in (0, {"encoder": 0}):
        with pytest.raises(lx.RowError, match="relative_attention_bias"):
            lx.functional(model, row_axis=row_axis)(bank.select([0, -1, 0, 0, 0]), **inputs)


@pytest.mark.parametrize("compute_dtype", [None, torch.float32])
def test_a_reflect_padded_convolution_in_a_bank_under_autocast(compute_dtype):
    model = nn.Conv2d(3, 5, 3, padding=1, padding_mode="reflect").requires_grad_(False)
    adapters = [randomized(lx.init(model, "", compute_dtype=compute_dtype), s) for s in range(2)]
    forward, x = lx.functional(model), torch.randn(2, 3, 6, 7)
    with torch.autocast("cpu", torch.bfloat16):
        got = forward(lx.stack(adapters).select([0, 1]), x)
        assert_near(got, torch.stack([forward(a, x)[i] for i, a in enumerate(adapters)]))
    assert got.dtype == torch.bfloat16
