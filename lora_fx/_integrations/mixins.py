"""What the classes that the integrations mix into a bound model have in common."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .._bind.bound import Bound
from .._errors import FileError, UnsupportedError
from .._files.atomic import replace_file, writing_to

# The base of a class that is mixed into a bound model. `Bound` and the model's class come after it.
if TYPE_CHECKING:
    Mixin = Bound
else:
    Mixin = object


def refusing(message: str) -> Callable[..., NoReturn]:
    """A method that raises, to put in place of one that would miss the adapter."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedError(message)

    return refuse


def write_resume_file(
    path: Path,
    state: Mapping[str, Tensor],
    beside: str,
    saved: str,
    metadata: dict[str, str] | None = None,
) -> None:
    """End a save of `saved` with a trainer's file, as open to others as the file named `beside`."""
    tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in state.items()}
    try:
        with writing_to(path.parent):
            write = functools.partial(save_file, tensors, metadata=metadata)
            replace_file(path, write, like=path.with_name(beside))
    except (OSError, SafetensorError) as error:
        raise FileError(f"saved {saved}, but not {path}: {error}") from error
