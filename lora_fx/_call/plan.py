"""The facts about a model's structure that are worked out once, not in every call."""

from collections.abc import Hashable
from typing import NamedTuple

from .._distributed.split import Split
from .._layers.quantized import may_need_our_backward
from .._model.references import Bookkeeping
from .._model.row_axes import RowAxis, row_arrangements, table_lengths, token_sources
from .._model.tree import Modules
from .._torch.constant import class_constant
from .._torch.modules import BatchNorm
from .._view.survey import Survey
from .conventions import CONVENTIONS, Splitters
from .targets import Outline


class Findings(NamedTuple):
    """What a search of the model has found for one set of targets."""

    outline: Outline
    survey: Survey
    is_sharded: bool
    splits: dict[str, Split]


class Plan(Bookkeeping):
    """Its facts are about paths, so they stay true when modules are wrapped or moved."""

    suspected = False  # whether a trace has seen a base layer run, so that the next call is audited
    warned = False  # whether a call has reached none of its adapter
    warned_apart = False  # whether a call has had to run once for each adapter
    steerable: tuple[str, ...] = ()  # the inner modules whose arguments can steer an adapter

    def __init__(self, modules: Modules, row_axis: RowAxis) -> None:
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
        # By the path at which a call enters, and then by what it adapts.
        self.findings: dict[str, dict[Hashable, Findings]] = {}
        self.splitters: dict[str, Splitters] = {}  # by the path at which a call enters

    def __getstate__(self) -> dict[str, object]:
        """What is left out holds ids, which mean nothing in a copy."""
        return {**vars(self), "findings": {}, "splitters": {}}

    def __setstate__(self, state: dict[str, object]) -> None:
        gone = ("surveys", "kept", "owner")  # earlier releases pickled these
        vars(self).update({k: v for k, v in state.items() if k not in gone}, findings={})
        self.splitters = {}
        if "layouts" in state:  # pickled by release 0.1
            self.arrangements, self.token_sources = vars(self).pop("layouts"), {}
            self.packed = vars(self).pop("torchao")


@class_constant
def _takes_steering(cls: type) -> bool:
    return any(convention.takes_steering(cls) for convention in CONVENTIONS)
