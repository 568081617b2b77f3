"""Calls that would run, but would give gradients that mean something else than they seem to."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch import distributed as dist

from .._distributed.gather import is_distributed
from .._errors import UnsupportedError
from .._model.placements import is_spread
from .._model.tree import locate
from .plan import Plan


def require_independent_rows(model: nn.Module, plan: Plan) -> None:
    """Per-example gradients need a model in which one row does not affect another."""
    for path in plan.batch_norms:
        norm = locate(model, path)
        if norm is not None and (norm.training or not norm.track_running_stats):
            raise UnsupportedError(
                f"{path!r} normalises over the batch, so rows affect each other and have no "
                "gradients of their own: put it in eval mode, or use a group or layer norm"
            )


def require_averaged_gradients(model: nn.Module, tensors: Sequence[Tensor]) -> None:
    """Over a sharded base, every leaf behind the adapter must have its gradient averaged."""
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not several or not is_spread(model):
        return
    local = any(t.requires_grad and t.is_leaf for t in tensors)
    nodes, seen = [t.grad_fn for t in tensors], set()
    while nodes and not local:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            local = hasattr(node, "variable") and not is_distributed(node.variable)
            nodes += [parent for parent, _ in node.next_functions]
    if local:
        raise UnsupportedError(
            "the base is sharded but this trainable adapter is local to each rank, so the ranks "
            "would drift apart. Use lx.distribute(adapter, mesh), or lx.functional(model, "
            "synced=True) if something else averages its gradients"
        )
