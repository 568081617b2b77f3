"""`lx.check`: compiled against eager, and off against the base, on your own model and input."""

import copy
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .._call.functional import functional
from .._errors import UnsupportedError
from .._model.fit import require_fit
from .._model.owned import owned_copy
from .._model.placements import is_spread
from .._model.splits import find_splits
from .._torch.compiles import compile_events, graphs_compiled, scratch_compiles
from .._torch.modules import COMPILED, COMPILED_CALL
from .._value.adapter import Adapter, as_adapter
from .._value.entries import is_trained, tensors_of
from .compare import distance, gradients, outputs_of, probe_loss, tolerance

Backend = str | Callable[..., object]


@dataclass
class Report:
    """What `lx.check` found, for printing. True if the comparisons agree and the lists are empty.

    Args:
        backend: The name of the compile backend.
        graphs: How many graphs were compiled. One on and one off are expected.
        comparisons: For each comparison, the relative difference and the largest allowed.
        graph_breaks: The reason for each graph break.
        recompiles: The cause of each recompile.
        unreached: The adapted layers that the input never reached.

    Example:
        >>> lx.Report("eager", unreached=["lm_head"]).ok
        False
    """

    backend: str
    graphs: int = 0
    comparisons: dict[str, tuple[float, float]] = field(default_factory=dict)  # difference, limit
    graph_breaks: list[str] = field(default_factory=list)
    recompiles: list[str] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        agree = all(gap <= limit for gap, limit in self.comparisons.values())
        return agree and not (self.graph_breaks or self.recompiles or self.unreached)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"lora_fx check ({self.backend}): {'ok' if self.ok else 'FAILED'}"]
        for name, (gap, limit) in self.comparisons.items():
            verdict = "ok  " if gap <= limit else "FAIL"
            lines.append(f"  {verdict}  {name:<36} differ by {gap:.1e} (limit {limit:.0e})")
        lines.append(f"        {self.graphs} graphs (one on and one off are expected)")
        lists = {
            "graph breaks": self.graph_breaks,
            "recompiles": self.recompiles,
            "layers that the input never reached": self.unreached,
        }
        for name, found in lists.items():
            lines.append(f"  FAIL  {name}:" if found else f"  ok    no {name}")
            lines += [f"          {item}" for item in found[:10]]
            lines += [f"          and {len(found) - 10} more"] if len(found) > 10 else []
        return "\n".join(lines)

    __repr__ = __str__


def check(
    model: nn.Module,
    adapter: Adapter,
    /,
    *args: object,
    backend: Backend = "inductor",
    **kwargs: object,
) -> Report:
    """Run a model eager and compiled, on and off, and compare its outputs and gradients.

    It works on copies, in eval mode, and repeats the run with noise on the adapter, because a
    fresh adapter would agree with anything.

    Args:
        model: The base, before any sharding.
        adapter: An adapter for it.
        *args: The model's inputs.
        backend: The backend for `torch.compile`. "aot_eager" is quick.
        **kwargs: The model's keyword inputs.

    Returns:
        A `Report`, which is true if all is well.

    Example:
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> lx.check(model, lx.init(model), torch.ones(2, 4), backend="eager").ok
        True
    """
    require_fit(model, as_adapter(adapter))
    if is_spread(model) or find_splits(model):
        raise UnsupportedError("check the model before it is sharded or split")
    report, python_state = Report(getattr(backend, "__name__", str(backend))), random.getstate()
    try:
        with torch.random.fork_rng(), torch.inference_mode(False), torch.enable_grad():
            _compare(report, _plain_copy(model), adapter, backend, _runner(args, kwargs))
    finally:
        random.setstate(python_state)
    return report


