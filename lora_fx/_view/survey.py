"""`Survey`: what leads to a call's layers. It is searched for again only when the model changes."""

import weakref
from collections.abc import Mapping

from torch import nn

from .._model.exposure import Exposure
from .._model.references import References, holds_only_its_child
from .._model.tree import SLOTS
from .._torch.dynamo import uncompiled
from .fingerprint import Fingerprint
from .twins import Names, Twin, attributes_of


class Survey:
    """It holds only ids and weak references, so that it keeps no model alive.

    Args:
        model: The module that is called.
        layers: The modules to adapt, by path.
        originals: If the model is a copy, the layers that those were copied from.
        earlier: The survey that this one replaces. Code that it knew needs no new audit.

    Attributes:
        leading: The ids of the layers, and of all that leads to one by steps that a view follows.
        redirected: For each module among those, by id: its children and attributes that lead on.
        is_exposed: Whether the code names a way to a layer that a view cannot follow.
        is_due: Whether there is code that no audit has watched yet.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, nn.Module],
        originals: Mapping[str, nn.Module],
        earlier: "Survey | None",
    ) -> None:
        slots = {id(module._modules.get(SLOTS)) for module in model.modules()}
        references = References([model], ends=lambda value: id(value) in slots)
        found = [m for m in references.objects.values() if issubclass(type(m), nn.Module)]
        modules: list[nn.Module] = [m for m in found if id(m) not in slots]
        self._modules = [weakref.ref(module) for module in modules]
        self.leading = references.leading_to(map(id, layers.values()), copyable=True)
        # A twin that another call has stored on the model stands for its real module here too.
        self.redirected = {
            id(module): self._leading_names(module)
            for module in modules
            if id(module) in self.leading
            and (isinstance(model, Twin) or not isinstance(module, Twin))
        }
        self.has_compiled_parts = any(map(uncompiled, references.objects.values()))

        watched = {**layers, **{f"{path}, in the base": m for path, m in originals.items()}}
        exposure = Exposure(references, watched)
        self.is_exposed, self.holds_weights = bool(exposure.ways), exposure.holds_weights
        self.given_to_custom_functions = exposure.given_to_custom_functions
        self._variables = exposure.variables
        if earlier is not None and not earlier.is_exposed:
            self._variables |= earlier._variables
        fingerprint = Fingerprint(modules, self._variables, self.leading)
        self._links, self._code = fingerprint.links, fingerprint.code
        is_new = earlier is None or earlier.is_due or not self._code <= earlier._code
        self.is_due: bool = is_new or self.is_exposed
        if earlier is not None and not earlier.is_exposed:
            self._code |= earlier._code  # a loop may add and remove one hook in every step
        self._always_reached: set[str] | None = None

    def _leading_names(self, module: nn.Module) -> Names:
        held = {} if holds_only_its_child(type(module)) else attributes_of(module)
        names = [k for k, value in {**module._modules, **held}.items() if id(value) in self.leading]
        return tuple(name for name in names if name != "_modules" and "_lora_fx_" not in name)

    def look(self) -> tuple[list[nn.Module], Fingerprint]:
        """The modules that were found and are still alive, and their fingerprint now."""
        modules = [module for ref in self._modules if (module := ref()) is not None]
        return modules, Fingerprint(modules, self._variables, self.leading)

    def is_true_of(self, model: nn.Module, modules: list[nn.Module], now: Fingerprint) -> bool:
        if len(modules) < len(self._modules) or modules[0] is not model:
            return False
        # While it is exposed every call is audited, so code that has gone is worth a search too.
        is_known = now.code == self._code if self.is_exposed else now.code <= self._code
        return is_known and now.links == self._links

    def note_reach(self, reached: set[str], was_audited: bool) -> None:
        """A layer that used to run and has stopped may be idle, or bypassed. An audit can tell."""
        always = reached if self._always_reached is None else self._always_reached
        if was_audited:
            self.is_due = False
        elif not reached >= always:
            self.is_due = True
        self._always_reached = always & reached
