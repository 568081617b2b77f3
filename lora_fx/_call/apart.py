"""An eager call whose rows differ, and its way out where they cannot be followed.

The way out runs a part of the model once for each adapter. That part is the smallest of a known
library's models round the place, or else the whole call. Each run has a view of its own.
"""

import copy
import warnings
from collections.abc import Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import LoraError, LoraWarning, RowError
from .._libraries import first
from .._model.references import References
from .._model.tree import join, locate, plain_class, prefixes, unwrap, walk
from .._routing.joining import Joiner, Outputs, plan_runs
from .._routing.route import Route
from .._routing.spans import FOLDED, SCATTERED, SECOND, RowsLost
from .._torch.dynamo import never_a_graph
from .._torch.tensors import version
from .._view.twins import Twin, alike, override
from .call import Call
from .conventions import CONVENTIONS, Args, Kwargs, Method, Split, main_input
from .eager import run_eager, run_then_undo
from .frozen import FrozenLayer
from .tensors import AdaptedTensors


@never_a_graph(callees=False)
def run_by_rows(call: Call, method: Method, args: Args, kwargs: Kwargs) -> Any:
    try:
        method, prepare = _entering(call, method), partial(_prepare, call, (args, kwargs), ())
        return run_then_undo(run_eager, call, method, args, kwargs, prepare)
    except RowsLost as error:
        route = call.route
        assert route is not None
        assert route.choice is not None
        # Per-example gradients, in which row i takes slot i, have a way out of their own.
        if route.by_token or (route.stacked and route.choice.ids is None):
            raise
        problem, path = error.args  # the error itself would keep the activations alive
    try:
        result = _uncompiled(_way_out, call, path, method, args, kwargs)
    except RowError as error:
        raise RowError(f"{problem}. One run for each adapter is no way out: {error}") from None
    if not call.plan.warned_apart and any(route.leaders()):
        call.plan.warned_apart = True
        warnings.warn(
            f"a part of this model runs once for each adapter, which is slower: {problem}",
            LoraWarning,
            stacklevel=2,
        )
    return result


def run_for_span(
    call: Call, route: Route, method: Method, span: int, /, *args: Any, **kwargs: Any
) -> Any:
    """Return `method(model, *args, **kwargs)`, with the choice of one span for all of its input."""
    single = copy.copy(call)
    single.route = route.of_span(span)
    call.plan.warned = True  # neither this run nor the call round it sees all that is reached
    return run_then_undo(run_eager, single, method, args, kwargs)


def each_with_its_choice(route: Route, items: Sequence[Any], for_span: Method) -> list[Any]:
    """For a method that batches its items itself. `for_span(span, items)` has a result for each."""
    assert route.extent is not None
    if route.extent.shape != (len(items),):
        raise RowError(
            f"expected an adapter, a switch or a strength for each of {len(items)} inputs, got "
            f"shape {tuple(route.extent.shape)}"
        )
    results: dict[int, Any] = {}
    for run in plan_runs(route.leaders(), takes_some_rows=True):
        own = for_span(run.own[0], [items[row] for row in run.own])
        results.update(zip(run.own, own, strict=True))
    return [results[row] for row in range(len(items))]


