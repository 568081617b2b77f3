"""`lx.exportable`: a model whose adapter is plain tensors, for programs that run without us."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._call.conventions import Args, Kwargs
from .._call.functional import functional
from .._distributed.gather import gather
from .._errors import MismatchError, OptionError, listing
from .._model.row_axes import RowAxis
from .._routing.choosing import require_in_range
from .._value.adapter import Adapter, assemble
from .._value.entries import tensor_names
from .._value.origin import Origin
from .._value.selection import Selection

_CHOICE = ("ids", "strength", "weights")  # the tensors of a selection that are not the bank's


class Exportable(nn.Module):
    """What `lx.exportable` returns. It holds the layout of an adapter, and none of its values."""

    def __init__(
        self, model: nn.Module, like: Adapter | Selection, row_axis: RowAxis, fixed: Kwargs
    ) -> None:
        super().__init__()
        self._fixed = fixed
        self.function = functional(model, row_axis=row_axis)
        self.training = self.function.training = model.training  # the ONNX exporter reads this
        self._layout, self._is_selection = like.layout, isinstance(like, Selection)
        self._names = tensor_names(like.layout)
        self._kinds = {name: _kind(name, tensor) for name, tensor in _named(like).items()}

    def tensors(self, adapter: Adapter | Selection) -> dict[str, Tensor]:
        """The first argument of the exported program.

        Args:
            adapter: An adapter or a selection, with the layout that the program was made for.

        Returns:
            Copies of its tensors, sorted by name, as safetensors can save them. A selection adds
            "ids", and "strength" and "weights" if it has them.

        Example:
            >>> model = nn.Sequential(nn.Linear(4, 3)).requires_grad_(False)
            >>> list(lx.exportable(model, lx.init(model)).tensors(lx.init(model)))
            ['0.a', '0.b', '0.scale']
        """
        tensors = _named(_as_value(adapter))
        kinds = {name: _kind(name, tensor) for name, tensor in tensors.items()}
        problems = [
            f"{name!r}: expected {self._kinds.get(name, 'none')}, got {kinds.get(name, 'none')}"
            for name in {**self._kinds, **kinds}
            if self._kinds.get(name) != kinds.get(name)
        ]
        if problems or adapter.layout != self._layout:
            raise MismatchError(
                listing(
                    "the program is for another layout",
                    problems or ["the dropout, the compute_dtype or the ties differ"],
                    "Give the adapters one layout with lx.align, or put them in one bank",
                )
            )
        plain = torch.contiguous_format
        return {name: t.detach().clone(memory_format=plain) for name, t in tensors.items()}

    # It has no **kwargs because `torch.export` cannot give those dynamic shapes.
    def forward(self, adapter: Mapping[str, Tensor], inputs: Tensor | Args | Kwargs) -> Any:
        """The model's output. One that is a dict of a library's own class becomes a plain dict."""
        if not isinstance(adapter, Mapping) or adapter.keys() != self._kinds.keys():
            raise OptionError(
                "the first argument must be what this module's tensors(adapter) gives"
            )
        tensors = tuple(adapter[name] for name in self._names)
        value: Adapter | Selection
        if self._is_selection:
            ids, strength, weights = map(adapter.get, _CHOICE)
            ids = None if ids is None else _checked(ids, tensors[0].shape[0])
            value = Selection(self._layout, tensors, ids, strength, weights)
        else:
            value = assemble(self._layout, tensors, Origin())
        if isinstance(inputs, Mapping):
            result = self.function(value, **inputs, **self._fixed)
        else:
            args = inputs if isinstance(inputs, tuple) else (inputs,)
            result = self.function(value, *args, **self._fixed)
        return dict(result) if isinstance(result, dict) else result


def _checked(ids: Tensor, slots: int) -> Tensor:
    """Ids that raise if one is out of range. Where a runtime cannot raise, it gives the base."""
    require_in_range(ids, slots)
    valid = (ids >= -1) & (ids < slots)
    ids = torch.where(valid, ids, -1)
    if torch.onnx.is_in_onnx_export():
        # ONNX has no assertions, and the exporter drops ours. A lookup past the end is an error.
        past_the_end = (~valid).any().long().view(1)
        ids = ids + ids.new_zeros(1).index_select(0, past_the_end).sum()
    return ids


def _as_value(adapter: object) -> Adapter | Selection:
    if isinstance(adapter, Selection):
        adapter.require_fresh()
        return adapter
    if not isinstance(adapter, Adapter):
        got = type(adapter).__name__
        raise OptionError(f"expected an lx.Adapter or bank.select(ids), got {got}")
    return gather(adapter)


def _named(adapter: Adapter | Selection) -> dict[str, Tensor]:
    tensors = dict(zip(tensor_names(adapter.layout), adapter.tensors, strict=True))
    choice = {name: getattr(adapter, name, None) for name in _CHOICE}
    tensors |= {name: tensor for name, tensor in choice.items() if tensor is not None}
    # A program takes a dict's values in one order, which whoever loads them must be able to find.
    return {name: tensors[name] for name in sorted(tensors)}


def _kind(name: str, tensor: Tensor) -> str:
    """What a program takes for granted of an input. The rows and tokens of a choice may vary."""
    size = f"with {tensor.ndim} axes" if name in _CHOICE else tuple(tensor.shape)
    return f"{tensor.dtype} {size}"


def exportable(
    model: nn.Module, like: Adapter | Selection, *, row_axis: RowAxis = None, **fixed: object
) -> Exportable:
    """A module for `torch.export` and `torch.onnx.export` whose programs need no lora_fx to run.

    Args:
        model: The base. Its weights go into the program, and it is not changed.
        like: An adapter, or a selection from a bank. The program takes any of that layout.
        row_axis: As for `lx.functional`.
        **fixed: Keyword arguments for every call of the model, such as `use_cache=False`.

    Returns:
        A module that is called as `module(module.tensors(adapter), inputs)`. The inputs are one
        tensor, a tuple of the model's arguments, or a dict of its keyword arguments.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 3)).requires_grad_(False)
        >>> module, x = lx.exportable(model, lx.init(model)), torch.ones(2, 4)
        >>> program = torch.export.export(module, (module.tensors(lx.init(model)), x))
        >>> program.module()(module.tensors(lx.init(model)), x).shape
        torch.Size([2, 3])
    """
    return Exportable(model, _as_value(like), row_axis, fixed)
