"""Shrinking any config by the names of its settings, with no table of architectures."""

import re
from typing import NamedTuple

from transformers import PreTrainedConfig, ResNetConfig

VOCABULARY = 160
PLAIN_TOKENS = range(40, 100)  # the special tokens that do not fit are renumbered above these

DEPTH = re.compile(
    r"(^|_)(layers?|depths?|blocks|block_repeats|layers_per_stack|self_attends_per_block)$"
)
NOT_DEPTH = re.compile("feat_extract|every|_head_|kv_shared|dense|feature_l|select|m(in|ax)_depth")
LAYER_NUMBERS = re.compile(
    r"(ind(ic|ex)es|idxs|layer_ids|feature_layer|(attention|moe|only|extract|target|index)_layers)$"
)
HEADS = re.compile(r"heads?$")
SHARED_HEADS = re.compile(r"key_value|kv_heads")
HEAD_WIDTH = re.compile(r"head_?(dim|size)$|^d_kv$|d_head$|dim_head$|kv_channels|rotary_dim")
WIDTH = re.compile(
    r"(size|dim|channel|width|rank|unit|feature|filter|dimension)s?(_|$)|^(d_|n_embd|dff)|d_s"
)
NOT_WIDTH = re.compile(
    r"vocab|im(age|g)_size|patch_(size|dim)|window|kernel|chunk|block_size|codebook_size|pool_|crop"
    r"|mel|^(feature|input|frame|context|train|spec|mask)_size|input_(dim|feat)|model_in_|_mask_"
)
INNER_WIDTH = re.compile(r"intermediate|ffn|mlp|d_?ff|d_inner|feed_?forward")
EXPERTS = re.compile(r"(^|_)experts?(_num)?$")
CHOSEN_EXPERTS = re.compile(r"experts_per_tok|moe_top_?k|^moe_k$|top_k_experts|selected_experts")
EXPERT_GROUPS = re.compile(
    r"^(n_groups?|topk_group|upsample_groups|num_expert_group|mamba_n_groups)$"
)
TOKEN = re.compile(r"token_(id|index)s?$|_(token|index)$|^(image|audio|video)\w*_id$")
LIMITS = {
    re.compile(r"position_embeddings$|^n_(positions|ctx)$|max_seq_len|model_max_length"): 1024,
    re.compile(r"max_source_positions|^max_length$"): 64,
    re.compile(r"num_queries|num_proposals|num_detection_tokens|num_denoising"): 10,
    re.compile(r"num_frames|frames_per_clip|mm_tokens_per_image"): 4,
    re.compile(r"vocab|num_\w+_labels|hash_buckets|^num_embeddings"): VOCABULARY,
}
# Some configs leave these at None, though their models need them.
UNSET = {"num_experts_per_tok": 2, "top_k_experts": 2, "num_experts": 4, "n_routed_experts": 4}
UNSET |= {"moe_intermediate_size": 48, "attn_layer_indices": [1], "vocabulary_map": {}}
UNSET |= {"n_shared_experts": 1, "vocab_size": VOCABULARY, "image_token_index": 39}
# The config's constructor works these out from the rest.
DERIVED = {"stage_names", "out_features", "per_layer_config", "transformers_version", "model_type"}


class Recipe(NamedTuple):
    """How to narrow a model. Settings constrain each other, so no one way suits every config."""

    head: int = 0  # every model gets two heads of this width, and its other widths to match
    divisor: int = 1  # or else it keeps its heads and proportions, at this fraction of the width
    image: int = 64


RECIPES = [
    Recipe(head=16),
    Recipe(head=128),  # the size that models assume where they split a head, as M-RoPE does
    Recipe(head=64),
    Recipe(divisor=16),
    Recipe(divisor=4, image=128),
    Recipe(image=224),
]


def shrunk(config, recipe, tokens=None):
    """A small copy of `config`. `tokens` is the renumbering that all of its parts share."""
    tokens = {} if tokens is None else tokens
    if config.model_type == "timm_backbone":  # which would need another library
        config = ResNetConfig(out_indices=list(config.out_indices))
    given = config.to_dict()
    parts = {k: v for k, v in vars(config).items() if isinstance(v, PreTrainedConfig)}
    settings = {k: v for k, v in given.items() if k not in parts and not k.startswith("_")}
    settings |= {k: v for k, v in UNSET.items() if settings.get(k, v) is None}
    small = {k: _setting(k, v, recipe, tokens) for k, v in settings.items()}
    small |= _fewer_layers(settings, small) | _image(settings, recipe)
    small |= _matched_heads(settings, small) if recipe.head else {}
    small = {k: v for k, v in small.items() if k not in DERIVED}
    return type(config)(**small, **{k: shrunk(v, recipe, tokens) for k, v in parts.items()})


def _is_numbers(value):
    return isinstance(value, (list, tuple)) and value and all(type(x) is int for x in value)


