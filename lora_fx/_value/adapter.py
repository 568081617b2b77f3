"""`Adapter`: an immutable mapping from paths to entries, and a torch pytree."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .._errors import MismatchError, OptionError, listing, suggest
from .._torch.tensors import is_transformed, pytree
from .entries import (
    Entry,
    Factors,
    Layout,
    is_trained,
    pack,
    tensor_names,
    tensors_of,
    unpack,
    with_fields,
)
from .origin import Origin
from .validate import checked


class Adapter(Mapping[str, Entry]):
    """LoRA weights as a value: `adapter["layers.0.q_proj"].a`, `.b` and `.scale`.

    Keys are module paths, or a tensor's path where an entry is for that one tensor.
    """

    layout: Layout
    tensors: tuple[Tensor, ...]
    origin: Origin
    _entries: dict[str, Entry]

    def __init__(self, entries: Mapping[str, Entry], *, origin: Origin | None = None) -> None:
        if not isinstance(entries, Mapping) or not all(isinstance(k, str) for k in entries):
            raise OptionError("an Adapter is built from a mapping of module paths to lx.Factors")
        if len(entries) == 0:
            raise OptionError("an Adapter needs at least one layer; None stands for the base")
        self._fill(*pack({path: checked(path, entries) for path in entries}), origin or Origin())

    def _fill(self, layout: Layout, tensors: tuple[Tensor, ...], origin: Origin) -> None:
        object.__setattr__(self, "layout", layout)
        object.__setattr__(self, "tensors", tensors)
        object.__setattr__(self, "origin", origin)
        object.__setattr__(self, "_entries", unpack(layout, tensors))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("an Adapter is immutable: build another, or use .map()")

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, (self.layout, self.tensors, self.origin)

    def __getitem__(self, path: str) -> Any:
        if path not in self._entries:
            raise KeyError(f"the adapter has no {path!r}{suggest(str(path), self._entries)}")
        return self._entries[path]

    def __contains__(self, path: object) -> bool:
        return path in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    # Tensors have no useful ==, so an adapter compares and hashes by identity, as they do.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        if not all(isinstance(t, Tensor) for t in self.tensors):
            return f"Adapter({len(self)} entries)"
        ranks = sorted({e.a.shape[-2] for e in self.values() if isinstance(e, Factors)})
        span = f"rank {'-'.join(map(str, sorted({ranks[0], ranks[-1]})))}, " if ranks else ""
        count = sum(t.numel() for t in self.parameters())
        return f"Adapter({len(self)} entries, {span}{count:,} parameters)"

    @property
    def compression_error(self) -> Mapping[str, float]:
        """After `combine(..., rank=)`: each layer's relative Frobenius error."""
        return self.origin.compression_error

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """The trained tensors, named like "layers.0.q_proj.a". Scales and buffers are left out."""
        for path, entry in self._entries.items():
            for field, tensor in tensors_of(entry).items():
                if is_trained(entry, field):
                    yield (f"{path}.{field}" if path else field), tensor

    def parameters(self) -> Iterator[Tensor]:
        for _, tensor in self.named_parameters():
            yield tensor

    def map(self, fn: Callable[..., Tensor], *others: "Adapter") -> "Adapter":
        """Apply `fn` to each trained tensor, along with the same tensor of each of `others`."""
        mine = dict(self.named_parameters())
        theirs = [dict(as_adapter(other).named_parameters()) for other in others]
        for other in theirs:
            if list(other) != list(mine):
                odd = [f"{name} is in only one" for name in sorted(set(other) ^ set(mine))]
                raise MismatchError(listing("the adapters differ", odd, "lx.align pads them."))
        mapped = [_plain(fn(t, *[other[name] for other in theirs])) for name, t in mine.items()]
        return self._with(iter(mapped), lambda t: t.to(mapped[0].device if mapped else t.device))

    def _with(self, trained: Iterator[Tensor], other: Callable[[Tensor], Tensor]) -> "Adapter":
        entries = {}
        for path, entry in self._entries.items():
            fields = {
                field: next(trained) if is_trained(entry, field) else other(t.clone())
                for field, t in tensors_of(entry).items()
            }
            entries[path] = with_fields(entry, fields)
        return assemble(*pack(entries), self.origin)

    def to(self, *args: Any, **kwargs: Any) -> "Adapter":
        """Move or cast as `Tensor.to` does. Leaves stay leaves, so the result can be trained."""
        return self.map(lambda t: _keeping_leaf(t, t.to(*args, **kwargs)))

    def clone(self) -> "Adapter":
        """An independent copy. Leaves stay leaves, so the result can be trained."""
        return self.map(lambda t: _keeping_leaf(t, t.clone()))

    def detach(self) -> "Adapter":
        """A frozen adapter on the same storage. To freeze the values too, `.clone().detach()`."""
        return self.map(lambda t: t.detach())

    def requires_grad_(self, requires_grad: bool = True) -> "Adapter":
        for tensor in self.parameters():
            tensor.requires_grad_(requires_grad)
        return self


def assemble(layout: Layout, tensors: Iterable[Any], origin: Origin) -> Adapter:
    """An adapter from its flat form, unchecked: pytree leaves may be anything."""
    adapter = object.__new__(Adapter)
    adapter._fill(layout, tuple(tensors), origin)
    return adapter


def as_adapter(value: object) -> Adapter:
    if not isinstance(value, Adapter):
        raise OptionError(f"expected an lx.Adapter, got {type(value).__name__}")
    return value


def _plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise OptionError(f"the function given to map must return a tensor, got {tensor!r}")
    return (tensor.view_as(tensor) if isinstance(tensor, nn.Parameter) else tensor).contiguous()


def _keeping_leaf(old: Tensor, new: Tensor) -> Tensor:
    if new is old or is_transformed() or not old.is_leaf:
        return new
    return new.detach().contiguous().requires_grad_(old.requires_grad)


def _flatten_with_keys(adapter: Adapter) -> tuple[list[tuple[Any, Tensor]], Any]:
    keys: list[Any] = [pytree.MappingKey(name) for name in tensor_names(adapter.layout)]
    return list(zip(keys, adapter.tensors, strict=True)), (adapter.layout, adapter.origin)


pytree.register_pytree_node(
    Adapter,
    lambda adapter: (list(adapter.tensors), (adapter.layout, adapter.origin)),
    lambda tensors, context: assemble(context[0], tensors, context[1]),
    serialized_type_name="lora_fx.Adapter",
    to_dumpable_context=lambda context: context[0],
    from_dumpable_context=lambda text: (text, Origin()),
    flatten_with_keys_fn=_flatten_with_keys,
)
