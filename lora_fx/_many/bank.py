"""`Bank`: many adapters stacked along a slot axis, so that each row of a batch can take its own."""

import operator
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import OptionError, RowError, UnsupportedError, suggest
from .._model.init import init
from .._model.pipelines import as_module
from .._model.targets import ALL_LINEAR, Targets
from .._routing.choosing import require_in_range
from .._torch.static import keep_static
from .._torch.tensors import assert_in_graph, is_transformed
from .._value.adapter import Adapter, assemble
from .._value.entries import Entry, Factors, outline, pack, unpack, untied
from .._value.origin import Origin, joined
from .._value.selection import Selection
from .._value.validate import float_dtype, positive_int
from . import refill
from .gains import Gains
from .given import only_active, with_slots
from .ids import Ids, flattened
from .linear import Amounts, as_amounts, linear_part
from .padding import gathered, stacked
from .sources import STALE, Watch, without_gradient

# The locks are not the bank's own because Dynamo cannot make one, and banks are made in graphs.
_NAMES = threading.Lock()  # held only while names are read or changed
_WRITING = threading.RLock()  # held from the check of a new name until its slot is written


class Bank:
    """Adapters of one model in numbered slots, made by `lx.stack`, `Bank.empty` or from entries.

    Args:
        entries: Entries whose tensors all have a leading slot axis; a scale may be one number.
            The tensors are used, not copied, so gradients reach whatever made them.
        origin: What is known of the model.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 3)).requires_grad_(False)
        >>> bank = lx.Bank.empty(model, slots=4, rank=8)
        >>> bank.set_(0, lx.init(model, rank=2), "legal")
        >>> lx.functional(model)(bank.select(["legal", None]), torch.ones(2, 4)).shape
        torch.Size([2, 3])
    """

    _held: list[refill.Held | None]  # what each slot holds
    _watch: Watch | None = None  # over the adapters that a differentiable bank was copied from
    _pool: weakref.ref[object] | None = None  # the pool that alone may write to the slots
    _gains = Gains({}, nn.Module())  # none, except from `Bank.empty`, which knows the model
    _is_given = False  # whether the tensors are the caller's, and so may be new in each step

    def __init__(self, entries: Mapping[str, Entry], origin: Origin | None = None) -> None:
        stored = with_slots(entries)
        self._take(stored, origin or (entries.origin if isinstance(entries, Adapter) else Origin()))
        self._held, self._is_given = [refill.held(stored)] * len(self), True

    @classmethod
    def _of_own(cls, entries: Mapping[str, Entry], origin: Origin) -> "Bank":
        """A bank with empty slots, on tensors that were made for it."""
        bank = object.__new__(cls)
        bank._take({path: refill.arranged(entry) for path, entry in entries.items()}, origin)
        return bank

    def _take(self, entries: Mapping[str, Entry], origin: Origin) -> None:
        self._layout, self._tensors = pack(entries)
        self._origin = origin
        slots = self._tensors[0].shape[0]
        self._names: list[str | None] = [None] * slots
        self._held = [None] * slots
        self._sources: list[Adapter] = []  # of a differentiable bank, gathered if distributed

    @classmethod
    def empty(
        cls,
        model: object,
        targets: Targets | None = ALL_LINEAR,
        *,
        slots: int,
        rank: int | Mapping[str, int],
        dtype: torch.dtype | None = None,
        **parts: Any,
    ) -> "Bank":
        """A bank for serving, sized ahead. An empty slot gives the base's output.

        Args:
            model: The base, or a pipeline.
            targets: The layers that its adapters may change, as for `lx.init`.
            slots: How many adapters it holds at once.
            rank: The highest rank that fits, for all layers or by name.
            dtype: What the slots are stored in; by default the base's dtype.
            **parts: `lx.init`'s keywords for what the slots may also hold, such as `dora`,
                `lora_bias`, `bias`, `full`, `tokens` and `compute_dtype`.

        Returns:
            A bank to fill with `set_`, or to give to `lx.Pool`.

        Example:
            >>> lx.Bank.empty(nn.Linear(4, 3).requires_grad_(False), slots=32, rank=8)
            Bank(0 of 32 slots filled, 1 entries)
        """
        positive_int("slots", slots)
        float_dtype("dtype", dtype)
        module = as_module(model)
        template = init(model, targets, rank=rank, generator=torch.Generator(), **parts)
        entries = untied(template.detach().to(dtype or base_dtype(module)))
        return blank(entries, slots, template.origin, module, cls)

    def __getstate__(self) -> dict[str, object]:
        left_out = ("_watch", "_pool", "_tensors") if self._sources else ("_pool", "_gains")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, object]) -> None:
        """A copy of a differentiable bank is a new stack of the copies of its adapters."""
        vars(self).update({k: v for k, v in state.items() if k not in ("_leaves", "_versions")})
        if self._sources:
            with torch.inference_mode(False), torch.enable_grad():
                again = stack(self._sources)
            vars(self).update(vars(again), _names=self._names)
            return
        # Earlier releases stored `b` in another order. A selection may hold these very tensors.
        for entry in unpack(self._layout, self._tensors).values():
            if isinstance(entry, Factors) and entry.b.stride(-2) != 1 and not self._is_given:
                entry.b.data = refill.arranged(entry).b

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        filled = sum(held is not None for held in self._held)
        return f"Bank({filled} of {len(self)} slots filled, {len(outline(self._layout))} entries)"

    @property
    def names(self) -> list[str | None]:
        """Each slot's name, or None."""
        return list(self._names)

    def _slot(self, slot: object) -> int:
        if isinstance(slot, str):
            if slot not in self._names:
                known = filter(None, self._names)
                raise RowError(f"the bank holds no adapter named {slot!r}{suggest(slot, known)}")
            return self._names.index(slot)
        if not isinstance(slot, bool) and hasattr(slot, "__index__"):
            index = operator.index(slot)
            if 0 <= index < len(self):
                return index
        raise RowError(f"expected a name or a slot from 0 to {len(self) - 1}, got {slot!r}")

    def __getitem__(self, slot: int | str) -> Adapter:
        """A copy of one adapter, at its own rank and with its own targets."""
        index = self._slot(slot)
        held = self._held[index]
        if held is None:
            raise RowError(f"slot {index} is empty")
        stored = unpack(self._layout, self._tensors)
        held = only_active(stored, index, held) if self._is_given else held
        entries = refill.read(stored, index, held)
        return Adapter(entries, origin=self._origin).requires_grad_(bool(self._sources))

    def __iter__(self) -> Iterator[Adapter]:
        return (self[slot] for slot, held in enumerate(self._held) if held is not None)

    def stacked(self) -> Adapter:
        """The bank's own tensors, as a value that `torch.func.vmap` maps to each slot's adapter.

        Example:
            >>> layer = nn.Linear(4, 3).requires_grad_(False)
            >>> forward, bank = lx.functional(layer), lx.stack([lx.init(layer), lx.init(layer)])
            >>> torch.func.vmap(lambda a: forward(a, torch.ones(5, 4)))(bank.stacked()).shape
            torch.Size([2, 5, 3])
        """
        if self._watch is not None and not torch.compiler.is_compiling():
            self._watch.require_fresh()
        return assemble(self._layout, self._tensors, self._origin)

    def select(self, ids: Ids) -> Selection:
        """Choose one adapter for the whole batch, for each row, or for each token.

        Args:
            ids: A name or a slot's number, or lists or a tensor of them of shape (rows,) or
                (rows, tokens). None or -1 stands for the base.

        Returns:
            A selection, which goes wherever an adapter goes.

        Example:
            >>> layer = nn.Linear(4, 3).requires_grad_(False)
            >>> bank = lx.stack({"legal": lx.init(layer), "medical": lx.init(layer)})
            >>> bank.select([["legal", "legal", "medical", None]]).ids
            tensor([[ 0,  0,  1, -1]])
        """
        return self._selection(self._ids(ids, (0, 1, 2), "(), (rows,) or (rows, tokens)"), None)

    def mix(self, ids: Ids, weights: Amounts) -> Selection:
        """Add up the weighted updates of k adapters, for the batch, each row or each token.

        An adapter with DoRA, replaced tensors or token rows is refused: those are not linear.

        Args:
            ids: As for `select`, with a further last axis of k. Ids of shape (k,) go with weights
                of any shape. None or -1 adds nothing.
            weights: Numbers or a tensor of shape (k,), (rows, k) or (rows, tokens, k).

        Returns:
            A selection that is differentiable in the weights and in stacked adapters.

        Example:
            >>> layer = nn.Linear(4, 3).requires_grad_(False)
            >>> bank = lx.stack({"legal": lx.init(layer), "medical": lx.init(layer)})
            >>> bank.mix(["legal", "medical"], torch.randn(5, 2).softmax(-1)).ids.shape
            torch.Size([5, 2])
        """
        slots = self._ids(ids, (1, 2, 3), "(k,), (rows, k) or (rows, tokens, k)")
        amounts = as_amounts(weights, "weights", 3, self._tensors[0])
        if slots.shape not in (amounts.shape, amounts.shape[-1:]):
            raise RowError(
                f"expected a weight for each id, got ids of shape {tuple(slots.shape)} "
                f"and weights of shape {tuple(amounts.shape)}"
            )
        selection = self._selection(slots.expand(amounts.shape).contiguous(), amounts.clone())
        return linear_part(selection, "mix")

    def _ids(self, ids: Ids, axes: tuple[int, ...], shapes: str) -> Tensor:
        if not isinstance(ids, Tensor):
            items, shape = flattened(ids, 3)
            if torch.compiler.is_compiling():
                numbers = self._numbers(items)
            else:
                with _NAMES:
                    numbers = self._numbers(items)
            ids = torch.tensor(numbers, dtype=torch.long).reshape(shape)
        integers = not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool)
        if ids.ndim not in axes or not ids.numel() or not integers:
            got = f"{ids.dtype} {tuple(ids.shape)}"
            raise RowError(f"ids must be names or integers of shape {shapes}, got {got}")
        return ids

    def _numbers(self, ids: list[object]) -> list[int]:
        return [-1 if i is None or (type(i) is int and i == -1) else self._slot(i) for i in ids]

    def _selection(self, ids: Tensor, weights: Tensor | None) -> Selection:
        ids, tensors, check = ids.to(torch.long, copy=True), self._tensors, None
        known = ids.device.type == "cpu" and not is_transformed()
        if known:
            require_in_range(ids, len(self))
        if self._sources and torch.compiler.is_compiling():
            # A graph cannot run the watch, so it compares each adapter's first entry.
            entries = unpack(self._layout, tensors)
            same = [refill.still_holds(entries, i, a) for i, a in enumerate(self._sources)]
            assert_in_graph(torch.stack(same).all(), f"lora_fx: {STALE}")
        elif self._sources and self._watch is not None:
            check = self._watch.require_fresh
            check()
            used = set(ids.reshape(-1).tolist()) if known else set(range(len(self)))
            if not used.issuperset(range(len(self))) and torch.is_grad_enabled():
                kept = [
                    a if i in used else without_gradient(a) for i, a in enumerate(self._sources)
                ]
                tensors = _bank(kept)._tensors
                self._watch.guard_backward(tensors)
        elif not is_transformed() and not self._is_given:
            keep_static(tensors)
            if self._gains.are_due():
                with _WRITING:
                    self._gains.update(self._held)
        device = tensors[0].device
        ids = ids.to(device, non_blocking=device.type != "cpu")  # `ids` is a copy of our own
        return Selection(self._layout, tensors, ids, None, weights, check)

    def set_(self, slot: int | str, adapter: Adapter, name: str | None = None) -> None:
        """Refill a slot in place. If the adapter does not fit, the slot stays as it was.

        Args:
            slot: The slot's number, or its present name.
            adapter: One whose targets are among the bank's, and whose rank is no higher.
            name: What `select` may call it. No two slots have one name.

        Example:
            >>> layer = nn.Linear(4, 3).requires_grad_(False)
            >>> bank = lx.Bank.empty(layer, slots=2, rank=8)
            >>> bank.set_(1, lx.init(layer, rank=4), "legal")
            >>> bank.names
            [None, 'legal']
        """
        self._require_writable()
        if name is not None and not isinstance(name, str):
            raise OptionError(f"a name must be a string or None, got {name!r}")
        filling = self._filling(adapter)
        with _WRITING:
            index = self._slot(slot)
            if name is not None and name in self._names and self._names[index] != name:
                other = self._slot(name)
                raise OptionError(f"{name!r} already names slot {other}: clear_ that first")
            self._write(index, filling, name)

    def clear_(self, slot: int | str) -> None:
        """Empty a slot in place. Its rows then get the base's output.

        Args:
            slot: The slot's number or name.

        Example:
            >>> bank = lx.stack({"legal": lx.init(nn.Linear(4, 3).requires_grad_(False)).detach()})
            >>> bank.clear_("legal")
            >>> bank.names
            [None]
        """
        self._require_writable()
        with _WRITING:
            self._write(self._slot(slot), self._filling(None), None)

    def _require_writable(self) -> None:
        if any(t.requires_grad for t in self._tensors):
            raise UnsupportedError(
                "this bank is differentiable, so it cannot be refilled: "
                "stack detached adapters, or use Bank.empty"
            )
        if self._pool is not None and self._pool() is not None:
            raise UnsupportedError(
                "a pool owns this bank's slots: call pool.update, or make another bank"
            )

    def _filling(self, adapter: Adapter | None) -> refill.Filling:
        with torch.no_grad():
            entries = {} if adapter is None else untied(gathered([adapter])[0])
            return refill.prepare(unpack(self._layout, self._tensors), entries)

    def _write(self, index: int, filling: refill.Filling, name: str | None) -> None:
        """Fill a slot, which takes over the name if another slot has it."""
        with _WRITING, torch.inference_mode(self._tensors[0].is_inference()), torch.no_grad():
            values = refill.delivered(filling, self._tensors)  # may fail, so it comes first
            with _NAMES:  # no name leads to a slot that is half written
                self._names[index] = self._held[index] = None
            with self._gains.refilling(self._held, index, filling.held):
                for stored, value in zip(self._tensors, values, strict=True):
                    refill.write(stored[index], value)
            with _NAMES:
                self._names[:] = [None if other == name else other for other in self._names]
                self._names[index], self._held[index] = name, filling.held


