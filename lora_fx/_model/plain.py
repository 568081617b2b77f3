"""Making a copy of a model stand alone: with storage of its own, and with no quantized layers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._errors import UnsupportedError, listing
from .._hooks import Hook
from .._layers.quantized import is_quantized
from .copies import redirect
from .tree import walk

# A plain layer that computes what this quantized one does. The second argument is the model's
# floating-point dtype.
DEQUANTIZED_LAYER: Hook[[nn.Module, torch.dtype], nn.Module] = Hook()
# Told of each module of a model that has been dequantized, to remove what says that it is not.
FORGET_QUANTIZATION: Hook[[nn.Module], None] = Hook()


def dequantize_layers(model: nn.Module) -> None:
    """Replace the quantized layers of an owned copy, wherever it refers to them."""
    floats = [p for p in model.parameters() if p.is_floating_point() and not is_quantized(p)]
    dtype = floats[0].dtype if floats else torch.float32
    plain, unknown = {}, []
    for path, module in walk(model):
        if id(module) not in plain and any(map(is_quantized, module.parameters(recurse=False))):
            layer = DEQUANTIZED_LAYER.first(module, dtype) if path else None
            if layer is None:
                unknown.append(f"{path!r}, a {type(module).__name__}")
            else:
                plain[id(module)] = layer.train(module.training)
    if unknown:
        way_out = "Dequantize the model with its own library first."
        raise UnsupportedError(listing("cannot dequantize", unknown, way_out))
    redirect(model, plain, in_place=True)
    for module in model.modules():
        FORGET_QUANTIZATION.each(module)


def own_storage(copy: nn.Module, original: nn.Module) -> None:
    """Clone each tensor of an owned copy that is still on the original's storage."""
    named: Callable[..., list[tuple[str, Tensor]]] = nn.Module.named_parameters  # type: ignore[assignment]
    shared = {_address(t) for t in (*dict(named(original)).values(), *original.buffers())}
    clones: dict[int, object] = {}
    for tensor in (*copy.parameters(), *copy.buffers()):
        if _address(tensor) not in shared:
            continue
        if not isinstance(tensor, nn.Parameter):
            clones[id(tensor)] = tensor.clone()
        elif issubclass(type(tensor), nn.Parameter):
            tensor.data = tensor.data.clone()  # the object is the copy's own, and may have state
        else:
            clones[id(tensor)] = nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
    redirect(copy, clones, in_place=True)


def _address(tensor: Tensor) -> int:
    """A tensor that wraps others has no storage to compare, and counts as shared."""
    return 0 if hasattr(tensor, "__tensor_flatten__") else tensor.untyped_storage().data_ptr()
