"""Running one `Call`: on a view in eager mode, or overlaid while Dynamo traces."""

from collections.abc import Callable
from contextlib import ExitStack
from types import GeneratorType
from typing import TypeVar

import torch
from torch import nn

from .._model.placements import PLACEMENTS
from .._model.tree import unwrap
from .._torch.dynamo import begin_overlay, dynamo_is_watching, end_overlay, never_a_graph
from .audit import Audit
from .call import Call, warn_unreached
from .conventions import CONVENTIONS, Args, Kwargs
from .kept import Kept, keep
from .steps import follow_steps
from .survey import COUNTING, RUNNING, surveyed_view
from .traced import finish_trace, overlay_layers
from .view import View

R = TypeVar("R")


@never_a_graph(callees=False)
def run(call: Call, method: Callable[..., R], args: Args, kwargs: Kwargs) -> R:
    """Return `method(adapted_model, *args, **kwargs)`.

    The choice of route stays in this one frame, and the traced route inside its `try`. Dynamo
    cannot resume in there, so after a graph break all of this runs again as eager code. The call
    then takes a view, and Dynamo compiles the pieces of the view as it would those of any model.
    """
    if not torch.compiler.is_dynamo_compiling():
        return _run_eager(call, method, args, kwargs)
    try:
        begin_overlay()
        layers = overlay_layers(call)
        result = method(call.model, *args, **kwargs)
        finish_trace(call, layers)
        return result
    finally:
        end_overlay()


@never_a_graph(callees=False)
def _run_eager(call: Call, method: Callable[..., R], args: Args, kwargs: Kwargs) -> R:
    is_compiled, afterwards = dynamo_is_watching(), list[Callable[[], None]]()
    try:
        view, kept, audit = _begin(call, is_compiled, afterwards)
        if audit is None:
            result = view.method(method)(view.model, *args, **kwargs)
        else:
            result = _run_audited(audit, view.method(method), (view.model, *args), kwargs)
    finally:
        _finish(afterwards)
    # Compiled code cannot report the layers that it reaches.
    is_reported = audit is not None or not (is_compiled or view.survey.has_compiled_parts)
    if not isinstance(result, GeneratorType):  # a generator has not run yet
        _conclude(call, view, kept, is_reported)
    return result


@never_a_graph(callees=True)
def _begin(
    call: Call, is_compiled: bool, afterwards: list[Callable[[], None]]
) -> tuple[View, Kept | None, Audit | None]:
    """Make the view, and add to `afterwards` what has to be done when the call ends."""
    RUNNING.add(key := id(call))
    afterwards.append(lambda: RUNNING.discard(key))
    with COUNTING:
        view, kept, audit = surveyed_view(call, is_compiled)
        afterwards += [view.write_back, *_around(call.model)]
    if call.route is not None and call.route.generating:
        afterwards += follow_steps(unwrap(view.model), call.route)
        afterwards += [] if audit is None else [audit.stop_after_one_step(unwrap(view.model))]
    return view, kept, audit


@never_a_graph(callees=True)
def _finish(afterwards: list[Callable[[], None]]) -> None:
    with COUNTING, ExitStack() as stack:
        for function in afterwards:
            stack.callback(function)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_audited(audit: Audit, method: Callable[..., R], args: Args, kwargs: Kwargs) -> R:
    audit.excuse((*args[1:], *kwargs.values()))
    with audit:
        return method(*args, **kwargs)


@never_a_graph(callees=True)
def _conclude(call: Call, view: View, kept: Kept | None, is_reported: bool) -> None:
    if is_reported:
        view.survey.note_reach(view.reached, view.is_audited)
        is_idle = call.route is not None and call.keys and not call.path and not view.reached
        if is_idle and not any(each.reuses_outputs(call.model) for each in CONVENTIONS):
            warn_unreached(call.plan)
    if kept is not None:
        with COUNTING:
            keep(call, kept)


@never_a_graph(callees=True)
def _around(model: nn.Module) -> list[Callable[[], None]]:
    for convention in CONVENTIONS:
        convention.before_call(model)
    return [after for placement in PLACEMENTS if (after := placement.before_call(model))]


@never_a_graph(callees=False)
def run_base(model: nn.Module, method: Callable[..., R], args: Args, kwargs: Kwargs) -> R:
    """Return `method(model, *args, **kwargs)`, with no adapter."""
    afterwards = []
    try:  # as in `run`, a graph break makes all of this eager
        if not torch.compiler.is_compiling():
            afterwards = _around(model)
        return method(model, *args, **kwargs)
    finally:
        if afterwards:
            _finish(afterwards)
