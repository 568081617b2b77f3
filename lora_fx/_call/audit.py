"""Watching one eager call for a base layer that runs in place of the adapted one."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._torch.dynamo import is_innermost_mode
from .call import Call, Target, refuse_bypass
from .layer import Layer

# What applies a weight to an input, or turns it round for that.
_PRODUCTS = frozenset(
    [
        "linear",
        "embedding",
        "conv1d",
        "conv2d",
        "conv3d",
        "matmul",
        "__matmul__",
        "__rmatmul__",
        "mm",
        "mv",
        "addmm",
        "bmm",
        "einsum",
        "t",
        "transpose",
        "cat",
        "stack",
        "T",
        "mT",
    ]
)


class Audit(TorchFunctionMode):
    """Sees each torch operation of the calling thread, and looks closer at those on a parameter.

    A layer that does not run at all is no fault, so an idle expert or tower raises nothing.
    """

    def __init__(self, call: Call, targets: Sequence[Target]) -> None:
        """It keeps only the ids of modules, as another thread's survey counts references."""
        super().__init__()
        model, originals = call.model, call.originals()
        watched = [(call.facts(target).path, target.module) for target in targets]
        watched += [(path, originals[path]) for path, _ in watched if path in originals]
        self._paths = {id(module): path for path, module in watched}
        # A weight that another module has too is tied, and that module's to use.
        owners = Counter(id(p) for module in model.modules() for p in module._parameters.values())
        tied = {p for p, m in watched if any(owners[id(w)] > 1 for w in _weights(m))}
        self._weights = {id(w): p for p, m in watched if p not in tied for w in _weights(m)}
        # An offloading hook drops a layer's Parameter, and another layer's could then take its id.
        self._kept = [weight for _, module in watched for weight in _weights(module)]
        self._is_running, self._excused = False, set[int]()

    def excuse(self, arguments: Iterable[object]) -> None:
        """A model that the call is given, such as a draft model, may well be the base."""
        self._excused = {id(value) for value in arguments if isinstance(value, nn.Module)}

    def __enter__(self) -> "Audit":
        super().__enter__()  # type: ignore[no-untyped-call]
        self._is_running, self._outside = True, sys._getframe(1)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        del self._outside

    def stop(self) -> None:
        if self._is_running and is_innermost_mode(self):
            self._is_running = False
            super().__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def stop_after_one_step(self, view: nn.Module) -> Callable[[], None]:
        """The later steps of `generate` go the way of the first. Returns what undoes this."""
        state, forward = vars(view), view.forward
        had_its_own = "forward" in state

        @functools.wraps(forward)
        def first_step(*args: object, **kwargs: object) -> object:
            result = forward(*args, **kwargs)
            if not torch.compiler.is_compiling():
                undo()
                self.stop()
            return result

        def undo() -> None:
            if state.get("forward") is first_step:
                state["forward"] = forward  # in its old place, as the write-back goes by position
                if not had_its_own:
                    del state["forward"]

        state["forward"] = first_step
        return undo

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            joined = args[0] if args and func in (torch.cat, torch.stack) else ()
            for value in (*args, *kwargs.values(), *cast(Sequence[object], joined)):
                if isinstance(value, nn.Parameter):
                    self._check(self._weights.get(id(value)) if _is_product(func) else None)
        return func(*args, **kwargs)

    def _check(self, suspect: str | None) -> None:
        """Raise if a watched module, or the weight of the one at `suspect`, runs on its own."""
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame is not self._outside:
            code = frame.f_code
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if id(owner) in self._excused:
                return
            if isinstance(owner, Layer) and owner.facts.path == suspect:
                return
            if code.co_name == "forward" and suspect is None:
                suspect = self._paths.get(id(owner))
            frame = frame.f_back
        if suspect is not None:
            refuse_bypass(suspect)


def _is_product(func: object) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as `.T`
        name = getattr(getattr(func, "__self__", None), "__name__", "")
    return name in _PRODUCTS


def _weights(module: nn.Module) -> list[Tensor]:
    return [p for p in module._parameters.values() if p is not None and p.ndim > 1]