def _setting(name, value, recipe, tokens):
    if _is_numbers(value) and not LAYER_NUMBERS.search(name):
        if _is_depth(name):  # one for each stage
            return [min(x, 2 if stage == 0 else 1) for stage, x in enumerate(value)]
        return type(value)(_setting(name, x, recipe, tokens) for x in value)
    if type(value) is not int:
        return value
    if TOKEN.search(name):
        is_clear = value < PLAIN_TOKENS.start
        return value if is_clear else tokens.setdefault(value, PLAIN_TOKENS.stop + len(tokens))
    for pattern, limit in LIMITS.items():
        if pattern.search(name):
            return min(value, limit)
    if _is_depth(name) or CHOSEN_EXPERTS.search(name):
        return min(value, 2)
    if EXPERTS.search(name):
        return min(value, 4)
    if EXPERT_GROUPS.search(name):
        return min(value, 1)
    return _narrowed(name, value, recipe)


def _is_depth(name):
    return DEPTH.search(name) and not NOT_DEPTH.search(name)


def _narrowed(name, value, recipe):
    is_width = HEAD_WIDTH.search(name) or (WIDTH.search(name) and not NOT_WIDTH.search(name))
    if not recipe.head:
        return max(value // recipe.divisor, 2) if is_width and value >= 32 else value
    if HEADS.search(name) and not is_width:
        return min(value, 2)
    if HEAD_WIDTH.search(name):
        return min(value, recipe.head) if name == "rotary_dim" else recipe.head
    if is_width and value > 32:
        return 48 if INNER_WIDTH.search(name) else 2 * recipe.head
    return value


def _matched_heads(settings, small):
    """The counts and widths of heads that follow from others."""
    matched = {}
    if small.get("head_dim", 0) is None and small.get("num_attention_heads"):
        matched["head_dim"] = small["hidden_size"] // small["num_attention_heads"]
    if small.get("num_key_value_heads", 0) is None:
        matched["num_key_value_heads"] = small.get("num_attention_heads")
    if "qk_head_dim" in small:
        matched["qk_head_dim"] = small["qk_rope_head_dim"] + small["qk_nope_head_dim"]
    expansion = small.get("mamba_expand", small.get("expand"))
    for name in ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads"):
        if name in small and type(expansion) is int and not small.get("mamba_d_ssm"):
            matched[name] = 2 * expansion
    for name, value in settings.items():
        is_count = SHARED_HEADS.search(name) and HEADS.search(name) and type(value) is int
        if is_count and value < (settings.get("num_attention_heads") or 0):
            matched[name] = 1
    return matched


def _fewer_layers(settings, small):
    """Keeps one layer of each kind that the config lists, and renumbers what names layers."""
    names = ("num_hidden_layers", "num_layers", "n_layers", "n_layer", "depth", "decoder_layers")
    name = next((name for name in names if type(settings.get(name)) is int), None)
    if name is None or "depths" in settings:
        return {}
    depth = settings[name]
    lists = {k: v for k, v in settings.items() if isinstance(v, (list, tuple))}
    by_layer = {k: v for k, v in lists.items() if len(v) == depth > 2 and "conv" not in k}
    numbers = {k: v for k, v in lists.items() if LAYER_NUMBERS.search(k) and _is_numbers(v)}
    by_layer = {k: v for k, v in by_layer.items() if k not in numbers}
    kinds = [[v[i] for v in by_layer.values() if isinstance(v[i], str)] for i in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    needed = [kept, numbers.get("out_indices", ()), lists.get("block_types", ())[:4]]
    count = min(depth, max(2, *map(len, needed)))
    kept = sorted([*kept, *(i for i in range(depth) if i not in kept)][:count])
    changed = {name: count} | {k: [small[k][i] for i in kept] for k in by_layer}
    for key, value in numbers.items():
        if key == "out_indices":  # these count from the stem
            changed[key] = list(range(count + 1))[-len(value) :]
        elif "feature_layer" in key:  # their number sets a width
            changed[key] = [min(i, 1) for i in value]
        elif min(value) >= 0:
            changed[key] = [count - 1]
    for key, value in settings.items():
        if type(value) is int and re.search(r"first_k_dense|dense_layers|layer_offset", key):
            changed[key] = min(value, 1)
        elif type(value) is int and re.search(r"layer_period|every_n_layers", key):
            changed[key] = min(value, 2)
        elif key == "num_kv_shared_layers":
            changed[key] = 0
    return changed


def _image(settings, recipe):
    """A whole number of patches along each side."""
    patch = settings.get("patch_size")
    patch = patch[-1] if _is_numbers(patch) else patch
    side = recipe.image
    if type(patch) is int and patch > 7:
        side = patch * (recipe.image // 16)
    sizes = {k: settings.get(k) for k in ("image_size", "img_size", "pretrain_image_size")}
    sizes = {k: [side] * 2 if _is_numbers(v) else side for k, v in sizes.items() if v}
    has_windows = "depths" in settings and type(settings.get("window_size")) is int
    return sizes | ({"window_size": 2} if has_windows else {})  # no larger than the last stage
