"""`CallConvention`: what lora_fx asks about how one library's models are called."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from .._libraries import first
from .._routing.steps import Steps
from .._value.selection import Selection
from .layer import Layer

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Method = Callable[..., Any]


class CallConvention:
    """An integration overrides what applies to it. Dynamo traces the methods that take `kwargs`."""

    def main_input(self, kwargs: Mapping[str, object]) -> Tensor | None:
        """The argument that holds the batch, by the name that the library gives it."""
        return None

    def kept_tokens(self, kwargs: Mapping[str, object]) -> int | Tensor | None:
        """The tokens for which the output head is to run: the last so many, or their indices."""
        return None

    def steer(
        self, model: nn.Module, selection: Selection | None, kwargs: Kwargs
    ) -> tuple[Selection | None, Tensor | None] | None:
        """Take out of `kwargs` the library's own arguments for adapters, if there are any.

        Returns the selection to run and, if the adapter is a single one, its strength.
        """
        return None

    def takes_steering(self, cls: type) -> bool:
        """Whether modules of this class take such arguments."""
        return False

    def steering_argument(self, kwargs: Mapping[str, object]) -> str | None:
        """The name of one among the arguments of such a module, if it would change the result."""
        return None

    def layer_class(self, cls: type) -> type[Layer] | None:
        """A subclass of `Layer` that knows how modules of this class use their tensors."""
        return None

    def before_call(self, model: nn.Module) -> None:
        """Runs before each eager call, to refuse one whose caller expects something else."""

    def reuses_outputs(self, model: nn.Module) -> bool:
        """Whether the model keeps what its layers gave before, so that a call may run none."""
        return False

    # For `generate`. Each gives the name of a method that runs before each step, and its wrapper.

    def follow_tokens(self, model: nn.Module, steps: Steps) -> tuple[str, Method] | None:
        """The wrapper moves `steps` along the sequence."""
        return None

    def follow_rows(
        self, model: nn.Module, report: Callable[[int], None]
    ) -> tuple[str, Method] | None:
        """The wrapper reports how many rows the step has."""
        return None


CONVENTIONS: list[CallConvention] = []  # filled by _integrations/__init__.py


def main_input(args: Args, kwargs: Mapping[str, object]) -> Tensor | None:
    named = first([convention.main_input(kwargs) for convention in CONVENTIONS])
    candidates = (*args[:1], named, *args[1:], *kwargs.values())
    given = [x for x in candidates if isinstance(x, Tensor) and x.ndim]
    return given[0] if given else None


def kept_tokens(kwargs: Mapping[str, object]) -> int | Tensor | None:
    return first([convention.kept_tokens(kwargs) for convention in CONVENTIONS])
