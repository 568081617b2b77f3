"""Making a copy of a model stand alone: with storage of its own, and with no quantized layers."""

from types import MethodType

from torch import Tensor, nn

from .._errors import UnsupportedError, listing
from .._layers.measuring import measured
from .._layers.quantized import dequantized, is_quantized, is_quantized_layer, packed_parameters
from .._layers.quantizer import QUANTIZERS
from .._libraries import first
from .copies import redirect
from .experts import parameters_of
from .tree import walk


def dequantize_layers(model: nn.Module) -> None:
    """Make the quantized layers of an owned copy plain. In place, so their hooks and ties stay."""
    floats = [p for p in model.parameters() if p.is_floating_point() and not is_quantized(p)]
    dtype = floats[0].dtype if floats else None
    layers, unknown = list[tuple[str, nn.Module]](), []
    for path, module in {id(m): (path, m) for path, m in walk(model)}.values():
        _unparametrize(module)
        if is_quantized_layer(module):
            layers.append((path, module))
            if why := _refusal(module):
                unknown.append(f"{path!r}: {why}")
    if unknown:
        way_out = "Run the adapter unmerged, or dequantize the model with its own library first."
        raise UnsupportedError(listing("cannot dequantize", unknown, way_out))
    for layer in [layer for _, layer in layers if _plain_class(layer) is None]:
        _make_linear(layer, *measured(layer))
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
    if _plain_class(layer) is None and not isinstance(getattr(layer, "in_features", None), int):
        return f"no plain layer is known to compute what a {type(layer).__name__} does"
    if any(parameter.is_meta for parameter in layer.parameters(recurse=False)):
        return "its weight is offloaded, or not loaded yet"
    return None


def _make_linear(layer: nn.Module, weight: Tensor, bias: Tensor) -> None:
    has_bias = bias.any() or isinstance(getattr(layer, "bias", None), Tensor)
    for held in (
        layer._parameters,
        layer._buffers,
        layer._modules,
        layer._load_state_dict_pre_hooks,
    ):
        held.clear()
    for name in [n for n, v in vars(layer).items() if isinstance(v, Tensor) or n == "bias"]:
        del vars(layer)[name]
    _change_class(layer, nn.Linear)
    layer._parameters["weight"] = nn.Parameter(weight.contiguous(), False)
    layer._parameters["bias"] = nn.Parameter(bias.clone(), False) if has_bias else None


def _unparametrize(module: nn.Module) -> None:
    """torch's own function would edit the class, which the copy shares with the original."""
    names = list(packed_parameters(module))
    if names and len(names) == len(module.get_submodule("parametrizations")._modules):
        own = {n: getattr(module, n) for n in parameters_of(module)}
        del module._modules["parametrizations"]
        _change_class(module, type(module).__bases__[0])
        module._parameters.clear()
        module._parameters.update(own | {name: nn.Parameter(own[name], False) for name in names})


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
