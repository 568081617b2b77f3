"""One check for each law. Each raises AssertionError when the law does not hold for a case."""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._call.functional import functional
from .._check.compare import distance, gradients, outputs_of, probe_loss, tolerance
from .._errors import LoraError
from .._many.algebra import combine
from .._many.bank import stack
from .._torch.tensors import pytree, version
from .._value.adapter import Adapter
from .._value.entries import Factors, Tied
from ._dense import dense_model, randomized
from ._graphs import max_graphs

Runtime = Callable[..., Callable[..., Any]]


@dataclass
class Case:
    """A model with dropout inactive, an adapter with non-zero factors, and one batch.

    Args:
        model: The base.
        adapter: A fresh one changes nothing and so passes anything; see `randomized`.
        args: The model's positional inputs.
        kwargs: Its keyword inputs.
        runtime: What is being checked: a function that works as `lx.functional` does.

    Example:
        >>> from lora_fx.testing import Case, randomized
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> case = Case(model, randomized(lx.init(model)), (torch.randn(2, 4),))
        >>> case.run(lx.functional(model), case.adapter).shape
        torch.Size([2, 3])
    """

    model: nn.Module
    adapter: Adapter
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)
    runtime: Runtime = functional

    def run(self, forward: Callable[..., Any], *leading: object, **options: object) -> Any:
        return forward(*leading, *self.args, **self.kwargs, **options)

    def agree(self, got: object, expected: object, what: str) -> None:
        involved = [*self.model.parameters(), *self.adapter.parameters(), *outputs_of(expected)]
        assert_near(got, expected, tolerance(involved), what)


def assert_near(
    got: object, expected: object, limit: float | None = None, what: str = "values"
) -> None:
    """Assert that all the tensors in two results agree, relative to their joint norm.

    Args:
        got: A tensor, or a model's output with tensors anywhere inside it.
        expected: The same, in the same order.
        limit: The largest relative distance; by default what the dtype of `expected` allows.
        what: Names the two in the error.

    Example:
        >>> from lora_fx.testing import assert_near
        >>> assert_near([torch.ones(3) + 1e-7], [torch.ones(3)])
    """
    mine, theirs = outputs_of(got), outputs_of(expected)
    limit = tolerance(theirs) if limit is None else limit
    _require(bool(theirs), f"{what}: there are no tensors to compare")
    gap = distance(mine, theirs)
    _require(gap <= limit, f"{what} differ by {gap:.3g}, more than {limit:.3g}")


def _require(condition: bool, message: str) -> None:
    if not condition:  # not `assert`, which python -O drops
        raise AssertionError(message)


def check_dense(case: Case) -> None:
    """Law 1: on is the dense formula, in outputs and gradients; off is the base, bit for bit.

    Args:
        case: The model, the adapter and the batch.

    Example:
        >>> from lora_fx.testing import Case, check_dense, randomized
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> check_dense(Case(model, randomized(lx.init(model)), (torch.randn(2, 4),)))
    """
    forward, adapter = case.runtime(case.model), case.adapter
    got, expected = case.run(forward, adapter), case.run(dense_model(case.model, adapter))
    case.agree(got, expected, "the outputs and the dense formula's")
    case.agree(
        gradients(got, adapter), gradients(expected, adapter), "the gradients and the formula's"
    )
    base = outputs_of(case.run(case.model))
    _require(
        [t.dtype for t in outputs_of(got)] == [t.dtype for t in base], "an output changed dtype"
    )
    for off in (case.run(forward, adapter, enabled=False), case.run(forward, None)):
        assert_near(off, base, 0, "off and the base")


