"""What leads to a call's layers: searched for once, and again only when the model has changed."""

import sys
import threading
import weakref

from torch import nn

from .._distributed.gather import is_distributed
from .._model.exposure import Exposure
from .._model.placements import is_spread
from .._model.references import References
from .._torch.dynamo import never_a_graph, uncompiled
from .audit import Audit
from .call import Call, Target
from .host import Classes
from .kept import Kept, can_keep, may_share_view, watch_owner
from .layer import refuse_tensor_parallel
from .view import View

_MOST_SURVEYS = (
    32  # for one model: one for each set of targets, and for each module that is entered
)

# Held while a call has references to the model's modules, which another call would count.
COUNTING = threading.RLock()
RUNNING: set[int] = set()  # the ids of the eager calls that are under way


class Survey:
    """Holds only ids and weak references, so that it keeps no model alive."""

    def __init__(self, call: Call, targets: list[Target]) -> None:
        references = References([call.model])
        modules = {target.path: target.module for target in targets}
        self.leading = references.leading_to(map(id, modules.values()), copyable=True)
        found = [references.objects[key] for key in self.leading]
        copied = {id(module): module for module in found if isinstance(module, nn.Module)}
        self.modules = {key: weakref.ref(module) for key, module in copied.items()}
        # For each of those, the attributes that lead to a layer, other than its children.
        self.held = {
            key: [k for k, v in vars(module).items() if id(v) in self.leading and k != "_modules"]
            for key, module in copied.items()
        }
        self.has_compiled_parts = any(map(uncompiled, references.objects.values()))
        originals = call.originals()
        paths = [call.facts(target).path for target in targets]
        modules |= {f"{path}, in the base": originals[path] for path in paths if path in originals}
        exposure = Exposure(references, modules)
        self.is_exposed = bool(exposure.ways)
        self.holds_weights = exposure.holds_weights
        self.handed_on = exposure.handed_on
        self.is_sharded = is_spread(call.model)
        for target in () if self.is_sharded or call.route is None else targets:
            if any(map(is_distributed, target.module._parameters.values())):
                refuse_tensor_parallel(target.path)
        self.classes: Classes = {}  # made by views, and kept for the next
        self.fingerprint: list[int] = []
        self.roots: list[int] = []
        self._is_due = True
        self._always_reached = set(paths)

    def needs_audit(self, call: Call, is_compiled: bool) -> bool:
        if call.route is None:
            return False
        if is_compiled or self.has_compiled_parts:
            # An audit runs the call uncompiled, so it takes a reason, and happens once.
            return self._is_due and (self.is_exposed or self.holds_weights or call.plan.suspected)
        return self._is_due or self.is_exposed

    def note_reach(self, reached: set[str], was_audited: bool) -> None:
        """A layer that used to run and has stopped may be idle, or bypassed. An audit can tell."""
        if was_audited:
            self._is_due = False
        elif not reached >= self._always_reached:
            self._is_due = True
        self._always_reached &= reached


@never_a_graph(callees=True)
def surveyed_view(call: Call, is_compiled: bool) -> tuple[View, Kept | None, Audit | None]:
    """The call's view, from a survey that is true of the model as it is now. Hold `COUNTING`."""
    plan, lean = call.plan, call.route is not None and call.route.wants_gradients
    targets = call.targets(call.packed() if lean else ())
    key = call.path, call.route is None, tuple([target.path for target in targets])
    survey, may_share = plan.surveys.get(key), may_share_view(call) and not is_compiled
    kept, plan.kept = plan.kept, None
    watch_owner(call)  # in every call, as its weak reference is counted
    while True:
        if survey is None:
            if len(plan.surveys) >= _MOST_SURVEYS:
                plan.surveys.clear()
            survey = plan.surveys[key] = Survey(call, targets)
        call.is_sharded = survey.is_sharded
        is_audited, view = survey.needs_audit(call, is_compiled), None
        if kept is not None and kept.view.survey is survey and may_share and not is_audited:
            view = kept.reopened(call, targets)
        if view is None:
            kept = None  # first, as it holds modules that this survey may count
            view = View(call, targets, survey, is_audited)
        if _is_unchanged(survey, call, view):
            if kept is None and may_share and can_keep(view):
                kept = Kept(view)
            view.seal()
            return view, kept, Audit(call, targets) if is_audited else None
        survey = kept = None
        del view


def _is_unchanged(survey: Survey, call: Call, view: View) -> bool:
    """Whether no new way to the layers can have appeared since the survey.

    A new way, on the model or off it, is a new reference to a layer or to a module above it, and
    Python counts those anyway. So comparing the counts notices it, with no search.
    """
    roots, modules = [call.model], view.modules[1:]
    for path, original in call.originals().items():
        (modules if path else roots).append(original)
    fingerprint = [len(view.copies), *map(id, modules), *_counts(modules)]
    # An object that held a layer already may be put to use, as a hook or an attribute.
    fingerprint += [
        len(vars(m)) + len(m._forward_hooks) + len(m._forward_pre_hooks) for m in view.modules
    ]
    # Every call that is running holds the root, so its count says nothing while there are others.
    counts = survey.roots if len(RUNNING) > 1 else _counts(roots)
    survey.fingerprint, survey.roots = survey.fingerprint or fingerprint, survey.roots or counts
    return fingerprint == survey.fingerprint and counts == survey.roots


def _counts(modules: list[nn.Module]) -> list[int]:
    return [*map(sys.getrefcount, modules), *map(weakref.getweakrefcount, modules)]
