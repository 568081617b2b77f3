"""`lx.per_example_grads`: each row gets its own view of the adapter, then one ordinary backward."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from .._check.compare import outputs_of
from .._distributed.gather import gather
from .._errors import OptionError, RowError, UnsupportedError
from .._value.adapter import Adapter, assemble, own_tensors
from .._value.entries import pack, unpack, untied
from .._value.selection import Selection

LossFn = Callable[..., Tensor]


def per_example_grads(loss_fn: LossFn, adapter: Adapter, *batch: object) -> Adapter:
    """Each row's gradient of `loss_fn(adapter, *batch)`, which returns one loss per row.

    No `.grad` is touched. Where rows cannot be told apart inside the model, they run one at a time.

    Args:
        loss_fn: Gets a selection in the adapter's place, to pass to `lx.functional`'s `forward`.
        adapter: The adapter to differentiate. If it is partly frozen, the frozen tensors get zeros.
        *batch: Further arguments of `loss_fn`. Their tensors all lead with the row axis.

    Returns:
        An adapter of gradients, whose trained tensors have a leading row axis.

    Example:
        >>> layer = nn.Linear(4, 3).requires_grad_(False)
        >>> forward, x = lx.functional(layer), torch.randn(5, 4)
        >>> grads = lx.per_example_grads(lambda a, x: forward(a, x).sum(1), lx.init(layer), x)
        >>> grads[""].b.shape
        torch.Size([5, 3, 8])
    """
    adapter, count = _local(adapter), count_rows(batch)
    if count == 0:
        return adapter.map(lambda t: t.new_zeros(0, *t.shape))
    try:
        grads = _row_gradients(loss_fn, adapter, batch, count)
    except RowError:
        batches = [[_row(value, i) for value in batch] for i in range(count)]
        rows = [_row_gradients(loss_fn, adapter, one_row, 1) for one_row in batches]
        grads = [torch.cat(column) for column in zip(*rows, strict=True)]
    # Not `adapter.map`, which would copy a frozen head or embedding for every batch.
    remaining, trained = iter(grads), {id(t) for t in adapter.parameters()}
    pairs = zip(adapter.tensors, adapter.detach().tensors, strict=True)
    tensors = [next(remaining).contiguous() if id(t) in trained else rest for t, rest in pairs]
    return assemble(adapter.layout, tensors, adapter.origin)


def require_independent_rows(loss_fn: LossFn, adapter: Adapter, *batch: object) -> None:
    """Raise if the first or last row's loss depends on another row's view of the adapter."""
    count = count_rows(batch)
    for row in (0, count - 1):
        try:
            grads = _row_gradients(loss_fn, _local(adapter), batch, count, only=row)
        except RowError:
            return  # they will run one at a time
        if any(bool(g[:row].any() or g[row + 1 :].any()) for g in grads):
            raise UnsupportedError(
                "one row's loss depends on other rows, through the model or the loss, so no "
                "example has a gradient of its own: remove what mixes them"
            )


def _local(adapter: Adapter) -> Adapter:
    with torch.no_grad():
        whole = gather(adapter)
    given = own_tensors(adapter)
    if whole is adapter:
        return assemble(adapter.layout, given, adapter.origin)
    # A tensor that layers share is gathered for each, and has to be one again.
    pairs = zip(given, whole.tensors, strict=True)
    local = {id(t): mine.detach().requires_grad_(t.requires_grad) for t, mine in pairs}
    return assemble(adapter.layout, [local[id(t)] for t in given], adapter.origin)


def count_rows(batch: Sequence[object]) -> int:
    sizes = {t.shape[0] for t in outputs_of(batch) if t.ndim}
    if len(sizes) != 1:
        raise OptionError(
            f"the batch's tensors must all lead with the row axis, got sizes {sorted(sizes)}; "
            "let loss_fn close over any that do not"
        )
    return sizes.pop()


def _row(value: object, index: int) -> object:
    if isinstance(value, Tensor):
        return value[index : index + 1] if value.ndim else value
    if isinstance(value, Mapping):
        return {key: _row(item, index) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_row(item, index) for item in value]
        build: Callable[..., object] = type(value)
        return build(*items) if hasattr(value, "_fields") else build(items)
    return value


def _row_gradients(
    loss_fn: LossFn, adapter: Adapter, batch: Sequence[object], count: int, only: int | None = None
) -> list[Tensor]:
    trained = list(adapter.parameters())
    wanted = {id(t) for t in trained if t.requires_grad} or {id(t) for t in trained}
    with torch.enable_grad():
        # One view for each tensor, so that one which two layers share gets the gradient of both.
        views = {
            id(t): t.detach().requires_grad_(id(t) in wanted).expand(count, *t.shape)
            for t in adapter.tensors
        }
        entries = unpack(adapter.layout, [views[id(t)] for t in adapter.tensors])
        layout, tensors = pack(untied(entries))
        losses = loss_fn(Selection(layout, tensors, None), *batch)
        if not isinstance(losses, Tensor) or losses.shape != (count,):
            got = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise OptionError(f"loss_fn must return one loss per row, shape ({count},), got {got}")
        total = losses.sum() if only is None else losses[only]
    inputs = [views[id(t)] for t in trained if id(t) in wanted]
    found = iter(_gradients(total, inputs))
    grads = [next(found) if id(t) in wanted else None for t in trained]
    if all(grad is None for grad in grads):
        raise OptionError("the losses do not depend on the adapter that loss_fn was given")
    return [
        t.new_zeros(count, *t.shape) if g is None else g
        for t, g in zip(trained, grads, strict=True)
    ]


def _gradients(total: Tensor, inputs: list[Tensor]) -> Sequence[Tensor | None]:
    if not total.requires_grad:
        return [None] * len(inputs)
    with torch.autocast(total.device.type, enabled=False):
        if not _has_reentrant_checkpoint(total):
            return torch.autograd.grad(total, inputs, allow_unused=True)
        for view in inputs:  # that kind of checkpoint allows only a plain backward
            view.retain_grad()
        total.backward()
    return [view.grad for view in inputs]


def _has_reentrant_checkpoint(total: Tensor) -> bool:
    nodes, seen = [total.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            if type(node).__name__ == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return False
