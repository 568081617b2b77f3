"""A bound `SentenceTransformer`, `CrossEncoder` or `SparseEncoder`: its saves, and its texts.

The library saves each of its modules through that module's own weights, which are the base's. So
a bound model saves its merged form, which the plain library opens, and what a resume needs.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .._bind.entrance import Entrance, entering
from .._bind.merge import merge
from .._bind.saving import outside_adapter
from .._call.apart import each_with_its_choice
from .._call.conventions import CallConvention, Split, Splitters
from .._errors import FileError, MismatchError, listing
from .._files.atomic import CONFIG
from .._layers.quantized import is_quantized
from .._libraries import refuse_release, require_names
from .._model.libraries import ModelLibrary
from .._model.tree import Modules, is_adapters, is_subclass
from .._value.adapter import as_adapter
from .mixins import Mixin, refusing, write_resume_file

_RESUME = "lora_fx_state.safetensors"
_MODELS = ("BaseModel", "SentenceTransformer", "CrossEncoder", "SparseEncoder")
_LOADER = "_load_with_module_classes"
_IN_WORKERS = refusing(
    "the workers of a pool would not know whose their texts are: encode in this process, or give "
    "each adapter a call of its own"
)


class _Checkpoint(dict[str, Tensor]):
    """The tensors in `_RESUME`. It also stands for the model that the trainer thinks it loaded."""

    def state_dict(self) -> "_Checkpoint":
        return self


class BoundEncoder(Mixin):
    """Mixed into the class of the bound model."""

    def save(self, path: str | os.PathLike[str] | None, *args: object, **kwargs: object) -> None:
        """Save the merged model. `save_pretrained`, `push_to_hub` and the trainer all call this."""
        if path is None:  # the library's way to say "do not save"
            return
        folder = Path(path)
        if (folder / CONFIG).exists():
            raise FileError(
                f"{folder} holds an adapter, which sentence-transformers would load in place of "
                "this model or on top of it: choose another folder"
            )
        merged = merge(self, dequantize=any(map(is_quantized, self.parameters())))
        merged.save(os.fspath(path), *args, **kwargs)
        # A new head or an unfrozen weight is in the merged model, and a resume needs it too.
        others = outside_adapter(self, as_adapter(self.adapter))
        state = {k: t for k, t in self.state_dict().items() if is_adapters(k) or k in others}
        write_resume_file(folder / _RESUME, state, beside="modules.json", saved="the model")

    @classmethod
    def _load_with_module_classes(cls, path: str, *_: object, **__: object) -> _Checkpoint:
        """The trainer resumes from this result's state dict.

        The merged model's would overwrite the base, and the adapter would then count twice.
        """
        try:
            return _Checkpoint(load_file(Path(path, _RESUME)))
        except (OSError, SafetensorError) as error:
            raise FileError(
                f"expected {_RESUME} in {path}, as a bound model's checkpoint has: {error}"
            ) from error

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> Any:
        load = super().load_state_dict
        if not isinstance(state_dict, _Checkpoint):
            # Without that method, this may be a checkpoint's merged model.
            if not hasattr(super(), _LOADER) and not any(map(is_adapters, state_dict)):
                refuse_release("sentence_transformers", "resuming", f"it has no {_LOADER}")
            return load(state_dict, strict, assign)
        own = self.state_dict()
        odd = [key for key in own if is_adapters(key) and key not in state_dict]
        odd += [k for k, t in state_dict.items() if k not in own or own[k].shape != t.shape]
        if odd:
            raise MismatchError(listing("the checkpoint and the bound model differ in", odd))
        return load(state_dict, False, assign)


class BoundPart:
    """Mixed into the class of an adapted module of the library's, such as a `Transformer`."""

    save = refusing(
        "save() of one part would miss a bound model's adapter: bind the SentenceTransformer "
        "itself and save that, or save this part of lx.merge(bound)"
    )


def _is_model(cls: type) -> bool:
    return any(is_subclass(cls, "sentence_transformers", name) for name in _MODELS)


class SentenceTransformers(ModelLibrary):
    def root_mixins(self, cls: type) -> list[type]:
        return [BoundEncoder, *self.inner_mixins(cls)] if _is_model(cls) else self.inner_mixins(cls)

    def inner_mixins(self, cls: type) -> list[type]:
        if _is_model(cls):
            names = [name for name in ("encode", "predict", "rank") if hasattr(cls, name)]
            return [type("Texts", (), {n: entering(getattr(cls, n), _is_chosen) for n in names})]
        return [BoundPart] if is_subclass(cls, "sentence_transformers", "Module") else []


def _is_chosen(model: Entrance, enabled: bool | Tensor, *_: object) -> bool:
    binding = model._lora_fx_binding
    return enabled is not True or binding.home is not None or binding.differs_by_row


class SentenceTransformersCalls(CallConvention):
    def splitters(self, modules: Modules) -> Splitters:
        paths = [path for path, module in modules.items() if _is_model(type(module))]
        methods = {"_inference": _by_text, "_multi_process": _IN_WORKERS}
        for path in paths:
            require_names("sentence_transformers", "rows", modules[path], " ".join(methods))
        return {(path, name): method for path in paths for name, method in methods.items()}


def _by_text(split: Split, /, inputs: list[Any], **options: Any) -> Any:
    """The library sorts its inputs by length and batches them, so it gets each adapter's apart."""
    stacked = []

    def for_span(span: int, own: list[Any]) -> Any:
        result = split.for_span(span, own, **options)
        stacked.append(isinstance(result, Tensor))
        return result

    results = each_with_its_choice(split.route, inputs, for_span)
    return torch.stack(results) if all(stacked) else results
