"""A bound model's call: the engine's `Call`, with each layer's entries taken from its `Slots`."""

import functools
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeGuard, TypeVar, cast

import torch
from torch import Tensor, nn

from .._call.arguments import is_off, make_route
from .._call.call import Call, make_layer
from .._call.conventions import Args, Kwargs, Method
from .._call.eager import Undo, run_then_undo
from .._call.frozen import FrozenLayer
from .._call.layer import Layer
from .._call.targets import Keys
from .._errors import UnsupportedError
from .._model.tree import SLOTS, Modules, join, locate, unwrap
from .._routing.route import Route
from .._routing.spans import LayerFacts
from .._torch.dynamo import Trace, ask_while_tracing, never_a_graph
from .._torch.modules import has_forward_hooks, is_replica
from .._torch.tensors import assert_in_graph, is_transformed
from .._value.entries import Entry
from .._value.selection import Selection
from .binding import Binding
from .slots import Slots

R = TypeVar("R")


class _Outer(threading.local):
    """The switch of each bound model's call that this thread is inside.

    A global leads to the bound model itself and not to the call's view, so a module that is reached
    that way enters again. It has to take the switch of the call that it is part of.
    """

    def __init__(self) -> None:
        self.switches: dict[int, bool | Tensor] = {}


OUTER = _Outer()


@never_a_graph(callees=False)
def with_switch(
    binding: Binding, enabled: bool | Tensor, function: Method, /, *args: Any, **kwargs: Any
) -> Any:
    return run_then_undo(_switched, id(binding), enabled, function, args, kwargs)


@never_a_graph(callees=False)
def _switched(
    undo: Undo, key: int, enabled: bool | Tensor, function: Method, args: Args, kwargs: Kwargs
) -> Any:
    undo.append(functools.partial(setattr, OUTER, "switches", OUTER.switches))
    OUTER.switches = {**OUTER.switches, key: enabled}
    return function(*args, **kwargs)


class BoundCall(Call):
    """`module` is where the call enters, at `path`, and `below` lists its adapted modules."""

    @never_a_graph(callees=True)
    def __init__(
        self,
        module: nn.Module,
        binding: Binding,
        path: str,
        below: tuple[str, ...],
        enabled: bool | Tensor,
        inputs: tuple[Args, Kwargs],
        generating: bool,
    ) -> None:
        self.model, self.plan, self.entries = module, binding.plan, {}
        self.binding, self.path, self.keys = binding, path, below
        route, selection = None, self.choose(inputs[1], not is_off(enabled))
        if not is_off(enabled):
            if selection is not None:
                selection.require_fresh()
            training = not torch.compiler.is_compiling() and torch.is_grad_enabled()
            if training and not binding.is_computed:
                training = is_replica(module) or any(p.requires_grad for p in module.parameters())
            training = training and not generating
            route = make_route(
                module, selection, enabled, inputs, wants_gradients=training, generating=generating
            )
        self.route = route
        if isinstance(enabled, Tensor):
            self._require_base_statistics()

    def choose(self, kwargs: Kwargs, is_on: bool) -> Selection | None:
        """The selection to run, if the adapter is one."""
        return self.binding.selection

    def _statistics(self) -> dict[str, dict[str, Tensor]]:
        """The base's running statistics for the modules of this call, by their paths from here."""
        statistics = self.binding.statistics
        return {path: statistics[join(self.path, path)] for path in self.below(tuple(statistics))}

    def _require_base_statistics(self) -> None:
        message = (
            "training has moved this bound model's running statistics, so a tensor for enabled= "
            "cannot give the base: pass a bool, or list the norms in lx.init's full="
        )
        for path, saved in self._statistics().items():
            norm = locate(self.model, path)
            if norm is None or norm.training or saved["running_mean"].is_meta:
                continue
            mean = cast(Tensor, norm.running_mean)
            same = (mean == saved["running_mean"].to(mean)).all()
            if is_transformed():
                assert_in_graph(same, f"lora_fx: {message}")
            elif not same:
                raise UnsupportedError(message)

    def attributes(self) -> dict[str, dict[str, Tensor]]:
        """A call that is off takes the base's statistics: copies, as training writes to them."""
        found: dict[str, dict[str, Tensor]] = {path: {} for path in self.also}
        for path, saved in self._statistics().items() if self.route is None else ():
            if (norm := locate(self.model, path)) is not None:
                names = [name for name in saved if not saved[name].is_meta]
                found[path] = {n: saved[n].to(getattr(norm, n), copy=True) for n in names}
        return found

    def layer(self, base: nn.Module, path: str, keys: Keys) -> FrozenLayer | None:
        slots = base._modules.get(SLOTS)
        if slots is None and keys:
            self.refuse(f"{path!r} was replaced after lx.bind; bind the changed model anew")
        if self.route is None:
            return None
        if slots is None:
            return Layer(base, {}, self.route, self.facts(path))
        if not self._is_at_hand(slots):
            return _LateLayer(base, slots, self.route, self.facts(path))
        # Taken now, so that a recomputation meets the tensors that `functional_call` has put there.
        return make_layer(base, slots.resolved(), self.route, self.facts(path))

    def entry(self, base: nn.Module, key: str) -> Entry | None:
        slots = base._modules.get(SLOTS)
        return slots.resolved().get("") if self._is_at_hand(slots) and not slots.replaces else None

    def _is_at_hand(self, slots: nn.Module | None) -> TypeGuard[Slots]:
        """An offloading library replaces `forward`, and has the tensors only while it runs."""
        if self.is_sharded or not isinstance(slots, Slots):
            return False
        return not has_forward_hooks(slots) and "forward" not in slots.__dict__

    def given_forward(self, module: nn.Module) -> Method:
        return as_given(module.forward)

    def foreign_forward(self, module: nn.Module) -> Method:
        return functools.partial(with_switch, self.binding, False, as_given(module.forward))

    def originals(self, paths: list[str]) -> Modules:
        found = {path: self.binding.originals.get(path) for path in paths if self.route}
        return {path: module for path, module in found.items() if module is not None}

    def check_originals(self, *, before: bool) -> str | None:
        if self.route is None:
            return None
        ask = _note_originals if before else _new_original
        return ask_while_tracing(ask, self.binding)


