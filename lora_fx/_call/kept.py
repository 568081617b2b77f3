"""Keeping a call's view for the next call, if that would build the very same one."""

import weakref
from itertools import chain

import torch
from torch import nn

from .._model.references import Bookkeeping
from .call import Call, Target
from .host import kind_of
from .layer import Layer
from .mirrors import same
from .view import Source, View


def may_share_view(call: Call) -> bool:
    """Whether the call has one adapter for all rows, and leaves nothing for a backward pass."""
    route = call.route
    return not (route is None or route.choice or route.generating or torch.is_grad_enabled())


class Kept(Bookkeeping):
    """A view, and all that it was built from.

    Nothing in a view is ever switched: the next call gets it as it is, or builds its own. So code
    that still holds a part of it goes on meeting the adapter that it was built with.
    """

    def __init__(self, view: View) -> None:
        """Make it before the view is sealed, and only if `can_keep`."""
        self.view, self._modules = view, [weakref.ref(module) for module in view.modules]
        self._values, self._names = _contents(view.sources)

    def reopened(self, call: Call, targets: list[Target]) -> View | None:
        """The view, if neither the model nor the adapter has any other object in it now."""
        modules = [module for ref in self._modules if (module := ref()) is not None]
        if len(modules) < len(self._modules) or modules[0] is not call.model:
            return None
        values, names = _contents(list(map(_source, modules)))
        if names != self._names or not same(values, self._values):
            return None
        for target in targets:
            layer, parts = self.view.layers.get(id(target.module)), call.parts(target)
            if not isinstance(layer, Layer) or parts is None or parts.keys() != {""}:
                return None
            if layer.kind is not kind_of(target.module) or not same(parts[""], layer.parts[""]):
                return None
        self.view.reopen(call, modules)
        return self.view


def watch_owner(call: Call) -> None:
    """Have a kept view go when the adapter, or the bound model, does. It holds their tensors."""
    plan = weakref.ref(call.plan)

    def forget(_: object) -> None:
        if (alive := plan()) is not None:
            alive.kept = None

    call.plan.owner = weakref.ref(call.owner, forget)


def keep(call: Call, kept: Kept) -> None:
    """Leave the view of a call that has ended for the next one."""
    plan = call.plan
    if not kept.view.has_changed and plan.owner is not None and plan.owner() is call.owner:
        kept.view.close()
        plan.kept = kept


def can_keep(view: View) -> bool:
    """A copied helper object may have changed inside, and a replaced tensor in its shape."""
    layers = view.layers.values()
    is_plain = all(type(layer) is Layer and layer.parts.keys() == {""} for layer in layers)
    return is_plain and not view.is_audited and len(view.copies) == len(view.modules)


def _source(module: nn.Module) -> Source:
    table = module._modules
    return type(module), vars(module), [*table, *map(id, table.values())] if table else []


def _contents(sources: list[Source]) -> tuple[list[object], list[str | int]]:
    """What must be the very same objects, and what must be equal."""
    classes, states, children = zip(*sources, strict=True)
    return list(chain(classes, *map(dict.values, states))), list(chain(*states, *children))
