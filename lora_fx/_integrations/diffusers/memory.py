"""diffusers' memory savers, which are for the base and must leave the adapter alone."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..._bind.bound import Bound
from ..._libraries import require_api, require_hook_names, require_names
from ..._model.owned import owned_copy
from ..._model.placements import Placement
from ..._model.tree import SLOTS, is_a

if TYPE_CHECKING:
    from diffusers.hooks.group_offloading import ModuleGroup
    from diffusers.hooks.hooks import HookRegistry, ModelHook

_HOOKS = "a model with hooks from diffusers"
_HOOK_API = ("group_offloading.GroupOffloadingHook", "hooks.StateManager", "ModelHook._is_stateful")


def registries(model: nn.Module) -> "list[HookRegistry]":
    found = []
    for module in model.modules():
        require_hook_names("diffusers", module, "_diffusers_hook._hook_order")
        if "_diffusers_hook" in vars(module):
            found.append(vars(module)["_diffusers_hook"])
    if found:
        require_api("diffusers", _HOOKS, {f"hooks.{name}": None for name in _HOOK_API})
    return found


def hooks_in(model: nn.Module) -> "list[ModelHook]":
    return [hook for registry in registries(model) for hook in registry.hooks.values()]


def _groups(model: nn.Module) -> "list[ModuleGroup]":
    """The groups of tensors that group offloading moves together, each once."""
    offloading = [h for h in hooks_in(model) if is_a(h, "diffusers", "GroupOffloadingHook")]
    return [*dict.fromkeys(vars(hook)["group"] for hook in offloading)]


def _on_disk(model: nn.Module) -> "list[ModuleGroup]":
    """Between calls, the tensors of these groups hold garbage."""
    return [group for group in _groups(model) if group.offload_to_disk_path is not None]


def is_offloaded_in_parts(model: nn.Module) -> bool:
    """Whether group or sequential offload keeps a record of the model's tensors."""
    hooks = [vars(module).get("_hf_hook") for module in model.modules()]
    return bool(_groups(model)) or any(getattr(hook, "offload", None) is True for hook in hooks)


@contextmanager
def without_slots(models: Iterable[nn.Module]) -> Iterator[list[nn.Module]]:
    """Take the adapter off while a memory saver lists the tensors that it is to manage."""
    holders = {m: m._modules[SLOTS] for x in models for m in x.modules() if SLOTS in m._modules}
    for module in holders:
        del module._modules[SLOTS]
    try:
        yield [slots for slots in holders.values() if slots is not None]
    finally:
        for module, slots in holders.items():
            module._modules[SLOTS] = slots


def reclaim_adapter(model: nn.Module) -> None:
    """`apply_group_offloading` is no method of the model, so it sends the adapter to disk too."""
    groups = _on_disk(model)
    slots = [s for m in model.modules() if groups and (s := m._modules.get(SLOTS)) is not None]
    ours = {id(tensor) for own in slots for tensor in (*own.parameters(), *own.buffers())}
    for group in groups:
        taken = {key: t for key, t in group.key_to_tensor.items() if id(t) in ours}
        stored = load_file(group.safetensors_file_path) if taken else {}
        for key, tensor in taken.items():
            tensor.data = stored[key].to(group.onload_device, copy=True)
            del group.key_to_tensor[key], group.tensor_to_key[tensor]


class GroupOffload(Placement):
    def onloaded_to(self, module: nn.Module) -> torch.device | None:
        registry = vars(module).get("_diffusers_hook")
        hook = None if registry is None else registry.get_hook("group_offloading")
        return None if hook is None else torch.device(hook.group.onload_device)

    def settle(self, model: nn.Module) -> None:
        # A save would take the garbage in an offloaded base for changes that were made to it.
        if isinstance(model, Bound) and _on_disk(model):
            model._lora_fx_binding.samples = None
        reclaim_adapter(model)

    def readable_copy(self, model: nn.Module) -> nn.Module | None:
        """The files are mapped, so only the values that are used take memory."""
        if not _on_disk(model):
            return None
        twin = owned_copy(model, requires_grad=lambda parameter: parameter.requires_grad)
        values: dict[int, Tensor] = {}
        for group in _on_disk(twin):
            stored = load_file(group.safetensors_file_path)
            values |= {id(tensor): stored[key] for key, tensor in group.key_to_tensor.items()}
        for module in twin.modules():
            for parameter in module.parameters(recurse=False):
                parameter.data = values.get(id(parameter), parameter.data)
            module._buffers.update({k: values.get(id(b), b) for k, b in module._buffers.items()})
        return twin

    def while_merging(
        self, model: nn.Module, merged: nn.Module, changed: list[Tensor]
    ) -> AbstractContextManager[None]:
        ids = {id(tensor) for tensor in changed}
        groups = [group for group in _groups(merged) if ids & set(map(id, _tensors_of(group)))]
        return _onloaded(groups) if groups else nullcontext()


def _tensors_of(group: "ModuleGroup") -> list[Tensor]:
    own = [t for module in group.modules for t in (*module.parameters(), *module.buffers())]
    return [*own, *group.parameters, *group.buffers]


@contextmanager
def _onloaded(groups: "list[ModuleGroup]") -> Iterator[None]:
    """A group on disk has garbage in its tensors, and its file is the base's.

    So each group that the merge changes is read, and from then on offloaded to memory.
    """
    for group in groups:
        require_names("diffusers", _HOOKS, group, "cpu_param_dict _init_cpu_param_dict")
        if group.offload_to_disk_path is not None:
            group.onload_()
            group.offload_to_disk_path = None
            for tensor in _tensors_of(group):
                tensor.data = tensor.data.to(group.offload_device)
    yield
    for group in groups:  # with a stream, it onloads from these pinned copies
        group.cpu_param_dict = group._init_cpu_param_dict()
