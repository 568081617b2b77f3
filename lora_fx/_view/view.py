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

from .._model.copies import Copier, attributes, redirect
from .._model.references import REBUILT, References, can_copy
from .._model.tree import plain_class
from .._torch.dynamo import never_a_graph, uncompiled
from .._torch.modules import STANDARD
from .fingerprint import Fingerprint
from .mirrors import Mirror, fill_mirror
from .stores import Stores
from .survey import Survey
from .twins import Adaptation, Twin, attributes_of, make_twin, override, own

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
        self._stores = Stores(layers.values())
        parents = []
        for module in modules:
            if (names := survey.redirected.get(key := id(module))) is not None:
                twin = self.copies[key] = make_twin(module, names, layers.get(key), self._stores)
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
        return super().make(value)

    def blank(self, value: object) -> object:
        if isinstance(value, (*REBUILT, functools.partial)):
            return super().blank(value)
        held = attributes(value) | own(value)
        names = tuple([name for name, item in held.items() if id(item) in self.leading])
        return make_twin(value, names, None, self._stores)

    def fill(self, original: object, twin: object) -> None:
        if isinstance(twin, Twin):
            held = attributes(original) | own(original)
            led = {name: self.follow(x) for name, x in held.items() if id(x) in self.leading}
            own(twin).update(own(original) | led)
            if isinstance(twin, Mirror):
                fill_mirror(twin, self.follow)
            return
        super().fill(original, twin)
        if isinstance(twin, FunctionType) and id(vars(original)) not in self.leading:
            twin.__dict__ = vars(original)

    @never_a_graph(callees=True)
    def method(self, function: Callable[..., T]) -> Callable[..., T]:
        """The function, with the view in place of whatever of the model it holds."""
        # A method that was defined in a class holds no module, even if it has a closure.
        is_plain = isinstance(function, FunctionType) and "<locals>" not in function.__qualname__
        if is_plain or id(function) in self.copies:
            return self.follow(function)
        return redirect(function, self.copies, in_place=False)

    def take_out_of(self, model: nn.Module, before: Fingerprint | None) -> None:
        """Leave no twin on the model. A recomputation still has to find those that were there."""
        if not self._stores.take_out_of(model, None if before is None else before.places()):
            return
        references, known = References([model]), self.leading
        self.leading = known | references.leading_to(self._layers, copyable=True)
        for key, twin in list(self.copies.items()):
            if isinstance(twin, Twin) and key in references.objects:
                for name, value in attributes(twin._lora_fx_real).items():
                    is_new = id(value) in self.leading and own(twin).get(name, value) is value
                    if is_new and name not in STANDARD and "_lora_fx_" not in name:
                        override(twin, name, self(value))
                if isinstance(twin, Mirror):
                    fill_mirror(twin, self)
