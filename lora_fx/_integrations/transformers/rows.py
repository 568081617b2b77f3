"""Where the layers of transformers' own models keep the batch's rows and tokens."""

import functools
import inspect
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from ..._model.row_axes import SHUFFLED_OR_SHARED
from ..._model.tree import Modules, is_under, join, plain_class
from ..._routing.spans import (
    FIRST,
    FIRST_OR_POSITIONS,
    FOLDED,
    KEPT_TOKENS,
    OTHER_TOKENS,
    SCATTERED,
    UNKNOWN,
)
from ..._torch.constant import class_constant
from .origin import as_pretrained, is_pretrained_class

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# transformers is batch first, apart from these families, which put time first in places.
_TIME_FIRST = re.compile(
    "bridgetower|bros|edgetam|encodec|fsmt|led$|longformer|mask2former|mlcd|oneformer|sam[23]|xlnet"
)
# Multimodal families in which a row has exactly one image or sound.
ONE_FOR_EACH_ROW = re.compile(
    "aimv2|align|altclip|blip$|bridgetower|chinese_clip|clap|clip|flava|(mm-)?grounding-dino"
    "|groupvit|metaclip|omdet|owl|pe_audio$|pix2struct|pp_formulanet|sam3|siglip|tipsv2"
    "|vision-text-dual"
)
# Inputs that are sorted by expert, or are positions and not rows.
_NO_ROWS = re.compile(
    r"(^|\.)experts(\.|$)|(text|vision)_moe|relative_|rel_emb|pos_(key_|query_|q_)?proj"
    r"|distance_embedding|rel_attn_embed|pe_k$|linear_pos$"
)
# By family, inputs that are only some of the tokens, or are a tower's that the config hides.
_UNEVEN = {
    "chameleon": re.compile(r"(^|\.)vqmodel\."),
    "higgs_audio_v2": re.compile(r"(^|\.)(audio_)?(mlp\.|(input|post_attention)_layernorm)"),
    "phi4_multimodal": re.compile(r"(^|\.)embed_tokens_extend\."),
}
# Positions that are looked up once and then repeated, or spread over frames and not over rows.
_REPEATED = {"prophetnet": "decoder.position_embeddings", "videomt": "position_embeddings"}
# The heads of detectors and segmenters, which may be given the outputs of all layers, stacked.
_ON_ALL_LAYERS = re.compile(
    r"(^|\.)(bbox_(predictor|embed)|class_(embed|predictor|labels_classifier)|mask_embedder)(\.|$)"
)
# The embeddings that take one id for each row. In any other, ids with one axis are positions.
_ID_OF_ROW = re.compile(r"(speaker|spkr|lang|class|label)[^.]*$")
# Inputs that are `hidden.view(-1, width)`.
_FOLDED = re.compile(r"(^|\.)(shared_experts?(_gate)?|router|gate|(pre|post)_expert_proj)(\.|$)")
_FOLDED_IN_OPT = ("fc1", "fc2", "final_layer_norm")
_TEXT_SIDE = re.compile(r"language_model|lm_head|text_(model|encoder|decoder|projection|proj)")
# What cross-attention reads from the other sequence.
_OTHER_SEQUENCE = re.compile(r"(cross_?att|encoder_attn).*\.(k|v|kv|key|value|c_attn)(_\w+)?$")


class _Part(NamedTuple):
    """The part of a model that a module lies in."""

    config: "PreTrainedConfig"
    family: str
    tower: bool  # of images or sounds
    decoder: bool  # of an encoder-decoder, whose tokens are not those of the main input


def known_rows(modules: Modules) -> dict[str, str]:
    found = {}
    for path, part in _parts(modules).items():
        module = modules[path]
        is_tower = part.tower and not (is_stock(module) and _takes_text(type(module)))
        found[path] = _arrangement(path, isinstance(module, nn.Embedding), part.family, is_tower)
    return found


@class_constant
def _takes_text(cls: type[nn.Module]) -> bool:
    return "input_ids" in inspect.signature(cls.forward).parameters


def known_tokens(modules: Modules) -> dict[str, str]:
    parts = _parts(modules)
    heads = [head for p in parts if is_stock(modules[p]) for head in _heads(p, modules[p])]
    kept = {path: KEPT_TOKENS for head in heads for path in parts if is_under(path, head)}
    other = [p for p, own in parts.items() if own.decoder or own.tower or _OTHER_SEQUENCE.search(p)]
    return kept | dict.fromkeys(other, OTHER_TOKENS)


def _heads(path: str, model: Any) -> list[str]:
    """The children of a model that run only on the tokens that `logits_to_keep` names."""
    if "logits_to_keep" not in inspect.signature(type(model).forward).parameters:
        return []
    output = model.get_output_embeddings()
    return [
        join(path, name)
        for name, child in model.named_children()
        if not is_pretrained_class(type(child)) and output in child.modules()
    ]


def _parts(modules: Modules) -> dict[str, _Part]:
    parts: dict[str, _Part] = {}
    for path, module in modules.items():
        above, _, name = path.rpartition(".")
        if path and above in parts:
            parts[path] = _part_below(parts[above], name, module)
        elif is_stock(module):
            parts[path] = _whole(module.config)  # type: ignore[arg-type]
    return parts


def is_stock(module: nn.Module) -> bool:
    """Whether this is one of the library's models, with the forward that it came with."""
    is_model = as_pretrained(module) is not None
    return is_model and str(plain_class(module).forward.__module__).startswith("transformers.")


def _whole(config: "PreTrainedConfig") -> _Part:
    """All of a model counts as a tower and as a decoder, until a part is known not to be."""
    is_pair = bool(getattr(config, "is_encoder_decoder", False))
    family = str(getattr(config, "model_type", ""))
    return _Part(config, family, tower=hasattr(config, "text_config"), decoder=is_pair)


def _part_below(part: _Part, name: str, module: nn.Module) -> _Part:
    own = vars(module).get("config")
    text = getattr(part.config, "text_config", None) if part.tower else None
    if text is not None and (own is text or _TEXT_SIDE.fullmatch(name)):
        inner = _whole(text)
        return inner._replace(decoder=inner.decoder or part.decoder)
    if not part.tower and own is not None and own is not part.config and _whole(own).tower:
        return _whole(own)  # a multimodal model inside a larger one
    return part._replace(decoder=False) if name == "encoder" else part


@functools.lru_cache(maxsize=1 << 16)  # each `lx.bind` asks again, and the patterns are slow
def _arrangement(path: str, is_embedding: bool, family: str, is_tower: bool) -> str:
    if _NO_ROWS.search(path):
        return SHUFFLED_OR_SHARED
    if _TIME_FIRST.match(family):
        return UNKNOWN
    if family in _REPEATED and path.endswith(_REPEATED[family]):
        return UNKNOWN
    is_uneven = is_tower and not ONE_FOR_EACH_ROW.match(family)
    if is_uneven or (family in _UNEVEN and _UNEVEN[family].search(path)):
        return SCATTERED
    if _ON_ALL_LAYERS.search(path):
        return UNKNOWN
    if _FOLDED.search(path) or (family == "opt" and path.endswith(_FOLDED_IN_OPT)):
        return FOLDED
    if is_embedding and not _ID_OF_ROW.search(path):
        return FIRST_OR_POSITIONS
    return FIRST
