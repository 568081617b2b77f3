"""What transformers' fused experts compute, and a trial that they still do.

Without the trial, a release that added a step to them would give wrong logits. So once for each
model, our forward with no adapter is compared with the module's own. Both run on a small stand-in
with random values on the CPU, so it does not matter where the real weights are. They run in a new
thread, which has none of the caller's modes: autocast, fake tensors, a checkpoint or `torch.func`.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.weak import WeakIdKeyDictionary

from ..._errors import UnsupportedError
from ..._libraries import release_message
from ..._model.tree import SLOTS, plain_class
from ..._torch.dynamo import ask_while_tracing
from ..._torch.modules import STANDARD
from .expert_kernels import Pairs, pairs_for

Project = Callable[[str, Tensor], Tensor]  # the product of the stack of this name with an input

_EXPERTS, _WIDTH = 3, 8  # of the stand-in
# What the CPU runs in place of the implementations that it lacks, or would not choose.
_ON_CPU = {"auto": ("auto", "batched_mm"), "deepgemm": ("grouped_mm",), "sonicmoe": ("grouped_mm",)}
_VERDICTS = WeakIdKeyDictionary()  # by config, then by forward and implementation


def routed(module: Any, pairs: Pairs, project: Project, x: Tensor, weights: Tensor) -> Tensor:
    """For a class that is decorated with `use_experts_implementation`."""
    y = project("gate_up_proj" if module.has_gate else "up_proj", x.index_select(0, pairs.tokens))
    y = project("down_proj", module._apply_gate(y) if module.has_gate else module.act_fn(y))
    if getattr(module, "has_post_expert_norm", False):  # 5.17 has no such norm
        y = module._apply_post_expert_norm(y, pairs.experts)
    return pairs.summed(y, weights, x)


def llama4(module: Any, project: Project, x: Tensor) -> Tensor:
    gate, up = project("gate_up_proj", x).chunk(2, -1)
    return project("down_proj", up * module.act_fn(gate)).flatten(0, 1)


def is_llama4(cls: type[nn.Module]) -> bool:
    return cls.forward.__qualname__ == "Llama4TextExperts.forward"


def require_same_forward(module: nn.Module) -> None:
    is_traced = torch.compiler.is_dynamo_compiling()
    if message := ask_while_tracing(_verdict, module) if is_traced else _verdict(None, module):
        raise UnsupportedError(message)


def _verdict(_: object, module: nn.Module) -> str | None:
    cls = plain_class(module)
    config = vars(module).get("config", cls)
    key = cls.forward, getattr(config, "_experts_implementation", None)
    known: dict[object, str | None] = _VERDICTS.setdefault(config, {})

    def decide() -> None:
        try:
            problem = None if _agrees(module) else "computes something else"
        except Exception as error:  # a name that has moved shows as any kind of error
            problem = f"is not as lora_fx knows it ({error!r})"
        feature = "an adapter on fused experts"
        known[key] = problem and release_message(
            "transformers", feature, f"{cls.__name__} {problem}"
        )

    if key not in known:
        thread = threading.Thread(target=decide)
        thread.start()
        thread.join()
    return known[key]


@torch.no_grad()
def _agrees(module: Any) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    twin, is_routed = _stand_in(module, draw), not is_llama4(plain_class(module))
    is_transposed, has_gate = (twin.is_transposed, twin.has_gate) if is_routed else (True, True)
    hidden = module.down_proj.shape[2 if is_transposed else 1]
    up = ("gate_up_proj", 2 * _WIDTH) if has_gate else ("up_proj", _WIDTH)
    for name, out, width in ((*up, hidden), ("down_proj", hidden, _WIDTH)):
        stack = draw(_EXPERTS, *((width, out) if is_transposed else (out, width))) / width**0.5
        vars(twin).update({name: stack, f"{name}_bias": draw(_EXPERTS, out)})
    twin.num_experts = _EXPERTS
    x = draw(6, hidden) * torch.logspace(-1, 2, 6, dtype=torch.float32)[:, None]  # a clamp shows
    if not is_routed:
        ours = llama4(twin, lambda name, x: x @ getattr(twin, name), x.unflatten(0, (_EXPERTS, -1)))
        return _is_close(ours, twin(x))

    def project(name: str, x: Tensor) -> Tensor:
        bias = getattr(twin, f"{name}_bias")[pairs.experts] if twin.has_bias else None
        return pairs.linear(x, getattr(twin, name), bias, is_transposed)

    chosen, weights = draw(6, _EXPERTS).argsort()[:, :2], draw(6, 2)
    twin.config = _Config(twin.config)
    implementation = twin.config._experts_implementation
    for name in _ON_CPU.get(implementation, (implementation,)):
        twin.config._experts_implementation = name
        pairs = pairs_for(name, twin, x, chosen)
        if not _is_close(routed(twin, pairs, project, x, weights), twin(x, chosen, weights)):
            return False
    return True


class _Config:
    """Reads the real config, and keeps what is set on it to itself."""

    def __init__(self, real: object) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def _stand_in(module: nn.Module, draw: Callable[..., Tensor]) -> Any:
    """A copy with random values, and without the stacks, the hooks or the adapter."""
    cls = plain_class(module)
    cls = cls.__bases__[0] if is_parametrized(module) else cls  # whose stacks are no properties
    # torch.export intercepts `nn.Module.__call__` in all threads.
    twin: Any = object.__new__(type(cls.__name__, (cls,), {"__call__": cls.forward}))
    nn.Module.__init__(twin)
    attributes = vars(module) | module._parameters | module._buffers | module._modules
    for name, value in attributes.items():
        if isinstance(value, nn.Module):
            value = None if name in (SLOTS, "parametrizations") else _stand_in(value, draw)
        elif isinstance(value, Tensor) and value.is_floating_point():
            value = None if name.endswith(("_proj", "_proj_bias")) else draw(*value.shape)
        if name == "training" or name not in (*STANDARD, "forward"):
            vars(twin)[name] = value
    return twin


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    return bool(((ours - theirs).abs() <= 1e-4 * theirs.abs().amax(-1, keepdim=True)).all())