def check_compiled(case: Case, backend: str = "aot_eager") -> None:
    """Law 2: compiled equals eager through a run of switches, from one graph on and one off.

    Args:
        case: The model, the adapter and the batch.
        backend: The backend of `torch.compile`.

    Example:
        >>> from lora_fx.testing import Case, check_compiled, randomized
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> check_compiled(Case(model, randomized(lx.init(model)), (torch.randn(2, 4),)), "eager")
    """
    eager, other = case.runtime(case.model), randomized(case.adapter, seed=1)
    compiled = torch.compile(eager, backend=backend, fullgraph=True)
    steps = [(case.adapter, True), (case.adapter, False), (other, True), (other, False)]
    with max_graphs(2):
        for adapter, enabled in [*steps, steps[0]]:
            got = case.run(compiled, adapter, enabled=enabled)
            expected = case.run(eager, adapter) if enabled else case.run(case.model)
            case.agree(got, expected, f"compiled and eager, {enabled=},")
            case.agree(gradients(got, adapter), gradients(expected, adapter), "compiled gradients")


def check_one_graph(case: Case, backend: str = "eager") -> None:
    """Law 3: adapters of one layout share a graph, whatever their values, alpha or origin.

    Args:
        case: The model, the adapter and the batch.
        backend: The backend of `torch.compile`.

    Example:
        >>> from lora_fx.testing import Case, check_one_graph, randomized
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> check_one_graph(Case(model, randomized(lx.init(model)), (torch.randn(2, 4),)))
    """
    eager, adapter = case.runtime(case.model), case.adapter
    compiled = torch.compile(eager, backend=backend, fullgraph=True)
    rescaled = {
        path: entry._replace(scale=entry.scale * 0.5) if isinstance(entry, Factors) else entry
        for path, entry in reversed(list(adapter.items()))
    }
    others = [Adapter(rescaled), adapter.map(torch.neg), pickle.loads(pickle.dumps(adapter))]
    case.run(compiled, adapter)
    with max_graphs(0):
        for other in (*others, adapter.clone(), randomized(adapter, seed=2)):
            case.agree(case.run(compiled, other), case.run(eager, other), "compiled and eager")


