"""What transformers' tensor-parallel plans do to a module, beyond what its DTensors show."""

from torch import nn

from ..._model.placements import Placement


class TransformersSplits(Placement):
    def sees_own_part(self, module: nn.Module) -> bool:
        """Its style "replicated_with_grad_allreduce", as on a norm of each attention head."""
        hooks = module._forward_pre_hooks | module._backward_hooks  # which, depends on the release
        names = [getattr(hook, "__qualname__", "") for hook in hooks.values()]
        return any(name.startswith("ReplicatedWithGradAllReduce.") for name in names)
