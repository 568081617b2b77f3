"""The route that an eager call takes: a private copy of whatever leads to the adapted layers.

The rest of the model is shared. The view outlives the call for as long as autograd holds it, so a
checkpoint's recomputation meets the adapter that it first ran with, and other threads never do.
"""

import functools
from collections import deque
from collections.abc import Callable, Collection
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor, nn

from .._errors import MismatchError
from .._hooks import Hook
from .._model.copies import Copier, alias, attributes, redirect, refill, set_attribute, shallow
from .._model.references import References, caches_of, slot_names
from .._model.tree import SLOTS, plain_class, wrapped_child
from .._torch.dynamo import never_a_graph, uncompiled
from .call import ADAPTED, IN_VIEW, Call, Target, refuse_second_adapter
from .host import LAYER, adapted_class
from .layer import require_gradient_path
from .lazy import Adapted, LazyTensor

if TYPE_CHECKING:
    from .survey import Survey

R = TypeVar("R")
State = dict[str, object]

# For a wrapper whose state must stay in one place: a module that acts for it, with the result of
# the given function in place of the module that it wraps.
STAND_IN: Hook[[nn.Module, Callable[[], nn.Module]], nn.Module] = Hook()

_PLAIN_VALUES = (Tensor, bool, int, float, str, type(None))


# The contents of an object, those of its copy, and the copy's as the call began.
_Mirror = tuple[State, State, State]


