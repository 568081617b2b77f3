"""`Adapter`: an immutable mapping from paths to entries, and a torch pytree."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import MismatchError, OptionError, listing, suggest
from .._torch.tensors import pytree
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
from .leaves import deep_copy, keeping_leaf
from .origin import Origin, inherited, remember, warn_when_trained
from .pairing import carried
from .transfer import on_host
from .validate import checked


class Adapter(Mapping[str, Entry]):
    """LoRA weights as a value: `adapter["layers.0.q_proj"].a`, `.b` and `.scale`.

    It is an immutable mapping and a pytree. `copy.deepcopy` and pickling give an adapter that
    shares nothing with this one and can be trained on its own.

    Args:
        entries: `Factors`, `Replacement`, `Tokens` or `Tied`, by a module's path, or by a tensor's
            where an entry is for that one tensor. The trained tensors are used, not copied.
        origin: What `lx.init` or `lx.load` knew of the model, for `lx.save`. Without it, the
            base's name comes from the adapters that the entries were taken from.

    Example:
        >>> adapter = lx.Adapter({"0": lx.Factors(torch.ones(1, 4), torch.ones(3, 1), 0.5)})
        >>> adapter["0"].scale
        tensor(0.5000)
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
        own = {path: checked(path, entries) for path in entries}
        self._fill(*pack(own), origin or inherited(entries.values()))
        remember(own.values(), self.origin)

    def _fill(self, layout: Layout, tensors: tuple[Tensor, ...], origin: Origin) -> None:
        object.__setattr__(self, "layout", layout)
        object.__setattr__(self, "tensors", tensors)
        object.__setattr__(self, "origin", origin)
        object.__setattr__(self, "_entries", unpack(layout, tensors))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("an Adapter is immutable: build another, or use .map()")

    def __reduce__(self) -> tuple[object, ...]:
        return assemble, (self.layout, self.tensors, self.origin)

    def __deepcopy__(self, memo: dict[int, object]) -> "Adapter":
        return assemble(self.layout, [deep_copy(t, memo) for t in self.tensors], self.origin)

    # Not typed as Entry: callers know the kind, and `adapter[path].a` should pass their checker.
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
        """The trained tensors, for an optimizer."""
        for _, tensor in self.named_parameters():
            yield tensor

    def map(self, fn: Callable[..., Tensor], *others: "Adapter") -> "Adapter":
        """Apply `fn` to each trained tensor, along with the same tensor of each of `others`.

        Args:
            fn: Takes a tensor from each adapter, and returns one.
            *others: Adapters with the same trained tensors as this one.

        Returns:
            An adapter of the results, with copies of this one's scales and buffers. Gradients from
            `torch.func.grad` have none, so they take those of the first of `others` that has. It
            warns if the adapters differ in their scales or token ids.

        Example:
            >>> adapter = lx.init(nn.Sequential(nn.Linear(4, 3)).requires_grad_(False))
            >>> average = adapter.map(lambda old, new: 0.9 * old + 0.1 * new, adapter.clone())
        """
        mine = dict(self.named_parameters())
        theirs = [dict(as_adapter(other).named_parameters()) for other in others]
        for other in theirs:
            if list(other) != list(mine):
                odd = [f"{name} is in only one" for name in sorted(set(other) ^ set(mine))]
                raise MismatchError(listing("the adapters differ", odd, "lx.align pads them."))
        mapped = [_plain(fn(t, *[other[name] for other in theirs])) for name, t in mine.items()]
        first = self
        if others:
            entries = carried([adapter._entries for adapter in (self, *others)])
            first = assemble(*pack(entries), self.origin)
        return first._with(mapped, _copy_to)

    def _with(
        self, trained: list[Tensor], carry: Callable[[Tensor, torch.device], Tensor]
    ) -> "Adapter":
        """These trained tensors, and the others as `carry` brings them to their entry's device."""
        # An entry with no trained tensor goes where the trained ones of its device went.
        pairs = zip(self.parameters(), trained, strict=True)
        moves = {before.device: after.device for before, after in pairs}
        remaining, entries = iter(trained), {}
        for path, entry in self._entries.items():
            old = tensors_of(entry)
            new = {field: next(remaining) for field in old if is_trained(entry, field)}
            devices = [t.device for t in new.values()]
            for field, t in old.items():
                if field == "scale" and new["a"].is_floating_point():
                    t = t.to(torch.promote_types(new["a"].dtype, torch.float32))
                if field not in new:
                    new[field] = carry(t, devices[0] if devices else moves.get(t.device, t.device))
            entries[path] = with_fields(entry, new)
        remember(entries.values(), self.origin)
        warn_when_trained(trained, self.origin)
        return assemble(*pack(entries), self.origin)

    def to(self, *args: Any, **kwargs: Any) -> "Adapter":
        """Move or cast the adapter. Leaves stay leaves, so the result can be trained.

        Args:
            *args: As for `Tensor.to`. Scales and buffers move too, and are not narrowed.
            **kwargs: As for `Tensor.to`.
        """

        def carry(tensor: Tensor, device: torch.device) -> Tensor:
            return _copy_to(tensor, torch.empty(0, device=device).to(*args, **kwargs).device)

        moved = [_plain(keeping_leaf(t, t.to(*args, **kwargs))) for t in self.parameters()]
        return self._with(moved, carry)

    def clone(self) -> "Adapter":
        """A copy with its own storage.

        The clone of a made, loaded or bound model's adapter is trained on its own. The clone of a
        computed adapter, such as `lx.scale`'s, still passes gradients back to its source.
        """
        return self.map(lambda t: keeping_leaf(t, t.clone()))

    def detach(self) -> "Adapter":
        """A frozen adapter on the same storage. To freeze the values too, `.clone().detach()`."""
        # Scales and running statistics are written in place, so they are copied. A frozen
        # embedding or head is not, and may be larger than all the rest.
        detached = [_plain(t.detach()) for t in self.parameters()]
        return self._with(detached, lambda t, _: t.detach() if t.ndim > 1 else t.detach().clone())

    def requires_grad_(self, requires_grad: bool = True) -> "Adapter":
        """Freeze or thaw the trained tensors in place, and return the adapter.

        Args:
            requires_grad: False to freeze them.
        """
        for tensor in self.parameters():
            tensor.requires_grad_(requires_grad)
        warn_when_trained(self.parameters(), self.origin)
        return self

    def fingerprint(self) -> str:
        """A hash of the layout and the present values: the key for any cache of activations.

        It is the same in every process and on every device, and ignores `requires_grad`. Each call
        reads all the values. For a distributed adapter, every rank must call it.

        Returns:
            The SHA-256 digest, as 64 hexadecimal digits.
        """
        if any(t.is_meta for t in self.tensors):
            raise OptionError("an adapter on the meta device has no values to fingerprint")
        digest = hashlib.sha256(self.layout.encode())
        whole = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in self.tensors]
        for tensor in on_host(whole):
            digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
            flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
            digest.update(flat.view(torch.uint8).numpy().data)
        return digest.hexdigest()


