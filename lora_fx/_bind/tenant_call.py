"""The call of a model that is bound to an `AdapterDict`. `adapter=` says whose call it is."""

import inspect
from typing import cast

from torch import nn

from .._call.conventions import Kwargs, Method
from .._call.frozen import FrozenLayer
from .._call.targets import Keys
from .._errors import OptionError, UnsupportedError
from .._model.tree import SLOTS, Modules, join, locate
from .._value.entries import Entry
from .._value.selection import Selection
from .bound_call import BoundCall
from .tenants import Tenants

_ARGUMENT = "adapter"


def home_of_tenants(modules: Modules) -> str:
    """The module that is to hold them: the root, unless it would take them for one of its steps."""
    containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    return next(
        (path for path, module in modules.items() if not isinstance(module, containers)), ""
    )


def tenants_at(root: nn.Module, home: str) -> Tenants:
    return cast(Tenants, locate(root, join(home, SLOTS)))


def declare_argument(forward: Method) -> None:
    """A trainer passes on only those columns of a data set that the signature names."""
    signature = inspect.signature(forward)
    if _ARGUMENT in signature.parameters:
        raise UnsupportedError(
            f"the model's forward has an argument {_ARGUMENT!r} of its own: use lx.functional"
        )
    added = inspect.Parameter(_ARGUMENT, inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), added], key=lambda p: p.kind)
    vars(forward)["__signature__"] = signature.replace(parameters=parameters)


class TenantCall(BoundCall):
    """Its entries are those of a selection, as in a call of `lx.functional`."""

    def choose(self, kwargs: Kwargs, is_on: bool) -> Selection | None:
        is_given, ids = _ARGUMENT in kwargs, kwargs.pop(_ARGUMENT, None)
        self.keys, self.also = (), self.keys  # each way in has to know that it is inside a call
        if not is_on:
            return None
        if self.path:
            raise UnsupportedError(
                f"{self.path!r} is part of a model that is bound to an AdapterDict: call the whole "
                "model with adapter=, or pass enabled=False"
            )
        if not is_given:
            raise OptionError(
                "this model is bound to an AdapterDict, so pass adapter=: a name or a place for "
                "each row, or None for the base. For a trainer, give the data set a column "
                '"adapter" of places, as collators drop text. TRL\'s drop the whole column'
            )
        if not isinstance(ids, Selection):
            ids = tenants_at(self.model, cast(str, self.binding.home)).select(ids)
        self.entries = ids.entries()
        self.keys = tuple(self.entries)
        return ids

    def layer(self, base: nn.Module, path: str, keys: Keys) -> FrozenLayer | None:
        is_needed = self.route is not None and (keys or path in self.plan.packed)
        return self.from_entries(base, path, keys) if is_needed else None

    def entry(self, base: nn.Module, key: str) -> Entry | None:
        return self.entries[key]
