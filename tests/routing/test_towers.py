"""Each image, video or clip takes the adapter of its row, in real multimodal models."""

import pytest
import torch
import transformers as T

import lora_fx as lx
from lora_fx.testing import assert_near, dense_model, randomized
from tests.helpers.zoo import DECODER, STACK, TEXT, frozen

IMAGE, VIDEO, TOKENS = 3, 4, 16
VISION = STACK | {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1}
LANGUAGE = DECODER | {"num_hidden_layers": 1}
CHOICES = (1, 0, 0, None)


def text(*counts, token=IMAGE):
    """One row, with so many placeholders for each of its items and nothing between them."""
    ids = torch.randint(10, 61, (1, TOKENS))
    ids[0, 1 : 1 + sum(counts)] = token
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def llava():
    settings = {"text_config": LANGUAGE | {"model_type": "llama"}, "image_token_id": IMAGE}
    settings |= {"vision_config": VISION, "vision_feature_layer": -1}
    model = frozen(T.LlavaForConditionalGeneration, **settings)
    rows = [text(*[4] * n) | {"pixel_values": torch.randn(n, 3, 8, 8)} for n in (2, 0, 1, 1)]
    return model, rows, model.model.vision_tower.embeddings


def qwen():
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "out_hidden_size": 16, "window_size": 8}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]}
    model = frozen(
        T.Qwen2_5_VLForConditionalGeneration,
        text_config=LANGUAGE | {"rope_parameters": rope},
        vision_config=vision | {"fullatt_block_indexes": [1], "initializer_range": 0.2},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )

    def row(*grids, pixels="pixel_values", grid="image_grid_thw", token=IMAGE):
        sizes = torch.tensor(grids, dtype=torch.long).reshape(-1, 3)
        patches = sizes.prod(-1)
        media = {pixels: torch.randn(int(patches.sum()), 12), grid: sizes}
        return text(*(patches // 4).tolist(), token=token) | media

    video = row((2, 2, 4), pixels="pixel_values_videos", grid="video_grid_thw", token=VIDEO)
    rows = [row((1, 2, 2), (1, 6, 6)), video, row((1, 2, 6)), row((1, 2, 2))]
    return model, rows, model.model.visual.patch_embed


def qwen_audio():
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "num_mel_bins": 6}
    audio |= {"encoder_ffn_dim": 24, "max_source_positions": 12, "initializer_range": 0.2}
    settings = {"text_config": LANGUAGE, "audio_config": audio, "audio_token_index": IMAGE}
    model = frozen(T.Qwen2AudioForConditionalGeneration, **settings)

    def row(*frames):
        mask = (torch.arange(24) < torch.tensor(frames).reshape(-1, 1)).long()
        clips = {"input_features": torch.randn(len(frames), 6, 24), "feature_attention_mask": mask}
        return text(*[n // 4 for n in frames]) | clips

    return model, [row(24, 12), row(), row(16), row(8)], model.model.audio_tower.layer_norm


def smolvlm():
    """Each row has its own tiles, and zeros where it has fewer images than the others."""
    settings = {"text_config": LANGUAGE | {"model_type": "llama"}, "vision_config": VISION}
    model = frozen(T.SmolVLMForConditionalGeneration, **settings, image_token_id=3, pad_token_id=0)
    tiles = [
        torch.randn(1, 2, 3, 8, 8) * (torch.arange(2) < n).view(2, 1, 1, 1) for n in (2, 0, 1, 1)
    ]
    rows = [text(*[1] * n) | {"pixel_values": x} for n, x in zip((2, 0, 1, 1), tiles, strict=True)]
    return model, rows, model.model.vision_model.embeddings


def joined(rows):
    names = dict.fromkeys(name for row in rows for name, x in row.items() if x.any())
    return {name: torch.cat([row[name] for row in rows if name in row]) for name in names}


def two_adapters(model):
    return [randomized(lx.init(model), seed) for seed in range(2)]


def alone(model, adapters, choice):
    return model if choice is None else dense_model(model, adapters[choice])


def count_inputs(module):
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])) if args else None)
    return seen


