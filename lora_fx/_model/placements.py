"""`Placement`: what lora_fx asks of a library that shards, offloads or moves a model's tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Placement:
    """An integration overrides what applies to it."""

    def is_sharded(self, module: nn.Module) -> bool:
        """Whether this very module spreads its parameters over several processes."""
        return False

    def gathering_meshes(self, module: nn.Module) -> "list[DeviceMesh]":
        """The meshes over which this very module gathers parameters before they are used."""
        return []

    def sees_own_part(self, module: nn.Module) -> bool:
        """Whether a module is whole on each rank, but is given only that rank's activations."""
        return False

    def is_manager(self, cls: type) -> bool:
        """Whether objects of this class manage a model's tensors, and so must never be copied."""
        return False

    def is_stateful_wrapper(self, cls: type) -> bool:
        """Whether a module of this class wraps one child, and keeps records about its modules."""
        return False

    # Reading a model's tensors.

    def execution_device(self, module: nn.Module) -> torch.device | None:
        """The device that a module runs on, if that is not where its weights are kept."""
        return None

    def onloaded_to(self, module: nn.Module) -> torch.device | None:
        """The device to which all of this module, with its children, is brought in each call."""
        return None

    def offloaded(self, module: nn.Module, name: str) -> Tensor | None:
        """The values of a module's tensor that is on the meta device, if they are elsewhere."""
        return None

    def require_readable(self, module: nn.Module) -> None:
        """Raise if the library has emptied the module's own tensors."""

    def readable_copy(self, model: nn.Module) -> nn.Module | None:
        """For a model whose tensors hold garbage between calls: a copy with their real values."""
        return None

    def settle(self, model: nn.Module) -> None:
        """Before a model's parameters are read, put back what a call has left gathered."""

    def gathered_slots(self, wrapper: nn.Module, bound: nn.Module) -> dict[str, Tensor] | None:
        """If `wrapper` keeps a bound model's tensors flat: its adapter's, whole, by their keys.

        Every rank calls this.
        """
        return None

    def while_merging(
        self, model: nn.Module, merged: nn.Module, changed: list[Tensor]
    ) -> AbstractContextManager[None]:
        """The context in which `lx.merge` writes to the `changed` tensors of the model's copy."""
        return nullcontext()

    # Calling a model.

    def inner_forward(self, module: nn.Module) -> str | None:
        """If the library has wrapped this module's forward: the attribute with the real one."""
        return None

    def before_call(self, model: nn.Module) -> Callable[[], None] | None:
        """Runs before each eager call, on or off. What it returns runs after the call."""
        return None


PLACEMENTS: list[Placement] = []  # filled by _integrations/__init__.py


def is_spread(model: nn.Module) -> bool:
    """Whether every rank must take part in reading this model."""
    modules = list(model.modules())
    return any(any(map(placement.is_sharded, modules)) for placement in PLACEMENTS)