class View(Copier):
    """`model` is the adapted model."""

    def __init__(
        self, call: Call, targets: list[Target], survey: "Survey", is_audited: bool
    ) -> None:
        super().__init__(survey.leading)
        self.is_audited, self._survey = is_audited, survey
        self.reached: set[str] = set()  # the paths of the adapted layers that have run
        self.watched: list[tuple[str, nn.Module]] = []  # for the audit: what must not run
        self._call, self._targets = call, {id(target.module): target for target in targets}
        self._layers: dict[int, Adapted | None] = {}
        self._units: list[_Unit] = []
        self._mirrors: dict[int, _Mirror] = {}  # by the id of the copy
        self._replacing: set[int] = set()  # the copies whose layers have replaced tensors
        self.modules: list[nn.Module] = []  # the originals that have been copied
        if len(self._targets) < len(targets):
            raise MismatchError("two of the adapter's keys are one shared layer; keep one of them")
        self.model = self(call.model)

    # Building.

    def make(self, value: object) -> object:
        if id(value) in self._survey.held:
            module = cast(nn.Module, value)
            inner = wrapped_child(module) if len(module._modules) == 1 else None
            acting = None if inner is None else self._stand_in(module, inner)
            return self._copy_module(module) if acting is None else acting
        if type(value) is MethodType and id(value.__self__) in self._targets:
            # A hook library keeps the layer's own forward and calls it once the weights are loaded.
            module = cast(nn.Module, value.__self__)
            if value.__func__ in (type(module).forward, plain_class(module).forward):
                layer = self._layer(module)
                if layer is not None:
                    return layer.forward
        elif (function := uncompiled(value)) is not None:
            if self.is_audited:  # the audit cannot see into a graph
                return self.follow(function)
            if self._call.route is not None and self._call.route.wants_gradients:
                return functools.partial(_checked_call, super().make(value))
        return super().make(value)

    def _stand_in(self, wrapper: nn.Module, inner: str) -> nn.Module | None:
        unit = _Unit(self.follow(getattr(wrapper, inner)))
        self._units.append(unit)
        return STAND_IN.first(wrapper, unit)

    def _layer(self, module: nn.Module) -> Adapted | None:
        key = id(module)
        if key not in self._layers:
            target = self._targets[key]
            if ADAPTED in vars(module):
                refuse_second_adapter(target.path)
            # The layer holds an alias, not the module: the survey counts references to modules.
            self._layers[key] = self._call.layer(target, alias(module, plain_class(module)))
        return self._layers[key]

    def _copy_module(self, module: nn.Module) -> nn.Module:
        """What `Copier` would do, but every call does it for hundreds of modules."""
        twin = self.copies[id(module)] = shallow(module)
        state, follow, children = vars(twin), self.follow, module._modules
        self.modules.append(module)
        for name in self._survey.held[id(module)]:
            if name in state:
                state[name] = follow(state[name])
        if children:
            # The slots stay out: an offloading hook would seek them among the base's weights.
            copied = {name: follow(child) for name, child in children.items() if name != SLOTS}
            state["_modules"] = copied
            self._mirrors[id(copied)] = cast(State, children), copied, copied.copy()
        if isinstance(twin, nn.TransformerEncoder):  # its fused path looks at layer 0 alone
            state["use_nested_tensor"] = False
        state[IN_VIEW] = True
        if id(module) in self._targets:
            self._adapt(self._targets[id(module)], twin)
        self._mirrors[id(twin)] = vars(module), state, state.copy()
        return twin

    def _adapt(self, target: Target, twin: nn.Module) -> None:
        state, layer = vars(twin), self._layer(target.module)
        state.update(self._call.attributes(target))
        if layer is None:
            return
        needs_values = target.path.rpartition(".")[2] in self._survey.handed_on
        layer.prepare_view(twin, self.reached, needs_values)
        if "forward" not in state:
            state["forward"] = layer.forward
        elif not self._leads_on(given := self._call.given_forward(target.module)):
            layer.use_as_base(given)
            state["forward"] = layer.forward
        state[LAYER] = layer
        cls = adapted_class(type(twin), layer.names, self._survey.classes)
        object.__setattr__(twin, "__class__", cls)
        if layer.replaces:
            self._replacing.add(id(twin))

    def _leads_on(self, forward: object) -> bool:
        return id(forward) in self.leading or id(getattr(forward, "__self__", None)) in self.leading

    def seal(self) -> None:
        """Note what the other copies hold now, and let go of the original modules."""
        self._others: list[tuple[object, object, list[object]]] = []
        for original, twin in self.filled:
            if isinstance(twin, dict):
                self._mirrors[id(twin)] = cast(State, original), twin, dict(twin)
            elif _has_only_a_dict(twin):
                self._mirrors[id(twin)] = vars(original), vars(twin), vars(twin).copy()
            elif not isinstance(twin, (CellType, FunctionType, functools.partial)):
                self._others.append((original, twin, _items(twin)))
        for unit in self._units:
            unit.find_mirrors(self._mirrors)
        if self.is_audited:
            self.watched = [(self._call.facts(t).path, t.module) for t in self._targets.values()]
            paths, originals = {path for path, _ in self.watched}, self._call.originals()
            self.watched += [(path, originals[path]) for path in paths & originals.keys()]
        self._originals = {id(original): original for original, _ in self.filled}
        self._targets, self.filled, self.modules = {}, [], []

    @never_a_graph(callees=True)
    def method(self, function: Callable[..., R]) -> Callable[..., R]:
        """The function, with the view in place of whatever of the model it holds."""
        if id(function) not in self.copies and not _may_hold_modules(function):
            return function
        if id(function) in self.copies:
            return cast(Callable[..., R], self.copies[id(function)])
        return redirect(function, self.copies, in_place=False)

    def after_first_forward(self, then: Callable[[], None]) -> None:
        state, forward = vars(self.model), self.model.forward
        had_its_own = "forward" in state

        @functools.wraps(forward)
        def once(*args: object, **kwargs: object) -> object:
            result = forward(*args, **kwargs)
            if not torch.compiler.is_compiling():
                restore()
                then()
            return result

        def restore() -> None:
            if state.get("forward") is once:
                state.update(forward=forward) if had_its_own else state.pop("forward")

        state["forward"], self._restore = once, restore

    _restore: Callable[[], None] | None = None

    # Afterwards.

    def write_back(self) -> None:
        """What the model's own code stored on a copy, or deleted from it, belongs to the model."""
        if self._restore is not None:
            self._restore()
        changed = [
            (key, (original, copy, before))
            for key, (original, copy, before) in self._mirrors.items()
            if not _same(copy.values(), before.values())
            # A module's last key is ours, so a change of its keys also moves its values.
            or (IN_VIEW not in before and not _same(copy, before))
        ]
        # The call may have swapped a module out. It has to live until its copies are traced back.
        alive = [ref() for ref in self._survey.modules.values()] if changed else []
        caches = caches_of(type(self._call.model))
        for key, (original, copy, before) in changed:
            for name, value in copy.items():
                # Tensors derived from the adapter's, such as an LSTM's, stay with the call.
                is_derived = key in self._replacing and isinstance(value, (Tensor, list, tuple))
                is_new = name not in before or before[name] is not value
                if is_new and not is_derived and name not in caches:
                    original[self._unadapted(name)] = self._unadapted(value)
            for name in before.keys() - copy.keys():
                original.pop(self._unadapted(name), None)
        for holder, twin, items in self._others:
            if not _same(_items(twin), items):
                refill(holder, twin, self._unadapted)
                for name, value in attributes(twin).items():
                    set_attribute(holder, name, self._unadapted(value))
        del alive
        if self.is_audited:  # a first call may have filled a table with the model's own layers
            self._unadapted(self._call.model)

    def _unadapted(self, value: R) -> R:
        """The value with the model's own objects in place of the view's, which hold the adapter."""
        if isinstance(value, _PLAIN_VALUES) and not isinstance(value, LazyTensor):
            return value
        found = References([value], self._ways_back).objects
        lazy = {key: t.source for key, t in found.items() if type(t) is LazyTensor}
        tensors = {key: layer.own(name) for key, (layer, name) in lazy.items()}
        if not tensors and found.keys().isdisjoint(self._ways_back):
            return value
        return redirect(value, self._ways_back | tensors, in_place=True)

    @functools.cached_property
    def _ways_back(self) -> dict[int, object]:
        originals = self._originals | {key: ref() for key, ref in self._survey.modules.items()}
        back = {id(twin): originals[key] for key, twin in self.copies.items() if key in originals}
        for key in self._layers:
            if forward := self._mirrors[id(self.copies[key])][2].get("forward"):
                back[id(forward)] = getattr(originals[key], "forward", None)
        return back


