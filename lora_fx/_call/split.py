"""`SplitLayer`: a linear layer or an embedding whose weight tensor parallelism has divided.

It runs inside the style's own handling of the input and the output, as the layer's forward does.
Where the outputs are divided, a rank adds its slice of the update to its slice of them. Where the
inputs are, it adds a partial update to its partial output, and the style's reduction sums both.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._distributed.gather import is_distributed, local_part
from .._distributed.split import Split, summing_gradients
from .._layers.quantized import is_quantized
from .._layers.rules import Embedding, Rule
from .._routing.beside import Base
from .._routing.choice import Choice
from .._routing.route import Route
from .._routing.spans import LayerFacts
from .._value.entries import Entry, Factors, Replacement, Tokens, map_tensors
from .layer import Inputs, Layer, refuse_split


class SplitLayer(Layer):
    """Its entries are whole. Each use makes a `_Slice`, as FSDP2 has the weight only then."""

    def __init__(self, base: nn.Module, parts: dict[str, Entry], route: Route, facts: LayerFacts):
        super().__init__(base, parts, route, facts)
        self.split = split = cast(Split, facts.split)
        self.is_lookup = type(self.kind.rule) is Embedding
        self.divides_inputs = (split.dim == 0) == self.is_lookup
        self.first_bias = base._parameters.get("bias")
        if split.unknown is not None:
            self._refuse(split.unknown)
        is_linear = type(self.kind.rule) is Rule and self.kind.is_stock
        if not (is_linear or (self.is_lookup and not base.scale_grad_by_freq)):
            self._refuse(f"it is a {type(base).__name__} that has its own way to use its weight")
        if any(name and not isinstance(entry, Replacement) for name, entry in parts.items()):
            self._refuse("the adapter names its parameter, and not the layer")

    def _refuse(self, reason: str) -> NoReturn:
        refuse_split(self.facts.path, reason)

    def _run(self, args: Inputs, kwargs: dict[str, Any]) -> Any:
        self._refuse_foreign()
        if self.kind.is_stock:
            (x,) = *args, *kwargs.values()
            return self.product(x, None)
        # An embedding that scales its rows, say. Its own lookup comes back to `product`.
        return self.run_forward({name: self.lazy(name) for name in self.names}, args, kwargs)

    def is_own_product(self, name: str, lookup: bool) -> bool:
        return lookup and self.is_lookup and name == "weight"

    def dense(self, name: str) -> Tensor:
        self._refuse(f"the model reads its {name} without calling it")

    def add_bias(self, name: str, y: Tensor) -> Tensor:
        return self.dense(name)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self._enter()
        split, weight = self.split, cast(Tensor, self.own("weight"))
        is_wrapped = is_distributed(weight)  # some styles put plain slices in place for the call
        if is_quantized(weight := local_part(weight)):
            self._refuse("its weight is quantized")
        x = self._local_input(x, is_wrapped)
        bias, hidden = self._local_bias()
        if self.is_lookup and self.divides_inputs:
            ids = split.own_ids(x)
            y = _Slice(self, weight, None).output(ids.clamp(min=0))
            y = torch.where((ids >= 0).unsqueeze(-1), y, 0)
        else:
            y = _Slice(self, weight, bias).output(x)
        if not is_wrapped:
            return y - cast(Tensor, bias).to(y.dtype) if hidden else y
        return split.as_partial(y) if self.divides_inputs else split.as_slice(y)

    def _local_input(self, x: Tensor, is_wrapped: bool) -> Tensor:
        if is_distributed(x) != is_wrapped:
            self._refuse("only one of its weight and its input is a DTensor")
        if not is_distributed(x):
            return x
        placement, is_sliced = x.placements[0], self.divides_inputs and not self.is_lookup
        if is_sliced and (placement.is_shard(-1) or placement.is_shard(x.ndim - 1)):
            return x.to_local()
        if is_sliced or not placement.is_replicate():
            self._refuse(f"its input has the placement {placement!r}")
        return summing_gradients(x)

    def _local_bias(self) -> tuple[Tensor | None, bool]:
        """This rank's share of the bias, and whether the style has hidden it, to add it later."""
        bias = self.own("bias")
        hidden = bias is None and "bias" in self.parts
        if hidden and not is_distributed(bias := self.first_bias):
            self._refuse("its bias is out of reach")
        if not is_distributed(bias):
            return bias, hidden
        placement = bias.placements[0]
        if len(bias.placements) > 1 or placement.is_replicate() != self.divides_inputs:
            self._refuse(f"its bias has the placements {bias.placements}")
        if self.divides_inputs:
            return summing_gradients(bias) / self.split.ranks, hidden
        return bias.to_local(), hidden

    def local_entry(self, name: str, entry: Entry) -> Entry:
        """What this rank uses of an entry. What is added once is shared out among the ranks."""
        split, inputs = self.split, self.divides_inputs
        entry, dim = map_tensors(split.shared, entry), cast(int, split.dim)

        def of_bias(bias: Tensor) -> Tensor:
            return bias / split.ranks if inputs else split.mine(bias)

        if isinstance(entry, Replacement):
            value = of_bias(entry.value) if name == "bias" else split.mine(entry.value, dim - 2)
            return entry._replace(value=value)
        if isinstance(entry, Tokens):
            if dim == 0:
                return entry._replace(ids=split.own_ids(entry.ids))
            return entry._replace(rows=split.mine(entry.rows))
        assert isinstance(entry, Factors)
        f = entry if entry.bias is None else entry._replace(bias=of_bias(entry.bias))
        if inputs:
            return f._replace(a=split.mine(f.a))
        magnitude = None if f.magnitude is None else split.mine(f.magnitude)
        return f._replace(b=split.mine(f.b, -2), magnitude=magnitude)


