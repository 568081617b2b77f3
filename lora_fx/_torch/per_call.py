"""Telling Dynamo that what it has found on a module is new in each call."""

import dataclasses
from typing import Any

import torch

from .dynamo import comptime
from .private import at_trace_time, private

_ModuleSource = private("torch._dynamo.source:NNModuleSource")
_ChainedSource = private("torch._guards:ChainedSource")


def treat_as_argument(holder: object) -> None:
    """While Dynamo traces, have it treat the tensors of `holder` as it does a call's arguments.

    Dynamo takes a tensor that it reaches through a module for a weight, with one shape and one
    address. A compiled block reaches its call's ids that way. Without this it would be compiled
    again for each length of batch, and a CUDA graph of it recorded again in every call.

    Call it before reading any of the holder's tensors.
    """
    if torch.compiler.is_dynamo_compiling():
        comptime(_forget_modules)


@at_trace_time
def _forget_modules(frame: Any) -> None:
    holder = frame.symbolic_locals["holder"].realize()
    if holder.source is not None:
        holder.source = _without_modules(holder.source)


def _without_modules(source: Any) -> Any:
    """The same way to the same object, less the notes that say which steps of it are modules."""
    if not isinstance(source, _ChainedSource):
        return source
    base = _without_modules(source.base)
    return base if isinstance(source, _ModuleSource) else dataclasses.replace(source, base=base)
