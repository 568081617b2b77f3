"""Named adapters as Parameters. `lx.AdapterDict` adds the choosing, which needs banks."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._distributed.gather import is_distributed
from .._errors import OptionError, suggest
from .._model.tree import join
from .._value.adapter import Adapter, as_adapter, assemble, own_tensors
from .._value.entries import Entry, Tokens, map_tensors, outline, pack, unpack
from .._value.origin import warn_when_trained
from .._value.selection import Selection
from .slots import Slots

_CHILD = "tenant_"  # so that no name is taken for an attribute, as "train" would be


def _part(path: str) -> str:
    return path.replace(".", "/") or "/"  # a Parameter's name has no dot


class Tenant(Slots):
    """One whole adapter, with its own copy of each tensor."""

    shards: Mapping[str, nn.Parameter | None] = {}

    @torch.inference_mode(False)
    def __init__(self, adapter: Adapter) -> None:
        copies = {id(t): t.detach().contiguous().clone() for t in own_tensors(adapter)}
        trained = {
            id(t): nn.Parameter(copies[id(t)], t.requires_grad) for t in adapter.parameters()
        }
        copies.update(trained)
        entries = unpack(adapter.layout, [copies[id(t)] for t in own_tensors(adapter)])
        super().__init__({_part(path): entry for path, entry in entries.items()}, (), ())
        self.layout, self.origin = adapter.layout, adapter.origin
        self.fields = tuple(
            f"{_part(p)}_{n}" for p, _, names, _ in outline(self.layout) for n in names
        )
        warn_when_trained(trained.values(), self.origin)

    def __setattr__(self, name: str, value: Any) -> None:
        """Keep the shards that FSDP2 swaps for whole Parameters during a call.

        It would average the gradients of those in order, whichever tenant each rank had chosen.
        The shards go through `lx.gather`, which knows of tensors that got no gradient.
        """
        if isinstance(value, nn.Parameter) and is_distributed(value):
            vars(self).setdefault("shards", {})[name] = value
        super().__setattr__(name, value)

    def _add_dropout(self, own: Entry | None) -> None:
        """The rates stay in the layout, as the tenants of one layer may differ in theirs."""

    def own(self) -> Mapping[str, nn.Parameter | None]:
        is_gathered = self.shards and not any(map(is_distributed, self._parameters.values()))
        return self.shards if is_gathered else self._parameters

    def parts(self) -> dict[str, Entry]:
        return dict(self.adapter({}))

    def adapter(self, state: Mapping[str, Tensor], prefix: str = "") -> Adapter:
        """Its value, with the tensors of a state dict in place of its own."""
        own = cast("Mapping[str, Tensor]", self.own())
        tensors = [own[name] if name in own else getattr(self, name) for name in self.fields]
        if state:
            pairs = zip(self.fields, tensors, strict=True)
            tensors = [state.get(join(prefix, name), tensor) for name, tensor in pairs]
        if len({tensor.device for tensor in tensors}) == 1:
            return assemble(self.layout, tensors, self.origin)
        # FSDP moves a module's parameters without calling `.to()`, which leaves the scales behind.
        entries = unpack(self.layout, tensors)
        return assemble(*pack({path: _together(e) for path, e in entries.items()}), self.origin)


def _together(entry: Entry) -> Entry:
    leading = entry.rows if isinstance(entry, Tokens) else entry[0]
    return map_tensors(lambda t: t.to(cast(Tensor, leading).device), entry)


class Tenants(nn.Module, MutableMapping[str, Adapter]):
    """A module whose children are tenants, and a mapping from their names to their values."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # a module's, and not a mapping's

    @abstractmethod
    def select(self, ids: Any) -> Selection: ...

    def _child(self, name: str) -> str:
        if name not in self:
            raise KeyError(f"there is no adapter named {name!r}{suggest(str(name), self)}")
        return _child_name(name)

    def _from_state(self, state: Mapping[str, Tensor], prefix: str) -> dict[str, Adapter]:
        tenants = cast("dict[str, Tenant]", self._modules)
        return {_name(key): own.adapter(state, join(prefix, key)) for key, own in tenants.items()}

    def __getitem__(self, name: str) -> Adapter:
        return cast(Tenant, self._modules[self._child(name)]).adapter({})

    def __setitem__(self, name: str, adapter: Adapter) -> None:
        is_text = isinstance(name, str) and name.isprintable()
        if not is_text or not name.strip(". ") or any(mark in name for mark in "/\\:"):
            raise OptionError(
                f"a name is also that of the folder that its adapter is saved in, so it must be "
                f"text with no slash or colon, got {name!r}"
            )
        self._modules[_child_name(name)] = Tenant(as_adapter(adapter)).train(self.training)

    def __delitem__(self, name: str) -> None:
        del self._modules[self._child(name)]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and _child_name(name) in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter([_name(key) for key in self._modules])

    def __len__(self) -> int:
        return len(self._modules)

    def __repr__(self) -> str:
        return f"AdapterDict({dict(self)})"


def _child_name(name: str) -> str:
    return _CHILD + name.replace("%", "%25").replace(".", "%2E")


def _name(child: str) -> str:
    return child.removeprefix(_CHILD).replace("%2E", ".").replace("%25", "%")
