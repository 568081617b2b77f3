"""Steering Dynamo: what starts a graph, and attributes that exist only while it traces."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import torch

from .._libraries import refuse_release
from .private import MISSING, at_trace_time, private

P = ParamSpec("P")
R = TypeVar("R")
Variable = Any  # Dynamo's stand-in for a value of the traced code

_frames = "torch._C:_dynamo.eval_frame"
_Action, _Strategy = private(f"{_frames}._FrameAction"), private(f"{_frames}._FrameExecStrategy")
_set_strategy = private(f"{_frames}.set_code_exec_strategy")
_current_callback = private(f"{_frames}.get_eval_frame_callback")
comptime = private("torch._dynamo.comptime:comptime")
_TensorVariable = private("torch._dynamo.variables:TensorVariable")
_ListVariable = private("torch._dynamo.variables:BaseListVariable")
_invoke_subgraph = private("torch._higher_order_ops:invoke_subgraph")
_MUTATION_KINDS = private("torch._dynamo.side_effects:AttrMutationKind", since="2.13")
_REGION_REUSE = [f"{verb}_reuse_entry{by}" for verb in ("add", "find") for by in ("", "_by_key")]
for _name in _REGION_REUSE:
    private(f"torch._guards:InvokeSubgraphCache.{_name}", since="2.13")


def require_known_dynamo() -> None:
    """Eager mode needs none of Dynamo's names, so only a compiled call asks for them.

    Dynamo takes an error in traced code for a graph break, and the eager code that it runs instead
    comes here again. If that code cannot tell that it is compiled, the error leaves the trace.
    """
    if MISSING:
        (_refuse_in_trace if _current_callback is None else _refuse)()


def _refuse() -> None:
    refuse_release("torch", "Compiling with an adapter", f"it has no {MISSING[0]}")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _refuse_in_trace() -> None:
    _refuse()


def never_a_graph(*, callees: bool) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Dynamo may inline the function, but starts no graph in it or, if told, in its callees.

    After a graph break Dynamo tries every frame that it meets. Ours are shared by all models, so
    they would soon reach the recompile limit.
    """

    def mark(fn: Callable[P, R]) -> Callable[P, R]:
        if None not in (_Action, _Strategy, _set_strategy):
            below = _Action.SKIP if callees else _Action.DEFAULT
            _set_strategy(fn.__code__, _Strategy(_Action.SKIP, below))
        return fn

    return mark


@never_a_graph(callees=False)
def dynamo_is_watching() -> bool:
    """Whether this eager code runs inside `torch.compile`, as it does after a graph break."""
    return _current_callback is not None and _current_callback() is not None


def uncompiled(value: object) -> object | None:
    """What `torch.compile` was given, if `value` is a function that it returned."""
    if not isinstance(value, FunctionType) or value.__code__.co_name != "compile_wrapper":
        return None
    return vars(value).get("_torchdynamo_orig_callable")


class Trace:
    """Our notes on one trace. They live on Dynamo's record of it, and so end with it."""

    def __init__(self, output: Any) -> None:
        self.output = output
        self.overlays: list[list[tuple[Variable, str, Variable, Variable]]] = []
        self.notes: dict[str, Any] = {}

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


def _trace_of(frame: Any) -> Trace:
    trace: Trace = vars(frame.output).setdefault("_lora_fx", Trace(frame.output))
    return trace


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


def overlay(target: object, names: tuple[str, ...], values: tuple[object, ...]) -> None:
    """Give `target` these attributes in Dynamo's picture of it, until the group ends."""
    if _MUTATION_KINDS is None and "forward" in names:
        # torch 2.11 goes straight to the class's forward unless the module seems to have hooks.
        # This table only holds flags by hook id, so an entry for no hook changes nothing else.
        flags = getattr(target, "_forward_hooks_with_kwargs") or {-1: True}  # noqa: B009
        names, values = (*names, "_forward_hooks_with_kwargs"), (*values, flags)
    comptime(_set)


def end_overlay() -> None:
    comptime(_end)


def forget_new_tensors(target: object) -> None:
    """Do not replay the tensors, or the lists, that the traced code has stored on `target`."""
    comptime(_forget)


@at_trace_time
def _begin(frame: Any) -> None:
    trace = _trace_of(frame)
    trace.overlays.append([])
    _nested_regions(trace).update(dict.fromkeys(_REGION_REUSE, lambda *_, **__: None))


