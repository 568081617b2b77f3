"""Running one `Call`: on a view in eager mode, or with overlays while Dynamo traces."""

from typing import Any

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._torch.dynamo import begin_overlay, end_overlay, never_a_graph, require_known_dynamo
from .apart import run_by_rows
from .call import Call
from .conventions import Args, Kwargs, Method
from .eager import Undo, before_call, run_eager, run_then_undo
from .traced import finish_trace, overlay_layers


@never_a_graph(callees=False)
def run(call: Call, method: Method, args: Args, kwargs: Kwargs) -> Any:
    """Return `method(adapted_model, *args, **kwargs)`.

    The choice of route stays in this one frame, and the traced route inside its `try`. Dynamo
    cannot resume in there, so after a graph break all of this runs again as eager code. The call
    then takes a view, and Dynamo compiles the pieces of the view as it would those of any model.
    """
    if not is_dynamo_compiling():
        if call.route is not None and call.route.extent is not None:
            return run_by_rows(call, method, args, kwargs)
        return run_then_undo(run_eager, call, method, args, kwargs)
    require_known_dynamo()
    try:
        begin_overlay()
        layers = overlay_layers(call, args, kwargs)
        result = method(call.model, *args, **kwargs)
        finish_trace(call, layers)
        return result
    finally:
        end_overlay()


@never_a_graph(callees=False)
def run_base(model: nn.Module, method: Method, args: Args, kwargs: Kwargs) -> Any:
    """Return `method(model, *args, **kwargs)`, with no adapter."""
    if not is_compiling():
        return run_then_undo(_run_base_eagerly, model, method, args, kwargs)
    try:  # as in `run`, a graph break makes all of this eager
        return method(model, *args, **kwargs)
    finally:
        pass


@never_a_graph(callees=False)
def _run_base_eagerly(
    undo: Undo, model: nn.Module, method: Method, args: Args, kwargs: Kwargs
) -> Any:
    before_call(model, undo)
    return method(model, *args, **kwargs)
