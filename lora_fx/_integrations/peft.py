"""PEFT's live objects as a source, its users' habits, and what it refuses to run.

Its format is in `_files/`.
"""

from enum import Enum
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from .._errors import FileError, UnsupportedError
from .._files.config import type_problem
from .._files.encode import Encoded
from .._files.formats import FileFormat
from .._files.source import Source
from .._model.libraries import ModelLibrary
from .._model.owned import owned_copy
from .._model.tree import is_a, suffixes, walk
from .._value.entries import Tokens
from .mixins import Mixin

if TYPE_CHECKING:
    from peft import PeftModel

# PEFT keeps these two sets inside the function that raises, so a test compares them with it.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_BANNED_IN_MAMBAS = ("out_proj", "conv1d")
# PEFT's wrappers, and the child that each keeps the original layer in.
_WRAPPERS = {"BaseTunerLayer": "base_layer", "AuxiliaryTrainingWrapper": "original_module"}
# What to do in place of each of a `PeftModel`'s methods.
_HABITS = {
    "call lx.merge(bound)": "merge_and_unload merge_adapter",
    "use the base, which lx.bind did not change": (
        "unload unmerge_adapter delete_adapter get_base_model"
    ),
    "pass enabled=False to the call": "disable_adapter disable_adapters disable_adapter_layers",
    "each call has the adapter unless it passes enabled=False": "enable_adapter_layers",
    "lx.bind the other adapter to the base; or bind an lx.AdapterDict, and pass adapter=name": (
        "set_adapter"
    ),
    "call lx.bind(base, lx.init(base)), or bind an lx.AdapterDict of several": "add_adapter",
    "call lx.bind(base, lx.load(name, base))": "load_adapter",
    "call lx.combine(adapters, weights)": "add_weighted_adapter",
    "bind a selection, and use bank.set_": "enable_peft_hotswap",
    "use bound.adapter, or lx.save": "get_adapter_state_dict",
    "call lx.save(bound, folder)": "save_pretrained",
    "print(bound.adapter) shows its size": "print_trainable_parameters get_nb_trainable_parameters",
}
WAYS_OUT = {name: way_out for way_out, names in _HABITS.items() for name in names.split()}


class _NoSuchMethod(UnsupportedError, AttributeError):
    """Libraries tell a `PeftModel` by `hasattr`, which must stay false."""


class _Habits(Mixin):
    def __getattr__(self, name: str) -> Any:
        # Dynamo's `hasattr` catches only an `AttributeError` itself.
        if name in WAYS_OUT and not torch.compiler.is_dynamo_compiling():
            try:
                return super().__getattr__(name)
            except AttributeError:
                raise _NoSuchMethod(f"a bound model has no {name}(): {WAYS_OUT[name]}") from None
        return super().__getattr__(name)


class PeftLayers(ModelLibrary):
    def root_mixins(self, cls: type) -> list[type]:
        return [_Habits]

    def foreign_wrapper(self, module: nn.Module) -> str | None:
        if not any(is_a(module, "peft", cls) for cls in _WRAPPERS):
            return None
        return (
            "PEFT has wrapped this layer; use the PeftModel's unload(), or load the base model anew"
        )


class PeftAdapters(FileFormat):
    def problems(self, encoded: Encoded) -> list[str]:
        return [*_banned(encoded), *_misplaced(encoded), *_transposed(encoded)]

    def from_live_model(
        self, source: nn.Module, model: nn.Module | None, name: str | None
    ) -> tuple[Source, nn.Module] | None:
        if not is_a(source, "peft", "PeftModel"):
            return None
        import peft

        wrapped = cast("PeftModel", source)
        names = [name] if name else wrapped.active_adapters
        if len(names) != 1 or names[0] not in wrapped.peft_config:
            raise FileError(
                f"pass subfolder= one of the PeftModel's adapters: {[*wrapped.peft_config]}"
            )
        (name,), base = names, wrapped.get_base_model()
        config = {k: _plain(v) for k, v in wrapped.peft_config[name].to_dict().items()}
        if problem := type_problem(config):
            raise FileError(f"the PeftModel {problem}")
        config["peft_version"] = peft.__version__
        layers: dict[str, Any] = {
            path: m for path, m in walk(base) if name in getattr(m, "lora_dropout", ())
        }
        if model is None or any(is_a(m, "peft", "BaseTunerLayer") for m in model.modules()):
            if any(layer.merged for layer in layers.values()):
                raise FileError("the PeftModel is merged: call its unmerge_adapter() first")
            model = _unloaded(base)
            config["init_lora_weights"] = True  # whatever the start changed is in this base
        is_text = getattr(base, "main_input_name", None) == "input_ids"
        tensors = peft.get_peft_model_state_dict(
            wrapped, adapter_name=name, save_embedding_layers=is_text
        )
        scales = {p: layer.scaling[name] for p, layer in layers.items()}  # set_scale edits these
        copies = {key: tensor.detach().clone() for key, tensor in tensors.items()}
        return Source("the PeftModel", copies, config, scales=scales), model


def _banned(encoded: Encoded) -> list[str]:
    family = encoded.origin.family
    return [
        f"{key!r}: PEFT bans this layer in a {family} model; lx.init(exclude=) leaves it out"
        for key in encoded.factors
        if family in _MAMBAS and key.rpartition(".")[2] in _BANNED_IN_MAMBAS
    ]


def _misplaced(encoded: Encoded) -> list[str]:
    """PEFT swaps a module at one path, and finds all but low-rank layers by their paths' ends."""
    by_ending = {*encoded.whole, *(k for k, e in encoded.entries.items() if isinstance(e, Tokens))}
    shared = [key for key in encoded.origin.shared if key in encoded.entries]
    others = [*encoded.origin.lookalikes, *encoded.factors] if by_ending else []
    return [
        f"{key!r} has a second name in the model, which PEFT leaves unadapted" for key in shared
    ] + [
        f"PEFT takes {path!r} for {ending!r}, which has token rows or is trained whole"
        for path in others
        for ending in by_ending.intersection(suffixes(path)[1:])
    ]


def _transposed(encoded: Encoded) -> list[str]:
    """PEFT has one `fan_in_fan_out`, which it corrects for each layer except this kind."""
    return [
        f"{key!r}: with Conv1D layers in the adapter, PEFT transposes this one's update too"
        for key, site in encoded.sites.items()
        if site.kind == "attention_out" and encoded.config["fan_in_fan_out"]
    ]


def _plain(value: object) -> object:
    """A config's value as it would come back from JSON."""
    if isinstance(value, (set, tuple)):
        return sorted(value)
    return value.value if isinstance(value, Enum) else value


def _unloaded(base: nn.Module) -> nn.Module:
    """A copy of the model without PEFT's layers."""
    model = owned_copy(base, lambda _: False)
    for module in model.modules():
        for name, child in module._modules.items():
            module._modules[name] = _original(child)
    return model


def _original(layer: nn.Module | None) -> nn.Module | None:
    for wrapper, inner in _WRAPPERS.items():
        if is_a(layer, "peft", wrapper):
            return _original(getattr(layer, inner))
    return layer
