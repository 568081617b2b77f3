"""Running a model with shadows in place of its adapted modules, without changing the model.

In eager mode each call gets a private view: copies of the shadows' ancestors, and nothing else.
The view outlives the call, so a checkpoint's recomputation meets the adapter that it ran with.
While Dynamo traces, the shadows go into the model itself and are taken out again. That happens
only in Dynamo's picture of the model, and its guards stay on the real one.
"""

from collections.abc import Callable, Mapping
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import nn

from .._errors import MismatchError, UnsupportedError
from .._layers.route import FIRST, Place, Route
from .._model.fit import TITLE, misfit, require_fit
from .._model.references import CACHES, Rebinder, shallow
from .._model.tree import SLOTS, wrapped_child
from .._torch.modules import (
    COMPILED,
    COMPILED_CALL,
    FSDP1,
    fsdp_marks,
    keep_fsdp_marks,
    never_a_graph,
)
from .._value.entries import Entry
from .layer import INNER, Layer, require_gradient_path
from .plan import Plan, Trie, trie
from .shadow import Shadow, Swapped, shadow, shadow_class
from .slots import SlotLayer


class Graft:
    """One call's shadows. With `entries=None` each module's own slots hold its entries."""

    @never_a_graph(callees=True)
    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        keys: tuple[str, ...],
        entries: Mapping[str, Entry] | None,
        route: Route | None,
        prefix: str = "",
    ) -> None:
        self.model, self.plan, self.keys = model, plan, keys
        self.entries, self.route, self.prefix = entries, route, prefix
        self.tracing = False
        self._lean = plan.torchao if route is not None and route.training else ()
        self.swaps: list[tuple[Any, str, Any, Any]] = []
        self.copies: dict[int, Any] = {}
        self.pending: list[tuple[Any, Any]] = []
        self.snapshots: list[tuple[Any, Any, dict[str, Any]]] = []

    @never_a_graph(callees=False)
    def run(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Return `call(adapted_model, args, kwargs)`.

        Keep the choice and the call inside this one `try`. Dynamo cannot resume inside it, so a
        graph break sends the whole call to the eager branch, and the swaps never become real.
        """
        marks = []
        try:
            if torch.compiler.is_dynamo_compiling():
                self.tracing = True
                view = self._graft(self.model, self._trie(()), self.prefix)
                for children, name, _, new in self.swaps:
                    children[name] = new
                return call(view, args, kwargs)
            marks = fsdp_marks(self.model)
            return call(self.view(), args, kwargs)
        finally:
            for children, name, old, _ in self.swaps:
                children[name] = old
            if marks:
                keep_fsdp_marks(marks)
            if self.snapshots:
                self._write_back()

    def _trie(self, also: tuple[str, ...]) -> Trie:
        return trie(self.keys, () if self.prefix else self.plan.shared, also)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def view(self, module: Any = None, node: Trie | None = None, path: str = "") -> Any:
        if node is None:
            module, path = self.model, self.prefix
            node = self._trie(() if path else self.plan.holders + self._lean)
        view = self._graft(module, node, path)
        rebinder = Rebinder(self.copies, deep=bool(self.plan.holders))
        while self.pending:
            original, twin = self.pending.pop()
            self._rebind(rebinder, twin)
            self.snapshots.append((original, twin, dict(vars(twin))))
        return view

    def _graft(self, module: Any, node: Trie, path: str) -> Any:
        if not self.tracing and id(module) in self.copies:
            return self.copies[id(module)]
        # A wrapper has one child. Asking any other module for its class would cost guards.
        may_wrap = (self.tracing and not node[1]) or len(module._modules) == 1
        inner = wrapped_child(module) if may_wrap else None
        if inner is not None:
            return self._wrapper(module, inner, node, path)
        (key, below), children, keys, result = node, {}, {}, module
        if key is not None:
            keys[""] = key
        for name, child_node in below:
            child = module._modules.get(name)
            if child is not None:
                children[name] = self._graft(child, child_node, f"{path}.{name}" if path else name)
            elif child_node[0] is None or child_node[1]:
                self._refuse(f"the model has no {path}.{name}")
            else:
                keys[name] = child_node[0]
        if children or not keys:
            result = self._with_children(module, children)
        is_attention = "out_proj" in children and isinstance(module, nn.MultiheadAttention)
        if keys or is_attention or (not below and path in self._lean):
            result = self._shadow(result, keys, path)
        if not self.tracing:
            self.copies[id(module)] = result
        return result

    def _wrapper(self, module: Any, inner: str, node: Trie, path: str) -> Any:
        child = module._modules[inner]
        if self.tracing or inner not in (FSDP1, "module"):
            return self._with_children(module, {inner: self._graft(child, node, path)})
        # FSDP and DDP keep state on the wrapper, so it is shadowed and not copied. FSDP also sets
        # tensors on the modules inside as it enters, so their view is taken only then.
        if inner == FSDP1:
            module.check_is_root()

        def enter(*args: Any, **kwargs: Any) -> Any:
            self.copies.clear()
            return self.view(child, node, path)(*args, **kwargs)

        return shadow(shadow_class(type(module)), Swapped(module, {inner: _Deferred(child, enter)}))

    def _with_children(self, module: Any, children: dict[str, Any]) -> Any:
        if self.tracing:
            for name, child in children.items():
                if child is not module._modules[name]:
                    self.swaps.append((module._modules, name, module._modules[name], child))
            return module
        twin = shallow(module)
        vars(twin)["_modules"] = {**module._modules, **children}
        if isinstance(module, nn.TransformerEncoder):  # its fused path looks at layer 0 alone
            vars(twin)["use_nested_tensor"] = False
        self.copies[id(module)] = twin
        self.pending.append((module, twin))
        return twin

    def _shadow(self, module: Any, keys: dict[str, str], path: str) -> Any:
        if self.tracing and path in self.plan.held:
            raise UnsupportedError(
                f"{path!r} is also reached through a plain container or a closure, so it cannot be "
                "compiled with an adapter: keep it in an nn.ModuleList"
            )
        cls, route = shadow_class(type(module)), self.route
        if route is None:
            return shadow(cls, Layer(module, cls, {}, Route(), Place(FIRST, path)))
        place = Place(FIRST, path)
        if route.marker is not None:
            place = Place(self.plan.layouts[path], path, self.plan.tables)
        if self.entries is None and keys:
            if not cls._lora_fx_bound:
                self._refuse(f"{path!r} was replaced after lx.bind; bind the changed model anew")
            return shadow(cls, SlotLayer(module, cls, route, place))
        if isinstance(module, Shadow) or (cls._lora_fx_bound and SLOTS in module._modules):
            raise UnsupportedError(
                f"{path!r} already has an adapter: use the unbound model, and lx.combine for two"
            )
        parts = {}
        for name, key in keys.items():
            assert self.entries is not None
            parts[name] = self.entries[key]
            problem = misfit(module, cls._lora_fx_rule, name, parts[name], int(route.stacked))
            if problem is not None:
                self._refuse(f"{key!r}: {problem}")
        return shadow(cls, Layer(module, cls, parts, route, place))

    def _refuse(self, problem: str) -> None:
        if not self.tracing and self.entries is not None and self.route is not None:
            require_fit(self.model, self.entries, int(self.route.stacked))  # lists every problem
        raise MismatchError(f"{TITLE}: {problem}")

    def _rebind(self, rebinder: Rebinder, twin: Any) -> None:
        state, changed = vars(twin), rebinder.attributes(twin)
        for name in ("forward", COMPILED_CALL, INNER):
            if state.get(name) is not None and name not in changed:
                raise UnsupportedError(
                    f"a {type(twin).__name__} has had its {name} replaced by a callable that does "
                    "not hold the module, so the adapter cannot reach it: use a method or a closure"
                )
        compiled = "forward" if COMPILED in twin._modules else COMPILED_CALL
        if compiled in changed and self.route is not None and self.route.training:
            changed[compiled] = partial(_checked_call, changed[compiled])
        state.update(changed)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _write_back(self) -> None:
        """What the model's own forward stored on a copy belongs to the model."""
        for original, twin, before in self.snapshots:
            state = vars(twin)
            if [*state] == [*before] and all(map(is_, state.values(), before.values())):
                continue
            for name, value in state.items():
                if before.get(name, before) is not value and name not in CACHES:
                    vars(original)[name] = value
        self.copies.clear()


class _Deferred:
    """Answers for a module until it is called, and only then takes its view."""

    def __init__(self, module: nn.Module, enter: Callable[..., Any]) -> None:
        self._module, self._enter = module, enter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._enter(*args, **kwargs)


def _checked_call(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    require_gradient_path()  # a layer inside a graph cannot look at the call stack
    return compiled(*args, **kwargs)
