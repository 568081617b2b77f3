"""Guessing a model's inputs from the names of its arguments. The model says which guess is right.

A batch is a list of rows, and a row is the keyword arguments of a call on that row alone.
"""

import inspect

import torch
from transformers import PreTrainedConfig

from .shrink import PLAIN_TOKENS

ROWS, TOKENS, DECODER_TOKENS = 3, 7, 5
IMAGES = ("pixel_values", "pixel_values_videos", "flattened_patches")
SOUNDS = ("input_values", "input_features")


def joined(rows):
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


def ragged(model, rows):
    """A batch whose rows have two images or clips, none and one. None if it has no placeholders."""
    ids, kind = rows[0].get("input_ids"), "image" if rows[0].keys() & IMAGES else "audio"
    token = _find(model.config, f"{kind}_token_id", f"{kind}_token_index")
    if ids is None or token is None or not (count := int((ids == token).sum())):
        return None
    items, counts = [dict(row) for row in rows], [count] * ROWS
    if "image_grid_thw" in rows[0] and count % 2 == 0:  # one image is half as large
        items[1]["pixel_values"], counts[1] = rows[1]["pixel_values"][:8], count // 2
        items[1]["image_grid_thw"] = torch.tensor([[1, 2, 4]])
    ids = _tokens(ROWS * (TOKENS + 2 * count), model.config).view(ROWS, -1)
    ids[0, 1 : 1 + count] = ids[0, 2 + count : 2 + count + counts[1]] = ids[2, 1 : 1 + count] = (
        token
    )
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    text["mm_token_type_ids"] = (ids == token).long()
    batch = joined(items)
    batch |= {name: value for name, value in text.items() if name in batch}
    if rows[0].get("pixel_values", ids).ndim == 5 and "pixel_attention_mask" in _arguments(
        model.forward
    ):
        tiles = batch["pixel_values"]  # each row has its own, with zeros for those that it lacks
        batch["pixel_values"] = torch.cat([tiles, tiles[1:2].expand_as(tiles)], 1)
        batch["pixel_values"][1] = batch["pixel_values"][2, tiles.shape[1] :] = 0
    return batch


def takes_any(model):
    return takes_media(model) or bool({"input_ids", "grid_thw"} & _arguments(model.forward).keys())


def takes_media(model):
    return any(name in _arguments(model.forward) for name in (*IMAGES, *SOUNDS))


def guesses(model, side, media):
    """Batches that the model might take, with images of `side` pixels unless it names a size."""
    names = _arguments(model.forward)
    kinds = [_images, _sounds] if media else [lambda *_: [{}]]
    for kind in kinds:
        for guess in zip(*(kind(model.config, names, side) for _ in range(ROWS)), strict=True):
            rows = [{k: v for k, v in row.items() if k in names} for row in guess]
            marks = _placeholders(model, rows[0]) if media else []
            if marks is not None and "input_ids" in names:
                yield [row | _text(model, names, marks) for row in rows]
            if media and not marks and not ("input_ids" in names and marks is None):
                yield [row | _decoder_text(model, names) for row in rows]


def _arguments(function):
    return inspect.signature(function).parameters


def _find(config, *names, default=None, part="vision"):
    """The first of these settings in the config or its parts, starting with the named part."""
    parts = {k: v for k, v in vars(config).items() if isinstance(v, PreTrainedConfig)}
    own = [vars(config).get(name) for name in names]
    near = [_find(v, *names) for k, v in parts.items() if part in k]
    far = [_find(v, *names) for v in parts.values()]
    value = next((v for v in (*near, *own, *far) if v is not None), default)
    return value[-1] if isinstance(value, (list, tuple)) else value


def _tokens(count, config):
    size = _find(config, "vocab_size", default=PLAIN_TOKENS.stop, part="text")
    low, high = (PLAIN_TOKENS.start, PLAIN_TOKENS.stop) if size >= PLAIN_TOKENS.stop else (4, size)
    return torch.randint(low, high, (1, count))


