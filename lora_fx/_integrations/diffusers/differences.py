"""Whole differences of tensors, which ComfyUI's and LyCORIS's files hold beside the factors."""

import re
from contextlib import suppress
from typing import Any

from torch import Tensor

from ..._files.source import respell
from ..._libraries import require_api
from ..._model.tree import Modules
from .converters import State

# A key's ending, and what its layer's tensor may be called in the original model. "" is the layer.
_ENDINGS = {
    "diff": (".weight", ".scale", ""),
    "w_norm": (".weight",),
    "diff_b": (".bias",),
    "b_norm": (".bias",),
    "diff_m": (".modulation",),
}
# Flux's converter takes only a whole checkpoint, and its converter for LoRA knows no norms.
_FLUX_NORMS = (
    (r"^double_blocks.(\d+).img_attn.norm.([qk])\w+_norm", r"transformer_blocks.\1.attn.norm_\2"),
    (
        r"^double_blocks.(\d+).txt_attn.norm.([qk])\w+_norm",
        r"transformer_blocks.\1.attn.norm_added_\2",
    ),
    (r"^single_blocks.(\d+).norm.([qk])\w+_norm", r"single_transformer_blocks.\1.attn.norm_\2"),
    (r"(\.attn\.norm_\w+?)[._]scale(\.weight)?$", r"\1.weight"),
)


def take_differences(state: State) -> State:
    """Take them out. Those that are zero change nothing, whatever they are for."""
    taken = {key: state.pop(key) for key in list(state) if key.rpartition(".")[2] in _ENDINGS}
    return {key: tensor for key, tensor in taken.items() if tensor.any()}


def tensor_name(key: str) -> str:
    return _ENDINGS[key.rpartition(".")[2]][0]


def placed(key: str, difference: Tensor, modules: Modules) -> tuple[State, bool]:
    """The difference by the paths of the model's tensors, and whether those are known.

    An original name comes first if the key says that it is one: Wan's "norm3" is now "norm2".
    """
    layer, _, ending = key.rpartition(".")
    bare, guesses, renamed = re.sub(r"^(model\.)?diffusion_model\.", "", layer), [], []
    for name in [bare + suffix for suffix in _ENDINGS[ending]]:
        own = {respell(name, _FLUX_NORMS): difference}
        converted = _as_in_a_checkpoint(name, difference, modules.get(""))
        guesses += [own, converted] if bare == layer else [converted, own]
        renamed += [converted] if converted and name not in converted else []
    fitting = [g for g in guesses if g and all(_has(modules, path) for path in g)]
    known = fitting or renamed  # the second may be a sister model's
    return known[0] if known else {bare + tensor_name(key): difference}, bool(known or not modules)


def _has(modules: Modules, key: str) -> bool:
    path, _, name = key.rpartition(".")
    return isinstance(getattr(modules.get(path), name, None), Tensor)


def _as_in_a_checkpoint(name: str, tensor: Tensor, model: Any) -> State:
    """What diffusers makes of one tensor of an original checkpoint, if it needs no others."""
    if not hasattr(model, "from_single_file"):
        return {}
    table = "loaders.single_file_model.SINGLE_FILE_LOADABLE_CLASSES"
    require_api("diffusers", "loading whole differences", {table: None})
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as classes

    for cls in [cls for cls in type(model).__mro__ if cls.__name__ in classes][:1]:
        entry: Any = classes[cls.__name__]
        convert = entry["checkpoint_mapping_fn"]
        with suppress(Exception):  # one that misses the other tensors can fail in any way
            found = convert(checkpoint={name: tensor}, config=model.config)
            return {key: value for key, value in found.items() if isinstance(value, Tensor)}
    return {}
