"""`FrozenLayer`: the module beneath an update, with its own tensors and its own forward."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._layers.quantized import is_quantized_linear
from .._layers.rules import ON_REGISTER, OPAQUE, Rule, find_rule
from .._model.tree import SLOTS, plain_class
from .._torch.constant import class_constant
from .._torch.dynamo import begin_overlay, end_overlay, overlay
from .._view.stores import Stores
from .._view.twins import alike, make_twin, own
from .lazy import LazySource, LazyTensor, eager_lazy, traced_lazy


class Kind(NamedTuple):
    """What is known about a class of module."""

    rule: Rule | None
    is_stock: bool  # whether it has the forward that its rule knows


_KINDS: list[Kind] = []


class _Kinds:
    """Has each of `_KINDS` as an attribute, which Dynamo reads when it is asked for, and guards.

    It cannot guard on an object that a constant function returns, and it reads a list only once in
    a trace, so it would miss a kind that is first met later in that trace.
    """


@class_constant
def _kind_name(cls: type) -> str:
    if (kind := Kind(*find_rule(cls))) not in _KINDS:
        _KINDS.append(kind)
    name = f"kind_{_KINDS.index(kind)}"
    setattr(_Kinds, name, _KINDS[_KINDS.index(kind)])
    return name


@class_constant
def is_linear_class(cls: type) -> bool:
    """Whether it has the forward and the rule of `nn.Linear`."""
    forward = getattr(getattr(cls, "_lora_fx_class", cls), "forward", None)
    return forward is nn.Linear.forward and type(find_rule(cls)[0]) is Rule


ON_REGISTER.extend(vars(cached)["cache_clear"] for cached in (_kind_name, is_linear_class))


class FrozenLayer(LazySource):
    """`base` is the model's own module. A subclass adds the update."""

    names: tuple[str, ...]  # of the module's tensors that the adapter changes
    replaces: bool  # whether the adapter holds values for some of them, and not just an update
    foreign: Any = None  # a forward that was set on the module and ignores it, to run as the base

    # In a view.
    reached: set[str] | None = None  # collects the paths of the layers that have run
    needs_values = False  # whether a custom autograd function may be given the lazy tensors
    _twin: weakref.ref[nn.Module] | None = None
    # In an overlay: the module's tensors that it hides, and that none of the module's tables has.
    hidden: dict[str, Tensor | None] | None = None

    def __init__(self, base: nn.Module) -> None:
        kind: Kind = getattr(_Kinds, _kind_name(type(base)))
        is_opaque = kind.rule is None and is_quantized_linear(base)
        self.base, self.kind = base, Kind(OPAQUE, True) if is_opaque else kind

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def run_on(self, twin: nn.Module) -> None:
        """A stock layer's forward runs on the module. Any other may need what its twin has."""
        base = self.base
        has_children = len(base._modules) > (SLOTS in base._modules)
        if self.replaces or not self.kind.is_stock or has_children:
            self._twin = weakref.ref(twin)  # it holds this object, and a cycle would hold tensors

    def keep_hidden(self) -> list[str]:
        """Before an overlay, keep the tensors that it will hide. Return their names."""
        base, names = self.base, []
        if self.hidden is None:
            self.hidden = {}
        for name in self.names:
            if name not in base._parameters and name not in base._buffers:
                names.append(name)
                if not isinstance(tensor := getattr(base, name, None), LazyTensor):
                    self.hidden[name] = tensor
        return names

    def stand_for(self, other: "FrozenLayer") -> None:
        """Take the place of another layer for the same module, in its view or its overlay."""
        self.foreign, self._twin = other.foreign, other._twin
        self.hidden, self.reached = other.hidden, other.reached

    @property
    def module(self) -> nn.Module:
        """The module as its own forward should see it."""
        twin = None if self._twin is None else self._twin()
        return self.base if twin is None else twin

    def own(self, name: str) -> Tensor | None:
        """The module's tensor as it is without the adapter."""
        base = self.base
        if name in base._parameters:
            return base._parameters[name]
        if name in base._buffers:
            return base._buffers[name]
        kept = own(self.module) if self.hidden is None else self.hidden
        tensor: Tensor | None = kept[name] if name in kept else getattr(base, name, None)
        return tensor

    def lazy(self, name: str) -> Tensor:
        """The tensor as code outside the layer sees it: with the adapter folded in."""
        if not is_dynamo_compiling():
            return eager_lazy(self, name)
        needs_values = self.needs_values and torch.is_grad_enabled()
        return traced_lazy(self, name, torch.empty(0), needs_values)

    def run_forward(
        self, values: Mapping[str, Tensor | None], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        """The module's own forward, on `values` for those tensors and on its own for the rest."""
        module = self.module
        if self._twin is None and self.hidden is None:
            return self._forward_on(module, args, kwargs)
        values = {name: values[name] if name in values else self.own(name) for name in self.names}
        if not is_dynamo_compiling():
            given = _GivenTensors(self, values)
            twin = (
                make_twin(module, (), given, Stores())
                if module is self.base
                else alike(module, given)
            )
            return self._forward_on(twin, args, kwargs)
        try:
            begin_overlay()
            if self._twin is None:
                overlay(module, tuple(values), tuple(values.values()))
            else:
                overlay(module, ("_lora_fx_layer",), (_GivenTensors(self, values),))
            return self._forward_on(module, args, kwargs)
        finally:
            end_overlay()

    def _forward_on(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        if self.foreign is not None:
            return self.foreign(*args, **kwargs)
        return plain_class(self.base).forward(module, *args, **kwargs)


class _GivenTensors:
    """The layer of a twin on which a module's own forward runs. It gives tensors as they are."""

    def __init__(self, layer: FrozenLayer, values: Mapping[str, Tensor | None]) -> None:
        self.base, self.names, self.replaces = layer.base, layer.names, layer.replaces
        self._layer, self._values = layer, values

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._layer.forward(*args, **kwargs)

    def lazy(self, name: str) -> Tensor | None:
        return self._values[name]
