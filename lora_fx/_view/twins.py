"""A twin: a second object with the same attribute dict, which differs in a few attributes.

Nothing is copied, so a twin's code reads and writes the real object's state, live. What differs
cannot go in the shared dict. It goes in a slot, and the twin's class, a subclass of the real one,
has a property for each such name, because Python asks a property before it asks the dict.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from types import MethodType, SimpleNamespace
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._errors import UnsupportedError
from .._model.references import SCALARS, cached_methods, caches_of, slot_names
from .._model.tree import SLOTS
from .._torch.modules import has_class_of_its_own
from .mirrors import fill_mirror, make_mirror

T = TypeVar("T")
Names = tuple[str, ...]
_CHILDREN = "_lora_fx_children"


class Adaptation(Protocol):
    """What gives an adapted module's twin its forward and its adapted tensors."""

    base: nn.Module  # the real module
    names: Names  # of the module's tensors that the adapter changes
    replaces: bool  # whether the adapter holds values for some of them, and not just an update

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    def lazy(self, name: str) -> Tensor | None: ...


class StandsForTensor:
    """A base of the tensors that an `Adaptation` gives. `source` is that, and the tensor's name."""

    source: tuple[Any, str]


class Twin:
    """The first base of every twin's class."""

    __slots__ = ()
    _lora_fx_in_view = True
    _lora_fx_of: ClassVar[type]  # the real object's class
    _lora_fx_real: Any
    _lora_fx_own: dict[str, Any]  # the attributes that differ
    _lora_fx_layer: Adaptation | None
    _lora_fx_stored: list[object]  # what the call has stored on the model, which may hold twins

    def __init_subclass__(cls) -> None:
        """The real class is not told of this subclass, so that it enters no registry."""

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """`type(self)(...)` gives a real object. A slice of a list of modules is made that way."""
        return cls._lora_fx_of(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        real = self._lora_fx_real
        if name in slot_names(type(real)) or not hasattr(type(real), "__getattr__"):
            return getattr(real, name)  # it is kept somewhere else than in an attribute dict
        return super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: object) -> None:
        real, own = self._lora_fx_real, self._lora_fx_own
        if _stays_with_the_call(self, name, value):
            override(self, name, value)
            return
        setattr(real, name, value)
        if name in own:
            own[name] = value
        elif is_dynamo_compiling() and name in real.__dict__:
            object.__setattr__(self, name, value)  # Dynamo does not know that the dict is shared
        if not is_dynamo_compiling() and type(value) not in SCALARS and type(value) is not Tensor:
            self._lora_fx_stored.append(value)

    def __delattr__(self, name: str) -> None:
        self._lora_fx_own.pop(name, None)
        if name not in caches_of(type(self._lora_fx_real)):
            delattr(self._lora_fx_real, name)

    def __reduce_ex__(self, _: object = None) -> NoReturn:
        raise UnsupportedError(
            f"this {type(self).__name__} is part of a call with an adapter, and a copy or a pickle "
            "would lose the adapter: take it from the model itself, outside the call"
        )


class _ModuleTwin(Twin):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        # For a class that inherits `nn.Module.__getattr__`, Dynamo's guards go straight to the
        # attribute dict. They would check the model's own children, and not the twin's.
        return super(Twin, self).__getattr__(name)  # type: ignore[misc]

    @property
    def _modules(self) -> Any:
        """The real table of children, with the twins of those that have one.

        A bound layer's slots stay out: an offloading hook would seek them among the base's weights.
        """
        children, twins = self._lora_fx_real._modules, self._lora_fx_own
        if is_dynamo_compiling() or SLOTS in children:
            return {k: twins[k] if k in twins else m for k, m in children.items() if k != SLOTS}  # noqa: SIM401
        if _CHILDREN not in twins:  # few are ever read, so it is made when asked for
            mirror = make_mirror(children, self._lora_fx_stored)
            by_id = {id(child): twins[name] for name, child in children.items() if name in twins}
            fill_mirror(mirror, lambda item: by_id.get(id(item), item))
            twins[_CHILDREN] = mirror
        return twins[_CHILDREN]

    _replicate_for_data_parallel = Twin.__reduce_ex__

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)  # type: ignore[misc]
        if name in self._lora_fx_own:
            self._lora_fx_own[name] = module


def _stays_with_the_call(twin: Twin, name: str, value: object) -> bool:
    """A library's cache of results does, and so do tensors that come from the adapter's own.

    An LSTM that is trained whole lists its weights anew, for example, and a hook may norm one.
    """
    real, layer = twin._lora_fx_real, twin._lora_fx_layer
    if layer is None or not layer.replaces:
        return name in caches_of(type(real))
    is_registered = name in real._parameters or name in real._buffers
    return isinstance(value, (Tensor, list, tuple)) and not is_registered


def make_twin(real: T, names: Names, layer: Adaptation | None, stored: list[object]) -> T:
    """A twin with a property for each of `names`. The caller puts their values in `own(twin)`."""
    cls: Any = _twin_class(type(real), names, None if layer is None else layer.names)
    if isinstance(real, Twin):  # of a call inside a call
        real, layer = real._lora_fx_real, layer or real._lora_fx_layer
    is_namespace, set_slot = isinstance(real, SimpleNamespace), object.__setattr__
    twin: Any = SimpleNamespace.__new__(cls) if is_namespace else object.__new__(cls)
    if type(real).__dictoffset__ and not is_namespace:
        set_slot(twin, "__dict__", real.__dict__)
    set_slot(twin, "_lora_fx_real", real)
    set_slot(twin, "_lora_fx_own", {})
    set_slot(twin, "_lora_fx_layer", layer)
    set_slot(twin, "_lora_fx_stored", stored)
    return twin  # type: ignore[no-any-return]