class _Unit:
    """Gives a wrapper's stand-in the view of the module inside it.

    A sharding wrapper sets tensors on the original modules as it is entered, after the view was
    made. So each time, the copies inside it take those tensors over.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._mirrors = module, list[_Mirror]()

    def find_mirrors(self, mirrors: dict[int, _Mirror]) -> None:
        pending: list[nn.Module | None] = [self._module]
        while pending:
            if (module := pending.pop()) is not None and id(module) in mirrors:
                self._mirrors.append(mirrors[id(module)])
                pending += module._modules.values()

    @never_a_graph(callees=True)
    def __call__(self) -> nn.Module:
        for original, copy, before in self._mirrors:
            for name, value in original.items():
                if isinstance(value, Tensor):
                    copy[name] = before[name] = value
        return self._module


def _may_hold_modules(function: object) -> bool:
    """A method that was defined in a class holds none, though a decorator gives it a closure."""
    return not isinstance(function, FunctionType) or "<locals>" in function.__qualname__


def _same(first: Collection[object], second: Collection[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _has_only_a_dict(value: object) -> bool:
    special = (list, set, deque, FunctionType, functools.partial)
    return (
        hasattr(value, "__dict__")
        and not isinstance(value, special)
        and not slot_names(type(value))
    )


def _items(value: object) -> list[object]:
    return [*(value if isinstance(value, (list, set, deque)) else ()), *attributes(value).values()]


def _checked_call(compiled: Callable[..., R], /, *args: object, **kwargs: object) -> R:
    require_gradient_path()  # a layer inside a graph cannot look at the call stack
    return compiled(*args, **kwargs)