def _state(model: nn.Module, adapter: Adapter) -> list[object]:
    state: list[object] = []
    for path, module in model.named_modules(remove_duplicate=False):
        tables = {name: table for name, table in vars(module).items() if isinstance(table, dict)}
        held = {name: [(k, id(v)) for k, v in table.items()] for name, table in tables.items()}
        state.append((path, id(module), type(module), module.training, sorted(vars(module)), held))
    for t in (*model.parameters(), *adapter.tensors):
        is_plain = type(t) in (Tensor, nn.Parameter)
        values = hash(tuple(t.flatten()[:: 1 + t.numel() // 1000].tolist())) if is_plain else None
        state.append((id(t), t.dtype, t.requires_grad, version(t), values))
    return state


# The cases that `check_pure` is watching. Its hooks find theirs here, because a call would point a
# hook that held the model at its private view, and the model itself is what has to be looked at.
_WATCHED: dict[int, Case] = {}


def check_pure(case: Case) -> None:
    """Law 4: nothing changes in the model or the adapter: during a call, after it, or on error.

    Args:
        case: The model, the adapter and the batch.

    Example:
        >>> from lora_fx.testing import Case, check_pure, randomized
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> check_pure(Case(model, randomized(lx.init(model)), (torch.randn(2, 4),)))
    """
    forward, changed = case.runtime(case.model), list[bool]()
    key = id(changed)

    class StopError(Exception):
        pass

    def look(*_: object) -> None:
        changed.append(_state(_WATCHED[key].model, _WATCHED[key].adapter) != before)
        if failing:
            raise StopError

    with contextlib.ExitStack() as hooks:
        _WATCHED[key] = case
        hooks.callback(_WATCHED.pop, key)
        for module in case.model.modules():
            hooks.enter_context(module.register_forward_hook(look))
        before = _state(case.model, case.adapter)
        for failing in (False, True):  # noqa: B007
            for enabled in (True, False):
                with contextlib.suppress(StopError):
                    gradients(case.run(forward, case.adapter, enabled=enabled), case.adapter)
                changed.append(_state(case.model, case.adapter) != before)
    _require(not any(changed), "a call changed the model or the adapter")


def check_never_skipped(case: Case) -> None:
    """Law 5: an entry acts wherever the formula says it does, and one with no layer raises.

    Args:
        case: The model, the adapter and the batch.

    Example:
        >>> from lora_fx.testing import Case, check_never_skipped, randomized
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> check_never_skipped(Case(model, randomized(lx.init(model)), (torch.randn(2, 4),)))
    """
    forward, adapter = case.runtime(case.model), case.adapter
    got = gradients(case.run(forward, adapter), adapter)
    expected = gradients(case.run(dense_model(case.model, adapter)), adapter)
    floor = max(float(g.abs().max()) for g in expected) * tolerance([*case.model.parameters()])
    names = [name for name, t in adapter.named_parameters() if t.requires_grad]
    for name, mine, theirs in zip(names, got, expected, strict=True):
        _require(bool(mine.any()) or float(theirs.abs().max()) <= floor, f"{name} was skipped")
    entry = next(entry for entry in adapter.values() if not isinstance(entry, Tied))
    with contextlib.suppress(LoraError):
        case.run(forward, Adapter({**adapter, "no.such.layer": entry}))
        _require(False, "an entry for a missing layer was ignored")


def check_rows(
    case: Case, others: Sequence[Adapter] = (), ids: Sequence[int] | None = None
) -> None:
    """Law 6: each row of a bank equals its adapter alone. Inputs and outputs are batch first.

    Args:
        case: Its adapter goes in slot 0.
        others: The adapters for the further slots; by default one, with other values.
        ids: Each row's slot, or -1 for the base. By default the rows take them in turn.

    Example:
        >>> from lora_fx.testing import Case, check_rows, randomized
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> check_rows(Case(model, randomized(lx.init(model)), (torch.randn(2, 4),)))
    """
    adapters = [case.adapter, *(others or [randomized(case.adapter, seed=3)])]
    rows = outputs_of((case.args, case.kwargs))[0].shape[0]
    ids = [(row + 1) % (len(adapters) + 1) - 1 for row in range(rows)] if ids is None else ids
    forward = case.runtime(case.model, row_axis=0)
    got = outputs_of(case.run(forward, stack(adapters).select(torch.tensor(ids))))
    alone = {i: outputs_of(case.run(forward, None if i < 0 else adapters[i])) for i in set(ids)}
    expected = [
        torch.stack([alone[i][k][row] for row, i in enumerate(ids)]) for k in range(len(got))
    ]
    case.agree(got, expected, "the bank's rows and the adapters alone")
    trained = [t for i in set(ids) - {-1} for t in adapters[i].parameters() if t.requires_grad]
    if trained and probe_loss(expected).requires_grad:
        grads = [_gradients_to(trained, y) for y in (got, expected)]
        case.agree(grads[0], grads[1], "the gradients through a bank and alone")


def _gradients_to(tensors: list[Tensor], output: object) -> list[Tensor]:
    return list(torch.autograd.grad(probe_loss(output), tensors, materialize_grads=True))


def check_packed(
    case: Case, others: Sequence[Adapter], ids: Tensor, weights: Tensor | None = None
) -> None:
    """Law 6: a sequence packed into a row has the outputs and gradients that it has alone.

    A sequence is a run of tokens with one choice. Inputs and outputs lead with (rows, tokens), and
    the model must keep sequences apart, as one that is given `position_ids` does.

    Args:
        case: Its adapter goes in slot 0.
        others: The adapters for the further slots.
        ids: Each token's slot, or -1 for the base. In a mixture it has a further last axis.
        weights: Makes it a mixture, whose sequences are compared with `lx.combine`'s adapter.

    Example:
        >>> from lora_fx.testing import Case, check_packed, randomized
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> first, second = [randomized(lx.init(model), seed) for seed in range(2)]
        >>> case = Case(model, first, (torch.randn(1, 5, 4),))
        >>> check_packed(case, [second], torch.tensor([[0, 0, 1, 1, -1]]))
    """
    adapters, forward = [case.adapter, *others], case.runtime(case.model, row_axis=0)
    weights = None if weights is None else weights.detach().requires_grad_()
    selection = (
        stack(adapters).select(ids) if weights is None else stack(adapters).mix(ids, weights)
    )
    got = [y.flatten(0, 1) for y in outputs_of(case.run(forward, selection))]
    pieces, sequences = [], []
    choices = ids if weights is None else torch.cat([ids, weights.detach()], -1)
    for row, tokens in enumerate(choices.tolist()):
        end = 0
        for _, run in itertools.groupby(tokens):
            start, end = end, end + len(list(run))
            adapter = _chosen(
                adapters, ids[row, start], None if weights is None else weights[row, start]
            )
            where = slice(row, row + 1), slice(start, end)
            inputs = case.args, dict(case.kwargs)
            args, kwargs = pytree.tree_map_only(Tensor, lambda t: t[where], inputs)  # noqa: B023
            pieces.append([y[0] for y in outputs_of(forward(adapter, *args, **kwargs))])
            sequences.append(where)
    expected = [torch.cat(column) for column in zip(*pieces, strict=True)]
    case.agree(got, expected, "the packed sequences and each alone")
    trained = [t for adapter in adapters for t in adapter.parameters() if t.requires_grad]
    if probe_loss(expected).requires_grad:
        trained += [] if weights is None else [weights]
        grads = [_gradients_to(trained, y) for y in (got, expected)]
        for found in grads if weights is not None else ():  # a sequence alone has one weight
            found[-1] = torch.stack([found[-1][where].sum((0, 1)) for where in sequences])
        case.agree(grads[0], grads[1], "the gradients of the packed sequences and of each alone")


def _chosen(adapters: Sequence[Adapter], ids: Tensor, weights: Tensor | None) -> Adapter | None:
    """The one adapter that a token's ids and weights stand for."""
    members = [adapters[i] for i in ids.reshape(-1).tolist() if i >= 0]
    if not members:
        return None
    return members[0] if weights is None else combine(members, weights[ids >= 0])


def check_scale_untrained(case: Case) -> None:
    """Law 7: a scale's gradient is zero, and `parameters` and `map` leave it out.

    Args:
        case: The model, the adapter and the batch.

    Example:
        >>> from lora_fx.testing import Case, check_scale_untrained, randomized
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> check_scale_untrained(Case(model, randomized(lx.init(model)), (torch.randn(2, 4),)))
    """
    forward, adapter = case.runtime(case.model), case.adapter
    live = pytree.tree_map(lambda t: t.detach().requires_grad_(t.is_floating_point()), adapter)
    paths = [path for path, entry in adapter.items() if isinstance(entry, Factors)]
    scales, loss = [live[path].scale for path in paths], probe_loss(case.run(forward, live))
    if scales and loss.requires_grad:
        grads = torch.autograd.grad(loss, scales, materialize_grads=True)
        _require(not any(grads), "a scale has a gradient")
    _require(not {*map(id, scales)} & {*map(id, live.parameters())}, "a scale is a parameter")
    zeroed = adapter.map(torch.zeros_like)
    _require(
        all(zeroed[path].scale == adapter[path].scale for path in paths), "map changed a scale"
    )


def check_laws(case: Case, *, rows: bool = True, backend: str = "aot_eager") -> None:
    """Laws 1 to 7.

    Args:
        case: The model, the adapter and the batch.
        rows: Also check law 6. Pass False for a model that is not batch first.
        backend: The backend of `torch.compile`.

    Example:
        >>> from lora_fx.testing import Case, check_laws, randomized
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> case = Case(model, randomized(lx.init(model)), (torch.randn(2, 4),))
        >>> check_laws(case, backend="eager")
    """
    for check in (check_dense, check_pure, check_never_skipped, check_scale_untrained):
        check(case)
    if rows:
        check_rows(case)
    check_compiled(case, backend)
    check_one_graph(case, backend)
