"""`lx.functional`: a model as a function of its adapter."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from .._distributed.gather import gather, is_distributed
from .._errors import OptionError, UnsupportedError
from .._model.row_axes import RowAxis
from .._model.tree import is_sharded, locate
from .._torch.constant import constant, with_own_code
from .._torch.modules import fsdp_marks, keep_fsdp_marks, never_a_graph
from .._value.adapter import Adapter
from .._value.entries import unpack, untied
from .._value.selection import Selection
from .plan import Plan
from .routing import is_off, make_route
from .view import Graft

Value = Adapter | Selection | None


class Functional(nn.Module):
    """`forward(adapter, *args, enabled=True, **kwargs)`. A module, so `torch.export` takes it."""

    def __init__(self, model: nn.Module, row_axis: RowAxis, synced: bool) -> None:
        super().__init__()
        self.plan = Plan(model, row_axis)
        self.model, self.row_axis, self.synced = model, row_axis, synced

    def forward(
        self, adapter: Value, /, *args: Any, enabled: bool | Tensor = True, **kwargs: Any
    ) -> Any:
        require_value(adapter)
        if is_off(enabled) or adapter is None:
            return _base_call(self.model, args, kwargs)
        if isinstance(adapter, Adapter):
            adapter = gather(adapter)
        tensors = dict(zip(_slot_names(len(adapter.tensors)), adapter.tensors, strict=True))
        call = _Call(self, adapter, enabled)
        return torch.func.functional_call(call, tensors, args, kwargs, tie_weights=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.model, self.row_axis, self.synced)


class _Call(nn.Module):
    """The model plus an empty slot for each of the adapter's tensors, for one call.

    `functional_call` fills the slots and empties them on return. It never gets the model itself:
    other threads share that, and a checkpoint runs it again after the call has returned.
    """

    def __init__(self, owner: Functional, adapter: Adapter | Selection, enabled: bool | Tensor):
        super().__init__()
        state = {"owner": owner, "adapter": adapter, "enabled": enabled}
        object.__setattr__(self, "state", state)
        object.__setattr__(self, "_buffers", dict.fromkeys(_slot_names(len(adapter.tensors))))

    @never_a_graph(callees=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._graft(args, kwargs).run(_call, args, kwargs)

    @never_a_graph(callees=True)
    def _graft(self, args: Any, kwargs: Any) -> Graft:
        state: Any = self.state
        owner, adapter = state["owner"], state["adapter"]
        tensors: Any = tuple(self._buffers.values())
        training = False
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            training = any(t.requires_grad for t in tensors)
            if training and not owner.synced and dist.is_available() and dist.is_initialized():
                _require_distributed(owner.model, adapter)
        if isinstance(adapter, Selection) and adapter.ids is None:
            _require_no_batch_statistics(owner.model, owner.plan)
        route = make_route(*choice(adapter), state["enabled"], training, (args, kwargs))
        entries = untied(unpack(adapter.layout, tensors))
        return Graft(owner.model, owner.plan, tuple(entries), entries, route)


@never_a_graph(callees=False)
def _call(model: nn.Module, args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


@never_a_graph(callees=False)
def _base_call(model: nn.Module, args: Any, kwargs: Any) -> Any:
    marks = []
    try:  # as in `Graft.run`, a graph break sends all of this to eager
        if not torch.compiler.is_compiling():
            marks = fsdp_marks(model)
        return model(*args, **kwargs)
    finally:
        if marks:
            keep_fsdp_marks(marks)


@constant
def _slot_names(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def require_value(adapter: object) -> None:
    if adapter is not None and not isinstance(adapter, (Adapter, Selection)):
        raise OptionError(
            f"expected an lx.Adapter, bank.select(ids) or None, got {type(adapter).__name__}"
        )


def choice(adapter: Adapter | Selection) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """A selection's first tensor, ids and strength, as `make_route` takes them."""
    if isinstance(adapter, Selection):
        return adapter.tensors[0], adapter.ids, adapter.strength
    return None, None, None


def _require_no_batch_statistics(model: nn.Module, plan: Plan) -> None:
    for path in plan.batch_norms:
        norm = locate(model, path)
        if norm.training or not norm.track_running_stats:
            raise UnsupportedError(
                f"{path!r} normalises over the batch, so rows affect each other and have no "
                "gradients of their own: put it in eval mode, or use a group or layer norm"
            )


def _require_distributed(model: nn.Module, adapter: Adapter | Selection) -> None:
    """Over a sharded base, every leaf behind the adapter must have its gradient averaged."""
    per_example = isinstance(adapter, Selection) and adapter.ids is None
    if per_example or dist.get_world_size() == 1 or not any(map(is_sharded, model.modules())):
        return
    local = any(t.requires_grad and t.is_leaf for t in adapter.tensors)
    nodes, seen = [t.grad_fn for t in adapter.tensors], set()
    while nodes and not local:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            local = hasattr(node, "variable") and not is_distributed(node.variable)
            nodes += [parent for parent, _ in node.next_functions]
    if local:
        raise UnsupportedError(
            "the base is sharded but this trainable adapter is local to each rank, so the ranks "
            "would drift apart. Use lx.distribute(adapter, mesh), or lx.functional(model, "
            "synced=True) if something else averages its gradients"
        )


_CLASSES: weakref.WeakKeyDictionary[nn.Module, type[Functional]] = weakref.WeakKeyDictionary()
_NUMBERS = itertools.count()


def functional(model: nn.Module, *, row_axis: RowAxis = None, synced: bool = False) -> Functional:
    """Return `forward(adapter, /, *args, enabled=True, **kwargs)`, which runs `model` adapted.

    `enabled` is a bool (a graph each), or a bool tensor of one value or one per row.
    `row_axis` says where layers keep the batch's rows, for a model whose layout is not known:
    0, 1 (time first), or a mapping from module names to those.
    `synced=True` allows an undistributed trainable adapter over a sharded base.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    if model not in _CLASSES:
        forward = with_own_code(Functional.forward, f"forward_{next(_NUMBERS)}")
        _CLASSES[model] = type("Functional", (Functional,), {"forward": forward})
    return _CLASSES[model](model, row_axis, synced)


def _rebuild(model: nn.Module, row_axis: RowAxis, synced: bool) -> Functional:
    return functional(model, row_axis=row_axis, synced=synced)
