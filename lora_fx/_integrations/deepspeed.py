"""DeepSpeed. ZeRO stages 1 and 2 leave the parameters whole, and stage 3 is refused."""

import sys

from torch import nn

from .._call.engine import AROUND_CALL
from .._errors import UnsupportedError
from .._model.references import SHARED
from .._model.tree import IS_SHARDED
from .._model.values import BEFORE_READING, SETTLE


@SHARED.register
def _is_engine_state(cls: type) -> bool | None:
    """The engine and its optimizer, which a hook on the model may lead to."""
    return cls.__module__.startswith("deepspeed.runtime.") or None


@IS_SHARDED.register
@BEFORE_READING.register
def _refuse_partitioned_module(module: nn.Module) -> None:
    """Under stage 3 a parameter is an empty tensor, except while its own module runs."""
    if "deepspeed" in sys.modules and any(hasattr(p, "ds_id") for p in module._parameters.values()):
        raise UnsupportedError(
            f"DeepSpeed ZeRO-3 has partitioned the parameters of a {type(module).__name__}, and "
            "lora_fx cannot follow that. Use ZeRO stage 2, or FSDP2 to shard the base too"
        )


@SETTLE.register
def _refuse_partitioned_model(model: nn.Module) -> None:
    for module in model.modules() if "deepspeed" in sys.modules else ():
        _refuse_partitioned_module(module)


@AROUND_CALL.register
def _refuse_partitioned_call(model: nn.Module) -> None:
    """Stage 3 gives every module an id, so that a call need not search the model."""
    if "ds_id" in vars(model):
        _refuse_partitioned_model(model)