def assemble(layout: Layout, tensors: Iterable[Tensor], origin: Origin) -> Adapter:
    """An adapter from its flat form, unchecked: pytree leaves may be anything."""
    adapter = object.__new__(Adapter)
    adapter._fill(layout, tuple(tensors), origin)
    return adapter


def on_parameters(entries: Mapping[str, Entry], origin: Origin) -> Adapter:
    """An adapter whose entries hold a module's Parameters, and whose calls take plain views.

    Dynamo tells a Parameter from a tensor, so with the views it shares graphs with other adapters.
    """
    layout, tensors = pack(entries)
    adapter = assemble(layout, tensors, origin)
    with torch.enable_grad():  # the views may be used later, with gradients
        views = [t.view_as(t) if type(t) is nn.Parameter else t for t in tensors]
    object.__setattr__(adapter, "tensors", tuple(views))
    return adapter


def own_tensors(adapter: Adapter) -> tuple[Tensor, ...]:
    """`adapter.tensors` as the very objects that its entries and `parameters()` have."""
    return tuple([t for entry in adapter.values() for t in tensors_of(entry).values()])


def as_adapter(value: object) -> Adapter:
    if not isinstance(value, Adapter):
        raise OptionError(f"expected an lx.Adapter, got {type(value).__name__}")
    return value


def _plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise OptionError(f"the function given to map must return a tensor, got {tensor!r}")
    return (tensor.view_as(tensor) if isinstance(tensor, nn.Parameter) else tensor).contiguous()


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, copy=True)


def _flatten_with_keys(adapter: Adapter) -> tuple[list[tuple[pytree.KeyEntry, Tensor]], object]:
    keys: list[pytree.KeyEntry] = [pytree.MappingKey(n) for n in tensor_names(adapter.layout)]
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
