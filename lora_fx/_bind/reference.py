"""`lx.reference`: a frozen copy of a bound model, on the same base storage."""

import itertools
from typing import TypeVar, cast

import torch
from torch import nn

from .._errors import OptionError, UnsupportedError
from .._layers.quantizer import QUANTIZERS
from .._model.placements import is_spread
from .._model.tree import unwrap, walk
from .._value.adapter import Adapter
from .._value.selection import Selection, Value
from .bind import bind
from .bound import Bound
from .samples import parameters_of
from .unbind import unbind

M = TypeVar("M", bound=nn.Module)


@torch.no_grad()
def reference(bound: M) -> M:
    """A frozen copy of a bound model as it is now, such as the `ref_model` of TRL's trainers.

    Args:
        bound: A result of `lx.bind`, which may be compiled but not yet sharded. It is not changed.

    Returns:
        A bound model in eval mode. It shares the base's storage and has its own copy of the
        adapter, and of any base weight that was unfrozen, so training `bound` does not move it.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 3)).requires_grad_(False)
        >>> frozen = lx.reference(lx.bind(model, lx.init(model)))
        >>> any(p.requires_grad for p in frozen.parameters())
        False
        >>> frozen[0].weight.data_ptr() == model[0].weight.data_ptr()
        True
    """
    root = unwrap(bound) if isinstance(bound, nn.Module) else None
    if not isinstance(root, Bound):
        raise OptionError(
            f"expected a result of lx.bind, got {type(bound).__name__}; for lx.functional, the "
            "reference is adapter.clone().detach()"
        )
    if is_spread(bound):
        raise UnsupportedError("the model is already sharded: make its reference before that")
    plain, adapter = unbind(root)
    if isinstance(adapter, Selection):
        raise UnsupportedError("a selection follows its bank, so it cannot be frozen: bind bank[i]")
    own = parameters_of(dict(walk(plain)))
    for key, parameter in parameters_of(dict(walk(root))).items():
        if parameter.requires_grad:
            own[key].data = parameter.data.clone()
    frozen = adapter.clone().detach() if isinstance(adapter, Adapter) else None
    new = bind_like(root, plain, frozen).eval()
    # In eval mode a quantizer may repack: a second copy of the base, which also rounds otherwise.
    for layer, quantizer in itertools.product(new.modules(), QUANTIZERS):
        quantizer.keep_backward(layer)
    return cast(M, new)


def bind_like(bound: Bound, plain: nn.Module, adapter: Value) -> Bound:
    """Bind `plain`, which is `bound` unbound, keeping what `bound` knows of its base."""
    new: Bound = bind(plain, adapter)
    old, binding = bound._lora_fx_binding, new._lora_fx_binding
    binding.plan.arrangements, binding.originals = old.plan.arrangements, old.originals
    binding.statistics = {path: dict(saved) for path, saved in old.statistics.items()}
    binding.fresh = {key: rows for key, rows in old.fresh.items() if rows is None} | binding.fresh
    binding.samples = old.samples
    return new