def base_dtype(model: nn.Module) -> torch.dtype:
    floats = (p.dtype for p in model.parameters() if p.is_floating_point() and p.itemsize > 1)
    return next(floats, torch.float32)


def blank(
    like: Mapping[str, Entry], slots: int, origin: Origin, model: nn.Module, cls: type[Bank] = Bank
) -> Bank:
    """A serving bank whose empty slots each have room for these entries."""
    with torch.inference_mode(False):
        stored = {path: refill.empty_slots(entry, slots) for path, entry in like.items()}
        bank = cls._of_own(stored, origin)
        bank._gains = Gains(unpack(bank._layout, bank._tensors), model)
    return bank


def _bank(adapters: Sequence[Adapter]) -> Bank:
    resolved = [untied(adapter) for adapter in adapters]
    origins = [adapter.origin for adapter in adapters]
    bank = Bank._of_own(stacked(resolved), origins[0] if is_transformed() else joined(origins))
    bank._held = [refill.held(own) for own in resolved]
    return bank


def stack(adapters: Sequence[Adapter] | Mapping[str, Adapter]) -> Bank:
    """A differentiable copy of the adapters, as a bank that is sized to fit them.

    To train the adapters, stack them in each step: once one has changed, the bank and its
    selections raise `MismatchError`.

    Args:
        adapters: A list, or a mapping from names. They may differ in rank and in targets.

    Returns:
        A bank with a slot for each adapter, in order.

    Example:
        >>> layer = nn.Linear(4, 3).requires_grad_(False)
        >>> lx.stack([lx.init(layer, rank=2), lx.init(layer, rank=4)])
        Bank(2 of 2 slots filled, 1 entries)
    """
    names: list[str | None] = []
    if isinstance(adapters, Adapter):
        raise OptionError(f"expected a list of at least one lx.Adapter, got {adapters!r}")
    if isinstance(adapters, Mapping):
        names, adapters = list(adapters), list(adapters.values())
        if not all(isinstance(name, str) for name in names):
            raise OptionError(f"adapters' names must be strings, got {names}")
    bank = _bank(whole := gathered(adapters))
    bank._names = names or bank._names
    if any(t.requires_grad for t in bank._tensors):
        bank._sources = whole
        if not is_transformed():
            bank._watch = Watch(adapters)
            bank._watch.guard_backward(bank._tensors)
    return bank
