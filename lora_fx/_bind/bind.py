"""`lx.bind`: builds a bound model, and the classes that its modules take."""

import functools
import inspect
import itertools
from typing import Any

from torch import Tensor, nn

from .._call.functional import Value, require_value
from .._call.layer import INNER
from .._call.plan import Plan
from .._call.slots import Slots, as_parameters
from .._distributed.gather import is_distributed
from .._errors import UnsupportedError
from .._integrations.transformers.bound import Pretrained
from .._layers.dense import changed_names
from .._layers.rules import rule_of
from .._model.fit import require_fit
from .._model.owned import owned_copy
from .._model.row_axes import RowAxis
from .._model.tree import SLOTS, is_sharded, is_under, owner, unwrap, walk
from .._torch.constant import with_own_code
from .._torch.modules import COMPILED
from .._value.adapter import Adapter
from .._value.entries import Entry, Tied, unpack
from .._value.selection import Selection
from .bound import Binding, Bound, Entrance, is_entrance

_NUMBERS = itertools.count()


def bind(model: nn.Module, adapter: Value, *, row_axis: RowAxis = None) -> Any:
    """A new module that runs `model` with `adapter`. Its call and `generate` take `enabled=`.

    It shares storage with both, and nothing else. Only the adapter is trainable in it.
    """
    require_value(adapter)
    binding = Binding(Plan(model, row_axis), adapter)
    if any(is_sharded(module) for module in model.modules()):
        raise UnsupportedError(
            "the model is already sharded: bind it first and shard the result, or use lx.functional"
        )
    if any(isinstance(module, Entrance) for module in model.modules()):
        raise UnsupportedError("the model is already bound: bind the original model instead")
    if isinstance(adapter, Adapter) and any(map(is_distributed, adapter.tensors)):
        raise UnsupportedError(
            "a bound model is distributed by DDP or FSDP: bind a plain adapter and wrap the result"
        )
    entries = {} if adapter is None else unpack(adapter.layout, adapter.tensors)
    require_fit(model, entries, int(isinstance(adapter, Selection)))

    outer = owned_copy(model, requires_grad=lambda _: False)
    modules = dict(walk(outer))
    # Tells apart models of one class, which should not share a recompile limit.
    structure = hash(tuple((name, p.shape) for name, p in outer.named_parameters()))
    adapted = _add_slots(modules, entries, binding)
    for path, module in modules.items():
        below = tuple(p[len(path) :].lstrip(".") for p in adapted if is_under(p, path))
        if not isinstance(module, Entrance) and (not path or is_entrance(module, below)):
            state = vars(module)
            state.update(_lora_fx_binding=binding, _lora_fx_path=path, _lora_fx_below=below)
            if "forward" in state:
                state[INNER] = state.pop("forward")
            module.__class__ = _entrance_class(module.__class__, None if path else structure)
    root = unwrap(outer)
    return type(outer)(root, outer.dynamo_ctx) if COMPILED in outer._modules else root


def _add_slots(modules: dict[str, Any], entries: dict[str, Entry], binding: Binding) -> list[str]:
    """Give each adapted module its `Slots`, and return those modules' paths."""
    held = {key: as_parameters(entry) for key, entry in entries.items()}
    parts: dict[str, dict[str, Entry]] = {}
    tied: dict[str, list[str]] = {}
    first = {id(module): path for path, module in reversed(modules.items())}
    for key, entry in held.items():
        path, name = owner(modules, key)
        path = first[id(modules[path])]
        if isinstance(entry, Tied):
            binding.tied[key] = entry
            tied.setdefault(path, []).append(name)
        else:
            binding.keys[key] = path, name
        parts.setdefault(path, {})[name] = held[entry.source] if isinstance(entry, Tied) else entry
    for path, own in parts.items():
        module = modules[path]
        slots = Slots(own, tuple(tied.get(path, ())), changed_names(rule_of(module), own))
        module._modules[SLOTS] = slots.train(module.training)
    return sorted(parts)


def _forward(self: Entrance, *args: Any, enabled: bool | Tensor = True, **kwargs: Any) -> Any:
    return self._lora_fx_enter(enabled, args, kwargs)


@functools.cache
def _entrance_class(cls: Any, structure: int | None) -> Any:
    """`cls` as an entrance; as the root, if `structure` is given."""
    mixins: tuple[type, ...] = (Entrance,) if structure is None else (Bound,)
    if structure is not None and any(c.__name__ == "PreTrainedModel" for c in cls.__mro__):
        mixins = (Pretrained, Bound)
    forward = with_own_code(_forward, f"bound_{next(_NUMBERS)}")
    # transformers passes inputs by forward's signature, and finds things by the class's name.
    forward.__signature__ = inspect.signature(cls.forward)
    made = type(cls)(cls.__name__, (*mixins, cls), {"forward": forward})
    made.__module__, made.__qualname__ = cls.__module__, cls.__qualname__
    made._lora_fx_class = cls
    made.__reduce_ex__ = lambda self, _: (_blank, (cls, structure), self.__getstate__())
    if structure is not None and hasattr(cls, "generate"):
        made.generate = Bound._lora_fx_generate
    return made


def _blank(cls: type, structure: int | None) -> Any:
    return object.__new__(_entrance_class(cls, structure))