def _nested_regions(trace: Trace) -> dict[str, object]:
    """The attributes of this trace's cache of `nested_compile_region`s.

    From torch 2.13, Dynamo traces such a region once, and reuses that for each block that passes
    the same guards. No guard sees an overlay, so every block would run the first one's adapter.
    Reuse is therefore off while there are overlays. Alike blocks are still compiled once.
    """
    caches = trace.output.tracing_context.hop_dispatch_set_cache
    state: dict[str, object] = vars(caches.get_cache(_invoke_subgraph))
    return state


@at_trace_time
def _set(frame: Any) -> None:
    trace, local = _trace_of(frame), frame.symbolic_locals
    target, effects = local["target"].realize(), trace.output.side_effects
    stored = effects.store_attr_mutations.setdefault(target, {})
    for name, value in zip(local["names"].as_python_constant(), local["values"].items, strict=True):
        trace.overlays[-1].append((target, name, value, stored.get(name)))
        stored[name] = value  # not `store_attr`, which refuses inside a checkpoint
        if (kinds := _MUTATION_KINDS) is not None:
            # A module call looks for `forward` in the instance dict alone, else runs the class's.
            kind = kinds.INSTANCE_DICT if name == "forward" else kinds.GENERIC_SETATTR
            effects.attr_mutation_kinds.setdefault(target, {})[name] = kind


@at_trace_time
def _end(frame: Any) -> None:
    trace = _trace_of(frame)
    table = trace.output.side_effects.store_attr_mutations
    for target, name, value, before in reversed(trace.overlays.pop()):
        stored = table.get(target, {})
        if stored.get(name) is not value:  # the model has since stored a value of its own
            continue
        stored[name] = before
        if before is None:
            del stored[name]
        if not stored:
            del table[target]
    for name in () if trace.overlays else _REGION_REUSE:
        del _nested_regions(trace)[name]


@at_trace_time
def _forget(frame: Any) -> None:
    trace, local = _trace_of(frame), frame.symbolic_locals
    stored = trace.output.side_effects.store_attr_mutations.get(local["target"].realize(), {})
    for name in [k for k, v in stored.items() if isinstance(v, (_TensorVariable, _ListVariable))]:
        del stored[name]


def dispatch_item_access(tensor: torch.Tensor) -> None:
    """Make `tensor[key] = value`, and a loop over `tensor`, go to its `__torch_function__`.

    Dynamo does the loop, and in torch 2.14 the write, straight on a subclass's own data.
    """
    if torch.compiler.is_dynamo_compiling():
        comptime(_dispatch)


@at_trace_time
def _dispatch(frame: Any) -> None:
    variable = frame.symbolic_locals["tensor"].realize()
    variable.__class__ = _dispatching(variable.__class__)


@functools.cache
def _dispatching(cls: type) -> type:
    def write(self: Variable, tx: object, key: Variable, value: Variable) -> Variable:
        return self.call_method(tx, "__setitem__", [key, value], {})

    def rows(self: Variable, tx: object) -> list[Variable]:
        return list(self.call_method(tx, "unbind", [], {}).items)

    return type(cls.__name__, (cls,), {"mp_ass_subscript_impl": write, "unpack_var_sequence": rows})


def note_reached() -> None:
    """Note that an adapted layer has run. Unlike a store, this is allowed inside a checkpoint."""
    comptime(_note)


@at_trace_time
def _note(frame: Any) -> None:
    _trace_of(frame).notes["reached"] = True


_answer: list[Any] = [None]  # Dynamo traces one frame at a time, under a lock


def ask_while_tracing(question: Callable[..., R], *about: object) -> R:
    """Run `question(trace, *about)` now, in plain Python, on the real objects behind `about`.

    It runs once for each trace and leaves nothing in the graph, so it costs later calls nothing.
    No guard covers what it reads. The answer is made of strings, numbers and tuples. A function
    that the traced code itself has made has no real object yet, and is passed as None.
    """
    comptime(_ask)
    answer: R = _last_answer()
    return answer


@at_trace_time
def _ask(frame: Any) -> None:
    question, about = frame.symbolic_locals["question"], frame.symbolic_locals["about"].items
    _answer[0] = _real(question)(_trace_of(frame), *map(_real, about))


def _real(variable: Variable) -> Any:
    variable = variable.realize()
    is_constant = variable.is_python_constant()
    return variable.as_python_constant() if is_constant else vars(variable).get("value")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _last_answer() -> Any:
    return _answer[0]
