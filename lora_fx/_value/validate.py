"""Checks on the options and entries that an adapter is built from."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .._errors import OptionError
from .entries import Entry, Factors, Replacement, Tied, Tokens


def is_number(value: Any) -> TypeGuard[float]:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and bool(abs(value) < 1e30)  # false for NaN too


def positive_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise OptionError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


def dropout_rate(value: object) -> float:
    if not is_number(value) or not 0 <= value < 1:
        raise OptionError(f"dropout must be a number from 0 up to but below 1, got {value!r}")
    return float(value)


def float_dtype(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, torch.dtype) and value.is_floating_point):
        raise OptionError(f"{name} must be None or a floating-point torch.dtype, got {value!r}")


def checked(path: str, entries: Mapping[str, Entry]) -> Entry:
    """The entry at `path` in canonical form. Trained tensors stay the very ones given."""
    entry = entries[path]
    if isinstance(entry, Factors):
        return _factors(path, entry)
    if isinstance(entry, Tokens):
        _floating(path, "rows", entry.rows)
        ids = torch.as_tensor(entry.ids, device=entry.rows.device).to(torch.float32, copy=True)
        if entry.rows.ndim != 2 or ids.shape != entry.rows.shape[:1]:
            raise OptionError(
                f"{path!r}: expected ids (count,) and rows (count, width), "
                f"got {tuple(ids.shape)} and {tuple(entry.rows.shape)}"
            )
        return Tokens(ids, entry.rows)
    if isinstance(entry, Replacement):
        if entry.trained or not isinstance(entry.value, Tensor):
            _floating(path, "value", entry.value)
        return entry
    if isinstance(entry, Tied):
        source = entries.get(entry.source)
        if source is None or isinstance(source, Tied):
            raise OptionError(f"{path!r} is tied to {entry.source!r}, which holds no tensors")
        if isinstance(source, Factors) and not (source.magnitude is None and source.bias is None):
            raise OptionError(f"{path!r} cannot be tied to factors with DoRA or a bias")
        return entry
    raise OptionError(f"{path!r}: expected lx.Factors(a, b, scale), got {type(entry).__name__}")


def _floating(path: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise OptionError(f"{path!r}: {name} must be a floating-point tensor, got {got}")


def _factors(path: str, f: Factors) -> Factors:
    _floating(path, "a", f.a)
    _floating(path, "b", f.b)
    paired = f.a.ndim == f.b.ndim >= 2 and f.a.shape[:-2] == f.b.shape[:-2]
    if not paired or not f.a.numel() or not f.b.numel() or f.a.shape[-2] % f.b.shape[-1]:
        raise OptionError(
            f"{path!r}: expected a (rank, in) and b (out, rank), "
            f"got {tuple(f.a.shape)} and {tuple(f.b.shape)}"
        )
    if f.magnitude is not None and f.bias is not None:
        raise OptionError(f"{path!r}: DoRA cannot be combined with a bias on b")
    for name, vector in (("magnitude", f.magnitude), ("bias", f.bias)):
        if vector is not None:
            _floating(path, name, vector)
            if vector.shape != f.b.shape[:-1]:
                shapes = f"{tuple(f.b.shape[:-1])}, got {tuple(vector.shape)}"
                raise OptionError(f"{path!r}: {name} must have shape {shapes}")
    if not (f.scale.numel() == 1 if isinstance(f.scale, Tensor) else is_number(f.scale)):
        raise OptionError(f"{path!r}: scale must be one finite number, got {f.scale!r}")
    float_dtype("compute_dtype", f.compute_dtype)
    dtype = torch.promote_types(f.a.dtype, torch.float32)
    scale = torch.as_tensor(f.scale, dtype=dtype, device=f.a.device).detach().reshape(()).clone()
    dropout = f.dropout.to(f.a.device) if isinstance(f.dropout, Tensor) else dropout_rate(f.dropout)
    return f._replace(scale=scale, dropout=dropout)
