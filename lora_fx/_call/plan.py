"""The facts about a model's structure that are worked out once, not in every call."""

import weakref
from typing import TYPE_CHECKING

from torch import nn

from .._layers.quantized import may_need_our_backward
from .._model.row_axes import RowAxis, row_arrangements, table_lengths, token_sources
from .._model.tree import walk
from .._torch.constant import class_constant
from .._torch.modules import BatchNorm
from .conventions import CONVENTIONS

if TYPE_CHECKING:
    from .kept import Kept
    from .survey import Survey


class Plan:
    """Its facts are about paths, so they stay true when modules are wrapped or moved."""

    suspected = False  # whether a trace has seen a base layer run, so that the next call is audited
    warned = False  # whether a call has reached none of its adapter
    steerable: tuple[str, ...] = ()  # the inner modules that take requests; see requests.py
    kept: "Kept | None" = None  # the last call's view, while no call is using it
    owner: "weakref.ref[object] | None" = None  # of the last call's adapter

    def __init__(self, model: nn.Module, row_axis: RowAxis = None) -> None:
        modules = dict(walk(model))
        paths: dict[int, list[str]] = {}
        for path, module in modules.items():
            paths.setdefault(id(module), []).append(path)
        self.arrangements = row_arrangements(modules, row_axis)
        self.token_sources = token_sources(modules)
        self.batch_norms = tuple(p for p, m in modules.items() if isinstance(m, BatchNorm))
        self.steerable = tuple(p for p, m in modules.items() if p and _takes_steering(type(m)))
        self.tables = table_lengths(modules)
        # The quantized layers whose own backward keeps an unpacked weight, or may be lost.
        self.packed = tuple(p for p, m in modules.items() if may_need_our_backward(m))
        # The paths of each module that has several.
        self.shared = tuple(tuple(names) for names in paths.values() if len(names) > 1)
        # By the path at which a call enters, whether it is off, and the paths that it adapts.
        self.surveys: dict[tuple[str, bool, tuple[str, ...]], Survey] = {}

    def __getstate__(self) -> dict[str, object]:
        """What is left out holds ids, which mean nothing in a copy."""
        return {**vars(self), "surveys": {}, "kept": None, "owner": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, surveys={})
        if "layouts" in state:  # pickled by release 0.1
            self.arrangements, self.token_sources = vars(self).pop("layouts"), {}
            self.packed = vars(self).pop("torchao")


@class_constant
def _takes_steering(cls: type) -> bool:
    return any(convention.takes_steering(cls) for convention in CONVENTIONS)
