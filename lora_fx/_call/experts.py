"""`Experts`: a layer whose stacks of experts keep their factors apart, and are never rebuilt."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from .._distributed.gather import is_distributed
from .._layers.quantized import is_quantized, lean_product, packed_parameters
from .._routing.choice import Choice
from .._routing.experts import as_bank, choice_of_pairs
from .._routing.products import product
from .._value.entries import Factors
from .layer import Layer


class Experts(Layer):
    """A subclass knows the forward of a class of module, and calls `_updated` after each product.

    Wherever it cannot, `Layer` runs the module's own forward on stacks with the update folded in.
    """

    def _has_only_factors(self, stacks: tuple[str, ...]) -> bool:
        """Whether these are plain tensors, and the adapter does nothing but add factors to them."""
        if self.foreign is not None:
            return False
        if any(n not in stacks or not isinstance(e, Factors) for n, e in self.parts.items()):
            return False
        tensors = [self._outline(name) for name in stacks]
        return not any(t is None or is_distributed(t) or is_quantized(t) for t in tensors)

    def _stack(self, name: str) -> Tensor:
        return cast(Tensor, self.own(name))

    def _outline(self, name: str) -> Tensor | None:
        """The stack, or a stand-in for one that would have to be unpacked."""
        packed = packed_parameters(self.base)
        return packed[name] if name in packed else self.own(name)

    def _by_stack(self, name: str, x: Tensor, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`run(x, stack)`, which is linear in `x`. Backward keeps no stack that was unpacked."""
        if name not in packed_parameters(self.base):
            return run(x, self._stack(name))
        unpack = self.base.get_submodule(f"parametrizations.{name}")
        return lean_product(lambda x: run(x, unpack()), x)

    def _count_spans(self, x: Tensor) -> int:
        """How many of the call's spans lie in `x`, of shape (tokens, in), in equal shares."""
        return 1 if self.route.extent is None else self._spans(x).number

    def _choice_of_pairs(self, spans: Tensor | None, experts: Tensor, count: int) -> Choice:
        choice = self._choice()
        if self.route.stacked and choice.ids is None:  # span i takes slot i
            slots = torch.arange(self.route.slots, device=experts.device)
            choice = Choice(slots, choice.on, choice.strength)
        return choice_of_pairs(choice, spans, experts, count)

    def _updated(
        self, name: str, x: Tensor, y: Tensor, choice: Choice, flipped: bool = False
    ) -> Tensor:
        """`y`, the pairs' product of `x` and a stack, with the adapter's update if it has one.

        `flipped` says that the layer computes `x @ (b @ a)`, and not `x @ (b @ a).T`.
        """
        if name not in self.parts:
            return y
        f = as_bank(cast(Factors, self.parts[name]))
        return product(x, f._replace(a=f.b.mT, b=f.a.mT) if flipped else f, choice, y)