@pytest.mark.parametrize("family", [llava, qwen, qwen_audio, smolvlm])
def test_outputs_and_gradients_are_each_rows_own_and_each_item_runs_once(family):
    model, rows, entry = family()
    adapters = two_adapters(model)
    tensors = [t for adapter in adapters for t in adapter.parameters()]
    pairs = zip(CHOICES, rows, strict=True)
    expected = torch.cat([alone(model, adapters, c)(**joined([row])).logits for c, row in pairs])
    seen, selection = count_inputs(entry), lx.stack(adapters).select(CHOICES)
    model(**joined(rows))
    plain = sum(seen)
    got = lx.functional(model)(selection, **joined(rows)).logits
    assert sum(seen) == 2 * plain
    assert_near(got, expected)
    slopes = [
        torch.autograd.grad(y.square().sum(), tensors, materialize_grads=True)
        for y in (got, expected)
    ]
    assert_near(*slopes)


@pytest.mark.parametrize("family", [llava, qwen, qwen_audio])
@torch.no_grad()
def test_beams_of_a_bound_model_are_each_rows_own(family):
    model, rows, _ = family()
    adapters = two_adapters(model)
    options = {"num_beams": 2, "min_new_tokens": 2, "max_new_tokens": 2}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    got = lx.bind(model, lx.stack(adapters).select(CHOICES)).generate(**joined(rows), **options)
    if (
        family is qwen_audio
    ):  # the plain model repeats each clip, and so gives a beam the wrong ones
        rows[0] = None
    for i, (choice, row) in enumerate(zip(CHOICES, rows, strict=True)):
        if row is not None:
            own = alone(model, adapters, choice).generate(**joined([row]), **options)
            assert_near([step[2 * i : 2 * i + 2] for step in got.logits], list(own.logits))


def test_checkpointing_a_switch_and_a_learned_strength_reach_the_tower():
    model, rows, _ = llava()
    adapter, strength = two_adapters(model)[0], torch.full((4,), 0.5, requires_grad=True)
    on, forward = torch.tensor([True, True, True, False]), lx.functional(model.train())
    model.gradient_checkpointing_enable({"use_reentrant": False})
    selection = lx.scale(lx.stack([adapter]).select([0] * 4), strength)
    got = forward(selection, **joined(rows), enabled=on, use_cache=False).logits
    scaled = [lx.scale(adapter, s) for s in strength[:3]] + [None]
    pairs = zip(scaled, rows, strict=True)
    expected = torch.cat([forward(a, **joined([r]), use_cache=False).logits for a, r in pairs])
    assert_near(got, expected)
    assert_near(*[torch.autograd.grad(y.square().sum(), strength) for y in (got, expected)])


@torch.no_grad()
def test_an_image_in_a_packed_row_takes_the_adapter_of_its_tokens():
    model, rows, _ = llava()
    adapters, batch = two_adapters(model), joined([rows[0], rows[2]])
    packed = {"input_ids": batch["input_ids"].view(1, -1), "pixel_values": batch["pixel_values"]}
    packed |= {"position_ids": torch.arange(TOKENS).repeat(1, 2), "use_cache": False}
    selection = lx.stack(adapters).select([[1] * TOKENS + [0] * TOKENS])
    expected = [dense_model(model, adapters[c])(**rows[r]).logits for c, r in ((1, 0), (0, 2))]
    assert_near(lx.functional(model)(selection, **packed).logits, torch.cat(expected, 1))


@torch.no_grad()
def test_text_only_adapters_in_a_default_bank_leave_the_tower_in_one_batch():
    model, rows, entry = llava()
    paths = [key for key in lx.init(model) if "language_model" in key]
    adapters = [randomized(lx.init(model, paths), seed) for seed in range(2)]
    bank = lx.Bank.empty(model, slots=2, rank=8)
    assert any("vision_tower" in key for key in bank.select(0).entries())
    for slot, adapter in enumerate(adapters):
        bank.set_(slot, adapter)
    pairs = zip(CHOICES, rows, strict=True)
    expected = torch.cat([alone(model, adapters, c)(**joined([row])).logits for c, row in pairs])
    seen = count_inputs(entry)
    assert_near(lx.functional(model)(bank.select(CHOICES), **joined(rows)).logits, expected)
    assert seen == [4]


