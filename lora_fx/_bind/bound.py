"""`Bound`: a model that carries its adapter, for code that wants an `nn.Module`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._call.functional import Value, choice
from .._call.layer import INNER
from .._call.plan import Plan
from .._call.routing import is_off, make_route
from .._call.shadow import Shadow
from .._call.view import Graft
from .._errors import UnsupportedError
from .._layers.route import Route
from .._model.tree import SLOTS, is_a, join, locate
from .._torch.modules import never_a_graph
from .._value.adapter import Adapter, assemble
from .._value.entries import Entry, Tied, pack, unpack
from .._value.origin import Origin
from .._value.selection import Selection


class Binding:
    """What a bound model knows besides its tensors. It holds no module."""

    def __init__(self, plan: Plan, adapter: Value) -> None:
        self.plan = plan
        self.keys: dict[str, tuple[str, str]] = {}  # each key's module and part
        self.tied: dict[str, Tied] = {}
        self.origin = adapter.origin if isinstance(adapter, Adapter) else Origin()
        self.slots, self.ids, self.strength = choice(adapter) if adapter else (None, None, None)
        self.trainable = adapter is not None and any(t.requires_grad for t in adapter.tensors)

    @never_a_graph(callees=True)
    def route(
        self, module: nn.Module, enabled: bool | Tensor, args: Any, kwargs: Any
    ) -> Route | None:
        if is_off(enabled):
            return None
        training = False
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            training = self.trainable or any(p.requires_grad for p in module.parameters())
        return make_route(self.slots, self.ids, self.strength, enabled, training, (args, kwargs))


class Entrance(nn.Module):
    """A module of a bound model that applies the adapter when it is the first one called.

    The root is one. So is each adapted layer, and each module that reads its children's weights,
    so that `bound.encoder(x)` does not skip the adapter.
    """

    _lora_fx_class: Any  # the module's own class, which this is mixed into
    _lora_fx_binding: Binding
    _lora_fx_path: str
    _lora_fx_below: tuple[str, ...] = ()  # the paths, from here, of the modules with slots

    @never_a_graph(callees=False)
    def _lora_fx_enter(self, enabled: bool | Tensor, args: Any, kwargs: Any) -> Any:
        below = self._lora_fx_below
        if not below and enabled is not True and "_lora_fx_binding" not in self.__dict__:
            raise UnsupportedError("a slice of a bound model takes no enabled=: bind the slice")
        if not below or (below[-1] and isinstance(locate(self, below[-1]), Shadow)):
            return _inside(self, args, kwargs)  # a call from further up has put the shadows in
        binding = self._lora_fx_binding
        route = binding.route(self, enabled, args, kwargs)
        graft = Graft(self, binding.plan, below, None, route, self._lora_fx_path)
        return graft.run(_inside, args, kwargs)


@never_a_graph(callees=False)
def _inside(view: Any, args: Any, kwargs: Any) -> Any:
    """The view's own forward, without the hooks that have already run for this call."""
    if isinstance(view, Shadow):
        return view._lora_fx_source.forward(*args, **kwargs)
    if INNER in view.__dict__:
        return getattr(view, INNER)(*args, **kwargs)
    return view._lora_fx_class.forward(view, *args, **kwargs)


def is_entrance(module: nn.Module, below: tuple[str, ...]) -> bool:
    """Whether the module is adapted, or may use an adapted child's tensors without calling it."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    reads = code is not None and any(name.endswith(("weight", "bias")) for name in code.co_names)
    is_model = is_a(module, "transformers", "PreTrainedModel")  # its **kwargs would eat enabled=
    return "" in below or (bool(below) and (reads or is_model))


class Bound(Entrance):
    """What `lx.bind` returns. It is also an instance of the model's class, with the same paths."""

    @property
    def adapter(self) -> Any:
        """The current value of the adapter or selection, on the module's own storage."""
        for module in self.modules():
            if is_a(module, "torch", "FSDPModule"):
                module.reshard()  # type: ignore[operator]  # a forward leaves the root gathered
        return self._lora_fx_adapter_from({})

    def _lora_fx_adapter_from(self, state: Mapping[str, Tensor]) -> Any:
        """The adapter, with the tensors of a state dict in place of the module's own."""
        binding = self._lora_fx_binding
        if not self._lora_fx_below:
            return None
        parts = {path: _parts(self, join(path, SLOTS), state) for path in self._lora_fx_below}
        entries = {key: parts[path][name] for key, (path, name) in binding.keys.items()}
        layout, tensors = pack({**entries, **binding.tied})
        if binding.slots is None:
            return assemble(layout, tensors, binding.origin)
        return Selection(layout, tensors, binding.ids, binding.strength)

    def _lora_fx_generate(self, *args: Any, enabled: bool | Tensor = True, **kwargs: Any) -> Any:
        """The model's `generate`, on one view that lasts for all of its steps."""
        binding, generate = self._lora_fx_binding, self._lora_fx_class.generate
        route = binding.route(self, enabled, args, kwargs)
        route = None if route is None else route._replace(repeats=True, training=False)
        graft = Graft(self, binding.plan, self._lora_fx_below, None, route)
        return graft.run(lambda view, args, kwargs: generate(view, *args, **kwargs), args, kwargs)


def _parts(bound: Bound, path: str, state: Mapping[str, Tensor]) -> dict[str, Entry]:
    """Plain views of the Parameters, so that they share graphs with other adapters."""
    slots = locate(bound, path)
    tensors: Any = [
        state.get(join(path, name), getattr(slots, name, None)) for name in slots.fields
    ]
    if tuple(getattr(tensor, "shape", None) for tensor in tensors) != slots.shapes:
        raise UnsupportedError(
            "FullyShardedDataParallel has flattened the adapter: read it inside "
            "FSDP.summon_full_params(wrapped), or pass the wrapped model to lx.save"
        )
    return unpack(slots.layout, [t.view_as(t) if type(t) is nn.Parameter else t for t in tensors])