def as_given(forward: Method) -> Method:
    """A forward that was set on a module of a bound model, without the part that enters."""
    if isinstance(forward, MethodType):
        return MethodType(getattr(forward.__func__, "__wrapped__"), forward.__self__)  # noqa: B009
    return getattr(forward, "__wrapped__", forward)


def _originals_met(trace: Trace, binding: Binding) -> set[str]:
    adapted = {path for path, _ in binding.keys.values()} | binding.tied.keys()
    return {path for path in adapted if trace.has_met(binding.originals.get(path, trace))}


def _note_originals(trace: Trace, binding: Binding) -> None:
    trace.notes["originals"] = _originals_met(trace, binding)


def _new_original(trace: Trace, binding: Binding) -> str | None:
    new = _originals_met(trace, binding) - trace.notes["originals"]
    if new:  # the graph breaks here, and the eager call that follows has to raise too
        binding.plan.suspected = True
        binding.plan.findings.clear()
    return min(new, default=None)


def _forward(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
    return layer.forward(*args, **kwargs)


class _LateLayer(FrozenLayer):
    """Calls the slots for its entries each time: a sharding wrapper gathers them only then."""

    def __init__(self, base: nn.Module, slots: nn.Module, route: Route, facts: LayerFacts) -> None:
        super().__init__(base)
        inner = cast(Slots, unwrap(slots))
        self.names, self.replaces = inner.names, inner.replaces
        self.route, self.facts = route, facts

    def _use(self, method: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        def use(parts: dict[str, Entry], /, *args: Any, **kwargs: Any) -> R:
            layer = make_layer(self.base, parts, self.route, self.facts)
            layer.stand_for(self)
            return method(layer, *args, **kwargs)

        slots: Any = self.base._modules[SLOTS]
        result: R = slots(use, *args, **kwargs)
        return result

    @never_a_graph(callees=True)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._use(_forward, *args, **kwargs)

    def dense(self, name: str) -> Tensor:
        dense: Tensor = self._use(lambda layer: layer.dense(name).clone())
        return dense  # a clone, since the original is freed on return

    def is_own_product(self, name: str, lookup: bool) -> bool:
        return self._use(Layer.is_own_product, name, lookup)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._use(Layer.product, x, bias)

    def add_bias(self, name: str, y: Tensor) -> Tensor:
        return self._use(Layer.add_bias, name, y)

    def differentiable(self) -> list[Tensor] | None:
        return [] if self.route.wants_gradients else None

    def has_one_matrix(self, name: str) -> bool:
        return False
