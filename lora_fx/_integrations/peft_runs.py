"""The names that an adapter's tensors have in a live PEFT model, for runs that change hands."""

import re
from collections.abc import Mapping

from torch import Tensor

from .._bind.bound import Bound
from .._errors import UnsupportedError
from .._files.encode import PREFIX, Encoded
from .._model.tree import SLOTS, is_under, join

_NAME = "default"  # what PEFT calls a model's only adapter
_BEFORE_THE_NAME = re.compile(r"\.(lora_(embedding_)?[AB]|trainable_tokens_delta)(?=\.|$)")
_FIELDS = {
    "a": (f"lora_A.{_NAME}.weight", f"lora_embedding_A.{_NAME}"),
    "b": (f"lora_B.{_NAME}.weight", f"lora_embedding_B.{_NAME}"),
    "bias": (f"lora_B.{_NAME}.bias",),
    "rows": (f"token_adapter.trainable_tokens_delta.{_NAME}",),
}


def as_in_peft_model(encoded: Encoded) -> dict[str, Tensor]:
    """The saved tensors under the keys of a `PeftModel`'s state dict."""
    found = {}
    for key, tensor in encoded.tensors.items():
        root = next((r for path in encoded.whole if is_under(key, r := join(PREFIX, path))), None)
        if root is not None:
            key = f"{root}.modules_to_save.{_NAME}{key.removeprefix(root)}"
        elif key.endswith(".lora_magnitude_vector"):
            key = f"{key}.{_NAME}.weight"
        found[_BEFORE_THE_NAME.sub(rf"\g<0>.{_NAME}", key)] = tensor
    return found


def from_injected(bound: Bound, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The bound model's state dict, from that of a model with PEFT's layers in it.

    The base and the scales stay as they are. A tensor that `state` lacks is left out, and factors
    that the bound model lacks are left in, so a strict load names both.
    """
    own, used, binding = bound.state_dict(), set(), bound._lora_fx_binding
    if any(key.endswith(f"{SLOTS}.magnitude") for key in own):
        raise UnsupportedError(
            "this checkpoint was opened by transformers' loader for PEFT, which drops DoRA's "
            "magnitudes: bind the outer model, such as the whole SentenceTransformer"
        )
    for key, (path, part) in binding.keys.items():
        fields = {f"{part}_value": _places_of_value(key, binding.origin.full)}
        fields |= {name: [join(path, end) for end in ends] for name, ends in _FIELDS.items()}
        for field, places in fields.items():
            if (name := join(path, SLOTS, field)) in own and (field in _FIELDS) != bool(part):
                mine, place = own.pop(name), next((p for p in places if p in state), None)
                if place is not None:
                    fits = state[place].numel() == mine.numel()  # PEFT has a kernel's axes
                    own[name] = state[place].reshape(mine.shape) if fits else state[place]
                    used.add(place)
    return own | {k: t for k, t in state.items() if ".lora_" in k and k not in used}


def _places_of_value(key: str, whole: tuple[str, ...]) -> list[str]:
    path, _, name = key.rpartition(".")
    roots = [root for root in whole if is_under(key, root)]
    inside = [f"{root}.modules_to_save.{_NAME}{key.removeprefix(root)}" for root in roots]
    return [*inside, join(path, "base_layer", name), key]
