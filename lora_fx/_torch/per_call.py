"""Telling Dynamo that what it has found on a module is new in each call."""

import dataclasses

import torch
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.source import NNModuleSource
from torch._guards import ChainedSource, Source


def treat_as_argument(holder: object) -> None:
    """While Dynamo traces, have it treat the tensors of `holder` as it does a call's arguments.

    Dynamo takes a tensor that it reaches through a module for a weight, with one shape and one
    address. A compiled block reaches its call's ids that way. Without this it would be compiled
    again for each length of batch, and a CUDA graph of it recorded again in every call.

    Call it before reading any of the holder's tensors.
    """
    if torch.compiler.is_dynamo_compiling():
        comptime(_forget_modules)


def _forget_modules(context: ComptimeContext) -> None:
    holder = context.get_local("holder")._i_will_not_complain_if_bc_breaks_VariableTracker()
    holder = holder.realize()
    if holder.source is not None:
        holder.source = _without_modules(holder.source)


def _without_modules(source: Source) -> Source:
    """The same way to the same object, less the notes that say which steps of it are modules."""
    if not isinstance(source, ChainedSource):
        return source
    base = _without_modules(source.base)
    return base if isinstance(source, NNModuleSource) else dataclasses.replace(source, base=base)
