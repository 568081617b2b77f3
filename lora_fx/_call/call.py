"""`Call`: which modules one call adapts, and the attributes that make each an adapted one.

Adapting a module means giving it a few attributes: a `forward` that adds the update, and a lazy
tensor for each tensor that the adapter changes. `view.py` sets them on copies, and `traced.py` in
Dynamo's picture of the model. Neither touches the model.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import NoReturn

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._errors import LoraWarning, MismatchError, UnsupportedError
from .._libraries import first
from .._model.bypass import bypass_of
from .._model.fit import TITLE, misfit, require_fit
from .._model.tree import SLOTS, Modules, locate, unwrap
from .._routing.route import Route
from .._routing.spans import ALL_TOKENS, LayerFacts
from .._torch.constant import class_constant, constant
from .._torch.dynamo import never_a_graph
from .._value.entries import Entry, Factors
from .conventions import CONVENTIONS
from .layer import Layer
from .lazy import Adapted
from .plan import Plan

ADAPTED = "_lora_fx_adapted"  # an attribute that is true on a module for the length of a call
IN_VIEW = "_lora_fx_in_view"  # an attribute that is true on every module that a view has copied


class _LayerClasses:
    """Has each class that has been used as an attribute, for the reason that `host._Kinds` has."""


@class_constant
def _layer_class_name(cls: type) -> str:
    cls = getattr(cls, "_lora_fx_class", cls)
    found = first(convention.layer_class(cls) for convention in CONVENTIONS) or Layer
    setattr(_LayerClasses, found.__name__, found)
    return found.__name__


def make_layer(base: nn.Module, parts: dict[str, Entry], route: Route, facts: LayerFacts) -> Layer:
    if route.choice is not None and route.choice.strength is not None:
        for entry in parts.values():
            if not isinstance(entry, Factors) or entry.magnitude is not None:
                raise UnsupportedError(
                    f"{facts.path!r} has DoRA or replaces base values, so there is no exact way "
                    "to scale it: call it without a strength"
                )
    cls: type[Layer] = getattr(_LayerClasses, _layer_class_name(type(base)))
    return cls(base, parts, route, facts)


class Target:
    """A module that a call adapts. `keys` has the adapter's key for each of its parts."""

    def __init__(self, path: str, module: nn.Module) -> None:
        self.path, self.module = path, module
        self.keys: dict[str, str] = {}  # under "" for the module itself, else by tensor name


