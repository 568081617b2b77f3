"""`Logits`: what a model's head returns while log-probabilities are wanted, in place of values.

Models cap, scale, mask or cut their logits after the head, each in its own code. That code runs as
usual, on a tensor that only notes each step. The steps are then done to a few tokens at a time.
A step that is not known to treat each token alone gets all the values, so it too is exact.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._layers.matmul import take
from .._routing.choice import Choice
from .._routing.route import Route
from .._routing.spans import LayerFacts
from .._torch.dynamo import dispatch_item_access
from .call import make_layer
from .conventions import Method
from .layer import Layer
from .lazy import METADATA

Step = tuple[Method, tuple[Any, ...], Mapping[str, Any]]  # `func(logits, *args, **kwargs)`


def _named(names: str) -> tuple[object, ...]:
    homes = Tensor, torch, F
    found = [getattr(home, name, None) for home in homes for name in names.split()]
    return tuple(filter(callable, found))


_ELEMENTWISE = _named(
    "add sub mul div true_divide neg tanh sigmoid clamp masked_fill float double to contiguous "
    "clone __add__ __radd__ __sub__ __mul__ __rmul__ __truediv__"
)
_SLICING, _SETTING = _named("__getitem__"), _named("__setitem__")
_WRITES = _SETTING + _named(
    "add_ sub_ mul_ div_ tanh_ clamp_ masked_fill_ __iadd__ __isub__ __imul__ __itruediv__"
)
_COMMUTING = _named("add mul __add__ __mul__")


class Head:
    """A head, and the (rows, tokens, width) input that the model has called it with."""

    def __init__(self, module: nn.Module, forward: Method, layer: Layer | None, x: Tensor) -> None:
        """`layer` is given if the adapter's part in the head differs by row or by token."""
        self.module = module  # a layer does not keep its twin alive, and backward needs it
        self.forward, self.layer, self.x = forward, layer, x
        self.values: Tensor | None = None
        self.device, self.grad = x.device.type, torch.is_grad_enabled()
        self.autocast = (
            torch.get_autocast_dtype(self.device),
            torch.is_autocast_enabled(self.device),
        )

    def whole(self) -> Tensor:
        if self.values is None:
            with torch.autocast(self.device, *self.autocast):
                self.values = self.forward(self.x)
        return self.values

    def inputs(self, places: Tensor) -> Tensor:
        return take(self.x.flatten(0, 1), places).unsqueeze(0)

    def at(self, places: Tensor, x: Tensor) -> Tensor:
        """The output for `x`, which is `inputs(places)`: one row of those tokens."""
        forward, layer = self.forward, self.layer
        if layer is not None and layer.route.extent is not None:
            route = _route_of(layer.route, places, self.x.shape[1])
            own = make_layer(layer.base, layer.parts, route, LayerFacts(layer.facts.path))
            own.stand_for(layer)
            forward = own.forward
        with torch.autocast(self.device, *self.autocast):
            y: Tensor = forward(x)
        return y


def _route_of(route: Route, places: Tensor, tokens: int) -> Route:
    assert route.choice is not None
    assert route.extent is not None
    spans = places if route.by_token else places // tokens
    choice = route.choice_on(places.device).map_spans(lambda values: take(values, spans))
    if choice.ids is None and route.stacked:  # row i takes slot i
        choice = Choice(spans, choice.on, choice.strength)
    chosen = Route(choice, route.slots, route.extent.new_empty(1, places.shape[0]))
    chosen.wants_gradients = route.wants_gradients
    return chosen


class Logits(Tensor):
    head: Head
    steps: tuple[Step, ...]
    sliced: "Logits | None"  # what this is a slice of, which a write to it has to reach
    all_values: Tensor | None  # once something has needed them

    def whole(self) -> Tensor:
        if self.all_values is None:
            source = self.head if self.sliced is None else self.sliced
            steps = self.steps if self.sliced is None else self.steps[-1:]
            with torch.set_grad_enabled(self.head.grad):  # the first to ask may only be looking
                self.all_values = after(steps, source.whole())
        return self.all_values

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _COMMUTING and len(args) == 2 and not kwargs and not isinstance(args[0], Logits):
            args = args[::-1] if isinstance(args[0], Tensor) else args
        first, rest = args[0] if args else None, tuple(args[1:])
        if isinstance(first, Logits) and first.all_values is None:
            head, steps = first.head, (*first.steps, (func, rest, kwargs))
            if func in METADATA:
                place = torch.zeros(1, dtype=torch.long, device=head.x.device)
                one = after(first.steps, head.at(place, head.inputs(place)))
                return func(one.expand(*head.x.shape[:2], -1), *rest, **kwargs)
            if torch.is_grad_enabled() == head.grad and _treats_tokens_alike(func, rest, kwargs):
                if func not in _WRITES:
                    return deferred(head, steps, first if func in _SLICING else None)
                if first.sliced is None:
                    first.steps = steps
                    return first
        return func(*map(_whole, args), **{name: _whole(value) for name, value in kwargs.items()})


def deferred(head: Head, steps: tuple[Step, ...] = (), sliced: Logits | None = None) -> Logits:
    # A custom autograd function takes it as it is, and then fails in backward for its shape.
    logits = head.x[:0, 0, 0].as_subclass(Logits)
    logits.head, logits.steps, logits.sliced, logits.all_values = head, steps, sliced, None
    dispatch_item_access(logits)
    return logits


def after(steps: Sequence[Step], values: Tensor) -> Tensor:
    for func, args, kwargs in steps:
        values = values.clone() if func in _WRITES else values
        result = func(values, *args, **kwargs)
        values = values if func in _WRITES else result
    return values


def _treats_tokens_alike(func: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if func in _SLICING or func in _SETTING:
        key = args[0] if isinstance(args[0], tuple) else (args[0],)
        leading = [i for i in key[:-1] if i is ... or (isinstance(i, slice) and i == slice(None))]
        if len(leading) < len(key) - 1 or not (... in leading or len(leading) == 2):
            return False
        return isinstance(key[-1], slice) if func in _SLICING else isinstance(args[1], (int, float))
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if "out" in kwargs or any(isinstance(tensor, Logits) for tensor in tensors):
        return False
    are_shared = all(t.ndim <= 3 and all(size == 1 for size in t.shape[:-1]) for t in tensors)
    return are_shared and (func in _ELEMENTWISE or func in _WRITES)


def _whole(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_whole(item) for item in value])
    return value.whole() if isinstance(value, Logits) else value