def method_at(path: str, name: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(locate(model, path), name)(*args, **kwargs)


@never_a_graph(callees=True)
def _entering(call: Call, method: Method) -> Method:
    """A bound model starts at the forward of its class, which would pass a splitter by."""
    known = call.plan.splitters
    if call.path not in known:
        modules = dict(walk(call.model))
        known[call.path] = {k: v for c in CONVENTIONS for k, v in c.splitters(modules).items()}
    is_split = ("", "forward") in known[call.path] and method is plain_class(call.model).forward
    return partial(method_at, "", "forward") if is_split else method


@never_a_graph(callees=True)
def _prepare(
    call: Call,
    inputs: tuple[Args, Kwargs],
    parts: Sequence[str],
    twin: nn.Module,
    layers: list[FrozenLayer],
) -> None:
    """Have the libraries' splitters, and the way out for each of `parts`, run in the view."""
    route = call.route
    assert route is not None
    wrappers = []  # all are made before any is set, so that none leads to another
    for (path, name), splitter in call.plan.splitters[call.path].items():
        module: Any = locate(twin, path)
        if isinstance(module, Twin):
            own = copy.copy(route) if route.by_token else route  # `generate` moves it along
            for_span = partial(_in_step, call, own, partial(method_at, path, name))
            has_shares, method = partial(_has_shares, layers), getattr(alike(module), name)
            split = Split(join(call.path, path), own, inputs, method, for_span, has_shares)
            wrappers.append((module, name, _in_place_of(method, partial(splitter, split))))
    for path in parts:
        module = locate(twin, path)
        wrapper = _in_place_of(alike(module).forward, partial(_run_part, call, path))
        wrappers.append((module, "forward", wrapper))
    for wrapped in wrappers:
        override(*wrapped)


def _in_place_of(method: Method, function: Method) -> Method:
    """`generate` reads the signature. The function reads its inputs' values, so no graph has it."""
    return update_wrapper(partial(_uncompiled, function), method)


def _plainly(function: Method, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


_uncompiled: Method = torch.compiler.disable(_plainly)


def _in_step(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if call.is_sharded:
        raise RowError(
            "the ranks of a sharded model must all run the same layers, so a part of it cannot run "
            "once for each adapter: give each adapter a call of its own"
        )
    return run_for_span(call, *args, **kwargs)


def _has_shares(layers: list[FrozenLayer]) -> bool:
    uneven = [layer for layer in layers if vars(layer)["facts"].rows == SCATTERED]
    return not all(isinstance(layer, AdaptedTensors) and layer.leave_rows() for layer in uneven)


def _way_out(call: Call, path: str, method: Method, args: Args, kwargs: Kwargs) -> Any:
    """Start the call again, with ever larger parts round `path` run once for each adapter."""
    outputs = _outputs(call, "", args, kwargs)
    watched = (args, kwargs, None if outputs.is_known else call.model)
    before, parts = _tensors_in(watched), list[str]()
    while (part := _part_round(call, path, parts)) is not None:
        parts.append(part)
        try:
            prepare = partial(_prepare, call, (args, kwargs), parts)
            result = run_then_undo(run_eager, call, method, args, kwargs, prepare)
            break
        except RowsLost as error:
            path = error.args[1]
    else:
        result = _run_apart(call, outputs, method, args, kwargs)
    if _tensors_in(watched).keys() != before.keys():
        raise RowError("the call stores tensors on the model or in its arguments")
    return result


def _tensors_in(roots: Sequence[object]) -> dict[tuple[int, float], Tensor]:
    """By id and state. torch counts no writes to a tensor that was made in inference mode."""

    def state(t: Tensor) -> float:
        is_uncounted = t.is_inference() and not isinstance(t, nn.Parameter) and not t.is_meta
        return float(t.float().nan_to_num(0, 0, 0).sum()) if is_uncounted else version(t)

    found = References(roots).objects.items()
    return {(key, state(value)): value for key, value in found if isinstance(value, Tensor)}


def _part_round(call: Call, path: str, tried: list[str]) -> str | None:
    for part in call.below(tuple(reversed(prefixes(path)))):
        if part and part not in tried and (module := locate(call.model, part)) is not None:
            is_model = first(c.outputs(module, None, 0, False) for c in CONVENTIONS) is not None
            if is_model and call.facts(part).rows != SCATTERED:
                return part
    return None


def _run_part(call: Call, path: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        outputs = _outputs(call, path, args, kwargs)
        return _run_apart(call, outputs, partial(method_at, path, "forward"), args, kwargs)
    except RowError as error:
        raise RowsLost(str(error), join(call.path, path)) from None


def _outputs(call: Call, path: str, args: Args, kwargs: Kwargs) -> Outputs:
    """Raises unless the module at `path` can run once for each adapter on these arguments."""
    route, model = call.route, locate(call.model, path)
    assert route is not None
    assert route.extent is not None
    assert model is not None
    rows, x = len(route.extent), main_input(args, kwargs)
    norms = [locate(call.model, norm) for norm in call.below(call.plan.batch_norms)]
    if any(m is not None and (m.training or not m.track_running_stats) for m in norms):
        raise RowError("the model normalises over the batch")
    if any(convention.reuses_outputs(unwrap(call.model)) for convention in CONVENTIONS):
        raise RowError("the model keeps its outputs from one call to the next")
    if call.facts(path).rows == SCATTERED:
        raise RowError("its inputs need not be the rows")
    generating = route.generating and not path
    known = first(each.outputs(model, (args, kwargs), rows, generating) for each in CONVENTIONS)
    axes = [] if x is None else [axis for axis, size in enumerate(x.shape[:2]) if size == rows]
    declared = {FOLDED: 0, SECOND: 1}.get(call.facts(path).rows)
    axes = [axis for axis in axes if declared in (None, axis)]
    if known is not None and 0 in axes:
        return known
    if known is not None or path or len(axes) != 1:
        raise RowError("it is not certain which axis of the input has the rows")
    return Outputs(axis=axes[0])


def _run_apart(call: Call, outputs: Outputs, method: Method, args: Args, kwargs: Kwargs) -> Any:
    assert call.route is not None
    runs, results = plan_runs(call.route.leaders(), outputs.takes_some_rows), []
    for run in runs:

        def share(value: Any, rows: list[int] = run.given) -> Any:
            is_cut = outputs.takes_some_rows and isinstance(value, Tensor) and value.ndim
            return value[rows] if is_cut else value

        named = {name: share(value) for name, value in kwargs.items()}
        try:
            results.append(
                _in_step(call, call.route, method, run.own[0], *map(share, args), **named)
            )
        except (RuntimeError, ValueError, IndexError) as error:
            if not outputs.takes_some_rows or isinstance(
                error, (LoraError, torch.OutOfMemoryError)
            ):
                raise
            break  # some models cannot take a single row. Any other fault will come again
    if len(results) < len(runs):
        return _run_apart(call, outputs._replace(takes_some_rows=False), method, args, kwargs)
    return results[0] if len(runs) == 1 else Joiner(runs, outputs).join(results)
