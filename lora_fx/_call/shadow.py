"""`Shadow`: stands in for one module during one call, and leaves that module as it is."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from .._layers.rules import ON_REGISTER, Rule, find_rule
from .._model.tree import SLOTS
from .._torch.constant import constant
from .._torch.modules import COMPILED_CALL, call_with_hooks, has_hooks, never_a_graph


class Source(Protocol):
    """What a shadow does differently from its module."""

    module: Any
    derived: dict[str, Any] | None  # None unless some of the module's tensors are replaced

    @property
    def names(self) -> tuple[str, ...]:
        """The attributes that differ."""

    def attribute(self, name: str) -> Any: ...

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...


class Shadow:
    """Mixed into the module's own class, so `isinstance`, hooks and attributes all carry on.

    It is built in one step and copies nothing, which is what lets Dynamo trace building it.
    """

    _lora_fx_source: Source
    _lora_fx_rule: Rule | None
    _lora_fx_stock: bool  # whether the class has the forward that its rule knows
    _lora_fx_linear: bool  # whether its forward is that of nn.Linear
    _lora_fx_bound: bool  # whether the module belongs to a bound model
    _lora_fx_forward: Callable[..., Any]  # the forward of the module's class

    @never_a_graph(callees=True)
    def __getattr__(self, name: str) -> Any:
        if name == "_lora_fx_source":  # Dynamo inspects blank instances
            raise AttributeError(name)
        source = self._lora_fx_source
        if name == "_modules":  # accelerate would look for the slots among the offloaded weights
            return {k: child for k, child in source.module._modules.items() if k != SLOTS}
        if source.derived and name in source.derived:
            return source.derived[name]
        return source.attribute(name) if name in source.names else getattr(source.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Tensors derived from the adapter's, as an LSTM's flat weights are, stay with this call.
        source = self._lora_fx_source
        if source.derived is not None and isinstance(value, (Tensor, list, tuple)):
            source.derived[name] = value
        else:
            setattr(source.module, name, value)

    @never_a_graph(callees=True)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        source = self._lora_fx_source
        if has_hooks(source.module):
            return call_with_hooks(self, source.module, args, kwargs)
        return source.forward(*args, **kwargs)

    @never_a_graph(callees=True)
    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._lora_fx_source.forward(*args, **kwargs)


def _forwarded(name: str) -> property:
    # The setter is only ever reached by Dynamo, which runs Module.__init__ on a blank instance.
    return property(lambda self: Shadow.__getattr__(self, name), lambda self, value: None)


class _Made:
    """Holds the shadow classes. Dynamo can guard on an attribute, but not on a returned class."""


def shadow_class(cls: type[nn.Module]) -> Any:
    return getattr(_Made, _make_class(cls))


@constant
def _make_class(cls: type[nn.Module]) -> str:
    unbound = getattr(cls, "_lora_fx_class", cls)
    rule, stock = find_rule(unbound)
    # A default on the class would hide the value on the module.
    hidden = {"weight", "bias", "training", "_parameters", "_buffers", "_modules"} | {
        name
        for parent in cls.__mro__[: cls.__mro__.index(nn.Module)]
        for name, value in vars(parent).items()
        if not name.startswith("__") and isinstance(value, (bool, int, float, str, type(None)))
    }
    made: Any = type(cls)(cls.__name__, (Shadow, cls), {})  # type: ignore[misc]
    for name in hidden - {COMPILED_CALL, "_version"}:
        setattr(made, name, _forwarded(name))
    made.forward = Shadow._forward
    made._lora_fx_rule, made._lora_fx_stock, made._lora_fx_bound = rule, stock, unbound is not cls
    made._lora_fx_linear = unbound.forward is nn.Linear.forward and type(rule) is Rule
    made._lora_fx_forward = staticmethod(unbound.forward)
    if not cls.__module__.startswith("torch."):  # transformers looks classes up by their names
        made.__module__, made.__qualname__ = cls.__module__, cls.__qualname__
    setattr(_Made, f"shadow_{id(made)}", made)
    return f"shadow_{id(made)}"


ON_REGISTER.append(vars(_make_class)["cache_clear"])


def shadow(cls: Any, source: Source) -> Any:
    made = object.__new__(cls)
    object.__setattr__(made, "_lora_fx_source", source)
    return made


class Swapped:
    """Runs a module's own forward with some of its attributes replaced."""

    def __init__(
        self, module: Any, values: dict[str, Any], derived: dict[str, Any] | None = None
    ) -> None:
        self.derived = derived
        self.module, self.values, self.names = module, values, tuple(values)

    def attribute(self, name: str) -> Any:
        return self.values[name]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cls = shadow_class(type(self.module))
        return cls._lora_fx_forward(shadow(cls, self), *args, **kwargs)
