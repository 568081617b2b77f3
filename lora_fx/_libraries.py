"""What every part of lora_fx needs in order to work with outside libraries."""

import importlib
import inspect
import operator
import pkgutil
import re
from collections.abc import Iterable, Mapping
from typing import NoReturn, TypeVar

from ._errors import UnsupportedError

T = TypeVar("T")

# The first and the last release tested, of each library whose private names lora_fx uses.
TESTED = {
    "torch": ("2.11", "2.14"),
    "transformers": ("5.17", "5.27"),
    "accelerate": ("1.16", "1.16"),
    "diffusers": ("0.43", "0.44"),
    "trl": ("1.20", "1.21"),
    "sentence_transformers": ("6.3", "6.3"),
    "bitsandbytes": ("0.51", "0.51"),
}
# The lower bounds in pyproject.toml. Only an older transformers is refused for its number alone.
OLDEST = {library: tested[0] for library, tested in TESTED.items()} | {"transformers": "5"}


def is_older(library: str, release: str) -> bool:
    installed = importlib.import_module(library).__version__
    have, want = ([*map(int, re.findall(r"\d+", text))] for text in (installed, release))
    return have < want


def release_message(library: str, feature: str, problem: str) -> str:
    version = getattr(importlib.import_module(library), "__version__", "")
    tested = " to ".join(dict.fromkeys(TESTED[library]))
    return (
        f"{feature} cannot work with {library} {version}: {problem}. lora_fx is tested with "
        f"{library} {tested}, so install such a release"
    )


def refuse_release(library: str, feature: str, problem: str) -> NoReturn:
    """Raise because something that `feature` needs of a library has moved or changed."""
    raise UnsupportedError(release_message(library, feature, problem))


def require_names(library: str, feature: str, value: object, names: str) -> None:
    """Refuse unless a library's object has each of these attributes, which may be dotted."""
    for name in names.split():
        try:
            operator.attrgetter(name)(value)
        except AttributeError:
            refuse_release(library, feature, f"its {type(value).__name__} has no {name}")


def require_api(library: str, feature: str, api: Mapping[str, str | None]) -> None:
    """Refuse unless the library has each dotted path, with exactly the arguments given, if any."""
    for path, arguments in api.items():
        try:
            found = pkgutil.resolve_name(f"{library}.{path}")
        except (ImportError, AttributeError):
            refuse_release(library, feature, f"it has no {path}")
        if arguments is not None and [*inspect.signature(found).parameters] != arguments.split():
            refuse_release(library, feature, f"{path} takes other arguments")


def require_hook_names(library: str, module: object, names: str) -> None:
    """If the library's hooks have wrapped a module's forward, they must be kept by these names."""
    wrapper = getattr(vars(module).get("forward"), "func", None)
    if wrapper is not None and str(getattr(wrapper, "__module__", "")).startswith(f"{library}."):
        require_names(library, f"a model with hooks from {library}", module, names)


def first(answers: Iterable[T | None]) -> T | None:
    """The first integration's answer that is not None."""
    for answer in answers:
        if answer is not None:
            return answer
    return None


def load_integrations() -> None:
    """Fill the lists of integrations. Each way into lora_fx does this, unpickling included."""
    importlib.import_module("lora_fx._integrations")
