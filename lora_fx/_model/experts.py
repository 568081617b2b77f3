"""Finding a model's fused experts: parameters that stack one matrix for each expert."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._layers.quantized import packed_parameters
from .._layers.rules import rule_of
from .tree import Modules, is_under_any, join


def expert_stacks(modules: Modules, left_out: Sequence[str] = ()) -> list[str]:
    """The paths of the stacks outside the modules at `left_out`. A shared module comes once."""
    roots = set(left_out)
    seen = {id(m) for path, m in modules.items() if is_under_any(path, roots)}
    stacks = []
    for path, module in modules.items():
        if id(module) not in seen:
            seen.add(id(module))
            stacks += [join(path, name) for name in _stack_names(path, module)]
    return stacks


def parameters_of(module: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters, in the order of their registration. Packed ones have no values.

    Packing loses that order. Models register the experts' projection down last.
    """
    own: dict[str, Tensor] = {name: p for name, p in module._parameters.items() if p is not None}
    if packed := packed_parameters(module):
        return dict(sorted((own | packed).items(), key=lambda item: "down" in item[0]))
    return own


def _stack_names(path: str, module: nn.Module) -> list[str]:
    """Convolutions and learned positions have three axes too, so something must say "expert"."""
    own = [item for item in parameters_of(module).items() if not is_lazy(item[1])]
    shapes = {name: p.shape for name, p in own if p.ndim == 3 and min(p.shape[1:]) > 1}
    if not shapes or rule_of(module) is not None:
        return []
    label = f"{type(module).__name__} {path.rpartition('.')[2]}"
    counts = [n for name, n in vars(module).items() if "expert" in name and type(n) is int]
    return [
        name
        for name, shape in shapes.items()
        if "expert" in f"{label} {name}".lower() or (shape[0] > 1 and shape[0] in counts)
    ]
