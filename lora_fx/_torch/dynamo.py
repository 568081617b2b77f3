"""Steering Dynamo: what starts a graph, and attributes that exist only while it traces."""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, ParamSpec, TypeVar, cast

import torch
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.variables import BaseListVariable, TensorVariable
from torch._higher_order_ops import invoke_subgraph

if TYPE_CHECKING:
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables import VariableTracker

P = ParamSpec("P")
R = TypeVar("R")

_frames = torch._C._dynamo.eval_frame
_MUTATION_KINDS = getattr(torch._dynamo.side_effects, "AttrMutationKind", None)  # from torch 2.13
_REGION_REUSE = [f"{verb}_reuse_entry{by}" for verb in ("add", "find") for by in ("", "_by_key")]


def never_a_graph(*, callees: bool) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Dynamo may inline the function, but starts no graph in it or, if told, in its callees.

    After a graph break Dynamo tries every frame that it meets. Ours are shared by all models, so
    they would soon reach the recompile limit.
    """

    def mark(fn: Callable[P, R]) -> Callable[P, R]:
        action = _frames._FrameAction
        below = action.SKIP if callees else action.DEFAULT
        _frames.set_code_exec_strategy(fn.__code__, _frames._FrameExecStrategy(action.SKIP, below))
        return fn

    return mark


@never_a_graph(callees=False)
def dynamo_is_watching() -> bool:
    """Whether this eager code runs inside `torch.compile`, as it does after a graph break."""
    return _frames.get_eval_frame_callback() is not None


def uncompiled(value: object) -> object | None:
    """What `torch.compile` was given, if `value` is a function that it returned."""
    if not isinstance(value, FunctionType) or value.__code__.co_name != "compile_wrapper":
        return None
    return cast(object, vars(value).get("_torchdynamo_orig_callable"))


def is_innermost_mode(mode: torch.overrides.TorchFunctionMode) -> bool:
    return torch.overrides._get_current_function_mode() is mode


class Trace:
    """Our notes on one trace. They live on Dynamo's record of it, and so end with it."""

    def __init__(self, output: "OutputGraph") -> None:
        self.output = output
        self.overlays: list[list[tuple[VariableTracker, str, object, object]]] = []
        self.notes: dict[str, object] = {}

    def has_met(self, value: object) -> bool:
        """Whether the traced code has used this very object so far."""
        return value in self.output.side_effects

    def overlaid(self, name: str) -> list[object]:
        """The real objects that have an overlay of this attribute, once for each overlay."""
        found = [entry[0] for group in self.overlays for entry in group if entry[1] == name]
        return [vars(target)["value"] for target in found]

    def is_in_autograd_function(self) -> bool:
        tracers = self.output.tracers
        return any("autograd.Function" in str(tracer.source_target) for tracer in tracers)


def _trace_of(context: ComptimeContext) -> tuple[Trace, dict[str, "VariableTracker"]]:
    """The notes, and the local variables of the function that called `comptime`."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    state = vars(frame.output)
    return state.setdefault("_lora_fx", Trace(frame.output)), frame.symbolic_locals


# Dynamo keeps a traced `setattr` in a table, answers later reads from there, and replays the table
# on the real objects after the graph. An overlay is an entry in that table that is taken out again
# before the trace ends. So the traced code sees it by every path to the object, while no thread
# ever sees it on the real one. A traced `delattr` would not do: Dynamo replays that too.


def begin_overlay() -> None:
    """Start a group of overlays. Call `end_overlay` in a `finally`, in the same frame.

    Dynamo cannot resume inside a `try`, so a graph break there drops the whole trace of the frame.
    Without that, it would replay the overlays on the real objects.
    """
    comptime(_begin)


def overlay(target: object, values: Mapping[str, object]) -> None:
    """Give `target` these attributes in Dynamo's picture of it, until the group ends."""
    if "forward" in values and _MUTATION_KINDS is None:
        # torch 2.11 goes straight to the class's forward unless the module seems to have hooks.
        # This table only holds flags by hook id, so an entry for no hook changes nothing else.
        flags = getattr(target, "_forward_hooks_with_kwargs") or {-1: True}  # noqa: B009
        values = {**values, "_forward_hooks_with_kwargs": flags}
    for name, value in values.items():  # noqa: B007  # `_set` reads these
        comptime(_set)


