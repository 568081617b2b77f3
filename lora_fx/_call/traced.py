"""The route that a call takes while Dynamo traces it: the layers themselves are adapted.

That happens only in Dynamo's picture of the model. Every way to a layer, a global included, leads
to the one object, so there is nothing to copy or to audit, and the guards stay on the real model.
Tracing is slow, so whatever needs no guard runs outside it, through `ask_while_tracing`.
"""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import MismatchError, UnsupportedError
from .._layers.quantized import lacks_backward, saves_unpacked_weight
from .._libraries import first
from .._model.exposure import Exposure, weight_holders
from .._model.placements import PLACEMENTS
from .._model.references import References, leads_to
from .._model.splits import find_splits
from .._model.tree import locate, plain_class, walk
from .._routing.beside import has_dropout
from .._torch.dynamo import (
    Trace,
    ask_while_tracing,
    dispatch_item_access,
    forget_new_tensors,
    overlay,
)
from .._view.audit import refuse_bypass
from .arguments import refusing_forward
from .call import Call, refuse_second_adapter, require_no_bypass, warn_unreached
from .conventions import Args, Kwargs
from .frozen import FrozenLayer, is_linear_class
from .lazy import LazyTensor, traced_lazy
from .linear import has_plain_tensors, is_bare, traced_forward
from .plan import Plan
from .targets import Keys, Outline, find_targets, modules_along

ADAPTED = "_lora_fx_adapted"  # an attribute that an overlay gives to each of a call's targets
_USUAL = (ADAPTED, "forward", "weight")


def overlay_layers(call: Call, args: Args, kwargs: Kwargs) -> list[FrozenLayer]:
    """Adapt the call's targets until the overlay ends. Returns the layers that replace tensors."""
    route, attributes = call.route, call.attributes()
    if route is not None and (path := ask_while_tracing(_first_split, call.model)) is not None:
        raise UnsupportedError(
            f"{path!r} is split by tensor parallelism, so a call with an adapter is not one graph: "
            "use lx.compile_blocks, or leave out fullgraph=True"
        )
    wants_gradients = route is not None and torch.is_grad_enabled()
    extra = (*attributes, *(_lacking_backward(call) if wants_gradients else ()))
    found = ask_while_tracing(
        _outline, call.model, call.keys, extra, wants_gradients, call.plan.shared
    )
    if isinstance(found, str):
        call.refuse(found)
    (steps, targets, watched), usual, needing_values = found
    modules = modules_along(call.model, steps)
    for parent, name, path in watched:
        require_no_bypass(modules[parent], name, path)

    replacing, empty = [], None if route is None else torch.empty(0)
    is_single = route is not None and route.choice is None
    for (number, path, keys), key in zip(targets, usual, strict=True):
        module = modules[number]
        f = call.entry(module, key) if is_single and key is not None else None
        if empty is not None and is_bare(f, module, False) and not has_dropout(module, f):
            general = partial(_layer, call, module, path, keys)
            weight = empty.as_subclass(LazyTensor)
            weight.source, weight.is_linked = (general, "weight"), not wants_gradients
            dispatch_item_access(weight)
            overlay(module, _USUAL, (True, partial(traced_forward, module, f, general), weight))
        elif (layer := call.layer(module, path, keys)) is not None and empty is not None:
            _overlay_layer(call, layer, path, empty, path in needing_values)
            replacing += [layer] if layer.replaces else []
        else:
            given = attributes.get(path, {})
            overlay(module, (ADAPTED, *given), (True, *given.values()))
    for module in call.steered_modules():
        overlay(module, ("forward",), (partial(refusing_forward, module.forward),))

    if ask_while_tracing(_has_two_adapters):
        refuse_second_adapter("a layer of this model")
    for argument in (*args, *kwargs.values()) if call.route is not None else ():
        if callable(argument) and ask_while_tracing(_lead_to_a_layer, *_parts(argument)):
            raise UnsupportedError(
                "an argument of this call runs the model itself, as a teacher does, and in one "
                "graph it would get the adapter too: call it outside, or leave out fullgraph=True"
            )
    call.check_originals(before=True)
    return replacing


def _layer(call: Call, module: nn.Module, path: str, keys: Keys) -> FrozenLayer:
    layer = call.layer(module, path, keys)
    assert layer is not None
    layer.keep_hidden()
    return layer


def _overlay_layer(
    call: Call, layer: FrozenLayer, path: str, empty: Tensor, needs_values: bool
) -> None:
    module, hidden = layer.base, layer.keep_hidden()
    tensors = [traced_lazy(layer, name, empty, needs_values) for name in layer.names]
    overlay(module, (ADAPTED, *layer.names), (True, *tensors))
    if (name := _forward_attribute(call, layer)) is not None:
        overlay(module, (name,), (partial(_after_hooks, layer) if hidden else layer.forward,))
    if hidden and not all(isinstance(getattr(module, name), LazyTensor) for name in hidden):
        raise UnsupportedError(f"{path!r} computes its weight, so it runs uncompiled")


