"""The route that an eager call takes: it runs a view of the model, whose twins have the layers."""

import functools
from collections.abc import Callable, Mapping
from functools import partial
from types import GeneratorType
from typing import Any, NamedTuple

from torch import nn

from .._errors import MismatchError
from .._model.placements import PLACEMENTS, is_spread
from .._model.splits import splits_of_layers
from .._model.tree import unwrap
from .._torch.dynamo import dynamo_is_watching, never_a_graph, require_known_dynamo
from .._view.audit import Audit, drop_stopped_audits, run_audited
from .._view.fingerprint import Fingerprint
from .._view.survey import Survey
from .._view.twins import Twin, alike, override
from .._view.view import View
from .arguments import refusing_forward
from .call import Call, refuse_second_adapter, require_no_bypass, warn_unreached
from .conventions import CONVENTIONS, Args, Kwargs, Method
from .frozen import FrozenLayer
from .generate import follow_steps
from .layer import Layer, require_gradient_path
from .plan import Findings
from .targets import find_targets, modules_along

Undo = list[Callable[[], None]]  # what has to be done when a call ends. Each may be done twice
_MOST_TARGET_SETS = 256  # that one model keeps its findings for, at one entrance


@never_a_graph(callees=False)
def run_then_undo(function: Method, /, *args: Any) -> Any:
    """Return `function(undo, *args)`, and do what it has added to `undo`, the last first.

    Ctrl-C can interrupt a `finally` too, so a second one finishes what the first has left.
    """
    undo: Undo = []
    try:
        try:
            return function(undo, *args)
        finally:
            _undo(undo)
    finally:
        _undo(undo)


@never_a_graph(callees=True)
def _undo(undo: Undo) -> None:
    while undo:
        undo[-1]()
        undo.pop()


@never_a_graph(callees=True)
def before_call(model: nn.Module, undo: Undo) -> None:
    """What each eager call starts with, on or off."""
    drop_stopped_audits()
    for convention in CONVENTIONS:
        convention.before_call(model)
    undo += [after for placement in PLACEMENTS if (after := placement.before_call(model))]


class _Viewed(NamedTuple):
    model: nn.Module  # the twin
    method: Method
    survey: Survey
    audit: Audit | None
    reached: set[str]  # the paths of the adapted layers that have run
    layers: list[FrozenLayer]


@never_a_graph(callees=False)
def run_eager(
    undo: Undo,
    call: Call,
    method: Method,
    args: Args,
    kwargs: Kwargs,
    prepare: Callable[[nn.Module, list[FrozenLayer]], None] | None = None,
) -> Any:
    """`prepare` is given the model's twin and the layers, before the method runs."""
    is_compiled = dynamo_is_watching()
    viewed = _begin(call, method, (*args, *kwargs.values()), is_compiled, undo)
    if prepare is not None:
        prepare(viewed.model, viewed.layers)
    if viewed.audit is None:
        result = viewed.method(viewed.model, *args, **kwargs)
    else:
        result = run_audited(viewed.audit, viewed.method, viewed.model, *args, **kwargs)
    # Compiled code cannot report the layers that it reaches, and a generator has not run yet.
    is_reported = viewed.audit is not None or not (is_compiled or viewed.survey.has_compiled_parts)
    if is_reported and not isinstance(result, GeneratorType):
        _note_reach(call, viewed)
    return result


