"""`Call`: one call's model, adapter and route, and the layer that each of its targets gets."""

import warnings
from collections.abc import Mapping
from typing import NoReturn

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._distributed.split import Split
from .._errors import LoraWarning, MismatchError, UnsupportedError
from .._libraries import first
from .._model.bypass import bypass_of
from .._model.fit import TITLE, misfit, require_fit
from .._model.tree import SLOTS, Modules, locate
from .._routing.route import Route
from .._routing.spans import ALL_TOKENS, LayerFacts
from .._torch.constant import class_constant
from .._torch.dynamo import never_a_graph
from .._value.entries import Entry, Factors, map_tensors
from .conventions import CONVENTIONS, Method
from .frozen import FrozenLayer, is_linear_class
from .layer import Layer
from .linear import LinearLayer, is_bare
from .plan import Plan
from .split import SplitLayer
from .targets import Keys


class Call:
    """A call of `lx.functional`. A bound model's call overrides where the entries come from."""

    path = ""  # of `model`, in the model that the plan is for
    is_sharded = False
    splits: Mapping[str, Split] | None = None  # by path, under tensor parallelism
    also: tuple[str, ...] = ()  # further modules to treat as targets, though they have no entry

    @never_a_graph(callees=True)
    def __init__(
        self, model: nn.Module, plan: Plan, route: Route | None, entries: Mapping[str, Entry]
    ) -> None:
        """With no `route`, the adapter is off."""
        self.model, self.plan, self.route, self.entries = model, plan, route, entries
        self.keys = tuple(entries)

    def layer(self, base: nn.Module, path: str, keys: Keys) -> FrozenLayer | None:
        """What runs in place of the forward of `base`, which is a target."""
        if SLOTS in base._modules:
            refuse_second_adapter(path)
        return self.from_entries(base, path, keys)

    def from_entries(self, base: nn.Module, path: str, keys: Keys) -> Layer:
        assert self.route is not None
        parts = {}
        for name, key in keys:
            parts[name] = self.entries[key]
        layer = make_layer(base, parts, self.route, self.facts(path))
        for name, key in () if type(layer) is LinearLayer else keys:
            if name and self.is_sharded:  # the tensor may be flat until its unit is entered
                continue
            if problem := misfit(base, layer.kind.rule, name, parts[name], int(self.route.stacked)):
                self.refuse(f"{key!r}: {problem}")
        return layer

    def entry(self, base: nn.Module, key: str) -> Entry | None:
        """The entry of a target that has one key, if nothing stands in the way of using it."""
        return None if SLOTS in base._modules else self.entries[key]

    def facts(self, path: str) -> LayerFacts:
        split = self.splits.get(path) if self.splits else None
        if self.path:
            path = f"{self.path}.{path}" if path else self.path
        if self.route is None or self.route.extent is None:
            return LayerFacts(path, split=split)
        plan = self.plan
        tokens = plan.token_sources.get(path, ALL_TOKENS)
        return LayerFacts(path, plan.arrangements[path], tokens, plan.tables, split)

    def below(self, paths: tuple[str, ...]) -> tuple[str, ...]:
        """Those of the plan's paths that lie below the call's own module, as paths from there."""
        start = f"{self.path}." if self.path else ""
        return tuple([path[len(start) :] for path in paths if path.startswith(start)])

    def steered_modules(self) -> list[nn.Module]:
        """The inner modules that have adapted layers and take arguments that steer an adapter."""
        paths = () if self.route is None else self.below(self.plan.steerable)
        adapted = [path for path in paths if any(key.startswith(f"{path}.") for key in self.keys)]
        found = [locate(self.model, path) for path in adapted]
        return [module for module in found if module is not None]

    def refuse(self, problem: str) -> NoReturn:
        if not is_dynamo_compiling() and self.route is not None:
            require_fit(self.model, self.entries, int(self.route.stacked))  # lists every problem
        raise MismatchError(f"{TITLE}: {problem}")

    # Only a bound model's call has more to say to these.

    def attributes(self) -> Mapping[str, Mapping[str, object]]:
        """By path: attributes that modules have during the call, besides those of a layer."""
        return {path: {} for path in self.also}

    def given_forward(self, module: nn.Module) -> Method:
        """The forward that someone has set on the module itself."""
        return module.forward

    def foreign_forward(self, module: nn.Module) -> Method:
        """That forward, for a view to run as the base. It does not lead to the module."""
        return module.forward

    def originals(self, paths: list[str]) -> Modules:
        """If the model is a copy: the modules that those at `paths` were copied from."""
        return {}

    def check_originals(self, *, before: bool) -> str | None:
        """While Dynamo traces: the path of an original that it has met since the call began."""
        return None


def make_layer(base: nn.Module, parts: dict[str, Entry], route: Route, facts: LayerFacts) -> Layer:
    split, is_split = facts.split, False
    if split is not None and parts:
        is_split = split.dim is not None or split.unknown is not None
        parts = parts if is_split else {n: map_tensors(split.shared, e) for n, e in parts.items()}
    if (
        len(parts) == 1
        and not is_split
        and is_linear_class(type(base))
        and is_bare(parts.get(""), base, route.stacked)
    ):
        return LinearLayer(base, parts, route, facts)
    if route.choice is not None and route.choice.strength is not None:
        for entry in parts.values():
            if not isinstance(entry, Factors) or entry.magnitude is not None:
                raise UnsupportedError(
                    f"{facts.path!r} has DoRA or replaces base values, so there is no exact way "
                    "to scale it: call it without a strength"
                )
    if is_split:
        return SplitLayer(base, parts, route, facts)
    cls: type[Layer] = getattr(_LayerClasses, _layer_class_name(type(base)))
    return cls(base, parts, route, facts)


class _LayerClasses:
    """Has each class that has been used as an attribute, for the reason that `_Kinds` has."""


@class_constant
def _layer_class_name(cls: type) -> str:
    cls = getattr(cls, "_lora_fx_class", cls)
    found = first(convention.layer_class(cls) for convention in CONVENTIONS) or Layer
    setattr(_LayerClasses, found.__name__, found)
    return found.__name__


def require_no_bypass(parent: nn.Module, name: str, path: str) -> None:
    if (reason := bypass_of(parent, name)) is not None:
        raise UnsupportedError(f"{path!r} would not take the adapter: {reason}")


def refuse_second_adapter(path: str) -> NoReturn:
    raise UnsupportedError(
        f"{path!r} already has an adapter: use the unbound model, and lx.combine for two"
    )


def warn_unreached(plan: Plan) -> None:
    if not plan.warned:
        plan.warned = True
        warnings.warn(
            "this call reached none of the adapter's layers, so it gave the base's output. Check "
            "that the adapter targets the part of the model that this input runs through",
            LoraWarning,
            stacklevel=2,
        )
