"""Where a layer's input keeps the rows: what is known of real models, and what can be declared."""

import pytest
import torch
import transformers as T
from torch import nn

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.scalars import P, Q, Wrapper, one, unit, values
from tests.helpers.zoo import STACK, TEXT, batch, build, frozen

VISION = STACK | {"image_size": 8, "patch_size": 4}


def assert_rows_are_as_alone(model, targets, inputs, output, **options):
    adapters = [randomized(lx.init(model, targets), seed) for seed in range(2)]
    forward = lx.functional(model, **options)
    got = forward(lx.stack(adapters).select([1, None, 0]), **inputs)[output]
    alone = [forward(a, **inputs)[output] for a in (adapters[1], None, adapters[0])]
    assert_near(got, torch.stack([y[row] for row, y in enumerate(alone)]))


def test_clips_text_side_has_rows_and_its_images_can_be_declared():
    model = frozen(T.CLIPModel, text_config=TEXT | STACK, vision_config=VISION, projection_dim=6)
    inputs = batch("bert") | batch("vit")
    assert_rows_are_as_alone(
        model, lambda p, m: isinstance(m, nn.Linear) and p.startswith("text"), inputs, "text_embeds"
    )
    declared = {"vision_model": 0, "visual_projection": 0}
    assert_rows_are_as_alone(model, "all-linear", inputs, "image_embeds", row_axis=declared)


@pytest.mark.parametrize("row_axis", [0, {"experts": 0}])
def test_a_declaration_overrides_what_a_name_suggests(row_axis):
    model = Wrapper(lambda m, x: m.experts[0](x), experts=nn.ModuleList([unit()]))
    selection = lx.stack([P("experts.0"), Q("experts.0")]).select([0, 1])
    with pytest.warns(lx.LoraWarning, match="no equal shares"):
        assert values(lx.functional(model)(selection, one(2))) == [3, 7]
    assert values(lx.functional(model, row_axis=row_axis)(selection, one(2))) == [3, 7]


def test_declaring_a_whole_model_does_not_turn_its_relative_positions_into_rows():
    model, inputs = build("t5"), batch("t5", rows=5, tokens=5)
    bank = lx.stack(
        [lx.init(model, "encoder.block.0.layer.0.SelfAttention.relative_attention_bias")]
    )
    for row_axis in (0, {"encoder": 0}):
        with pytest.warns(lx.LoraWarning, match="relative_attention_bias"):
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
