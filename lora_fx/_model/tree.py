"""Paths in a module tree. torch's wrappers (compiled, sharded, checkpointed) have no name there."""

from collections.abc import Iterable, Iterator, Set

from torch import Tensor, nn

from .._errors import OptionError
from .._torch.constant import class_constant
from .._torch.modules import WRAPPED, WRAPPERS

SLOTS = "lora_fx"  # in a bound model, the child that holds a layer's share of the adapter

Modules = dict[str, nn.Module]  # by path


@class_constant
def _wrapped_child(cls: type) -> str | None:
    ours = [c.__name__ for c in cls.__mro__ if c.__module__.startswith("torch.")]
    return next((WRAPPERS[name] for name in ours if name in WRAPPERS), None)


def unwrap(module: nn.Module) -> nn.Module:
    while (name := _wrapped_child(type(module))) is not None:
        module = getattr(module, name)
    return module


def plain_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, without what `lx.bind` or a view has mixed into it."""
    cls = type(module)
    return getattr(cls, "_lora_fx_class", getattr(cls, "_lora_fx_of", cls))


def is_bound(model: nn.Module) -> bool:
    """Whether any part of the model is a result of `lx.bind`."""
    return any(hasattr(type(module), "_lora_fx_class") for _, module in walk(model))


def join(*names: str) -> str:
    return ".".join([name for name in names if name])


def bare_key(key: str) -> str:
    """A key of a state dict, without the names that wrappers add."""
    return ".".join(name for name in key.split(".") if name not in WRAPPED)


def is_adapters(key: str) -> bool:
    return SLOTS in key.split(".")


def ends_with(path: str, suffix: str) -> bool:
    return path == suffix or path.endswith(f".{suffix}")


def is_under(path: str, root: str) -> bool:
    return not root or path == root or path.startswith(f"{root}.")


def suffixes(path: str) -> list[str]:
    """The path, and each ending of it that starts after a dot."""
    names = path.split(".")
    return [".".join(names[i:]) for i in range(len(names))]


def prefixes(path: str) -> list[str]:
    """The paths from the root's, which is "", down to this one."""
    names = path.split(".")
    return [".".join(names[:i]) for i in range(len(names) + 1)]


def is_under_any(path: str, roots: Set[str]) -> bool:
    return bool(roots) and not roots.isdisjoint(prefixes(path))


def names_for(paths: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """For each path that ends in one of the names: the first such name."""
    order = {name: place for place, name in enumerate(dict.fromkeys(names))}
    found = {path: order.keys() & suffixes(path) for path in (paths if order else ())}
    return {path: min(own, key=order.__getitem__) for path, own in found.items() if own}


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module with its path. One that is shared comes once under each of its paths."""
    if not isinstance(module, nn.Module):
        raise OptionError(f"the model must be a torch.nn.Module, got {type(module).__name__}")
    found: list[tuple[str, nn.Module]] = []
    _collect(found, module, path)  # nested generators would hand each module up through every level
    return iter(found)


def _collect(found: list[tuple[str, nn.Module]], module: nn.Module, path: str) -> None:
    if _wrapped_child(type(module)) is not None:
        module = unwrap(module)
    found.append((path, module))
    for name, child in module._modules.items():
        if child is not None and name != SLOTS:
            _collect(found, child, f"{path}.{name}" if path else name)


def locate(model: nn.Module, path: str) -> nn.Module | None:
    """The module at `path`, or None."""
    module = unwrap(model)
    for name in path.split(".") if path else ():
        child = module._modules.get(name)
        if child is None:
            return None
        module = unwrap(child)
    return module


def owner(modules: Modules, key: str) -> tuple[str, str]:
    """Split an adapter's key into a module's path and a tensor's name, "" for the module itself."""
    if key in modules:
        return key, ""
    path, _, name = key.rpartition(".")
    return path, name


def own_state(module: nn.Module) -> dict[str, Tensor]:
    """The module's own part of its state dict."""
    kept = {k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set}
    return {k: v for k, v in {**module._parameters, **kept}.items() if v is not None}


def assign(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    path, _, last = name.rpartition(".")
    model.get_submodule(path)._parameters[last] = parameter


def is_a(value: object, package: str, name: str) -> bool:
    """`isinstance` for a class of a package that need not be installed."""
    return is_subclass(type(value), package, name)


def is_subclass(cls: type, package: str, name: str) -> bool:
    for parent in cls.__mro__:
        if parent.__name__ == name and parent.__module__.startswith(f"{package}."):
            return True
    return False
