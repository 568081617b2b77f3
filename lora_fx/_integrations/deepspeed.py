"""DeepSpeed. ZeRO stages 1 and 2 leave the parameters whole, and stage 3 is refused."""

import sys

from torch import nn

from .._errors import UnsupportedError
from .._model.placements import Placement


def _is_partitioned(parameter: nn.Parameter | None) -> bool:
    """The second test needs none of DeepSpeed's names."""
    if parameter is None:
        return False
    state = vars(parameter)
    is_marked = any(type(value).__module__.startswith("deepspeed.") for value in state.values())
    return "ds_id" in state or (is_marked and not parameter.numel())


class DeepSpeed(Placement):
    def is_manager(self, cls: type) -> bool:
        """The engine and its optimizer, which a hook on the model may lead to."""
        return cls.__module__.startswith("deepspeed.runtime.")

    def is_sharded(self, module: nn.Module) -> bool:
        self.require_readable(module)
        return False

    def require_readable(self, module: nn.Module) -> None:
        """Under stage 3 a parameter is an empty tensor, except while its own module runs."""
        if "deepspeed" in sys.modules and any(map(_is_partitioned, module._parameters.values())):
            raise UnsupportedError(
                f"DeepSpeed ZeRO-3 has partitioned the parameters of a {type(module).__name__}, "
                "and lora_fx cannot follow that. Use ZeRO stage 2, or FSDP2 to shard the base too"
            )

    def settle(self, model: nn.Module) -> None:
        for module in model.modules() if "deepspeed" in sys.modules else ():
            self.require_readable(module)

    def before_call(self, model: nn.Module) -> None:
        """Stage 3 gives every module an id and its own table, so that a call need not search."""
        if "ds_id" in vars(model) or type(model._parameters).__module__.startswith("deepspeed."):
            self.settle(model)