def own(value: Any) -> dict[str, Any]:
    """The attributes in which a twin differs from the real object. For anything else, none."""
    return value._lora_fx_own if isinstance(value, Twin) else {}


def alike(twin: T, layer: Adaptation | None = None) -> T:
    """A second twin as this one is now, perhaps with another layer.

    A method of it can be stored on the first without making a cycle, which would hold the adapter.
    """
    assert isinstance(twin, Twin)
    second = make_twin(twin, (), None, twin._lora_fx_stored)
    own(second).update(own(twin))
    if layer is not None:
        object.__setattr__(second, "_lora_fx_layer", layer)
    return second


def override(twin: object, name: str, value: object) -> None:
    """Give the twin, and not the real object, this attribute."""
    if name not in own(twin):
        object.__setattr__(twin, "__class__", _twin_class(type(twin), (name,), None))
    own(twin)[name] = value


_SLOTS = ("_lora_fx_real", "_lora_fx_own", "_lora_fx_layer", "_lora_fx_stored")
_Key = tuple[int, Names, Names | None]
# A compiled block is guarded on its twin's class, so the classes last. Those of a class that holds
# its one module last only while they are in use, or that module would never be freed.
_LASTING: dict[_Key, type] = {}
_PASSING: weakref.WeakValueDictionary[_Key, type] = weakref.WeakValueDictionary()


def _twin_class(cls: type, names: Names, adapted: Names | None) -> type:
    """`adapted` has the names of the tensors that a layer gives, if there is a layer."""
    key = id(cls), names, adapted
    if (known := _LASTING.get(key) or _PASSING.get(key)) is not None:
        return known
    members: dict[str, object] = {}
    if adapted is not None:
        members["forward"] = property(lambda twin: twin._lora_fx_layer.forward)
    members |= {name: _own_attribute(name) for name in names}
    members |= {name: _adapted_tensor(name) for name in adapted or ()}
    # Libraries look their own classes up by name. Dynamo fixes the shape of all that it finds on
    # one of torch's, so under that name each number of rows would compile again.
    members["__module__"] = __name__ if cls.__module__.startswith("torch.") else cls.__module__
    members["__qualname__"] = cls.__qualname__
    made: Any
    if issubclass(cls, Twin):
        made = type(cls)(cls.__name__, (cls,), {**members, "__slots__": ()})
    else:
        bases = _ModuleTwin if issubclass(cls, nn.Module) else Twin, cls
        made = _metaclass(type(cls))(cls.__name__, bases, _for_any_twin_of(cls) | members)
    return (_PASSING if has_class_of_its_own(made._lora_fx_of) else _LASTING).setdefault(key, made)


def _for_any_twin_of(cls: type) -> dict[str, object]:
    members: dict[str, object] = {"__slots__": _SLOTS, "_lora_fx_of": cls}
    members |= {name: _own_cache(name, method) for name, method in cached_methods(cls).items()}
    members |= {name: _own_attribute(name) for name in caches_of(cls)}
    if hasattr(cls, "__del__"):  # a twin that is dropped must not release what it shares
        members["__del__"] = lambda _: None
    if issubclass(cls, SimpleNamespace):  # whose dict cannot be shared
        members["__dict__"] = property(lambda twin: vars(twin._lora_fx_real))
    return members


@functools.cache
def _metaclass(inherited: type) -> type:
    """With it, `type(self).count += 1` counts on the real class.

    A `__class__` property that gave the real class would cover less, and would make Dynamo look
    past the twin's other properties.
    """

    def set_on_real(cls: Any, name: str, value: object) -> None:
        if name.startswith(("__", "_abc_")):  # Python's own records, as it makes the class
            type.__setattr__(cls, name, value)
        else:
            setattr(cls._lora_fx_of, name, value)

    return type("TwinType", (inherited,), {"__setattr__": set_on_real})


def _own_attribute(name: str) -> property:
    def read(twin: Twin) -> object:
        try:
            return twin._lora_fx_own[name]
        except KeyError:
            raise AttributeError(name) from None

    return property(read)


def _adapted_tensor(name: str) -> property:
    """It is made when read: Dynamo builds a lazy tensor that it finds among a block's inputs."""
    return property(lambda twin: twin._lora_fx_layer.lazy(name))


def _own_cache(name: str, method: Any) -> property:
    """A method's `functools.cache` would keep every twin, and so every adapter, for good."""
    cached = method.fget if isinstance(method, property) else method

    def read(twin: Twin) -> object:
        bound: Callable[..., object] = MethodType(cached.__wrapped__, twin)
        if not is_dynamo_compiling():
            if name not in own(twin):
                cache = functools.lru_cache(**cached.cache_parameters())
                own(twin)[name] = cache(MethodType(cached.__wrapped__, alike(twin)))
            bound = own(twin)[name]
        return bound() if isinstance(method, property) else bound

    return property(read)


def attributes_of(module: nn.Module) -> Mapping[str, Any]:
    """A module's attributes as its own code reads them, whether or not it is a twin."""
    return vars(module) | module._lora_fx_own if isinstance(module, Twin) else vars(module)
