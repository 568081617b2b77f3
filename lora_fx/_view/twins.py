"""A twin: a second object with the same attribute dict, which differs in a few attributes.

Nothing is copied, so a twin's code reads and writes the real object's state, live. What differs
cannot go in the shared dict. It goes in a slot, and the twin's class, a subclass of the real one,
has a property for each such name, because Python asks a property before it asks the dict.
"""

import copy
import functools
import weakref
from abc import ABCMeta
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import MethodType, SimpleNamespace
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._errors import UnsupportedError
from .._model.references import SCALARS, cached_methods, caches_of, slot_names
from .._model.tree import SLOTS
from .._torch.constant import class_constant
from .._torch.modules import has_class_of_its_own
from .mirrors import MIRRORED, Mirror, fill_mirror, mirror_of, refresh

T = TypeVar("T")
Names = tuple[str, ...]
_CHILDREN, _STATE = "_lora_fx_children", "_lora_fx_state"


class Adaptation(Protocol):
    """What gives an adapted module's twin its forward and its adapted tensors."""

    base: nn.Module  # the real module
    names: Names  # of the module's tensors that the adapter changes
    replaces: bool  # whether the adapter holds values for some of them, and not just an update

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    def lazy(self, name: str) -> Tensor | None: ...


class Keeper(Protocol):
    """What keeps a call's twins off the model: see `stores.py`."""

    def for_attribute(self, owner: object, name: str, value: object) -> object: ...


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
    _lora_fx_stores: Keeper

    def __init_subclass__(cls) -> None:
        """The real class is not told of this subclass, so that it enters no registry."""

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """`type(self)(...)` gives a real object. A slice of a list of modules is made that way."""
        return cls._lora_fx_of(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._lora_fx_of, "__getattr__"):
            return getattr(self._lora_fx_real, name)  # a namespace's dict cannot be shared
        if isinstance(self, Mirror):  # of a dict whose items are attributes too
            refresh(self)
        return super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: object) -> None:
        if _stays_with_the_call(self, name, value):
            override(self, name, value)
        elif name in _setters(self._lora_fx_of) and not isinstance(
            value, (nn.Module, nn.Parameter)
        ):
            object.__setattr__(self, name, value)  # so that the setter's code runs on the twin
        else:
            _store(self, name, value, setattr)

    def __delattr__(self, name: str) -> None:
        self._lora_fx_own.pop(name, None)
        if name not in caches_of(type(self._lora_fx_real)):
            delattr(self._lora_fx_real, name)

    def __copy__(self) -> "Twin":
        second = _blank(
            type(self), copy.copy(self._lora_fx_real), self._lora_fx_layer, self._lora_fx_stores
        )
        own(second).update({k: x for k, x in own(self).items() if k not in (_CHILDREN, _STATE)})
        if isinstance(self, Mirror):
            twins = self._lora_fx_twins
            fill_mirror(second, lambda x: twins.get(id(x), (x, x))[1])
        return second  # type: ignore[no-any-return]

    def __reduce_ex__(self, _: object = None) -> NoReturn:
        raise UnsupportedError(
            f"this {type(self).__name__} is part of a call with an adapter, and a deep copy or a "
            "pickle would lose the adapter: take it from the model itself, outside the call"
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
        return _table(self, children, _CHILDREN)

    _replicate_for_data_parallel = Twin.__reduce_ex__

    def add_module(self, name: str, module: nn.Module | None) -> None:
        _store(self, name, module, self._lora_fx_of.add_module)  # type: ignore[attr-defined]


def _table(twin: Twin, table: dict[str, Any], key: str) -> Any:
    """A mirror of a table by attribute name. Few are ever read, so it is made when asked for."""
    twins = twin._lora_fx_own
    if key not in twins:
        by_id = {id(value): twins[name] for name, value in table.items() if name in twins}
        mirror: Any = make_twin(table, (), None, twin._lora_fx_stores)
        fill_mirror(mirror, lambda item: by_id.get(id(item), item))
        twins[key] = mirror
    return twins[key]


def _store(twin: Twin, name: str, value: object, store: Callable[[Any, str, Any], None]) -> None:
    """Set the real object's attribute. If the value holds a twin, only this twin sees that."""
    real, values = twin._lora_fx_real, twin._lora_fx_own
    is_plain = is_dynamo_compiling() or type(value) in SCALARS or type(value) is Tensor
    stored = value if is_plain else twin._lora_fx_stores.for_attribute(real, name, value)
    store(real, name, stored)
    if name in values or stored is not value:
        override(twin, name, value)
        values.pop(_CHILDREN, None)
        values.pop(_STATE, None)
    elif is_dynamo_compiling() and name in real.__dict__:
        object.__setattr__(twin, name, value)  # Dynamo does not know that the dict is shared


@class_constant
def _setters(cls: type) -> Names:
    members = {name: x for parent in reversed(cls.__mro__) for name, x in vars(parent).items()}
    return tuple(name for name, x in members.items() if isinstance(x, property) and x.fset)


def _stays_with_the_call(twin: Twin, name: str, value: object) -> bool:
    """A library's cache of results does, and so do tensors that come from the adapter's own.

    An LSTM that is trained whole lists its weights anew, for example, and a hook may norm one.
    """
    real, layer = twin._lora_fx_real, twin._lora_fx_layer
    if layer is None or not layer.replaces:
        return name in caches_of(type(real))
    is_registered = name in real._parameters or name in real._buffers
    return isinstance(value, (Tensor, list, tuple)) and not is_registered


def make_twin(real: T, names: Names, layer: Adaptation | None, stores: Keeper) -> T:
    """A twin with a property for each of `names`. The caller puts their values in `own(twin)`."""
    cls = _twin_class(type(real), names, None if layer is None else layer.names)
    if isinstance(real, Twin):  # of a call inside a call
        real, layer = real._lora_fx_real, layer or real._lora_fx_layer
    twin: T = _blank(cls, real, layer, stores)
    return twin


def _blank(cls: Any, real: Any, layer: Adaptation | None, stores: Keeper) -> Any:
    twin, set_slot = cls._lora_fx_kind.__new__(cls), object.__setattr__
    if cls._lora_fx_share is not None:
        cls._lora_fx_share(twin, real.__dict__)
    set_slot(twin, "_lora_fx_real", real)
    set_slot(twin, "_lora_fx_own", {})
    set_slot(twin, "_lora_fx_layer", layer)
    set_slot(twin, "_lora_fx_stores", stores)
    return twin


def own(value: Any) -> dict[str, Any]:
    """The attributes in which a twin differs from the real object. For anything else, none."""
    return value._lora_fx_own if isinstance(value, Twin) else {}


def alike(twin: T, layer: Adaptation | None = None) -> T:
    """A second twin as this one is now, perhaps with another layer.

    A method of it can be stored on the first without making a cycle, which would hold the adapter.
    """
    assert isinstance(twin, Twin)
    second = make_twin(twin, (), None, twin._lora_fx_stores)
    own(second).update(own(twin))
    if layer is not None:
        object.__setattr__(second, "_lora_fx_layer", layer)
    return second


def override(twin: object, name: str, value: object) -> None:
    """Give the twin, and not the real object, this attribute."""
    assert isinstance(twin, Twin)
    if name not in twin._lora_fx_own and name not in caches_of(twin._lora_fx_of):
        object.__setattr__(twin, "__class__", _twin_class(type(twin), (name,), None))
    twin._lora_fx_own[name] = value


_SLOTS = ("_lora_fx_real", "_lora_fx_own", "_lora_fx_layer", "_lora_fx_stores")
_Key = tuple[int, Names, Names | None]
# A compiled block is guarded on its twin's class, so the classes last. Those of a class that holds
# its one module last only while they are in use, or that module would never be freed.
_LASTING: dict[_Key, type] = {}
_PASSING: weakref.WeakValueDictionary[_Key, type] = weakref.WeakValueDictionary()


def _twin_class(cls: type, names: Names, adapted: Names | None) -> type:
    """`adapted` has the names of the tensors that a layer gives, if there is a layer."""
    if not names and adapted is None and issubclass(cls, Twin):
        return cls
    key = id(cls), names, adapted
    if (known := _LASTING.get(key) or _PASSING.get(key)) is not None:
        return known
    members: dict[str, object] = {}
    if adapted is not None:
        members["forward"] = property(lambda twin: twin._lora_fx_layer.forward)
    members |= {name: _own_attribute(name) for name in names}
    members |= {name: _adapted_tensor(name) for name in adapted or ()}
    for name, member in members.items():
        if isinstance(member, property) and callable(method := getattr(cls, name, None)):
            members[name] = _OverMethod(member.fget, member.fset)
            vars(members[name])["__wrapped__"] = method
    # Libraries look their own classes up by name. Dynamo fixes the shape of all that it finds on
    # one of torch's, so under that name each number of rows would compile again.
    members["__module__"] = __name__ if cls.__module__.startswith("torch.") else cls.__module__
    members["__qualname__"] = cls.__qualname__
    metaclass: Any = type(cls)
    if issubclass(cls, Twin):
        bases: tuple[type, ...] = (cls,)
        members["__slots__"] = ()
    else:
        metaclass, bases, members = (
            _metaclass(metaclass),
            _bases(cls),
            _for_any_twin_of(cls) | members,
        )
    # The real metaclass's own `__new__` is left out: it may register the class, or rework it.
    maker: Any = ABCMeta if issubclass(metaclass, ABCMeta) else type
    made = maker.__new__(metaclass, cls.__name__, bases, members)
    return (_PASSING if has_class_of_its_own(made._lora_fx_of) else _LASTING).setdefault(key, made)


class _OverMethod(property):
    """A property over a method. On the class it is that method, as in `type(self).forward`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["__wrapped__"](*args, **kwargs)


def _bases(cls: type) -> tuple[type, ...]:
    if issubclass(cls, nn.Module):
        return _ModuleTwin, cls
    mirrors = [mirror_of(kind) for kind in MIRRORED if issubclass(cls, kind)][:1]
    return (Twin, *mirrors) if cls in MIRRORED else (Twin, cls, *mirrors)


def _for_any_twin_of(cls: type) -> dict[str, object]:
    is_module = issubclass(cls, nn.Module)
    is_mirror = issubclass(cls, MIRRORED) and not is_module
    kind = next(kind for kind in (*MIRRORED, SimpleNamespace, object) if issubclass(cls, kind))
    state = next((vars(c)["__dict__"] for c in cls.__mro__ if "__dict__" in vars(c)), None)
    members: dict[str, object] = {
        "__slots__": (*_SLOTS, "_lora_fx_seen", "_lora_fx_twins") if is_mirror else _SLOTS,
        "_lora_fx_of": cls,
        "_lora_fx_kind": kind,  # the built-in class that can make an empty one
        "_lora_fx_share": None if state is None or kind is SimpleNamespace else state.__set__,
    }
    slots = (*slot_names(cls), *(["default_factory"] if issubclass(cls, defaultdict) else []))
    members |= {name: _real_slot(name) for name in slots}
    members |= {name: _own_cache(name, method) for name, method in cached_methods(cls).items()}
    members |= {name: _own_attribute(name) for name in caches_of(cls)}
    if hasattr(cls, "__del__"):  # a twin that is dropped must not release what it shares
        members["__del__"] = lambda _: None
    if not is_module and state is not None:
        members["__dict__"] = property(lambda twin: _table(twin, vars(twin._lora_fx_real), _STATE))
    if not is_mirror and any("__eq__" in vars(c) for c in cls.__mro__[:-1]):
        # A dataclass is equal only to an object of its very class.
        members["__eq__"] = lambda a, b: (
            a._lora_fx_real == (b._lora_fx_real if isinstance(b, Twin) else b)
        )
        members["__hash__"] = lambda twin: hash(twin._lora_fx_real)
    return members


@functools.cache
def _metaclass(inherited: type) -> type:
    """With it, `type(self).count += 1` counts on the real class.

    A `__class__` property that gave the real class would cover less, and would make Dynamo look
    past the twin's other properties.
    """

    def set_on_real(cls: Any, name: str, value: object) -> None:
        if name.startswith(("__", "_abc_")):  # records that are set as the class is made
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

    return property(read, lambda twin, value: _store(twin, name, value, object.__setattr__))


def _real_slot(name: str) -> property:
    """An attribute that the real object keeps in a slot, which cannot be shared."""
    return _own_attribute(name).getter(lambda twin: getattr(twin._lora_fx_real, name))


def _adapted_tensor(name: str) -> property:
    """It is made when read: Dynamo builds a lazy tensor that it finds among a block's inputs."""
    return property(lambda twin: twin._lora_fx_layer.lazy(name))


def _own_cache(name: str, method: Any) -> property:
    """A method's `functools.cache` would keep every twin, and so every adapter, for good."""
    cached: Any = method.fget if isinstance(method, property) else method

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
