"""An adapter as it was stored, before it meets a model."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from .._errors import FileError
from .reading import Json, parse_object

FORMAT = 1  # of the "lora_fx" entry in the weights' header


@dataclass
class Source:
    """An adapter before it meets a model. Its tensors are nobody else's: loading takes them."""

    label: str
    tensors: dict[str, Tensor]
    config: Json | None
    metadata: Mapping[str, str] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)  # by layer, where no config decides
    why_no_config: str = "there is no adapter_config.json"
    root: str = ""  # a first segment of every stored path that the model's own paths lack


def respell(key: str, steps: Iterable[tuple[str, str]]) -> str:
    """The key after each substitution in turn."""
    for old, new in steps:
        key = re.sub(old, new, key)
    return key


def own_header(metadata: Mapping[str, str], label: str) -> Json:
    """What `lx.save` recorded beyond PEFT's format. Empty for another tool's file."""
    if "lora_fx" not in metadata:
        return {}
    own = parse_object(metadata["lora_fx"], f"the header of {label}")
    if own.get("format") != FORMAT:
        raise FileError(
            f"{label} is in lora_fx format {reprlib.repr(own.get('format'))}, and this release "
            f"reads format {FORMAT}: upgrade lora_fx"
        )
    return own


def own_entries(source: Source) -> dict[str, Json] | None:
    """The options that `lx.save` recorded for each entry, or None for another tool's file."""
    if not (own := own_header(source.metadata, source.label)):
        return None
    entries = own.get("entries", {})
    if not isinstance(entries, dict) or not all(isinstance(o, dict) for o in entries.values()):
        raise FileError(f"the lora_fx entry in the header of {source.label} is damaged")
    return entries