class Call:
    """A call of `lx.functional`. A bound model's call overrides where the entries come from."""

    @never_a_graph(callees=True)
    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        route: Route | None,
        entries: Mapping[str, Entry],
        owner: object,
    ) -> None:
        """`owner` is what holds the entries' tensors between calls."""
        self.owner = owner
        self.model, self.plan, self.route, self.entries = model, plan, route, entries
        self.keys = tuple(entries)
        self.path = ""  # of `model`, in the model that the plan is for
        self.is_sharded = False

    def targets(self, extra: tuple[str, ...] = ()) -> list[Target]:
        """The modules to adapt, each once. Those at the `extra` paths have no entries."""
        modules: dict[str, nn.Module | None] = {"": unwrap(self.model)}
        targets: dict[str, Target] = {}
        for key in self.keys:
            path, name = key, ""
            if _find(modules, key) is None:
                path, _, name = key.rpartition(".")
            target = self._target(modules, targets, path, key)
            if name in target.keys:
                self.refuse(f"{key!r} and {target.keys[name]!r} are one shared layer; keep one")
            target.keys[name] = key
            above, _, last = path.rpartition(".")
            parent = modules[above]
            if path and (reason := bypass_of(parent, last)) is not None:
                raise UnsupportedError(f"{path!r} would not take the adapter: {reason}")
            # This parent hands its child's weight to a fused function, so it is rewritten too.
            if last == "out_proj" and isinstance(parent, nn.MultiheadAttention):
                self._target(modules, targets, above, key)
        for path in extra:
            if _find(modules, path) is not None:
                self._target(modules, targets, path, path)
        return list(targets.values())

    def _target(
        self, modules: dict[str, nn.Module | None], targets: dict[str, Target], path: str, key: str
    ) -> Target:
        module = _find(modules, path)
        if module is None:
            self.refuse(f"the model has no {key}")
        first = path if self.path or not self.plan.shared else _first_path(path, self.plan.shared)
        if first != path and locate(self.model, first) is not module:
            first = path
        if first not in targets:
            targets[first] = Target(path, module)
        return targets[first]

    def steerable(self) -> list[nn.Module]:
        """The modules below the call's own that take requests and have adapted layers."""
        found, start = [], f"{self.path}." if self.path else ""
        for path in () if self.route is None else self.plan.steerable:
            own = path[len(start) :]
            if path.startswith(start) and any(key.startswith(f"{own}.") for key in self.keys):
                found.append(locate(self.model, own))
        return [module for module in found if module is not None]

    def packed(self) -> tuple[str, ...]:
        """The plan's packed layers below the call's own module, by their paths from there."""
        start = f"{self.path}." if self.path else ""
        return tuple([path[len(start) :] for path in self.plan.packed if path.startswith(start)])

    def facts(self, target: Target) -> LayerFacts:
        path = f"{self.path}.{target.path}".strip(".") if self.path else target.path
        if self.route is None or self.route.extent is None:
            return LayerFacts(path)
        plan = self.plan
        tokens = plan.token_sources.get(path, ALL_TOKENS)
        return LayerFacts(path, plan.arrangements[path], tokens, plan.tables)

    def parts(self, target: Target) -> dict[str, Entry] | None:
        """The target's entries, or None if they can be had only while it runs."""
        return {name: self.entries[key] for name, key in target.keys.items()}

    def layer(self, target: Target, base: nn.Module) -> Adapted | None:
        """What runs in place of the target's forward. `base` has the target's own attributes."""
        assert self.route is not None
        if SLOTS in base._modules:
            refuse_second_adapter(target.path)
        parts = self.parts(target) or {}
        layer = make_layer(base, parts, self.route, self.facts(target))
        for name, entry in parts.items():
            if name and self.is_sharded:  # the tensor may be flat until its unit is entered
                continue
            problem = misfit(base, layer.kind.rule, name, entry, int(self.route.stacked))
            if problem is not None:
                self.refuse(f"{target.keys[name]!r}: {problem}")
        return layer

    def attributes(self, target: Target) -> dict[str, object]:
        """What else the target has during the call."""
        return {ADAPTED: True}

    def given_forward(self, module: nn.Module) -> Callable[..., object]:
        """The forward that someone has set on the module itself."""
        return module.forward

    def foreign_forward(self, module: nn.Module) -> Callable[..., object]:
        """That forward, for a view to run as the base. It does not lead to the module."""
        return module.forward

    def originals(self) -> Modules:
        """If the model is a copy: the modules that it was copied from, which must not run."""
        return {}

    def check_originals(self, *, before: bool) -> str | None:
        """While Dynamo traces: the path of an original that it has met since the call began."""
        return None

    def refuse(self, problem: str) -> NoReturn:
        if not is_dynamo_compiling() and self.route is not None:
            require_fit(self.model, self.entries, int(self.route.stacked))  # lists every problem
        raise MismatchError(f"{TITLE}: {problem}")


def _find(modules: dict[str, nn.Module | None], path: str) -> nn.Module | None:
    """`locate`, remembering the modules on the way."""
    if path not in modules:
        above, _, name = path.rpartition(".")
        parent = _find(modules, above)
        child = None if parent is None else parent._modules.get(name)
        modules[path] = None if child is None else unwrap(child)
    return modules[path]


@constant
def _first_path(path: str, shared: tuple[tuple[str, ...], ...]) -> str:
    return next((paths[0] for paths in shared if path in paths), path)


def refuse_second_adapter(path: str) -> NoReturn:
    raise UnsupportedError(
        f"{path!r} already has an adapter: use the unbound model, and lx.combine for two"
    )


def refuse_bypass(path: str) -> NoReturn:
    raise UnsupportedError(
        f"the base layer {path!r} ran in place of the adapted one. The model reaches it, or its "
        "weight, by a way that cannot be redirected, such as a global, a class attribute or a "
        "cached function. Keep a reference to the layer on the model itself, and read its weight "
        "in each call; or leave the layer out of the adapter"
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
