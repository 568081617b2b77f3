"""The module that a layer's update sits beside: its own tensors, and running its own forward."""

import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from .._layers.quantized import is_quantized_linear
from .._layers.rules import ON_REGISTER, OPAQUE, Rule, find_rule
from .._model.copies import shallow
from .._model.tree import SLOTS, plain_class
from .._torch.constant import class_constant
from .._torch.dynamo import begin_overlay, end_overlay, overlay
from .lazy import Adapted, LazyTensor, eager_lazy, traced_lazy

Classes = dict[tuple[type, tuple[str, ...]], type[nn.Module]]
LAYER = "_lora_fx_layer"  # in a view: what gives an adapted module's lazy tensors
_VALUES = "_lora_fx_values"  # while that module's own forward runs: the tensors that it is to see
_CLASSES: Classes = {}


class Kind(NamedTuple):
    """What is known about a class of module."""

    rule: Rule | None
    is_stock: bool  # whether it has the forward that its rule knows
    is_linear: bool  # whether that is the forward of `nn.Linear`


_KINDS: list[Kind] = []


class _Kinds:
    """Has each of `_KINDS` as an attribute, which Dynamo reads when it is asked for, and guards.

    It cannot guard on an object that a constant function returns, and it reads a list only once in
    a trace, so it would miss a kind that is first met later in that trace.
    """


@class_constant
def _kind_name(cls: type) -> str:
    rule, is_stock = find_rule(cls)
    forward = getattr(getattr(cls, "_lora_fx_class", cls), "forward", None)
    kind = Kind(rule, is_stock, forward is nn.Linear.forward and type(rule) is Rule)
    if kind not in _KINDS:
        _KINDS.append(kind)
    name = f"kind_{_KINDS.index(kind)}"
    setattr(_Kinds, name, _KINDS[_KINDS.index(kind)])
    return name


ON_REGISTER.append(vars(_kind_name)["cache_clear"])


def kind_of(module: nn.Module) -> Kind:
    kind: Kind = getattr(_Kinds, _kind_name(type(module)))
    return Kind(OPAQUE, True, False) if kind.rule is None and is_quantized_linear(module) else kind


def adapted_class(cls: type[nn.Module], names: tuple[str, ...], own: Classes) -> type[nn.Module]:
    """`cls` with a property for each of these tensors, which makes the lazy one when it is read.

    A lazy tensor that lay ready on a copy of the same class would be an input of any compiled
    block that reads it, and Dynamo's probing of an input builds it. Dynamo also fixes the shape of
    all that it finds on one of torch's own classes, so each number of rows would compile again.
    """
    if (known := _CLASSES.get((cls, names))) is not None:
        return known
    # A parametrized layer's class holds the layer, so it goes in the model's `own` cache.
    classes = own if any(isinstance(getattr(cls, n, None), property) for n in names) else _CLASSES
    if (cls, names) not in classes:
        members: dict[str, object] = {name: _lazy_property(name) for name in names}
        members["__setattr__"] = _sharing_settings(cls)
        if not cls.__module__.startswith("torch."):  # libraries look their classes up by name
            members |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        classes[cls, names] = type(cls.__name__, (cls,), {**members, _VALUES: None})
    return classes[cls, names]


def _sharing_settings(cls: type[nn.Module]) -> Callable[[nn.Module, str, Tensor], None]:
    """A parent may set a stride or a mode just before its call, and `base` is what then runs."""

    def write(module: nn.Module, name: str, value: Tensor) -> None:
        cls.__setattr__(module, name, value)
        if _is_setting(value) and not isinstance(getattr(type(module), name, None), property):
            setattr(getattr(module, LAYER).base, name, value)

    return write


def _is_setting(value: object) -> bool:
    """Anything else may hold the adapter, and so waits for the view to write it back."""
    if isinstance(value, (tuple, list)):
        return all(_is_setting(item) for item in value)
    return value is None or isinstance(value, (bool, int, float, str))


def _lazy_property(name: str) -> property:
    def read(module: nn.Module) -> object:
        values = getattr(module, _VALUES)
        return getattr(module, LAYER).lazy(name) if values is None else values[name]

    def write(module: nn.Module, value: object) -> None:
        module.__dict__[name] = value  # as the hook of a pruned or normalised layer does

    return property(read, write, lambda module: module.__dict__.pop(name))


