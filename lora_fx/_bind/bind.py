"""`lx.bind`: builds a bound model, and the classes that its modules take."""

import functools
import itertools
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

from torch import nn
from torch.nn.utils import parametrize

from .._call.plan import Plan
from .._distributed.gather import is_distributed
from .._errors import UnsupportedError
from .._layers.dense import changed_names
from .._layers.rules import rule_of
from .._libraries import load_integrations
from .._model.copies import redirect
from .._model.fit import require_fit
from .._model.libraries import LIBRARIES
from .._model.owned import copy_with_methods
from .._model.pipelines import pipeline_library
from .._model.placements import is_spread
from .._model.row_axes import RowAxis
from .._model.tree import SLOTS, Modules, owner, unwrap, walk
from .._torch.modules import COMPILED
from .._value.adapter import Adapter
from .._value.entries import Entry, Tied, tensors_of, unpack
from .._value.origin import warn_when_trained
from .._value.selection import Selection, Value, require_value
from .binding import Binding
from .bound import Bound
from .entrance import Entrance, entering_methods
from .slots import Slots, as_parameters
from .tenant_call import declare_argument, home_of_tenants
from .tenants import Tenants


def bind(model: object, adapter: Value | Tenants, *, row_axis: RowAxis = None) -> Any:
    """A new module that runs a model with an adapter, for code that wants an `nn.Module`.

    Args:
        model: The base, or a pipeline. It is not changed, and shares only storage with the result.
        adapter: An `Adapter`, a selection from a bank, or None. It too shares its storage.
            Or an `AdapterDict`, which the result then holds; its call and `generate` take
            `adapter=`, as `select` takes ids.
        row_axis: As for `lx.functional`.

    Returns:
        A module of the model's class in which only the adapter is trainable. It has `.adapter`,
        and its call, its submodules and `generate` take `enabled=`. For a pipeline, a new
        pipeline with `.adapter`, whose call takes `enabled=`.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 3)).requires_grad_(False)
        >>> bound = lx.bind(model, lx.init(model))
        >>> [name for name, p in bound.named_parameters() if p.requires_grad]
        ['0.lora_fx.a', '0.lora_fx.b']
        >>> torch.equal(bound(torch.ones(4), enabled=False), model(torch.ones(4)))
        True
    """
    tenants, adapter = (adapter, None) if isinstance(adapter, Tenants) else (None, adapter)
    require_value(adapter)
    if not isinstance(model, nn.Module):
        if tenants is not None:
            raise UnsupportedError("a pipeline takes no AdapterDict: bind adapters.select(ids)")
        return pipeline_library(model).bind(model, adapter, row_axis)
    originals = dict(walk(model))
    if is_spread(model):
        raise UnsupportedError(
            "the model is already sharded: bind it first and shard the result, or use lx.functional"
        )
    if any(isinstance(module, Entrance) for module in originals.values()):
        raise UnsupportedError("the model is already bound: bind the original model instead")
    if isinstance(adapter, Adapter) and any(map(is_distributed, adapter.tensors)):
        raise UnsupportedError(
            "a bound model is distributed by its wrapper: bind a plain adapter and wrap the result"
        )
    entries = {} if adapter is None else unpack(adapter.layout, adapter.tensors)
    require_fit(model, entries, int(isinstance(adapter, Selection)))

    binding = Binding(Plan(originals, row_axis), adapter, originals)
    outer, kept_methods = copy_with_methods(model, requires_grad=lambda _: False)
    modules = dict(walk(outer))
    # Tells apart models of one class, which should not share a recompile limit.
    structure = hash((*modules, *[p.shape for m in modules.values() for p in _own(m)]))
    _add_slots(modules, entries, binding)
    adapted = set() if tenants is None else _add_tenants(modules, tenants, binding)
    for path, below in _adapted_below(modules, adapted).items():
        module, binding.originals[path] = modules[path], originals[path]
        # A container that cannot be called, such as a ModuleList, is no way in.
        is_way_in = not path or "" in below or _has_forward(module)
        if is_way_in and not isinstance(module, Entrance):
            vars(module).update(_lora_fx_binding=binding, _lora_fx_path=path, _lora_fx_below=below)
            # A parametrized layer's class is its own and holds it, so no cache may keep that one.
            make = _make_class if parametrize.is_parametrized(module) else _entrance_class
            kind = (None, False) if path else (structure, tenants is not None)
            object.__setattr__(module, "__class__", make(type(module), *kind))
    _rebind_methods(outer, kept_methods)
    for module in modules.values():
        if isinstance(module, Entrance) and "forward" in vars(module):
            module.forward = vars(module)["forward"]  # setting it makes it enter
    root = unwrap(outer)
    for library in LIBRARIES:
        library.after_bind(root)
    # Dynamo starts a graph at the first frame it meets, which has to be one that enters.
    return type(outer)(root, outer.dynamo_ctx) if COMPILED in outer._modules else root


