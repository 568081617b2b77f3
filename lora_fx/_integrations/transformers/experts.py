"""The forwards of transformers' fused experts, with an update beside each of their two products."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ..._call.experts import Experts
from ..._libraries import is_older
from ..._model.tree import Modules, plain_class
from ..._routing.spans import FIRST, FOLDED
from .expert_forwards import is_llama4, llama4, require_same_forward, routed
from .expert_kernels import pairs_for

# One that a user has registered may compute anything, so it is left to run on the dense stacks.
_IMPLEMENTATIONS = (None, "eager", "auto", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe")
_ARGUMENTS = ("hidden_states", "top_k_index", "router_indices", "top_k_weights", "routing_weights")
# These get only the text's tokens, or only the images', so rows have no equal shares in them.
_SOME_TOKENS = ("Ernie4_5_VLMoeMoeExperts",)


def _in_order(args: tuple[object, ...], kwargs: Mapping[str, object]) -> list[Tensor]:
    """The call's tensors, or none if it has an argument that is not known."""
    given = [*args, *(kwargs[name] for name in _ARGUMENTS if name in kwargs)]
    tensors = [value for value in given if isinstance(value, Tensor)]
    return tensors if len(tensors) == len(args) + len(kwargs) else []


def _is_expert_parallel(module: Any) -> bool:
    """Whether some of the chosen experts are another rank's. In 5.17 only the config says so."""
    distributed = getattr(module.config, "distributed_config", None)
    in_config = getattr(distributed, "enable_expert_parallel", False)
    return bool(getattr(module, "_is_expert_parallel", in_config))


class RoutedExperts(Experts):
    """For a class that is decorated with `use_experts_implementation`."""

    implementations: tuple[str | None, ...] = _IMPLEMENTATIONS

    def _run(self, args: tuple[Tensor, ...], kwargs: dict[str, object]) -> object:
        module: Any = self.module
        given = _in_order(args, kwargs)
        # If either name has moved, the trial below refuses.
        implementation = getattr(module.config, "_experts_implementation", "auto")
        up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
        is_known = len(given) == 3 and implementation in self.implementations
        if not is_known or _is_expert_parallel(module):
            return super()._run(args, kwargs)
        if not self._has_only_factors((up, "down_proj")):
            return super()._run(args, kwargs)
        require_same_forward(self.base)
        x, chosen, weights = given
        if x.shape[0] == 0:
            return self.run_forward({}, args, kwargs)

        pairs, spans = pairs_for(implementation, self.base, x, chosen), None
        if self.route.extent is not None:
            spans = pairs.tokens // (x.shape[0] // self._count_spans(x))
        choice = self._choice_of_pairs(spans, pairs.experts, module.num_experts)

        def project(name: str, x: Tensor) -> Tensor:
            bias = self._stack(f"{name}_bias")[pairs.experts] if module.has_bias else None
            linear = partial(pairs.linear, bias=bias, transposed=module.is_transposed)
            trains_bias = bias is not None and bias.requires_grad
            y = linear(x, self._stack(name)) if trains_bias else self._by_stack(name, x, linear)
            return self._updated(name, x, y, choice)

        return routed(module, pairs, project, x, weights)


class UsersRoutedExperts(RoutedExperts):
    """Under "eager" a class from outside the library runs its own code, which may be anything."""

    implementations = _IMPLEMENTATIONS[2:]


class Llama4Experts(Experts):
    """Every token goes through every expert, as (expert, token) folded into one axis.

    The stacks are (expert, in, out), but the class does not say so, and so adapters for it have
    `a` on the side of the output.
    """

    def _run(self, args: tuple[Tensor, ...], kwargs: dict[str, object]) -> object:
        given = _in_order(args, kwargs)
        if len(given) != 1 or not self._has_only_factors(("gate_up_proj", "down_proj")):
            return super()._run(args, kwargs)
        require_same_forward(self.base)
        count = cast(Tensor, self._outline("down_proj")).shape[0]
        x = given[0].unflatten(0, (count, -1))
        spans = self._count_spans(x[0])
        pairs = torch.arange(count * spans, device=x.device)
        choice = self._choice_of_pairs(pairs % spans, pairs // spans, count)

        def project(name: str, x: Tensor) -> Tensor:
            y = self._by_stack(name, x, torch.bmm)
            x, by_pair = [t.reshape(count * spans, -1, t.shape[-1]) for t in (x, y)]
            return self._updated(name, x, by_pair, choice, flipped=True).reshape(y.shape)

        return llama4(self.module, project, x)


def experts_layer_class(cls: type) -> type[Experts] | None:
    """Goes by the forward, so a subclass that brings its own is not taken for its parent."""
    forward = getattr(cls, "forward", None)
    if not inspect.isfunction(forward):
        return None
    home, is_stock = forward.__globals__, str(forward.__module__).startswith("transformers.")
    if is_stock and is_llama4(cls):
        return Llama4Experts
    stock = home.get("ALL_EXPERTS_FUNCTIONS")  # quantized experts have their own table
    if stock is None or not str(home["__name__"]).startswith("transformers."):
        return None
    if not any(cell.cell_contents is stock for cell in forward.__closure__ or ()):
        return None
    if "sonicmoe_experts_forward" not in home and is_older("transformers", "5.17"):
        return None  # it lacks what `expert_kernels` calls, and keeps the dense stacks
    return RoutedExperts if is_stock else UsersRoutedExperts


def folded_experts(modules: Modules, known: Mapping[str, str]) -> dict[str, str]:
    """Fused experts get all the tokens of the block around them, one row after another.

    This corrects `known`, which has no rows for anything that is called "experts".
    """
    classes = {path: plain_class(m) for path, m in modules.items() if path.endswith(".experts")}
    fused = [
        p for p, c in classes.items() if experts_layer_class(c) and c.__name__ not in _SOME_TOKENS
    ]
    return {path: FOLDED for path in fused if known.get(path.rpartition(".")[0]) == FIRST}
