"""Making a copy of a model stand alone: with storage of its own, and with no quantized layers."""

from types import MethodType

from torch import Tensor, nn

from .._errors import UnsupportedError, listing
from .._layers.quantized import dequantized, is_quantized, is_quantized_layer
from .._layers.quantizer import QUANTIZERS
from .._libraries import first
from .copies import redirect
from .tree import walk


def dequantize_layers(model: nn.Module) -> None:
    """Make the quantized layers of an owned copy plain. In place, so their hooks and ties stay."""
    layers = {id(m): (path, m) for path, m in walk(model) if is_quantized_layer(m)}.values()
    unknown = [f"{path!r}: {why}" for path, layer in layers if (why := _refusal(layer))]
    if unknown:
        way_out = "Run the adapter unmerged, or dequantize the model with its own library first."
        raise UnsupportedError(listing("cannot dequantize", unknown, way_out))
    floats = [p for p in model.parameters() if p.is_floating_point() and not is_quantized(p)]
    dtype = floats[0].dtype if floats else None
    packed = [(m, p) for _, m in layers for p in m.parameters(recurse=False) if is_quantized(p)]
    unpacked: dict[int, object] = {}
    for layer, weight in packed:
        if id(weight) not in unpacked:
            values = dequantized(layer, weight).detach().to(dtype=dtype).contiguous()
            unpacked[id(weight)] = nn.Parameter(values, requires_grad=False)
    for _, layer in layers:
        _change_class(layer, _plain_class(layer) or type(layer))
    redirect(model, unpacked, in_place=True)
    for _, layer in layers:  # a quantized layer may cast its bias to the dtype that it computes in
        for parameter in layer.parameters(recurse=False):
            parameter.data = parameter.data.to(dtype=dtype)
    for module in model.modules():
        for quantizer in QUANTIZERS:
            quantizer.forget(module)


def _plain_class(layer: nn.Module) -> type[nn.Module] | None:
    return first(quantizer.plain_class(layer) for quantizer in QUANTIZERS)


def _refusal(layer: nn.Module) -> str | None:
    if _plain_class(layer) is None:
        return f"no plain layer is known to compute what a {type(layer).__name__} does"
    if any(parameter.is_meta for parameter in layer.parameters(recurse=False)):
        return "its weight is offloaded, or not loaded yet"
    return None


def _change_class(layer: nn.Module, cls: type[nn.Module]) -> None:
    """A device hook keeps the layer's forward as a bound method, which has to change too."""
    state, forward = vars(layer), type(layer).forward
    for name, value in state.items():
        if isinstance(value, MethodType) and value.__func__ is forward:
            state[name] = MethodType(cls.forward, layer)
    layer.__class__ = cls


def own_storage(copy: nn.Module, original: nn.Module) -> None:
    """Clone each tensor of an owned copy that is still on the original's storage."""
    parameters = dict(nn.Module.named_parameters(original))  # a bound model may override this
    shared = {_address(t) for t in (*parameters.values(), *original.buffers())}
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