def end_overlay() -> None:
    comptime(_end)


def forget_new_tensors(target: object) -> None:
    """Do not replay the tensors, or the lists, that the traced code has stored on `target`."""
    comptime(_forget)


def _begin(context: ComptimeContext) -> None:
    trace, _ = _trace_of(context)
    trace.overlays.append([])
    _nested_regions(trace).update(dict.fromkeys(_REGION_REUSE, lambda *_, **__: None))


def _nested_regions(trace: Trace) -> dict[str, object]:
    """The attributes of this trace's cache of `nested_compile_region`s.

    From torch 2.13, Dynamo traces such a region once, and reuses that for each block that passes
    the same guards. No guard sees an overlay, so every block would run the first one's adapter.
    Reuse is therefore off while there are overlays. Alike blocks are still compiled once.
    """
    caches = trace.output.tracing_context.hop_dispatch_set_cache
    return vars(caches.get_cache(invoke_subgraph))


def _set(context: ComptimeContext) -> None:
    trace, local = _trace_of(context)
    target, name, value = (
        local["target"].realize(),
        local["name"].as_python_constant(),
        local["value"],
    )
    effects = trace.output.side_effects
    stored = effects.store_attr_mutations.setdefault(target, {})
    trace.overlays[-1].append((target, name, value, stored.get(name)))
    stored[name] = value  # not `store_attr`, which refuses inside a checkpoint
    if (kinds := _MUTATION_KINDS) is not None:
        # A module call looks for `forward` in the instance dict alone, and else runs the class's.
        kind = kinds.INSTANCE_DICT if name == "forward" else kinds.GENERIC_SETATTR
        vars(effects)["attr_mutation_kinds"].setdefault(target, {})[name] = kind


def _end(context: ComptimeContext) -> None:
    trace, _ = _trace_of(context)
    table = trace.output.side_effects.store_attr_mutations
    for target, name, value, before in reversed(trace.overlays.pop()):
        stored = cast(dict[str, object], table.get(target, {}))
        if stored.get(name) is not value:  # the model has since stored a value of its own
            continue
        stored[name] = before
        if before is None:
            del stored[name]
        if not stored:
            del table[target]
    for name in () if trace.overlays else _REGION_REUSE:
        del _nested_regions(trace)[name]


def _forget(context: ComptimeContext) -> None:
    trace, local = _trace_of(context)
    stored = trace.output.side_effects.store_attr_mutations.get(local["target"].realize(), {})
    for name in [k for k, v in stored.items() if isinstance(v, (TensorVariable, BaseListVariable))]:
        del stored[name]


def note_while_tracing(name: str) -> None:
    """Set this one of the trace's notes. It leaves nothing in the graph."""
    comptime(_note)


def _note(context: ComptimeContext) -> None:
    trace, local = _trace_of(context)
    trace.notes[local["name"].as_python_constant()] = True


_answer: list[str | None] = [None]  # Dynamo traces one frame at a time, under a lock


def ask_while_tracing(question: Callable[[Trace, R], str | None], about: R) -> str | None:
    """Run `question` now, in plain Python, on the real object behind `about`.

    It runs once for each trace and leaves nothing in the graph, so it costs later calls nothing.
    No guard covers what it reads.
    """
    comptime(_ask)
    answer: str | None = _last_answer()
    return answer


def _ask(context: ComptimeContext) -> None:
    trace, local = _trace_of(context)
    about = local["about"].realize()
    real = about.as_python_constant() if about.is_python_constant() else vars(about)["value"]
    _answer[0] = local["question"].realize().as_python_constant()(trace, real)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _last_answer() -> str | None:
    return _answer[0]
