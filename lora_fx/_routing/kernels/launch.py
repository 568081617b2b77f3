"""Starting each kernel on an output that is given. Grids follow from shapes, never from values."""

import torch
import triton.language as tl
from torch import Tensor

from . import programs

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_ROWS = 16  # no side of a tile may be shorter, or some releases of Triton refuse `tl.dot`
_FEW_ROWS = 256  # up to here a GPU has room to give each span programs of its own

# fmt: off


def shrink(
    h: Tensor, x: Tensor, w: Tensor, ids: Tensor, on: Tensor | None, scale: Tensor | None,
    dtype: torch.dtype, parts: int,
) -> None:
    (spans, tokens, members, _, rank), width = h.shape, x.shape[2]
    ranks, columns = _tile(rank)
    with torch.cuda.device(h.get_device()):
        programs.shrink[(spans * tokens * members * parts * _blocks(rank, ranks),)](
            x, *x.stride(), w, *w.stride(), h,
            *_choice(ids, on, w.shape[0], members), scale, *_steps(scale, 1),
            spans * tokens, tokens, rank, width,
            parts, _ROWS, ranks, columns, *_math(dtype),
        )


def expand(
    y: Tensor, h: Tensor, w: Tensor, ids: Tensor, on: Tensor | None, scale: Tensor | None,
    dtype: torch.dtype, onto: Tensor | None, _: torch.dtype,
) -> None:
    (spans, tokens, members, parts, rank), width = h.shape, y.shape[2]
    rows, (ranks, columns) = spans * tokens, _tile(rank)
    step = min(tokens or 1, _ROWS) if rows <= _FEW_ROWS else _ROWS
    with torch.cuda.device(y.get_device()):
        programs.expand[(_blocks(rows, step) * _blocks(width, columns),)](
            h.contiguous(), w, *w.stride(),
            onto, *(y if onto is None else onto).stride(), y, *y.stride(),
            *_choice(ids, on, w.shape[0], members), scale, *_steps(scale, 1),
            rows, tokens, rank, width, step,
            parts, _ROWS, ranks, columns, *_math(dtype),
            num_stages=1,  # its loop over the rank is too short to gain from loading ahead
        )


def outer(
    w: Tensor, h: Tensor, x: Tensor, ids: Tensor, on: Tensor | None, scale: Tensor | None,
    dtype: torch.dtype, slots: int, _: torch.dtype,
) -> None:
    (spans, tokens, members), (rank, width) = h.shape[:3], w.shape[1:]
    choice, (ranks, columns) = _choice(ids, on, slots, members), _tile(rank)
    rows = _ROWS if dtype is torch.float32 else 2 * _ROWS  # more fp32 would spill the registers
    bounds = ids.new_empty((slots, 2), dtype=torch.int32)
    with torch.cuda.device(w.get_device()):
        programs.find_bounds[(slots,)](bounds, *choice, spans, 512)
        programs.outer[(slots * _blocks(rank, ranks) * _blocks(width, columns),)](
            h.contiguous(), x, *x.stride(), w, bounds,
            *choice, scale, *_steps(scale, 1),
            tokens, rank, width,
            rows, ranks, columns, *_math(dtype),
        )


# fmt: on


def _tile(rank: int) -> tuple[int, int]:
    """Ranks and columns. A larger rank takes more tiles, and so no more shared memory."""
    return (16, 128) if rank <= 16 else (32, 64)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _steps(tensor: Tensor | None, axes: int) -> list[int]:
    """Strides, with 0 for an axis that is missing or has one value for all."""
    sizes, strides = ((), ()) if tensor is None else (tensor.shape, tensor.stride())
    return [strides[i] if i < len(sizes) and sizes[i] > 1 else 0 for i in range(axes)]


def _choice(ids: Tensor, on: Tensor | None, *counts: int) -> tuple[Tensor | int | None, ...]:
    return ids, on, *_steps(ids, 2), *_steps(on, 2), *counts


def _math(dtype: torch.dtype) -> tuple[tl.dtype, str]:
    """Left to itself, Triton rounds fp32 operands to TF32, whatever torch has been told."""
    is_rough = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _DTYPES[dtype], "tf32" if is_rough else "ieee"
