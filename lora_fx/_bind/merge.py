"""`lx.merge`, for a plain model, a bound one or a pipeline."""

from typing import Any

import torch
from torch import nn

from .._distributed.gather import gather
from .._errors import OptionError, UnsupportedError
from .._model.merging import merged_copy
from .._model.pipelines import pipeline_library
from .._model.tree import is_bound
from .._model.values import settle
from .._value.adapter import Adapter
from .._value.selection import Value
from .unbind import unbind


@torch.no_grad()
def merge(
    model: object,
    adapter: Adapter | None = None,
    *,
    copy: bool = False,
    dequantize: bool = False,
) -> Any:
    """A new model of the same class whose weights hold the update, summed in fp32.

    Args:
        model: The base or a pipeline, or a bound one. It is not changed. If it is sharded by
            `fully_shard`, the result is too, and every rank must call this.
        adapter: The adapter to fold in. Leave it out for a bound model.
        copy: Share no storage with `model`. Otherwise every untouched weight is shared, so pass
            this if you will train the result or load weights into it.
        dequantize: Turn a quantized base into a plain model, with the values that it computes with.

    Returns:
        A plain model or pipeline that needs nothing from lora_fx.

    Example:
        >>> model = nn.Linear(4, 3).requires_grad_(False)
        >>> adapter, x = lx.init(model).map(torch.ones_like), torch.ones(2, 4)
        >>> torch.allclose(lx.merge(model, adapter)(x), lx.functional(model)(adapter, x))
        True
    """
    if not isinstance(model, nn.Module):
        return pipeline_library(model).merge(model, adapter, copy, dequantize)
    settle(model)
    return merged_copy(*_base_and_adapter(model, adapter), model if copy else None, dequantize)


def _base_and_adapter(model: nn.Module, adapter: Value) -> tuple[nn.Module, Adapter]:
    if is_bound(model):
        if adapter is not None:
            raise UnsupportedError(
                "a bound model has an adapter already: call lx.merge(bound), or merge into the "
                "plain model"
            )
        model, adapter = unbind(model)
    if not isinstance(adapter, Adapter):
        raise OptionError(
            f"expected an lx.Adapter, or a model bound to one, got {type(adapter).__name__}; "
            "for a bank, merge bank[i]"
        )
    return model, gather(adapter)
