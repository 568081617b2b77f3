"""`lx.functional`: a model as a function of its adapter."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._distributed.gather import gather
from .._errors import OptionError
from .._libraries import load_integrations
from .._model.pipelines import pipeline_library
from .._model.row_axes import RowAxis
from .._model.tree import walk
from .._routing.route import Route
from .._torch.constant import with_own_code
from .._torch.dynamo import never_a_graph
from .._value.adapter import Adapter
from .._value.entries import unpack, untied
from .._value.selection import Selection, Value, require_value
from .arguments import is_off, make_route
from .call import Call
from .conventions import Args, Kwargs, Method
from .engine import run, run_base
from .plan import Plan
from .requirements import require_averaged_gradients, require_independent_rows
from .scoring import score


class Functional(nn.Module):
    """What `lx.functional` returns. It is a module so that `torch.export` takes it."""

    def __init__(self, model: nn.Module, row_axis: RowAxis, synced: bool) -> None:
        super().__init__()
        self.plan = Plan(dict(walk(model)), row_axis)
        self.model, self.row_axis, self.synced = model, row_axis, synced

    def forward(
        self, adapter: Value, /, *args: Any, enabled: bool | Tensor = True, **kwargs: Any
    ) -> Any:
        """The model's output on `args` and `kwargs`, with the adapter."""
        return self._apply_adapter(adapter, enabled, _call, args, kwargs)

    def generate(
        self, adapter: Value, /, *args: Any, enabled: bool | Tensor = True, **kwargs: Any
    ) -> Any:
        """The model's `generate`, with the adapter in every step and no bound model to build."""
        if not hasattr(self.model, "generate"):
            raise OptionError(f"a {type(self.model).__name__} has no generate method")
        return self._apply_adapter(adapter, enabled, _generate, args, kwargs)

    def log_probs(
        self,
        adapter: Value,
        input_ids: Tensor,
        *,
        labels: Tensor | None = None,
        temperature: float = 1.0,
        enabled: bool | Tensor = True,
        **kwargs: Any,
    ) -> Tensor:
        """Each token's log-probability under a causal model, without holding all the logits.

        Args:
            adapter: As for a call.
            input_ids: (rows, tokens).
            labels: The tokens to score, in the same places; by default `input_ids`.
            temperature: What the logits are divided by.
            enabled: As for a call.
            **kwargs: For the model, such as `attention_mask` or `position_ids`.

        Returns:
            (rows, tokens), in fp32 or wider. Place t has that of `labels[t]`, given the tokens
            before t. A label of -100 has 0, and so has the first place of each sequence.
        """
        args = input_ids, labels, temperature
        found: Tensor = self._apply_adapter(adapter, enabled, score, args, kwargs)
        return found

    @never_a_graph(callees=False)
    def _apply_adapter(
        self,
        adapter: Value,
        enabled: bool | Tensor,
        method: Method,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        require_value(adapter)
        if is_off(enabled) or adapter is None:
            if method is score:
                return score(Call(self.model, self.plan, Route(), {}), args, kwargs)
            return run_base(self.model, method, args, kwargs)
        if isinstance(adapter, Adapter):
            adapter = gather(adapter)
        else:
            adapter.require_fresh()
        tensors = _by_name(adapter.tensors)
        holder = _Holder(tuple(tensors), (self, adapter, enabled, method))
        return torch.func.functional_call(holder, tensors, args, kwargs, tie_weights=False)

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, (self.model, self.row_axis, self.synced)


_CARRIER = "carrier"


@never_a_graph(callees=True)
def _by_name(tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
    """What `functional_call` is given.

    Dynamo takes longer to trace its loop over a whole adapter than to trace the model. So under
    Dynamo the tensors go through it together, on one empty tensor that carries them.
    """
    if not is_dynamo_compiling():
        return dict(zip(_numbers(len(tensors)), tensors, strict=True))
    carrier: Any = torch.empty(0)
    carrier.tensors = tensors
    return {_CARRIER: carrier}


class _Holder(nn.Module):
    """A module for one call, with an empty place for each of `names`.

    `functional_call` fills those and empties them on return. It never gets the model itself:
    other threads share that, and a checkpoint runs it again after the call has returned.
    """

    # A module's own is slow to run and to trace.
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    @never_a_graph(callees=True)
    def __init__(
        self,
        names: tuple[str, ...],
        state: tuple[Functional, Adapter | Selection, bool | Tensor, Method],
    ) -> None:
        super().__init__()
        self.names, self.state = names, state
        if _CARRIER in names:
            self.carrier: Any = None
        else:
            self._buffers.update(dict.fromkeys(names))

    @never_a_graph(callees=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call, method = self._describe(args, kwargs), self.state[3]
        return score(call, args, kwargs) if method is score else run(call, method, args, kwargs)

    def _tensors(self) -> Sequence[Any]:
        if _CARRIER in self.names:
            return tuple(self.carrier.tensors)
        return list(self._buffers.values())

    @never_a_graph(callees=True)
    def _describe(self, args: Args, kwargs: Kwargs) -> Call:
        (owner, adapter, enabled, method), tensors = self.state, self._tensors()
        selection = adapter if isinstance(adapter, Selection) else None
        per_example, generating = (
            selection is not None and selection.ids is None,
            method is _generate,
        )
        training = False
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and not generating:
            training = any(t.requires_grad for t in tensors)
            if training and not owner.synced and not per_example:
                require_averaged_gradients(owner.model, tensors)
        if per_example:
            require_independent_rows(owner.model, owner.plan)
        inputs = args, kwargs
        route = make_route(
            owner.model, selection, enabled, inputs, wants_gradients=training, generating=generating
        )
        entries = unpack(adapter.layout, tensors)
        entries = untied(entries) if '"Tied"' in adapter.layout else entries
        return Call(owner.model, owner.plan, route, entries)


@never_a_graph(callees=False)
def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


@never_a_graph(callees=False)
def _generate(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(model, "generate")(*args, **kwargs)  # noqa: B009


@functools.cache
def _numbers(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


# Each model gets a class whose forward has its own code, and so its own recompile limit.
_CLASSES: weakref.WeakKeyDictionary[nn.Module, type[Functional]] = weakref.WeakKeyDictionary()
_NUMBERS = itertools.count()


def functional(model: object, *, row_axis: RowAxis = None, synced: bool = False) -> Functional:
    """Turn a model into a function of its adapter. The model is never changed.

    Args:
        model: Any module, also one that is compiled, checkpointed, offloaded or sharded. Or a
            pipeline, for which the result is called in the same way and is no module.
        row_axis: Where the layers' inputs keep the batch's rows, for a model whose layout is not
            known: 0, 1 (time first), or a mapping from module names to those.
        synced: Allow a trainable adapter that is not distributed over a sharded base, because
            something else averages its gradients.

    Returns:
        `forward(adapter, /, *args, enabled=True, **kwargs)`, with a `generate` that takes the
        same, and `log_probs`. `adapter` is an `Adapter`, a selection from a bank, or None for the
        base. `enabled` is a bool, with a graph for each value, or a bool tensor.

    Example:
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> forward, adapter, x = lx.functional(model), lx.init(model), torch.ones(2, 4)
        >>> forward(adapter, x).requires_grad
        True
        >>> torch.equal(forward(adapter, x, enabled=False), model(x))
        True
    """
    if not isinstance(model, nn.Module):
        return cast(Functional, pipeline_library(model).functional(model, row_axis, synced))
    if model not in _CLASSES:
        methods = {
            name: with_own_code(getattr(Functional, name), f"{name}_{next(_NUMBERS)}")
            for name in ("forward", "log_probs")
        }
        _CLASSES[model] = type("Functional", (Functional,), methods)
    return _CLASSES[model](model, row_axis, synced)


def _rebuild(model: nn.Module, row_axis: RowAxis, synced: bool) -> Functional:
    load_integrations()
    return functional(model, row_axis=row_axis, synced=synced)
