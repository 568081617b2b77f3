"""`CallConvention`: what lora_fx asks about how one library's models are called."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._libraries import first
from .._model.tree import Modules
from .._routing.joining import Outputs
from .._routing.route import Route
from .._routing.steps import Steps
from .._value.selection import Selection
from .layer import Layer

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Method = Callable[..., Any]


class Split(NamedTuple):
    """A method whose inputs belong to the call's rows, but are not in the form of a batch."""

    path: str
    route: Route
    inputs: tuple[Args, Kwargs]  # of the whole call
    as_it_is: Method
    for_span: Method  # takes a span, and then the arguments to run with that span's choice
    has_shares: Callable[[], bool]  # whether the choices differ where rows have no equal shares


# By a module's path and a method's name: what runs in its place, given a `Split` and its arguments.
Splitters = dict[tuple[str, str], Method]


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

    # For choices that differ by row.

    def splitters(self, modules: Modules) -> Splitters:
        """The methods that have to be told whose each of their inputs is."""
        return {}

    def outputs(
        self, model: nn.Module, inputs: tuple[Args, Kwargs] | None, rows: int, generating: bool
    ) -> Outputs | None:
        """How the results of several runs make one, if this is one of the library's models.

        Raises a `RowError` if it cannot run again on these `inputs`.
        """
        return None

    # For `log_probs`.

    def scoring_arguments(self, model: nn.Module) -> Kwargs | None:
        """What the model is called with, unless the caller says otherwise."""
        return None

    def scoring_refusal(self, model: nn.Module) -> str | None:
        """Why the model's logits do not predict the next token of its input, if they do not."""
        return None

    def sequence_starts(self, kwargs: Mapping[str, object]) -> Tensor | None:
        """True for each token that begins a sequence, if the arguments tell."""
        return None

    # For `generate`. Each gives wrappers for methods of the model, with their names.

    def follow_tokens(self, model: nn.Module, steps: Steps) -> tuple[str, Method] | None:
        """The wrapper moves `steps` along the sequence."""
        return None

    def follow_rows(self, model: nn.Module, route: Route) -> dict[str, Method]:
        """The wrappers set the route's `beams`, and raise `RowsLost` if rows move otherwise."""
        return {}


CONVENTIONS: list[CallConvention] = []  # filled by _integrations/__init__.py


def main_input(args: Args, kwargs: Mapping[str, object]) -> Tensor | None:
    named = first([convention.main_input(kwargs) for convention in CONVENTIONS])
    candidates = (*args[:1], named, *args[1:], *kwargs.values())
    given = [x for x in candidates if isinstance(x, Tensor) and x.ndim]
    return given[0] if given else None


def kept_tokens(kwargs: Mapping[str, object]) -> int | Tensor | None:
    return first([convention.kept_tokens(kwargs) for convention in CONVENTIONS])
