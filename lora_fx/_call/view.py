"""The route that an eager call takes: a private copy of whatever leads to the adapted layers.

The rest of the model is shared. The view outlives the call for as long as autograd holds it, so a
checkpoint's recomputation meets the adapter that it first ran with, and other threads never do.
"""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import nn

from .._errors import MismatchError
from .._libraries import first
from .._model.copies import Copier, alias, redirect, shallow
from .._model.placements import PLACEMENTS
from .._model.references import caches_of, can_copy
from .._model.tree import SLOTS, plain_class, unwrap, wrapped_child
from .._torch.dynamo import never_a_graph, uncompiled
from .call import ADAPTED, IN_VIEW, Call, Target, refuse_second_adapter
from .host import LAYER, adapted_class
from .layer import require_gradient_path
from .lazy import Adapted
from .mirrors import Mirrors, Refreshed, unadapted
from .requests import refuse_requests

if TYPE_CHECKING:
    from .survey import Survey

R = TypeVar("R")
# A module's class, its attributes, and its children's names and ids: references would be counted.
Source = tuple[type, dict[str, object], list[str | int]]


class View(Copier):
    """`model` is the adapted model."""

    def __init__(
        self, call: Call, targets: list[Target], survey: "Survey", is_audited: bool
    ) -> None:
        super().__init__(survey.leading)
        self.is_audited, self.survey = is_audited, survey
        self.reached: set[str] = set()  # the paths of the adapted layers that have run
        self._call, self._targets = call, {id(target.module): target for target in targets}
        self.layers: dict[int, Adapted | None] = {}  # by the id of the original module
        self.has_changed = False  # whether the call has stored anything on the copies
        self._mirrors, self._wrapped = Mirrors(), list[Refreshed]()
        self.modules: list[nn.Module] = []  # the originals that have been copied
        self.sources: list[Source] = []  # each as it was then, whatever other threads did later
        if len(self._targets) < len(targets):
            raise MismatchError("two of the adapter's keys are one shared layer; keep one of them")
        self._steerable = set(map(id, call.steerable()))
        self.model = self(call.model)

    # Building.

    def make(self, value: object) -> object:
        if id(value) in self.survey.held and isinstance(value, nn.Module):
            inner = wrapped_child(value) if len(value._modules) == 1 else None
            acting = None if inner is None else self._stand_in(value, inner)
            return self._copy_module(value) if acting is None else acting
        if not can_copy(type(value)):  # it has taken the id of an object that the survey saw
            return value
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
                return functools.partial(_checked_call, cast(FunctionType, super().make(value)))
        return super().make(value)

    def _stand_in(self, wrapper: nn.Module, inner: str) -> nn.Module | None:
        inside = Refreshed()
        acting = first(p.stand_in(wrapper, inside) for p in PLACEMENTS)
        if acting is not None:
            self.copies[id(wrapper)] = acting
            inside.twin = self.follow(getattr(wrapper, inner))
            self._wrapped.append(inside)
        return acting

    def _layer(self, module: nn.Module) -> Adapted | None:
        key = id(module)
        if key not in self.layers:
            target = self._targets[key]
            if ADAPTED in vars(module):
                refuse_second_adapter(target.path)
            # The layer holds an alias, not the module: the survey counts references to modules.
            cls = type(module) if "parametrizations" in module._modules else plain_class(module)
            self.layers[key] = self._call.layer(target, alias(module, cls))
        return self.layers[key]

    def _copy_module(self, module: nn.Module) -> nn.Module:
        """What `Copier` would do, but every call does it for hundreds of modules."""
        key, follow, seen = id(module), self.follow, vars(module).copy()
        twin = self.copies[key] = shallow(module, seen)
        state, children = vars(twin), seen["_modules"].copy()
        self.modules.append(module)
        self.sources.append((type(twin), seen, [*children, *map(id, children.values())]))
        for name in self.survey.held[key]:
            if name in state:
                state[name] = follow(state[name])
        if children:
            # The slots stay out: an offloading hook would seek them among the base's weights.
            copied = {name: follow(child) for name, child in children.items() if name != SLOTS}
            state["_modules"] = copied
            self._mirrors.add(seen["_modules"], copied)
            if isinstance(twin, nn.TransformerEncoder):  # its fused path looks at layer 0 alone
                state["use_nested_tensor"] = False
        if hasattr(type(twin), "__del__"):
            object.__setattr__(twin, "__class__", _without_finalizer(cast(type, type(twin))))
        state[IN_VIEW] = True
        if key in self._targets:
            self._adapt(self._targets[key], twin)
        if key in self._steerable:
            refuse_requests(twin)
        self._mirrors.modules[id(twin)] = vars(module), state, state.copy()
        return twin

    def _adapt(self, target: Target, twin: nn.Module) -> None:
        state, layer = vars(twin), self._layer(target.module)
        state.update(self._call.attributes(target))
        if layer is None:
            return
        handed_on = self.survey.handed_on
        needs_values = bool(handed_on) and target.path.rpartition(".")[2] in handed_on
        layer.prepare_view(twin, self.reached, needs_values)
        if "forward" not in state:
            state["forward"] = layer.forward
        elif not self._leads_on(self._call.given_forward(target.module)):
            layer.use_as_base(self._call.foreign_forward(target.module))
            state["forward"] = layer.forward
        state[LAYER] = layer
        cls = adapted_class(type(twin), layer.names, self.survey.classes)
        object.__setattr__(twin, "__class__", cls)
        if layer.replaces:
            self._mirrors.replacing.add(id(twin))

    def _leads_on(self, forward: object) -> bool:
        return id(forward) in self.leading or id(getattr(forward, "__self__", None)) in self.leading

    def seal(self) -> None:
        """Note what the other copies hold now, and let go of the original modules."""
        for original, twin in self.filled:
            self._mirrors.add(original, twin)
        for inside in self._wrapped:
            inside.connect(self._mirrors)
        self._originals = {id(original): original for original, _ in self.filled}
        self._targets, self.filled, self.modules, self.sources = {}, [], [], []

    def close(self) -> None:
        """Let go of the call, and so of the model, while the view waits for another."""
        del self._call
        self.reached.clear()

    def reopen(self, call: Call, modules: list[nn.Module]) -> None:
        self._call, self.modules = call, modules

    # Using.

    @never_a_graph(callees=True)
    def method(self, function: Callable[..., R]) -> Callable[..., R]:
        """The function, with the view in place of whatever of the model it holds."""
        if id(function) in self.copies:
            return cast(Callable[..., R], self.copies[id(function)])
        # A method that was defined in a class holds no module, even if it has a closure.
        if isinstance(function, FunctionType) and "<locals>" not in function.__qualname__:
            return function
        return redirect(function, self.copies, in_place=False)

    def write_back(self) -> None:
        model = self._call.model
        self.has_changed = self._mirrors.write_back(self._ways_back, caches_of(type(unwrap(model))))
        if torch.is_grad_enabled():
            self._mirrors.write_through()
        if self.is_audited:  # a first call may have filled a table with the model's own layers
            unadapted(model, self._ways_back())

    def _ways_back(self) -> dict[int, object]:
        originals = self._originals | {key: ref() for key, ref in self.survey.modules.items()}
        back = {id(twin): originals[key] for key, twin in self.copies.items() if key in originals}
        for key in self.layers:
            _, _, installed = self._mirrors.modules[id(self.copies[key])]
            if "forward" in installed:
                back[id(installed["forward"])] = getattr(originals[key], "forward", None)
        return back


@functools.cache
def _without_finalizer(cls: type) -> type:
    """A copy that is dropped must not release what it shares with the model."""
    return type(cls.__name__, (cls,), {"__del__": lambda _: None})


def _checked_call(compiled: Callable[..., R], /, *args: object, **kwargs: object) -> R:
    require_gradient_path()  # a layer inside a graph cannot look at the call stack
    return compiled(*args, **kwargs)
