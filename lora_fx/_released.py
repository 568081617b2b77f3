"""The module paths that the pickles of earlier releases name, and where each name is today."""

import importlib
import sys
from types import ModuleType

_MOVED = {
    "_apply": {},
    "_apply.bound": {"Binding": "_bind.binding.Binding"},
    "_apply.functional": {"_rebuild": "_call.functional._rebuild"},
    "_apply.plan": {"Plan": "_call.plan.Plan"},
    "_apply.slots": {"Slots": "_bind.slots.Slots"},
    "_call.blocks": {"compile_blocks": "_model.blocks.compile_blocks"},
    "_call.exportable": {
        "Exportable": "_export.exportable.Exportable",
        "exportable": "_export.exportable.exportable",
    },
    "_model.merge": {"merge": "_bind.merge.merge"},
    "_tools": {},
    "_tools.bank": {"Bank": "_many.bank.Bank"},
    "_tools.bind": {"_blank": "_bind.bind._blank"},
    "_tools.check": {"Report": "_check.check.Report"},
    "_tools.distribute": {"TrainingState": "_distributed.distribute.TrainingState"},
    "_tools.privacy": {"PrivateTraining": "_training.privacy.PrivateTraining"},
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        moved = _MOVED[self.__name__.removeprefix("lora_fx.")]
        if name not in moved:
            raise AttributeError(name)
        importlib.import_module("lora_fx._api")
        module, _, attribute = moved[name].rpartition(".")
        return getattr(importlib.import_module(f"lora_fx.{module}"), attribute)


sys.modules.update({f"lora_fx.{old}": _OldModule(f"lora_fx.{old}") for old in _MOVED})
