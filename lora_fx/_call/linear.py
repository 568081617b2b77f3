"""`LinearLayer`: the usual case, which is factors and nothing else on an `nn.Linear`.

It gives what `Layer` would, in fewer steps. In decode, Python's time is most of a layer's, and
Dynamo takes time for each line that it traces.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

from torch import nn
from torch.nn import functional as F

from .._layers.lowrank import adapted_linear
from .._layers.rules import Rule
from .._routing.beside import has_dropout
from .._routing.products import product
from .._routing.route import Route
from .._routing.spans import LayerFacts
from .._torch.dynamo import never_a_graph, note_reached
from .._value.entries import Entry, Factors
from .frozen import FrozenLayer, Kind
from .layer import Layer


def is_bare(f: Entry | None, base: nn.Module, stacked: bool) -> TypeGuard[Factors]:
    """Whether these are factors alone, that fit the layer. If they do not fit, `Layer` says why."""
    if type(f) is not Factors or f.magnitude is not None or f.bias is not None:
        return False
    a, b = f.a.shape, f.b.shape  # compared by number: Dynamo may trace a comparison of tuples
    fits = len(a) == 2 + stacked and a[-1] == base.in_features and b[-2] == base.out_features
    return fits and a[-2] == b[-1] and f.compute_dtype is None


def has_plain_tensors(base: nn.Module) -> bool:
    """A sharding or offloading library may change this from one call to the next."""
    return type(base._parameters.get("weight")) is nn.Parameter and "bias" in base._parameters


class LinearLayer(Layer):
    kind, names, replaces = Kind(Rule(), is_stock=True), ("weight",), False

    def __init__(self, base: nn.Module, parts: dict[str, Entry], route: Route, facts: LayerFacts):
        self.base, self.parts, self.route, self.facts = base, parts, route, facts
        if route.choice is not None:
            self._fetch_choice()

    @never_a_graph(callees=True)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._enter_forward()
        base: Any = self.base
        f: Any = self.parts[""]
        is_plain = self.foreign is None and has_plain_tensors(base) and not has_dropout(base, f)
        if not is_plain or kwargs or len(args) != 1:
            return self._run(args, kwargs)
        x, route = args[0], self.route
        weight, bias = base._parameters["weight"], base._parameters["bias"]
        if route.choice is None:
            return adapted_linear(x, f, weight, bias)
        y = F.linear(x, weight, bias)
        spans = None if route.extent is None else self._spans(x)
        if spans is None or spans.are_first_axis_of(x):
            return product(x, f, self._choice(), y, spare=True)
        return spans.join(product(spans.split(x), f, self._choice(), spans.split(y), spare=True))


def traced_forward(
    base: Any, f: Factors, general: Callable[[], FrozenLayer], /, *args: Any, **kwargs: Any
) -> Any:
    """The same in an overlay, for one adapter and no dropout, with no object for Dynamo to make.

    `general` makes the layer that does whatever else the model may ask for.
    """
    if kwargs or len(args) != 1:
        return general().forward(*args, **kwargs)
    note_reached()
    return adapted_linear(args[0], f, base._parameters["weight"], base._parameters["bias"])
