"""The route that a call takes while Dynamo traces it: the layers themselves are adapted.

That happens only in Dynamo's picture of the model. Every way to a layer, a global included, leads
to the one object, so there is nothing to copy or to audit, and the guards stay on the real model.
"""

from functools import partial

import torch
from torch import nn

from .._errors import UnsupportedError
from .._layers.quantized import lacks_backward
from .._libraries import first
from .._model.exposure import Exposure, weight_holders
from .._model.placements import PLACEMENTS
from .._model.references import References, leads_to
from .._model.tree import locate, plain_class, walk
from .._torch.dynamo import Trace, ask_while_tracing, forget_new_tensors, overlay
from .call import ADAPTED, Call, refuse_bypass, refuse_second_adapter, warn_unreached
from .lazy import Adapted, LazyTensor, traced_lazy
from .plan import Plan
from .requests import refusing_forward


def overlay_layers(call: Call) -> list[Adapted]:
    """Adapt the call's targets until the overlay ends."""
    layers, empty = [], None
    wants_gradients = call.route is not None and torch.is_grad_enabled()
    handed_on = (wants_gradients and ask_while_tracing(_handed_on, call.model)) or ""
    for target in call.targets(_lacking_backward(call) if wants_gradients else ()):
        module, attributes = target.module, call.attributes(target)
        layer = call.layer(target, module)
        computed = []
        if layer is not None:
            empty = torch.empty(0) if empty is None else empty
            computed = layer.prepare_overlay()
            needs_values = f" {target.path.rpartition('.')[2]} " in handed_on
            attributes.update({n: traced_lazy(layer, n, empty, needs_values) for n in layer.names})
            if (name := _forward_attribute(call, module, layer)) is not None:
                attributes[name] = partial(_after_hooks, layer) if computed else layer.forward
            layers.append(layer)
        overlay(module, attributes)
        if not all(isinstance(getattr(module, name), LazyTensor) for name in computed):
            raise UnsupportedError(f"{target.path!r} computes its weight, so it runs uncompiled")
    for module in call.steerable():
        overlay(module, {"forward": partial(refusing_forward, module.forward)})
    if ask_while_tracing(_begin, call.plan) is not None:
        refuse_second_adapter("a layer of this model")
    call.check_originals(before=True)
    return layers


def _lacking_backward(call: Call) -> tuple[str, ...]:
    found = [(path, locate(call.model, path)) for path in call.packed()]
    return tuple([path for path, layer in found if layer is not None and lacks_backward(layer)])


def _after_hooks(layer: Adapted, /, *args: object, **kwargs: object) -> object:
    """A hook may just have computed a weight anew, and so put the lazy tensor out of place."""
    for name in layer.prepare_overlay():
        overlay(layer.base, {name: layer.lazy(name)})
    return layer.forward(*args, **kwargs)


def _forward_attribute(call: Call, module: nn.Module, layer: Adapted) -> str | None:
    """Where the adapted forward goes: inside any wrappers, as they may load the weights."""
    if "forward" not in module.__dict__:
        return "forward"
    name = first([placement.inner_forward(module) for placement in PLACEMENTS])
    if name is None and ask_while_tracing(_has_foreign_forward, module):
        layer.use_as_base(call.given_forward(module))
        return "forward"
    return name  # None: the wrapper ends in the class's forward, which reads the lazy tensors


def finish_trace(call: Call, layers: list[Adapted]) -> None:
    for layer in layers:
        if layer.replaces:  # what is derived from the adapter's tensors stays with the call
            forget_new_tensors(layer.base)
    if (path := call.check_originals(before=False)) is not None:
        refuse_bypass(path)
    if layers and (path := ask_while_tracing(_weight_taken_beforehand, call.model)) is not None:
        refuse_bypass(path)  # which breaks the graph, so that an audit gets to decide
    if layers and not call.path:
        ask_while_tracing(_warn_if_unreached, call.plan)


def _begin(trace: Trace, _: Plan) -> str | None:
    trace.notes.pop("reached", None)
    adapted = trace.overlaid(ADAPTED)
    return "twice" if len(set(map(id, adapted))) < len(adapted) else None


def _weight_taken_beforehand(trace: Trace, model: nn.Module) -> str | None:
    """An overlay covers every way to a layer, but not a reference to the weight alone."""
    adapted, references = set(map(id, trace.overlaid(ADAPTED))), References([model])
    layers = {path: module for path, module in walk(model) if id(module) in adapted}
    holders = weight_holders(references, layers).items()
    return next((path for key, path in holders if trace.has_met(references.objects[key])), None)


def _warn_if_unreached(trace: Trace, plan: Plan) -> None:
    if "reached" not in trace.notes:
        warn_unreached(plan)


def _has_foreign_forward(_: Trace, module: nn.Module) -> str | None:
    forward = module.forward
    if isinstance(forward, partial) and plain_class(module) is not type(module):
        forward = vars(forward)["__wrapped__"]  # in a bound model, past the part that enters
    return None if leads_to(forward, module) else "yes"


def _handed_on(_: Trace, model: nn.Module) -> str:
    return " ".join(["", *Exposure(References([model]), {}).handed_on, ""])