def _after_hooks(layer: FrozenLayer, /, *args: Any, **kwargs: Any) -> Any:
    """A hook may just have computed a weight anew, and so put the lazy tensor out of place."""
    for name in layer.keep_hidden():
        overlay(layer.base, (name,), (layer.lazy(name),))
    return layer.forward(*args, **kwargs)


def _forward_attribute(call: Call, layer: FrozenLayer) -> str | None:
    """Where the adapted forward goes: inside any wrappers, as they may load the weights."""
    module = layer.base
    if "forward" not in module.__dict__:
        return "forward"
    name = first([placement.inner_forward(module) for placement in PLACEMENTS])
    if name is None and ask_while_tracing(_has_foreign_forward, module):
        layer.foreign = call.given_forward(module)
        return "forward"
    return name  # None: the wrapper ends in the class's forward, which reads the lazy tensors


def _parts(function: Any) -> Args:
    """Dynamo has no real object for a partial or a method, but has for what those are made of."""
    if isinstance(function, partial):
        return (*_parts(function.func), *function.args, *function.keywords.values())
    if isinstance(function, MethodType):
        return function.__func__, function.__self__
    return (function,)


def _lacking_backward(call: Call) -> tuple[str, ...]:
    found = [(path, locate(call.model, path)) for path in call.below(call.plan.packed)]
    layers = [(path, layer) for path, layer in found if layer is not None]
    return tuple([path for path, m in layers if lacks_backward(m) or saves_unpacked_weight(m)])


def finish_trace(call: Call, replacing: list[FrozenLayer]) -> None:
    for layer in replacing:  # what is derived from the adapter's tensors stays with the call
        forget_new_tensors(layer.base)
    if (path := call.check_originals(before=False)) is not None:
        refuse_bypass(path)
    if call.route is None or not call.keys:
        return
    if (path := ask_while_tracing(_weight_taken_beforehand, call.model)) is not None:
        refuse_bypass(path)  # which breaks the graph, so that an audit gets to decide
    if not call.path:
        ask_while_tracing(_warn_if_unreached, call.plan)


# The questions, which run in plain Python on the real objects.


def _outline(
    _: Trace,
    model: nn.Module,
    keys: tuple[str, ...],
    extra: tuple[str, ...],
    wants_gradients: bool,
    shared: object,
) -> tuple[Outline, tuple[str | None, ...], tuple[str, ...]] | str:
    """What is wrong, or else three things.

    They are the outline; each target's key if it is a usual linear layer; and the paths whose
    weight may go to a custom autograd function. Dynamo's own guards cover what makes a layer usual.
    `shared` is passed so that a guard tells apart models that share their layers differently.
    """
    try:
        outline = steps, targets, _watched = find_targets(model, keys, extra)
    except MismatchError as problem:
        return str(problem)
    names = Exposure(References([model]), {}).given_to_custom_functions if wants_gradients else ()
    needing_values = tuple(path for _, path, _ in targets if path.rpartition(".")[2] in names)
    modules, usual = modules_along(model, steps), []
    for number, path, parts in targets:
        module = modules[number]
        is_usual = is_linear_class(type(module)) and has_plain_tensors(module)
        is_usual = is_usual and "forward" not in vars(module) and path not in needing_values
        usual.append(dict(parts).get("") if is_usual and len(parts) == 1 else None)
    return outline, tuple(usual), needing_values


def _first_split(_: Trace, model: nn.Module) -> str | None:
    return next(iter(find_splits(model)), None)


def _has_two_adapters(trace: Trace) -> bool:
    trace.notes.pop("reached", None)
    adapted = trace.overlaid(ADAPTED)
    return len(set(map(id, adapted))) < len(adapted)


def _lead_to_a_layer(trace: Trace, *values: object) -> bool:
    references, adapted = References(values), {id(m): m for m in trace.overlaid(ADAPTED)}
    Exposure(references, {})  # adds the globals that their code names
    return not adapted.keys().isdisjoint(references.objects)


def _weight_taken_beforehand(trace: Trace, model: nn.Module) -> str | None:
    """An overlay covers every way to a layer, but not a reference to the weight alone."""
    adapted, references = set(map(id, trace.overlaid(ADAPTED))), References([model])
    layers = {path: module for path, module in walk(model) if id(module) in adapted}
    holders = weight_holders(references, layers).items()
    return next((path for key, path in holders if trace.has_met(references.objects[key])), None)


def _warn_if_unreached(trace: Trace, plan: Plan) -> None:
    if "reached" not in trace.notes:
        warn_unreached(plan)


def _has_foreign_forward(_: Trace, module: nn.Module) -> bool:
    forward = module.forward
    if isinstance(forward, partial) and plain_class(module) is not type(module):
        forward = vars(forward)["__wrapped__"]  # in a bound model, past the part that enters
    return not leads_to(forward, module)
