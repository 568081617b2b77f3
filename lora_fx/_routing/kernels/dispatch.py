"""Whether a product goes through the kernels. Under `torch.compile` this is settled in tracing."""

import functools
import importlib.util
import os
import threading
import warnings

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import (
    guard_scalar,
    has_static_value,
    statically_known_true,
)

from ..._errors import LoraWarning, OptionError
from ..._torch.tensors import in_forward_mode, in_function_transform, is_exporting, is_plain
from ..._value.entries import Factors
from ..choice import Choice
from . import trial

SWITCH = "LORA_FX_KERNELS"
DEVICE_TYPE = "cuda"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

# The fields of a `trial.Variant` that Dynamo can trace, as a plain tuple.
_Layer = tuple[torch.device, tuple[torch.dtype, ...], tuple[int, ...], tuple[bool, ...], bool, bool]

_passed: set[trial.Variant] = set()
_failed: set[torch.device] = set()
_lock = threading.Lock()


def takes(
    x: Tensor,
    f: Factors,
    choice: Choice,
    onto: Tensor | None,
    dtype: torch.dtype,
    plain: trial.Plain,
) -> bool:
    """Whether `operators.product` may stand in for `plain`, against which it is first checked."""
    device = x.device
    if choice.ids is None:  # one pair of factors, or one for each span: torch's products will do
        return False
    if in_function_transform() or in_forward_mode():  # the operators have no rules for either
        return False
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False  # as for an export, the program must run where lora_fx is not installed
    operands = [x, f.a, f.b] if onto is None else [x, f.a, f.b, onto]
    dtypes = (dtype, *[t.dtype for t in operands])
    is_empty = statically_known_true(x.numel() * f.b.numel() == 0)
    if is_empty or not all(each in _DTYPES for each in dtypes) or not _fit(x, f, choice, onto):
        return False
    given = [t for t in (*operands, f.scale, choice.ids, choice.on) if t is not None]
    if not all(is_plain(t) and t.device == device for t in given):
        return False
    sizes = _like(f.a.shape[1], 48), _like(f.a.shape[2], 528), _like(f.b.shape[1], 528)
    transposed = tuple(statically_known_true(t.stride(1) == 1) for t in (f.a, f.b))
    layer = device, dtypes, sizes, transposed, choice.on is not None, torch.is_grad_enabled()
    return bool(_may_run(layer, plain))


def _fit(x: Tensor, f: Factors, choice: Choice, onto: Tensor | None) -> bool:
    """Where shapes disagree the plain form raises, and a kernel would read out of bounds."""
    slots, out, rank = f.b.shape
    by_span = [t for t in (choice.ids, choice.on) if t is not None and t.ndim > int(choice.mixed)]
    return (
        f.a.shape == (slots, rank, x.shape[-1])
        and (f.scale.ndim == 0 or f.scale.shape == (slots,))
        and (onto is None or onto.shape == (*x.shape[:-1], out))
        and all(t.shape[0] == x.shape[0] for t in by_span)
    )


def _like(size: int, most: int) -> int:
    """A size of about `most` at most, for which Triton builds the same code. It adds no guard."""
    if not has_static_value(size):
        return most
    known = int(guard_scalar(size))  # to Dynamo, a size that it has pinned down is still a symbol
    return known if known <= most else most + known % 16


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_run(layer: _Layer, plain: trial.Plain) -> bool:
    """Dynamo runs this as it traces, and keeps only the answer."""
    if not _are_on(layer[0]):
        return False
    variant = trial.Variant(*layer, torch.backends.cuda.matmul.fp32_precision == "tf32")
    device = variant.device
    if variant in _passed:
        return True
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        return True  # only fake tensors can be there, and no kernel will start
    if _is_capturing(device):  # the trial waits for the device, which would end the capture
        return False
    with _lock:
        if variant not in _passed and device not in _failed:
            _try(variant, plain)
    return device not in _failed


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def are_expected(device: torch.device) -> bool:
    """Whether the layers on a device will take the kernels, unless one has a reason not to."""
    return device.type == DEVICE_TYPE and _are_on(device)


def _are_on(device: torch.device) -> bool:
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise OptionError(f"{SWITCH} must be 0 (the plain form) or 1 (the kernels), got {value!r}")
    return value == "1" and not is_exporting() and device not in _failed and _has_triton()


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _try(variant: trial.Variant, plain: trial.Plain) -> None:
    """Run the trial in a thread of its own, which has none of the caller's modes.

    The caller may be under autocast, inference mode or Dynamo, or in a checkpoint, which would take
    the trial's saved tensors for the model's. It may even be autograd's thread for the device,
    recomputing a block, so the trial's backward must not be handed to that thread.
    """
    faults: list[Exception] = []

    def attempt() -> None:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                trial.run(variant, plain)
        except Exception as fault:  # Triton, ptxas and the C compiler each have their own kinds
            faults.append(fault)

    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    if not faults:
        _passed.add(variant)
        return
    is_first = not _failed
    _failed.add(variant.device)
    if is_first:
        warnings.warn(
            f"the Triton kernels failed their check on {variant.device}, so plain torch takes "
            f"over, with the same results; {SWITCH}=0 skips the check. The fault was "
            f"{type(faults[0]).__name__}: {faults[0]!s:.1000}",
            LoraWarning,
            stacklevel=2,
        )
