"""From a name to a version: asking a pool's source, and noticing that the source has moved on."""

import weakref
from collections.abc import Callable, Mapping

import torch

from .._distributed.gather import is_distributed
from .._errors import MismatchError, OptionError, UnsupportedError
from .._value.adapter import Adapter, as_adapter, assemble
from .._value.transfer import on_host
from .folder import Folder, Stamp, UnknownNameError
from .residents import Version

Source = Mapping[str, Adapter] | Callable[[str], Adapter]


def version_of(name: str, adapter: Adapter) -> Version:
    """A copy in host memory."""
    if any(map(is_distributed, as_adapter(adapter).tensors)):
        raise UnsupportedError(f"{name!r:.200} is distributed: give the pool lx.gather(adapter)")
    pairs = zip(on_host(adapter.tensors), adapter.tensors, strict=True)
    tensors = [host.clone() if host.device == given.device else host for host, given in pairs]
    copy = assemble(adapter.layout, tensors, adapter.origin)
    is_finite = all(tensor.float().isfinite().all() for tensor in tensors)
    return Version(name, copy, copy.fingerprint(), is_finite)


class Supply:
    """`fetch` and `stamp` may be slow. The others are called with the pool's lock held."""

    def __init__(self, source: Source) -> None:
        if isinstance(source, Adapter) or not (isinstance(source, Mapping) or callable(source)):
            raise OptionError(
                "the source must be a mapping or a function from names to adapters, "
                f"got {type(source).__name__}"
            )
        self.source = source
        self._stamps: dict[str, Stamp] = {}
        # By the memory of an adapter that the source still holds: its fingerprint under each name.
        self._given = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[str, str]]()

    def fetch(self, name: str) -> Adapter:
        if not isinstance(self.source, Mapping):
            return self.source(name)
        try:
            return self.source[name]
        except KeyError as error:
            raise UnknownNameError(name) from error

    def stamp(self, name: str) -> Stamp:
        return self.source.stamp(name) if isinstance(self.source, Folder) else Stamp()

    def is_new(self, name: str, stamp: Stamp) -> bool:
        """Whether the name's files have changed since the last such question."""
        old = self._stamps.pop(name, Stamp())
        if stamp:
            self._stamps[name] = stamp
        return stamp != old

    def require_unchanged(self, version: Version, given: Adapter) -> None:
        """Else evictions would decide which step of an adapter in training a request gets."""
        seen = self._given.setdefault(given.tensors[0].untyped_storage(), {})
        if seen.setdefault(version.name, version.fingerprint) != version.fingerprint:
            raise MismatchError(
                f"{version.name!r:.200} has been changed in place since the pool first loaded it: "
                "call pool.update(name, adapter) after each step that is to be served"
            )

    def forget(self, name: str) -> None:
        for seen in self._given.values():
            seen.pop(name, None)
