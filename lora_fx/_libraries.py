"""What every part of lora_fx needs in order to work with outside libraries."""

import importlib
from collections.abc import Iterable
from typing import NoReturn, TypeVar

from ._errors import UnsupportedError

T = TypeVar("T")

# The first and the last release tested, of each library whose private names lora_fx uses.
TESTED = {
    "torch": ("2.11", "2.14"),
    "transformers": ("5.17", "5.27"),
    "accelerate": ("1.16", "1.16"),
    "diffusers": ("0.43", "0.43"),
    "trl": ("1.20", "1.20"),
}


def refuse_release(library: str, feature: str, problem: str) -> NoReturn:
    """Raise because something that `feature` needs of a library has moved or changed."""
    version = getattr(importlib.import_module(library), "__version__", "")
    tested = " to ".join(dict.fromkeys(TESTED[library]))
    raise UnsupportedError(
        f"{feature} cannot work with {library} {version}: {problem}. lora_fx is tested with "
        f"{library} {tested}, so install such a release"
    )


def first(answers: Iterable[T | None]) -> T | None:
    """The first integration's answer that is not None."""
    for answer in answers:
        if answer is not None:
            return answer
    return None


def load_integrations() -> None:
    """Fill the lists of integrations. Each way into lora_fx does this, unpickling included."""
    importlib.import_module("lora_fx._integrations")
