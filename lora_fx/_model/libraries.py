"""`ModelLibrary`: what lora_fx asks of a library that defines, wraps or trains models."""

from collections.abc import Callable, Sequence

from torch import nn

from .._value.origin import Origin
from .tree import Modules

# By a tensor's path: the rows that are new, or None if all of it is. Or, for a whole model, the
# error that a save must raise because the library no longer shows which tensors are new.
Fresh = dict[str, range | str | None]


class ModelLibrary:
    """An integration overrides what applies to it. Each is asked about every library's modules."""

    # What a model is.

    def identity(self, model: nn.Module) -> Origin | None:
        """The name, class, family, task and heads of a whole model."""
        return None

    def heads(self, module: nn.Module) -> Sequence[nn.Module | None]:
        """The output heads of one of the library's models. "all-linear" leaves them out."""
        return ()

    def input_embedding(self, model: nn.Module) -> nn.Module | None:
        """The embedding that a model takes its main input through."""
        return None

    def output_head(self, model: nn.Module) -> nn.Module | None:
        """The layer that gives a model's logits over its vocabulary."""
        return None

    def fresh_tensors(self, model: nn.Module) -> Fresh | None:
        """For a model that the library loaded: the tensors that it made up, or were added since."""
        return None

    def row_arrangements(self, modules: Modules) -> dict[str, str]:
        """Where the inputs of the library's own modules keep the batch's rows, by path."""
        return {}

    def token_sources(self, modules: Modules) -> dict[str, str]:
        """Which tokens those inputs hold, by path, where they are not all of the call's."""
        return {}

    # What stands in an adapter's way. Each answer is a sentence that ends in the way out.

    def foreign_wrapper(self, module: nn.Module) -> str | None:
        """Whether another adapter library has put this module in place of a layer."""
        return None

    def can_bypass(self, cls: type) -> bool:
        """Whether a parent of this class may compute with a copy of a child's weight."""
        return False

    def bypass(self, parent: nn.Module, name: str) -> str | None:
        """Why such a parent passes over its child `name` at present, if it does."""
        return None

    def hook_refusal(self, hook: Callable[..., object]) -> str | None:
        """Why this forward hook cannot work on `Slots`, whose input is no activation."""
        return None

    # Copying, binding and merging.

    def caches(self, cls: type) -> tuple[str, ...]:
        """The attributes in which such a module keeps results. A copy starts without them."""
        return ()

    def is_settings(self, name: str, value: object) -> bool:
        """Whether the library edits this attribute in place, so that a copy needs its own."""
        return False

    def after_copy(self, model: nn.Module) -> None:
        """Give a new copy its own of whatever else the library changes in place."""

    def after_bind(self, model: nn.Module) -> None:
        """Prepare the library for this bound model."""

    def after_untying(self, modules: Modules, split: set[str]) -> None:
        """A merge has made the tensors at the paths in `split` differ, which were tied."""

    def root_mixins(self, cls: type) -> Sequence[type]:
        """Classes to mix into a bound model of this class, with what the library expects of it."""
        return ()

    def inner_mixins(self, cls: type) -> Sequence[type]:
        """The same for a module inside a bound model that is adapted, or above an adapted layer."""
        return ()


LIBRARIES: list[ModelLibrary] = []  # filled by _integrations/__init__.py