class Host:
    """`base` has the module's own attributes: it is an alias of it, or under Dynamo the module."""

    # Set by a subclass: the module's tensors that the adapter changes, and whether it replaces any.
    names: tuple[str, ...]
    replaces: bool

    foreign: Callable[..., object] | None = None
    _twin: weakref.ref[nn.Module] | None = None
    _computed: dict[str, Tensor | None] | None = None
    _reached: set[str] | None = None
    _needs_values = False

    def __init__(self, base: nn.Module) -> None:
        self.base, self.kind = base, kind_of(base)

    def prepare_view(self, twin: nn.Module, reached: set[str], needs_values: bool) -> None:
        """`twin` is the module's copy in a view. `reached` collects the paths that have run."""
        self._reached, self._needs_values, base = reached, needs_values, self.base
        has_children = len(base._modules) > (SLOTS in base._modules)
        # Stock layers, which are most, run on the alias. Other code may look at the adapted
        # children or tensors, or at a weight that a hook has just set, and the twin has those.
        if self.replaces or not self.kind.is_stock or has_children or base._forward_pre_hooks:
            self._twin = weakref.ref(twin)  # it holds this object, and a cycle would hold tensors

    def prepare_overlay(self) -> list[str]:
        """Keep the tensors that the overlay will hide and no table has. Return their names."""
        base = self.base
        names = [n for n in self.names if n not in base._parameters and n not in base._buffers]
        if self._computed is None:
            self._computed = {}
        for name in names:
            if not isinstance(tensor := getattr(base, name, None), LazyTensor):
                self._computed[name] = tensor
        return names

    def use_as_base(self, forward: Callable[..., object]) -> None:
        """Add the update to this forward, which the module was given and which ignores it."""
        self.foreign = forward

    def share_host(self, other: "Host") -> None:
        self.foreign, self._twin = other.foreign, other._twin
        self._computed, self._reached = other._computed, other._reached

    @property
    def module(self) -> nn.Module:
        """The module as its own forward should see it."""
        if self._twin is None:
            return self.base
        twin = self._twin()
        return shallow(self.base) if twin is None else twin

    def own(self, name: str) -> Tensor | None:
        """The module's tensor as it is without the adapter."""
        base = self.base
        if name in base._parameters:
            return base._parameters[name]
        if name in base._buffers:
            return base._buffers[name]
        if self._computed is not None:
            return self._computed[name] if name in self._computed else getattr(base, name, None)
        state = self.module.__dict__
        return cast(Tensor | None, state[name] if name in state else getattr(base, name, None))

    def lazy(self, name: str) -> Tensor:
        """The tensor as code outside the layer sees it: with the adapter folded in."""
        layer = cast(Adapted, self)
        if not torch.compiler.is_dynamo_compiling():
            return eager_lazy(layer, name)
        needs_values = self._needs_values and torch.is_grad_enabled()
        return traced_lazy(layer, name, torch.empty(0), needs_values)

    def run_forward(
        self, values: Mapping[str, object], args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        """The module's own forward, on `values` for those tensors and on its own for the rest."""
        module = self.module
        # A foreign forward may still get to the layer, by a global, and then must find the base.
        forward = self.foreign
        if forward is None:
            forward, args = plain_class(module).forward, (module, *args)
        if self._twin is None and self._computed is None:
            return forward(*args, **kwargs)
        values = {name: values[name] if name in values else self.own(name) for name in self.names}
        if torch.compiler.is_dynamo_compiling():
            try:
                begin_overlay()
                overlay(module, values if self._twin is None else {_VALUES: values})
                return forward(*args, **kwargs)
            finally:
                end_overlay()
        state = vars(module)
        if LAYER not in state:  # the view is gone, and this is a copy for the one run
            state.update(values)
            return forward(*args, **kwargs)
        outer, state[_VALUES] = state.get(_VALUES), values
        try:
            return forward(*args, **kwargs)
        finally:
            del state[_VALUES]
            state.update({} if outer is None else {_VALUES: outer})
