"""How the rest of lora_fx asks about outside libraries without naming them."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Hook(Generic[P, R]):
    """A question that the files in `_integrations/` may answer. An answer of None means "not mine".

    The file that asks defines the hook, and an integration decorates a function with `register`.
    """

    def __init__(self) -> None:
        self._answerers: list[Callable[P, R | None]] = []

    def register(self, answerer: Callable[P, R | None]) -> Callable[P, R | None]:
        self._answerers.append(answerer)
        return answerer

    def first(self, *args: P.args, **kwargs: P.kwargs) -> R | None:
        """The first answer, or None if no integration has one."""
        for answerer in self._answerers:
            answer = answerer(*args, **kwargs)
            if answer is not None:
                return answer
        return None

    def each(self, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """The answer of every integration that has one."""
        answers = [answerer(*args, **kwargs) for answerer in self._answerers]
        return [answer for answer in answers if answer is not None]


def load_integrations() -> None:
    """Import every file in `_integrations/`. Each way into lora_fx does, unpickling included."""
    package = importlib.import_module("._integrations", __package__)
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(found.name)
