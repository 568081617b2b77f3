"""`View`: the model as one eager call sees it.

The adapted layers have twins, and so has whatever leads to one: their parents, and any helper
object. The rest of the model is used as it is. Autograd keeps a view for as long as a checkpoint
may need it, so a recomputation meets the adapter that it first ran with, and no other thread does.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any, TypeVar

from torch import nn

from .._model.copies import Copier, attributes, redirect, set_attribute
from .._model.references import REBUILT, References, can_copy
from .._model.tree import plain_class
from .._torch.dynamo import never_a_graph, uncompiled
from .fingerprint import Fingerprint, reachable
from .mirrors import MIRRORED, Mirror, fill_mirror, make_mirror
from .survey import Survey
from .twins import Adaptation, StandsForTensor, Twin, attributes_of, make_twin, override, own

T = TypeVar("T")


class View(Copier):
    """`view(model)` is the model's twin.

    Args:
        survey: A survey that is true of the model as it is now.
        modules: The model's modules.
        layers: What to adapt the modules with, by their ids.
        on_compiled: Gives what to call in place of a compiled function, from that function and
            its uncompiled form. Both lead to twins.
    """

    def __init__(
        self,
        survey: Survey,
        modules: Iterable[nn.Module],
        layers: Mapping[int, Adaptation],
        on_compiled: Callable[[Any, Any], object],
    ) -> None:
        super().__init__(survey.leading)
        self._layers, self._on_compiled = layers, on_compiled
        self._layer_ids = set(map(id, layers.values()))
        self._stored: list[object] = []
        parents = []
        for module in modules:
            if (names := survey.redirected.get(key := id(module))) is not None:
                twin = self.copies[key] = make_twin(module, names, layers.get(key), self._stored)
                if names or isinstance(module, Twin):
                    parents.append((module, twin, names))
        for parent in parents:
            self._fill_module(*parent)

    def _fill_module(self, module: nn.Module, twin: Any, names: Iterable[str]) -> None:
        values, state, children = twin._lora_fx_own, attributes_of(module), module._modules
        if isinstance(module, Twin):
            values.update({name: x for name, x in own(module).items() if hasattr(type(twin), name)})
        for name in names:
            values[name] = self.follow(state[name] if name in state else children.get(name))
        if isinstance(module, nn.TransformerEncoder):  # its fused path looks at layer 0 alone
            override(twin, "use_nested_tensor", False)

    def make(self, value: object) -> object:
        if not can_copy(type(value)):  # it has taken the id of an object that the survey saw
            return value
        if isinstance(value, Twin) and isinstance(value, nn.Module):  # left by another call
            return self.follow(value._lora_fx_real)
        if isinstance(value, MethodType) and (layer := self._layers.get(id(value.__self__))):
            # A hook library keeps the layer's own forward and calls it once the weights are loaded.
            module: Any = value.__self__
            if value.__func__ in (type(module).forward, plain_class(module).forward):
                return layer.forward
        if (function := uncompiled(value)) is not None:
            return self._on_compiled(super().make(value), self.follow(function))
        return self._mirror(value) if isinstance(value, MIRRORED) else super().make(value)

    def _mirror(self, container: object) -> Mirror:
        mirror = self.copies[id(container)] = make_mirror(container, self._stored)
        fill_mirror(mirror, self.follow)
        if type(container) not in MIRRORED:  # a subclass may have attributes too
            for name, value in attributes(container).items():
                if not name.startswith("_lora_fx_"):
                    set_attribute(mirror, name, self.follow(value))
        return mirror

    def blank(self, value: object) -> object:
        if isinstance(value, (*REBUILT, functools.partial)):
            return super().blank(value)
        held = attributes(value) | own(value)
        names = tuple([name for name, item in held.items() if id(item) in self.leading])
        return make_twin(value, names, None, self._stored)

    def fill(self, original: object, twin: object) -> None:
        if isinstance(twin, Twin):
            held = attributes(original) | own(original)
            led = {name: self.follow(x) for name, x in held.items() if id(x) in self.leading}
            own(twin).update(own(original) | led)
        else:
            super().fill(original, twin)

    @never_a_graph(callees=True)
    def method(self, function: Callable[..., T]) -> Callable[..., T]:
        """The function, with the view in place of whatever of the model it holds."""
        # A method that was defined in a class holds no module, even if it has a closure.
        is_plain = isinstance(function, FunctionType) and "<locals>" not in function.__qualname__
        if is_plain or id(function) in self.copies:
            return self.follow(function)
        return redirect(function, self.copies, in_place=False)

    def take_out_of(self, model: nn.Module, before: Fingerprint | None) -> None:
        """Put the real objects back wherever the call has stored a twin on the model.

        Otherwise the model would keep the adapter. The model is searched only if a twin shows in
        what was stored through twins or in what the fingerprint looked at, or if there is none.
        """

        def is_mine(value: object) -> bool:
            return self._real(value) is not value

        starts = [(0, "", value) for value in (*self._stored, *(before.places() if before else ()))]
        self._stored.clear()
        if before is None or any(is_mine(value) for _, _, value in reachable(starts)):
            found = References([model], ends=is_mine).objects
            if reals := {key: self._real(x) for key, x in found.items() if is_mine(x)}:
                redirect(model, reals, in_place=True)

    def _real(self, value: Any) -> object:
        """What a twin, an adapted forward or a lazy tensor of this view stands for."""
        cls = type(value)
        if issubclass(cls, (Twin, Mirror)):
            return value._lora_fx_real if value._lora_fx_stored is self._stored else value
        if cls is MethodType:
            layer, name = value.__self__, "forward"
        elif issubclass(cls, StandsForTensor):
            layer, name = value.source
        else:
            return value
        return getattr(layer.base, name) if id(layer) in self._layer_ids else value