class _LocalModule:
    """What the formulas read of a module, as it holds for this rank's slice."""

    def __init__(self, whole: SplitLayer) -> None:
        self.training, self.scale_grad_by_freq = whole.base.training, False
        self._parameters: dict[str, Tensor] = {}  # DoRA must not use the whole weight's stored gain
        self.padding_idx: int | None = getattr(whole.base, "padding_idx", None)
        if self.padding_idx is not None and whole.divides_inputs:
            place = self.padding_idx - whole.split.start
            self.padding_idx = place if 0 <= place < whole.split.length else None


class _Slice(Layer):
    """This rank's slice of a `SplitLayer`, as an ordinary layer on plain tensors."""

    def __init__(self, whole: SplitLayer, weight: Tensor, bias: Tensor | None) -> None:
        self.base, self.route, self.facts = whole.base, whole.route, whole.facts
        self.kind, self.whole, self.tensors = whole.kind, whole, {"weight": weight, "bias": bias}
        self.parts = {name: whole.local_entry(name, entry) for name, entry in whole.parts.items()}
        self.local = _LocalModule(whole)

    def output(self, x: Tensor) -> Tensor:
        base = self._base(lambda x: self._without_update((x,), {}), self._bias)
        return self._beside(self.parts[""], x, base) if "" in self.parts else base.run(x)

    def own(self, name: str) -> Tensor | None:
        return self.tensors[name]

    def run_forward(
        self, values: Mapping[str, Tensor | None], args: Inputs, kwargs: object
    ) -> Tensor:
        tensors = {**self.tensors, **values}
        weight = cast(Tensor, tensors["weight"])
        if self.whole.is_lookup:
            return F.embedding(args[0], weight, self.local.padding_idx)
        return F.linear(args[0], weight, tensors["bias"])

    def _base(self, run: Callable[[Tensor], Tensor], bias: Callable[[], Tensor | None]) -> Base:
        inputs = self.whole.split if self.whole.divides_inputs else None
        return Base(self.rule, cast(nn.Module, self.local), run, self._matrix, bias, inputs)

    def _choice(self) -> Choice:
        choice = super()._choice()
        if choice.strength is None or not choice.strength.requires_grad:
            return choice
        return Choice(choice.ids, choice.on, self.whole.split.shared(choice.strength), choice.mixed)