def _text(model, names, marks):
    ids = _tokens(TOKENS, model.config)
    ids = torch.cat([ids[:, :1], torch.tensor([marks], dtype=torch.long), ids[:, 1:]], 1)
    row = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if marks:
        row["mm_token_type_ids"] = (ids == marks[0]).long()
    row["qformer_input_ids"] = _tokens(4, model.config)
    row["bbox"] = torch.randint(30, (*ids.shape, 4)).sort().values
    if _find(model.config, "dim_bbox"):
        row["bbox"] = torch.rand(*ids.shape, _find(model.config, "dim_bbox"))
    return {k: v for k, v in row.items() if k in names} | _decoder_text(model, names)


def _decoder_text(model, names):
    if "decoder_input_ids" not in names:
        return {}
    return {"decoder_input_ids": _tokens(DECODER_TOKENS, model.config)}


def _placeholders(model, row):
    """The tokens that stand for the row's image or sound, or None if the model rejects that."""
    kind = "image" if any(name in row for name in IMAGES) else "audio"
    token = _find(model.config, f"{kind}_token_id", f"{kind}_token_index")
    owners = [m for m in (model, model.base_model) if hasattr(m, f"get_{kind}_features")]
    if token is None or not owners:
        return []
    encode = getattr(owners[0], f"get_{kind}_features")
    try:
        found = encode(**{k: v for k, v in row.items() if k in _arguments(encode)})
        found = getattr(found, "pooler_output", found)
        parts = [found] if isinstance(found, torch.Tensor) else found
        return [token] * sum(part.shape[:-1].numel() for part in parts)
    except Exception:
        return None


def _images(config, names, side):
    name = next((name for name in IMAGES if name in names), None)
    name = name or ("hidden_states" if "grid_thw" in names else None)
    if name is None:
        return
    side = _find(config, "image_size", "img_size", default=side)
    channels = _find(config, "num_channels", default=3)
    patch = _find(config, "patch_size", default=16)
    sizes = {"image_sizes": torch.tensor([[side, side]])}
    if "image_grid_thw" in names or "grid_thw" in names:  # all images' patches in one sequence
        grid = dict.fromkeys(("image_grid_thw", "grid_thw"), torch.tensor([[1, 4, 4]]))
        frames = _find(config, "temporal_patch_size", default=1)
        yield {name: torch.randn(16, channels * frames * patch**2)} | grid
        yield {name: torch.randn(16, channels, patch, patch)} | grid
        return
    if "spatial_shapes" in names:
        mask = torch.ones(1, 16, dtype=torch.long)
        grid = {"spatial_shapes": torch.tensor([[4, 4]]), "pixel_attention_mask": mask}
        yield {name: torch.randn(1, 16, channels * patch**2)} | grid
    if name == "flattened_patches":  # each starts with its row and column
        width = _find(config, "patch_embed_hidden_size")
        yield {name: torch.cat([torch.ones(1, 16, 2), torch.randn(1, 16, width)], -1)}
        return
    frames = _find(config, "num_frames", "frames_per_clip", default=2)  # or tiles, or a pair
    for extra in [{}, sizes] if "image_sizes" in names else [{}]:
        yield {name: torch.randn(1, channels, side, side)} | extra
        yield {name: torch.randn(1, frames, channels, side, side)} | extra


def _sounds(config, names, _):
    keys = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim")
    bins = _find(config, *keys, "feature_size", default=80, part="audio")
    if "input_values" in names:
        samples = max(1600, 4 * _find(config, "hop_length", "frame_size", default=0))
        for shape in [(samples,), (1, samples), (_find(config, "max_length", default=64), bins)]:
            yield {"input_values": torch.randn(1, *shape)}
    if "input_features" in names:
        frames = 2 * _find(config, "max_source_positions", default=50, part="audio")
        mask = torch.ones(1, frames, dtype=torch.long)
        masks = dict.fromkeys(("input_features_mask", "feature_attention_mask"), mask)
        masks |= {} if "input_ids" in names else {"attention_mask": mask}
        for shape in [(bins, frames), (frames, bins)]:
            yield {"input_features": torch.randn(1, *shape)} | masks
        yield {"input_features": torch.randn(1, bins, frames)}
