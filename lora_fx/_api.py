"""The public names, which `lora_fx` loads on first use."""

from ._bind.bind import bind
from ._bind.merge import merge
from ._bind.reference import reference
from ._bind.slots import Slots
from ._call.functional import functional
from ._check.check import Report, check
from ._distributed.distribute import TrainingState, distribute
from ._distributed.gather import gather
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
from ._export.exportable import exportable
from ._files.load import load
from ._files.save import save
from ._integrations.transformers.batching import continuous_batching
from ._layers.rules import Rule, register
from ._libraries import load_integrations
from ._many.adapter_dict import AdapterDict
from ._many.algebra import align, combine, scale
from ._many.bank import Bank, stack
from ._many.lease import Lease
from ._many.pool import Pool
from ._model.blocks import compile_blocks
from ._model.extract import extract
from ._model.init import init
from ._training.groups import parameter_groups
from ._training.per_example import per_example_grads
from ._training.privacy import PrivateTraining
from ._value.adapter import Adapter
from ._value.entries import Factors, Replacement, Tied, Tokens
from ._value.selection import Selection

load_integrations()

__all__ = [
    "Adapter",
    "AdapterDict",
    "Bank",
    "Factors",
    "FileError",
    "Lease",
    "LoraError",
    "LoraWarning",
    "MismatchError",
    "OptionError",
    "Pool",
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
    "continuous_batching",
    "distribute",
    "exportable",
    "extract",
    "functional",
    "gather",
    "init",
    "load",
    "merge",
    "parameter_groups",
    "per_example_grads",
    "reference",
    "register",
    "save",
    "scale",
    "stack",
]
