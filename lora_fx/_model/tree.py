"""Paths in a module tree. Wrappers (compiled, FSDP, checkpointed, DDP) have no name in a path."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._errors import OptionError
from .._torch.constant import constant
from .._torch.modules import WRAPPERS

SLOTS = "lora_fx"  # in a bound model, the child that holds a layer's share of the adapter


Modules = dict[str, nn.Module]  # by path


def wrapped_child(module: nn.Module) -> str | None:
    """The name under which `module` keeps the module it wraps, if it is a wrapper."""
    return _wrapped_child(type(module))


@constant
def _wrapped_child(cls: type) -> str | None:
    ours = [c.__name__ for c in cls.__mro__ if c.__module__.startswith("torch.")]
    return next((WRAPPERS[name] for name in ours if name in WRAPPERS), None)


def unwrap(module: Any) -> Any:
    while (name := wrapped_child(module)) is not None:
        module = module._modules[name]
    return module


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def ends_with(path: str, suffix: str) -> bool:
    return path == suffix or path.endswith(f".{suffix}")


def is_under(path: str, root: str) -> bool:
    return not root or path == root or path.startswith(f"{root}.")


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every module with its path. One that is shared comes once under each of its paths."""
    if not isinstance(module, nn.Module):
        raise OptionError(f"the model must be a torch.nn.Module, got {type(module).__name__}")
    module = unwrap(module)
    yield path, module
    for name, child in module._modules.items():
        if child is not None and name != SLOTS:
            yield from walk(child, join(path, name))


def locate(model: nn.Module, path: str) -> Any:
    """The module at `path`, or None."""
    module = unwrap(model)
    for name in path.split(".") if path else ():
        module = module._modules.get(name)
        if module is None:
            return None
        module = unwrap(module)
    return module


def owner(modules: dict[str, Any], key: str) -> tuple[str, str]:
    """Split an adapter's key into a module's path and a tensor's name, "" for the module itself."""
    if key in modules:
        return key, ""
    path, _, name = key.rpartition(".")
    return path, name


def own_state(module: nn.Module) -> dict[str, Tensor]:
    """The module's own part of its state dict."""
    kept = {k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set}
    return {k: v for k, v in {**module._parameters, **kept}.items() if v is not None}


def is_a(value: object, package: str, name: str) -> bool:
    """`isinstance` for a class of a package that need not be installed."""
    classes = type(value).__mro__
    return any(c.__name__ == name and c.__module__.startswith(f"{package}.") for c in classes)


def is_sharded(module: nn.Module) -> bool:
    """Whether this very module is a unit of FSDP or FSDP2."""
    return is_a(module, "torch", "FSDPModule") or is_a(module, "torch", "FullyShardedDataParallel")


def is_spread(module: nn.Module) -> bool:
    """Whether every rank must take part in reading this model."""
    return any(map(is_sharded, module.modules()))
