"""The public names, which `lora_fx` loads on first use."""

from ._apply.blocks import compile_blocks
from ._apply.functional import functional
from ._apply.init import init
from ._apply.slots import Slots
from ._errors import FileError, LoraError, LoraWarning, MismatchError, OptionError, RowError, TargetError, UnsupportedError
from ._layers.rules import Rule, register
from ._tools.algebra import align, combine, scale
from ._tools.bank import Bank, stack
from ._tools.bind import bind
from ._value.adapter import Adapter
from ._value.entries import Factors, Replacement, Tied, Tokens
from ._value.gather import gather
from ._value.selection import Selection

__all__ = ['Adapter', 'Bank', 'Factors', 'FileError', 'LoraError', 'LoraWarning', 'MismatchError', 'OptionError', 'Replacement', 'RowError', 'Rule', 'Selection', 'Slots', 'TargetError', 'Tied', 'Tokens', 'UnsupportedError', 'align', 'bind', 'combine', 'compile_blocks', 'functional', 'gather', 'init', 'register', 'scale', 'stack']
