"""Watching one eager call for a base layer that runs in place of the adapted one."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType, FunctionType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import UnsupportedError
from .._model.references import References
from .._torch.tensors import innermost_mode, pop_mode, push_mode
from .twins import Names, Twin, alike, override, own

# What applies a weight to an input, or turns it round for that.
_PRODUCTS = frozenset(
    """linear embedding conv1d conv2d conv3d matmul __matmul__ __rmatmul__ mm mv addmm bmm einsum t
    transpose cat stack T mT""".split()  # noqa: SIM905
)
R = TypeVar("R")


class Audit(TorchFunctionMode):
    """Sees each torch operation of the calling thread, and looks closer at those on a parameter.

    A layer that does not run at all is no fault, so an idle expert or tower raises nothing.

    Args:
        model: The module that is called.
        watched: The real modules that must not run, each with its path.
        changed: By path, the names of the tensors that the adapter changes.
        path_of: Gives the path of an object that runs in place of one, and None for any other.
        arguments: Those of the call. What they do with the base, as a teacher does, is no fault.
    """

    def __init__(
        self,
        model: nn.Module,
        watched: Sequence[tuple[str, nn.Module]],
        changed: Mapping[str, Names],
        path_of: Callable[[object], str | None],
        arguments: Iterable[object],
    ) -> None:
        super().__init__()
        self._paths, self._path_of = {id(module): path for path, module in watched}, path_of
        # A weight that another module has too is tied, and that module's to use.
        owners = Counter(id(p) for module in model.modules() for p in module._parameters.values())
        # An offloading hook drops a layer's Parameter, and another layer's could then take its id.
        self._kept = [(path, _weights(module, changed.get(path, ()))) for path, module in watched]
        tied = {path for path, weights in self._kept if any(owners[id(w)] > 1 for w in weights)}
        self._weights = {id(w): p for p, weights in self._kept if p not in tied for w in weights}
        given = References(arguments, ends=lambda x: issubclass(type(x), nn.Module)).objects
        self._given = {key for key, value in given.items() if not isinstance(value, Tensor)}
        self._given_code = {f.__code__ for f in given.values() if isinstance(f, FunctionType)}
        self.is_running = False

    def start(self) -> None:
        self.is_running = True
        push_mode(self)

    def stop(self) -> None:
        """It may be called again, as after an interrupt."""
        self.is_running = False
        drop_stopped_audits()

    def stop_after_one_step(self, twin: nn.Module) -> None:
        """The later steps of `generate` go the way of the first."""
        before, running = alike(twin), weakref.ref(twin)

        @functools.wraps(before.forward)
        def step(*args: object, **kwargs: object) -> object:
            result = before.forward(*args, **kwargs)
            if not torch.compiler.is_compiling():
                self.stop()
                # A compiled step is guarded on the twin's class, which later calls must share.
                object.__setattr__(running(), "__class__", type(before))
                own(running()).pop("forward", None)
                own(running()).update({k: x for k, x in own(before).items() if k == "forward"})
            return result

        override(twin, "forward", step)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and self.is_running:
            joined = args[0] if args and func in (torch.cat, torch.stack) else ()
            for value in (*args, *kwargs.values(), *joined):
                if isinstance(value, nn.Parameter):
                    self._check(self._weights.get(id(value)) if _is_product(func) else None)
        return func(*args, **kwargs)

    def _check(self, suspect: str | None) -> None:
        """Raise if a watched module, or the weight of the one at `suspect`, runs on its own."""
        frame: FrameType | None = sys._getframe(2)
        is_in_twin = False
        while frame is not None and frame.f_code is not _RUN_AUDITED:
            code = frame.f_code
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            is_method = code.co_varnames[:1] == ("self",)
            is_given = code in self._given_code or (is_method and id(owner) in self._given)
            if (is_given and not is_in_twin) or (
                suspect is not None and self._path_of(owner) == suspect
            ):
                return
            is_in_twin = is_in_twin or (is_method and isinstance(owner, Twin))
            if code.co_name == "forward" and suspect is None:
                suspect = self._paths.get(id(owner))
            frame = frame.f_back
        if suspect is not None:
            refuse_bypass(suspect)


def _audited(audit: Audit, method: Callable[..., R], /, *args: object, **kwargs: object) -> R:
    audit.start()
    return method(*args, **kwargs)


_RUN_AUDITED = _audited.__code__
run_audited = torch.compiler.disable(_audited)


def drop_stopped_audits() -> None:
    """Take the audits that have stopped off the top of torch's stack of modes.

    torch takes a mode off while it runs, in a generator that puts it back. After an interrupt that
    generator may be finalized much later. So a stopped audit does nothing, and each call looks.
    """
    while isinstance(mode := innermost_mode(), Audit) and not mode.is_running:
        pop_mode()


def refuse_bypass(path: str) -> NoReturn:
    raise UnsupportedError(
        f"the base layer {path!r} ran in place of the adapted one. The model reaches it, or its "
        "weight, by a way that cannot be redirected, such as a global, a class attribute or a "
        "cached function. Keep a reference to the layer on the model itself, and read its weight "
        "in each call; or leave the layer out of the adapter"
    )


def _is_product(func: object) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as `.T`
        name = getattr(getattr(func, "__self__", None), "__name__", "")
    return name in _PRODUCTS


def _weights(module: nn.Module, names: Names) -> list[Tensor]:
    return [p for p in map(module._parameters.get, names) if p is not None and p.ndim > 1]