@torch.no_grad()
def test_a_prompt_of_embeddings_shows_no_owners_and_takes_the_way_out():
    model, rows, _ = llava()
    adapters, batch = two_adapters(model), joined(rows)
    selection, forward = lx.stack(adapters).select(CHOICES), lx.functional(model)
    labels = batch["input_ids"]
    expected = forward(selection, **batch, labels=labels)
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    with pytest.warns(lx.LoraWarning, match="once for each adapter"):
        got = forward(selection, **batch, labels=labels)
    assert_near((got.logits, got.loss), (expected.logits, expected.loss))


def test_images_without_their_text_are_not_taken_for_the_rows():
    model, rows, _ = llava()
    bound = lx.bind(model, lx.stack(two_adapters(model)).select(CHOICES))
    with pytest.raises(lx.RowError, match="need not be the rows"):
        bound.get_image_features(joined(rows)["pixel_values"])  # four, as there are rows


def test_clip_compares_each_image_and_text_under_its_own_adapter():
    model = frozen(T.CLIPModel, text_config=TEXT | STACK, vision_config=VISION, projection_dim=6)
    adapters = two_adapters(model)
    inputs = {"input_ids": torch.randint(3, 61, (4, 7)), "pixel_values": torch.randn(4, 3, 8, 8)}
    selection, forward = lx.stack(adapters).select(CHOICES), lx.functional(model)
    got = forward(selection, **inputs).logits_per_image
    own = [alone(model, adapters, choice)(**inputs) for choice in CHOICES]
    images = torch.stack([y.image_embeds[row] for row, y in enumerate(own)])
    texts = torch.stack([y.text_embeds[row] for row, y in enumerate(own)])
    expected = images @ texts.T * model.logit_scale.exp()
    assert_near(got, expected)
    tensors = [t for adapter in adapters for t in adapter.parameters()]
    assert_near(*[torch.autograd.grad(y.square().sum(), tensors) for y in (got, expected)])
    with pytest.raises(lx.RowError):  # five images for four texts have no owners
        forward(selection, **inputs | {"pixel_values": torch.randn(5, 3, 8, 8)})


@torch.no_grad()
def test_a_tower_on_its_own_takes_each_image_for_a_row():
    model, rows, _ = qwen()
    tower, batch = model.model.visual, joined(rows)
    adapters, grids = two_adapters(tower), batch["image_grid_thw"]
    images = zip(batch["pixel_values"].split(grids.prod(-1).tolist()), grids, CHOICES, strict=True)
    own = [alone(tower, adapters, c)(x, grid[None]).pooler_output for x, grid, c in images]
    selection = lx.stack(adapters).select(CHOICES)
    got = lx.bind(tower, selection)(hidden_states=batch["pixel_values"], grid_thw=grids)
    assert_near(got.pooler_output, torch.cat(own))


@torch.no_grad()
def test_compiled_blocks_take_images_by_row():
    model, rows, _ = llava()
    selection, forward = lx.stack(two_adapters(model)).select(CHOICES), lx.functional(model)
    expected = forward(selection, **joined(rows), use_cache=False).logits
    model.model.language_model.layers[0].mlp.compile(fullgraph=True, backend="eager")
    model.model.multi_modal_projector.compile(fullgraph=True, backend="eager")
    assert_near(forward(selection, **joined(rows), use_cache=False).logits, expected)


@torch.no_grad()
def test_log_probs_of_a_model_that_takes_its_images_first():
    settings = {"text_config": LANGUAGE | {"model_type": "llama"}, "vision_config": VISION}
    settings |= {"qformer_config": STACK, "num_query_tokens": 2, "image_token_index": IMAGE}
    model = frozen(T.Blip2ForConditionalGeneration, **settings)
    rows = [text(2) | {"pixel_values": torch.randn(1, 3, 8, 8)} for _ in CHOICES]
    adapters, batch = two_adapters(model), joined(rows)
    pairs, ids = zip(CHOICES, rows, strict=True), batch.pop("input_ids")
    logits = torch.cat([alone(model, adapters, c)(**row).logits for c, row in pairs])
    got = lx.functional(model).log_probs(lx.stack(adapters).select(CHOICES), ids, **batch)
    assert_near(got[:, 1:], logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0])
