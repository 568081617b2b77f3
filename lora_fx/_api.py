"""The public names, which `lora_fx` loads on first use."""

from ._apply.blocks import compile_blocks
from ._apply.functional import functional
from ._apply.init import init
from ._apply.slots import Slots
from ._errors import (
    FileError,
    LoraError,
    LoraWarning,
    MismatchError,
    OptionError,
    RowError,
    TargetError,
    UnsupportedError,
)
from ._files.load import load
from ._layers.rules import Rule, register
from ._tools.algebra import align, combine, scale
from ._tools.bank import Bank, stack
from ._tools.bind import bind
from ._tools.check import Report, check
from ._tools.distribute import TrainingState, distribute
from ._tools.groups import parameter_groups
from ._tools.merge import merge
from ._tools.per_example import per_example_grads
from ._tools.privacy import PrivateTraining
from ._tools.save import save
from ._value.adapter import Adapter
from ._value.entries import Factors, Replacement, Tied, Tokens
from ._value.gather import gather
from ._value.selection import Selection

__all__ = [
    "Adapter",
    "Bank",
    "Factors",
    "FileError",
    "LoraError",
    "LoraWarning",
    "MismatchError",
    "OptionError",
    "PrivateTraining",
    "Replacement",
    "Report",
    "RowError",
    "Rule",
    "Selection",
    "Slots",
    "TargetError",
    "Tied",
    "Tokens",
    "TrainingState",
    "UnsupportedError",
    "align",
    "bind",
    "check",
    "combine",
    "compile_blocks",
    "distribute",
    "functional",
    "gather",
    "init",
    "load",
    "merge",
    "parameter_groups",
    "per_example_grads",
    "register",
    "save",
    "scale",
    "stack",
]