def _own(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module._parameters.values() if parameter is not None]


def _add_slots(modules: Modules, entries: dict[str, Entry], binding: Binding) -> None:
    """Give each adapted module its `Slots`."""
    held = {key: as_parameters(entry) for key, entry in entries.items()}
    warn_when_trained((t for e in held.values() for t in tensors_of(e).values()), binding.origin)
    parts: dict[str, dict[str, Entry]] = {}
    tied: dict[str, list[str]] = {}
    firsts = {id(module): path for path, module in reversed(modules.items())}
    for key, entry in held.items():
        path, name = owner(modules, key)
        path = firsts[id(modules[path])]
        if isinstance(entry, Tied):
            binding.tied[key] = entry
            tied.setdefault(path, []).append(name)
        else:
            binding.keys[key] = path, name
        parts.setdefault(path, {})[name] = held[entry.source] if isinstance(entry, Tied) else entry
    in_bank = binding.selection is not None and not binding.is_computed
    for path, own in parts.items():
        module = modules[path]
        slots = Slots(own, tuple(tied.get(path, ())), changed_names(rule_of(module), own), in_bank)
        for each in (slots, *slots._modules.values()):
            vars(each)["training"] = module.training
        module._modules[SLOTS] = slots


def _add_tenants(modules: Modules, tenants: Tenants, binding: Binding) -> set[str]:
    """Returns the paths of the modules that they adapt at present."""
    adapters = list(tenants.values())
    for adapter in adapters:
        require_fit(modules[""], adapter)
    binding.home = home_of_tenants(modules)
    modules[binding.home]._modules[SLOTS] = tenants
    return {owner(modules, key)[0] for adapter in adapters for key in adapter}


def _adapted_below(modules: Modules, further: set[str]) -> dict[str, tuple[str, ...]]:
    """For the root and each module at or above an adapted one: the paths from it to those."""
    below: dict[str, dict[int, str]] = {"": {}}
    for path, module in modules.items():
        if SLOTS in module._modules or path in further:
            below[""].setdefault(id(module), path)
            above = path
            while above:
                below.setdefault(above, {}).setdefault(id(module), path[len(above) + 1 :])
                above = above.rpartition(".")[0]
    return {path: tuple(found.values()) for path, found in below.items()}


def _has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


def _rebind_methods(model: nn.Module, methods: list[MethodType]) -> None:
    """They were taken before the modules changed class, so they would not enter."""
    entering = {}
    for method in methods:
        module, name = method.__self__, getattr(method, "__name__", "")
        if isinstance(module, Entrance) and method.__func__ is getattr(
            module._lora_fx_class, name, None
        ):
            function = getattr(type(module), name)
            if function is not method.__func__:
                entering[id(method)] = MethodType(function, module)
    if entering:
        redirect(model, entering, in_place=True)


def _make_class(cls: type[nn.Module], structure: int | None, has_tenants: bool) -> type[nn.Module]:
    """`cls` as an entrance; as the root, if `structure` is given."""
    is_root = structure is not None
    asked = [each.root_mixins(cls) if is_root else each.inner_mixins(cls) for each in LIBRARIES]
    mixins = (*itertools.chain(*asked), Bound if is_root else Entrance)
    overridden = {name for mixin in mixins[:-1] for name in dir(mixin) if name not in dir(object)}
    methods = {k: v for k, v in entering_methods(cls, is_root).items() if k not in overridden}
    if has_tenants:
        declare_argument(methods["forward"])
    members = {
        **methods,
        # Libraries look a model up by the name of its class.
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "_lora_fx_class": cls,
        "__reduce_ex__": lambda self, _: (
            _blank,
            (cls, structure, has_tenants),
            self.__getstate__(),
        ),
    }
    bases = (*_same_memory_layout(cls), *mixins, cls)
    return cast(Callable[..., type[nn.Module]], type(cls))(cls.__name__, bases, members)


def _same_memory_layout(cls: type) -> tuple[type, ...]:
    """A first base that lets an instance of `cls` change to the new class.

    Python allows that only if both classes add their `__dict__` to the same base. Our mixins add
    it to `object`, but a class that starts with `ABC` or `Generic` adds it to that.
    """
    while cls.__dictoffset__ and cls.__base__ is not None:
        cls = cls.__base__
    return () if cls is object else (type(cls)("Layout", (cls,), {"__orig_bases__": ()}),)


_entrance_class = cast(Callable[..., type[nn.Module]], functools.cache(_make_class))


def _blank(cls: type[nn.Module], structure: int | None, has_tenants: bool = False) -> nn.Module:
    load_integrations()
    return object.__new__(_entrance_class(cls, structure, has_tenants))