@never_a_graph(callees=True)
def _begin(call: Call, method: Method, arguments: Args, is_compiled: bool, undo: Undo) -> _Viewed:
    before_call(call.model, undo)
    attributes, route = call.attributes(), call.route
    findings, everything, fingerprint = _findings(call, tuple(attributes))
    survey, (steps, targets, watched) = findings.survey, findings.outline
    call.is_sharded, modules = findings.is_sharded, modules_along(call.model, steps)
    call.splits = findings.splits
    for parent, name, path in watched:
        require_no_bypass(modules[parent], name, path)
    if is_compiled or survey.has_compiled_parts:
        require_known_dynamo()
        # An audit runs the call uncompiled, so it takes a reason, and happens once.
        has_reason = survey.is_exposed or survey.holds_weights or call.plan.suspected
        is_audited = route is not None and survey.is_due and has_reason
    else:
        is_audited = route is not None and (survey.is_due or survey.is_exposed)

    layers: dict[int, FrozenLayer] = {}
    reached: set[str] = set()
    for number, path, keys in targets:
        if (layer := call.layer(modules[number], path, keys)) is not None:
            layers[id(layer.base)], layer.reached = layer, reached
            if survey.given_to_custom_functions:
                layer.needs_values = path.rpartition(".")[2] in survey.given_to_custom_functions

    def on_compiled(compiled: Method, plain: Method) -> Method:
        if is_audited:  # the audit cannot see into a graph
            return plain
        return partial(_checked, compiled) if route and route.wants_gradients else compiled

    view = View(survey, everything, layers, on_compiled)
    twin = view(call.model)
    undo.append(partial(view.take_out_of, call.model, None if is_audited else fingerprint))
    _adapt_twins(call, view, layers)
    for number, path, _ in targets if attributes else ():
        for name, value in attributes.get(path, {}).items():
            override(view(modules[number]), name, value)

    audit = None
    if is_audited:
        adapted = [(n, path) for n, path, keys in targets if keys or path not in call.also]
        real = [(call.facts(path).path, modules[number]) for number, path in adapted]
        real += call.originals([path for path, _ in real]).items()
        changed = {path: layers[id(module)].names for path, module in real if id(module) in layers}
        audit = Audit(call.model, real, changed, _path_of, arguments)
        undo.append(audit.stop)
    if route is not None and route.generating:
        follow_steps(unwrap(twin), route)
        if audit is not None:
            audit.stop_after_one_step(unwrap(twin))
    return _Viewed(twin, view.method(method), survey, audit, reached, list(layers.values()))


def _findings(call: Call, extra: tuple[str, ...]) -> tuple[Findings, list[nn.Module], Fingerprint]:
    """What is known of the model as it is now, its modules, and its fingerprint."""
    if call.route is not None and call.route.wants_gradients:
        extra += call.below(call.plan.packed)
    known, key = call.plan.findings.setdefault(call.path, {}), (call.keys, extra, not call.route)
    findings = known.get(key)
    if findings is not None:
        modules, fingerprint = findings.survey.look()
        if findings.survey.is_true_of(call.model, modules, fingerprint):
            return findings, modules, fingerprint
    if len(known) >= _MOST_TARGET_SETS:
        known.clear()
    findings = known[key] = _search(call, extra, findings)
    return findings, *findings.survey.look()


def _search(call: Call, extra: tuple[str, ...], earlier: Findings | None) -> Findings:
    try:
        outline = steps, targets, _ = find_targets(call.model, call.keys, extra)
    except MismatchError as problem:
        call.refuse(str(problem))
    modules, is_sharded = modules_along(call.model, steps), is_spread(call.model)
    layers = {path: modules[number] for number, path, _ in targets}
    for path, module in layers.items():
        if isinstance(module, Twin) and module._lora_fx_layer is not None:
            refuse_second_adapter(path)
    originals = call.originals([call.facts(path).path for path in layers])
    survey = Survey(call.model, layers, originals, None if earlier is None else earlier.survey)
    return Findings(outline, survey, is_sharded, splits_of_layers(call.model, layers))


def _adapt_twins(call: Call, view: View, layers: Mapping[int, FrozenLayer]) -> None:
    """The twins have their layers. This sees to the cases that need more."""
    leading = view.leading
    for key, layer in layers.items():
        twin: Any = view.copies[key]
        layer.run_on(twin)
        if "forward" in layer.base.__dict__:
            given = call.given_forward(layer.base)
            if id(given) not in leading and id(getattr(given, "__self__", None)) not in leading:
                layer.foreign = call.foreign_forward(layer.base)
                override(twin, "forward", layer.forward)
    for twin in map(view, call.steered_modules()):
        forward = alike(twin).forward
        override(twin, "forward", functools.wraps(forward)(partial(refusing_forward, forward)))


def _path_of(value: object) -> str | None:
    return value.facts.path if isinstance(value, Layer) else None


def _checked(compiled: Method, /, *args: Any, **kwargs: Any) -> Any:
    require_gradient_path()  # a layer inside a graph cannot look at the call stack
    return compiled(*args, **kwargs)


@never_a_graph(callees=True)
def _note_reach(call: Call, viewed: _Viewed) -> None:
    viewed.survey.note_reach(viewed.reached, viewed.audit is not None)
    is_idle = call.route is not None and call.keys and not call.path and not viewed.reached
    if is_idle and not any(convention.reuses_outputs(call.model) for convention in CONVENTIONS):
        warn_unreached(call.plan)
