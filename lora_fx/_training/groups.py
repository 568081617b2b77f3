"""Optimizer parameter groups for LoRA+ and for a frozen A."""

from typing import Any

from torch import Tensor, nn

from .._bind.slots import Slots
from .._distributed.gather import whole
from .._errors import OptionError
from .._value.adapter import Adapter, as_adapter
from .._value.entries import Factors
from .._value.validate import is_number


def parameter_groups(
    adapter: Adapter | nn.Module, lr: float, *, b_ratio: float = 1.0, freeze_a: bool = False
) -> list[dict[str, Any]]:
    """Groups for any torch optimizer, from an adapter or a bound model.

    Args:
        adapter: A trainable adapter, or what `lx.bind` returned.
        lr: The learning rate.
        b_ratio: Multiplies the learning rate of every `b`. LoRA+ uses about 16.
        freeze_a: Leaves every `a` out and turns off its `requires_grad`, which also saves
            activations (LoRA-FA).

    Returns:
        A list of parameter groups, each with its `lr`.

    Example:
        >>> adapter = lx.init(nn.Linear(4, 3).requires_grad_(False))
        >>> optimizer = torch.optim.AdamW(lx.parameter_groups(adapter, 0.25, b_ratio=16))
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.25, 4.0]
    """
    if not (is_number(lr) and is_number(b_ratio) and lr >= 0 and b_ratio > 0):
        raise OptionError(f"need lr >= 0 and b_ratio > 0, got {lr!r} and {b_ratio!r}")
    if isinstance(adapter, nn.Module):
        slots = [module for module in adapter.modules() if isinstance(module, Slots)]
        entries = [entry for module in slots for entry in module.parts().values()]
        trained: list[Tensor] = [t for module in slots for t in module.parameters()]
        trained = list(dict.fromkeys(trained))
    else:
        entries, trained = list(as_adapter(adapter).values()), list(adapter.parameters())
    factors = [entry for entry in entries if isinstance(entry, Factors)]
    if freeze_a:
        if any(not whole(f.a.detach()).any() for f in factors):
            raise OptionError("an embedding's a starts at zero and would never learn if frozen")
        for f in factors:
            f.a.requires_grad_(False)
    is_b = {id(f.b) for f in factors}
    slow = [t for t in trained if t.requires_grad and id(t) not in is_b]
    fast = [t for t in trained if t.requires_grad and id(t) in is_b]
    if not slow and not fast:
        raise OptionError(
            "found no trainable adapter tensors: pass an adapter, or what lx.bind gave"
        )
    groups = [(slow, 1.0), (fast, b_ratio)]
    return [{"params": params, "lr": lr * ratio} for params, ratio in groups if params]
