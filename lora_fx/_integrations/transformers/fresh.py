"""Which tensors of a transformers model `from_pretrained` would not give again."""

import re
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..._errors import UnsupportedError
from ..._libraries import refuse_release, require_api, require_names
from ..._model.libraries import Fresh
from ..._model.tree import join, walk
from .origin import as_pretrained

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# `from_pretrained` sets this on each parameter that it has filled from a file, and on no other.
_LOADED = "_is_hf_initialized"
_FEATURE = "saving an adapter, which warns of the weights that from_pretrained made up,"


def made_up_tensors(module: nn.Module) -> Fresh | None:
    if (model := as_pretrained(module)) is None:
        return None
    try:
        return _made_up(model)
    except UnsupportedError as error:  # only a save needs the answer
        return {"": str(error)}


def _require_mark() -> None:
    """A model with no marks may be a copy. An initializer shows whether the mark is in use."""
    require_api("transformers", _FEATURE, {"initialization.zeros_": None})
    from transformers.initialization import zeros_

    vars(marked := torch.ones((), device="cpu"))[_LOADED] = True
    if not zeros_(marked):
        refuse_release("transformers", _FEATURE, f"it does not mark loaded weights with {_LOADED}")


def _made_up(model: "PreTrainedModel") -> Fresh:
    # Quantizing, sharding and offloading make new objects, which have lost the mark.
    plain = {
        join(path, name): parameter
        for path, inner in walk(model)
        for name, parameter in inner._parameters.items()
        if type(parameter) is nn.Parameter and not parameter.is_meta
    }
    found: Fresh = {}
    if any(hasattr(parameter, _LOADED) for parameter in plain.values()):
        require_names("transformers", _FEATURE, model, "_keys_to_ignore_on_load_missing")
        never_stored = model._keys_to_ignore_on_load_missing or ()
        made = [key for key, parameter in plain.items() if not hasattr(parameter, _LOADED)]
        found = {key: None for key in made if not any(re.search(p, key) for p in never_stored)}
    elif model.name_or_path and plain:
        _require_mark()
    rows = _added_tokens(model)
    if rows is None:
        return found
    # A resize makes the head anew, but only its last rows are random, and its bias is not.
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    resized = {id(p) for table in tables if table is not None for p in table._parameters.values()}
    for key, parameter in plain.items():
        if id(parameter) in resized:
            found.pop(key, None)
            if rows and parameter.ndim == 2:
                found[key] = rows
    return found


def _added_tokens(model: "PreTrainedModel") -> range | None:
    """The ids that `resize_token_embeddings` has added, or None if the size has not changed."""
    now = vars(model).get("vocab_size")  # a resize sets it, as do some constructors
    if not isinstance(now, int):
        return None
    before = _stored_size(model) or _built_size(model)
    return None if before is None or before == now else range(before, now)


def _stored_size(model: "PreTrainedModel") -> int | None:
    """The size in the config file that the model came from, if that is still on this machine."""
    if not model.name_or_path:
        return None
    revision = getattr(model.config, "_commit_hash", None)
    try:
        stored, _ = model.config.get_config_dict(
            model.name_or_path, local_files_only=True, revision=revision
        )
    except (OSError, ValueError):
        return None
    size = (stored.get("text_config") or stored).get("vocab_size")
    return size if isinstance(size, int) else None


def _built_size(model: "PreTrainedModel") -> int | None:
    """Most decoders note the size as they are built, and a resize of the whole leaves that."""
    inner = vars(model.base_model)
    size = inner.get("vocab_size")
    return size if isinstance(size, int) and inner.get("config") is model.config else None