def _plain_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode with its own buffers and no compiled parts."""
    holder = nn.ModuleList([owned_copy(model, lambda _: False)]).eval()
    for module in list(holder.modules()):
        vars(module).pop(COMPILED_CALL, None)
        module._buffers.update({k: b.clone() for k, b in module.named_buffers(recurse=False)})
        for name, child in module._modules.items():
            module._modules[name] = child if child is None else child._modules.get(COMPILED, child)
    return holder[0]


def _runner(args: tuple[object, ...], kwargs: dict[str, object]) -> Callable[..., object]:
    def run(forward: Callable[..., object], *leading: object, **options: object) -> object:
        fresh = {id(t): t.detach().clone() for t in outputs_of((args, kwargs))}
        own_args, own_kwargs = copy.deepcopy((args, kwargs), fresh)  # a call may fill a KV cache
        torch.manual_seed(0)
        return forward(*leading, *own_args, **own_kwargs, **options)

    return run


def _compare(
    report: Report, model: nn.Module, given: Adapter, backend: Backend, run: Callable[..., object]
) -> None:
    adapter = given.detach().clone().requires_grad_()
    noisy, eager, base = _with_noise(adapter), functional(model), outputs_of(run(model))
    eager.plan.warned = True  # the report lists the layers that are not reached
    if not base:
        raise UnsupportedError("found no tensors in what the model returns, so nothing to compare")
    limit = tolerance([*model.parameters(), *base, *adapter.parameters()])

    def note(name: str, got: object, expected: object, allowed: float) -> None:
        before, _ = report.comparisons.get(name, (0.0, 0.0))
        gap = distance(outputs_of(got), outputs_of(expected))
        report.comparisons[name] = max(before, gap), allowed

    with scratch_compiles(eager, backend) as compiled:
        start, known = graphs_compiled(), set()
        for current, enabled in [(adapter, True), (adapter, False), (noisy, True), (noisy, False)]:
            with compile_events() as (breaks, recompiles):
                got = run(compiled, current, enabled=enabled)
            reasons = map(_headline, breaks)
            report.graph_breaks += [why for why in reasons if why not in report.graph_breaks]
            if enabled in known:  # that the other graph is for the other switch is no cause
                causes = [cause for cause in map(_cause, recompiles) if "enabled" not in cause]
                report.recompiles += [cause for cause in causes if cause not in report.recompiles]
            known.add(enabled)
            expected = run(eager, current, enabled=enabled)
            state = "on" if enabled else "off"
            note(f"compiled and eager, outputs, {state}", got, expected, limit)
            grads = [gradients(output, current) for output in (got, expected)]
            note(f"compiled and eager, gradients, {state}", grads[0], grads[1], 5 * limit)
            if not enabled:
                note("off and the base", expected, base, 0.0)
        report.graphs = graphs_compiled() - start
    report.unreached = _unreached(noisy, probe_loss(run(eager, noisy)))


def _with_noise(adapter: Adapter) -> Adapter:
    """Enough that the update shows in the output at any width, without swamping it."""
    torch.manual_seed(0)

    def shake(name: str, t: Tensor) -> Tensor:
        size = 0.3 * t.shape[-1] ** -0.5 if name.rpartition(".")[2] in ("a", "b") else 0.01
        return (t.detach() + size * torch.randn_like(t)).requires_grad_()

    shaken = iter([shake(name, t) for name, t in adapter.named_parameters()])
    return adapter.map(lambda _: next(shaken))


def _headline(reason: str) -> str:
    detail = reason.partition("Developer debug context:")[2].partition("\n")[0].strip()
    return f"{reason.splitlines()[0]}: {detail}"[:160].rstrip(": ")


def _cause(failure: str) -> str:
    return failure.splitlines()[0].split("  #")[0].strip()[:160]


def _unreached(adapter: Adapter, loss: Tensor) -> list[str]:
    pairs = [
        (path, tensor)
        for path, entry in adapter.items()
        for name, tensor in tensors_of(entry).items()
        if is_trained(entry, name)
    ]
    grads: Sequence[Tensor | None] = [None] * len(pairs)
    if loss.requires_grad and pairs:
        grads = torch.autograd.grad(loss, [tensor for _, tensor in pairs], allow_unused=True)
    reached = {path for (path, _), grad in zip(pairs, grads, strict=True) if grad is not None}
    return sorted({path for path, _ in pairs} - reached)
