"""Ways in which a model can reach a layer. Each makes, from the layer, something to call it by."""

import dataclasses
import functools
import itertools
import sys
import threading
import types
import weakref
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple

from torch import nn
from torch.nn import functional as F

TABLE = {}


class Box:
    def __init__(self, item):
        self.item = item

    def run(self, x):
        return self.item(x)


class Slotted:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item

    def __call__(self, x):
        return self.item(x)


@dataclasses.dataclass(frozen=True)
class Frozen:
    item: object


class Outside(nn.Module):
    """A module that is not in the model's tree."""

    def __init__(self, item):
        super().__init__()
        self.items = [item]

    def forward(self, x):
        return self.items[0](x)


def call(item, x):
    return item(x)


def through(holder, take):
    return functools.partial(lambda held, x: take(held)(x), holder)


def cycle(item):
    box = Box(item)
    box.itself = box
    return through(box, lambda held: held.itself.item)


def attribute_of_function(item):
    def run(x):
        return run.item(x)

    run.item = item
    return run


Pair = namedtuple("Pair", "item other")

# From the layer itself to a callable.
FIRST_STEPS = {
    "layer": lambda layer: layer,
    "forward": lambda layer: layer.forward,
    "__call__": lambda layer: layer.__call__,
    "weight": lambda layer: lambda x: F.linear(x, layer.weight, layer.bias),
    "transposed weight": lambda layer: lambda x: x @ layer.weight.T + layer.bias,
    "weak reference": lambda layer: through(weakref.ref(layer), lambda held: held()),
}
# From any callable to another.
FOLLOWED = {
    "object": lambda item: through(Box(item), lambda held: held.item),
    "bound method": lambda item: Box(item).run,
    "slots": Slotted,
    "frozen dataclass": lambda item: through(Frozen(item), lambda held: held.item),
    "namespace": lambda item: through(types.SimpleNamespace(item=item), lambda held: held.item),
    "list": lambda item: through([0, item], lambda held: held[1]),
    "named tuple": lambda item: through(Pair(item, 0), lambda held: held.item),
    "deque": lambda item: through(deque([item]), lambda held: held[0]),
    "dict": lambda item: through({"k": item}, lambda held: held["k"]),
    "ordered dict": lambda item: through(OrderedDict(k=item), lambda held: held["k"]),
    "default dict": lambda item: through(defaultdict(int, k=item), lambda held: held["k"]),
    "user dict": lambda item: through(UserDict(k=item), lambda held: held["k"]),
    "mapping proxy": lambda item: through(types.MappingProxyType({0: item}), lambda held: held[0]),
    "key": lambda item: through({item: 0}, lambda held: next(iter(held))),
    "set": lambda item: through({item}, lambda held: next(iter(held))),
    "builtin method": lambda item: through({0: item}.get, lambda held: held(0)),
    "partial": lambda item: functools.partial(call, item),
    "keyword": lambda item: functools.partial(lambda x, item: item(x), item=item),
    "closure": lambda item: lambda x: item(x),
    "default": lambda item: lambda x, item=item: item(x),
    "function attribute": attribute_of_function,
    "cycle": cycle,
    "module outside the tree": Outside,
}


def in_a_global(item):
    key = len(TABLE)
    TABLE[key] = item
    return lambda x: TABLE[key](x)


def in_a_class(item):
    return type("Holder", (), {"items": [item], "__call__": lambda self, x: self.items[0](x)})()


def by_a_computed_name(item):
    """No reading of the code shows this one."""
    key = len(TABLE)
    TABLE[key] = item
    return lambda x: getattr(sys.modules[__name__], "table".upper())[key](x)


def in_a_thread_local(item):
    local = threading.local()
    local.item = item
    return through(local, lambda held: held.item)


# No copy can follow these, though they show without a call.
VISIBLE = {
    "global": in_a_global,
    "class attribute": in_a_class,
    "lru_cache": lambda item: through(functools.lru_cache(lambda: item), lambda held: held()),
    "iterator": lambda item: through(itertools.repeat(item), next),
    "thread-local": in_a_thread_local,
}
HIDDEN = {"computed name": by_a_computed_name}
WAYS = FOLLOWED | VISIBLE | HIDDEN


class Reaching(nn.Module):
    """Calls `block.fc` as a child, if told to, and then by the given steps."""

    def __init__(self, first, steps, also_directly=False):
        super().__init__()
        self.block = nn.ModuleDict({"fc": nn.Linear(3, 3)})
        way = FIRST_STEPS[first](self.block.fc)
        for step in steps:
            way = WAYS[step](way)
        self.also_directly, self.way = also_directly, [way]  # in a list, so that it is no child
        self.requires_grad_(False)

    def forward(self, x):
        return self.way[0](self.block.fc(x).tanh() if self.also_directly else x)
