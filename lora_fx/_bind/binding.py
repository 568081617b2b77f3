"""What a bound model knows besides its tensors."""

import weakref

from torch import Tensor, nn

from .._call.plan import Plan
from .._model.fresh import fresh_tensors
from .._model.references import Bookkeeping
from .._model.tree import Modules
from .._routing.choosing import chosen_route
from .._torch.modules import RunningNorm
from .._value.adapter import Adapter
from .._value.entries import Tied
from .._value.origin import Origin
from .._value.selection import Selection, Value
from .samples import Sample, parameters_of, sample


class Binding(Bookkeeping):
    """One object for a whole bound model. It keeps no module alive."""

    home: str | None = None  # with an `AdapterDict`, the path of the module that holds it

    def __init__(self, plan: Plan, adapter: Value, modules: Modules) -> None:
        """`modules` are those of the model that is being bound."""
        self.plan = plan
        self.keys: dict[str, tuple[str, str]] = {}  # each key's module and part
        self.tied: dict[str, Tied] = {}
        self.origin = adapter.origin if isinstance(adapter, Adapter) else Origin()
        self.selection = adapter if isinstance(adapter, Selection) else None
        # Whether gradients flow through the adapter to tensors that the model does not hold.
        self.is_computed = adapter is not None and any(not t.is_leaf for t in adapter.tensors)
        # The base's running statistics, for calls that are off: training moves the model's own.
        self.statistics: dict[str, dict[str, Tensor]] = {
            path: {name: b.clone() for name, b in module.named_buffers(recurse=False)}
            for path, module in modules.items()
            if isinstance(module, RunningNorm) and module.track_running_stats
        }
        # What a save of the adapter has to know of the base, to say whether it would reload.
        self.fresh = fresh_tensors(modules)
        self.samples: dict[str, Sample | None] | None = {
            key: sample(parameter) for key, parameter in parameters_of(modules).items()
        }
        # The base's modules at and above the adapted paths. If one runs, it bypassed the adapter.
        self.originals = weakref.WeakValueDictionary[str, nn.Module]()

    @property
    def differs_by_row(self) -> bool:
        return self.selection is not None and chosen_route(self.selection, None).extent is not None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "originals"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(fresh={}, samples=None)  # release 0.1 pickled neither
        vars(self).update(state, originals=weakref.WeakValueDictionary())
        if "selection" not in state:  # pickled by release 0.1, which kept a selection in parts
            slots, ids, strength = [vars(self).pop(name) for name in ("slots", "ids", "strength")]
            self.selection = None if slots is None else Selection("[]", (slots,), ids, strength)
            self.is_computed, self.statistics = False, {}
