"""The kinds of layer that transformers adds."""

from ..._layers.rules import Module, Rule, Transposed


class Conv1DRule(Transposed):
    """`Conv1D` is a linear layer, whatever its name says."""

    def shape(self, module: Module) -> tuple[int, int]:
        return module.nf, module.nx


RULES = {("transformers", "Conv1D"): Conv1DRule(), ("transformers", "FalconLinear"): Rule()}
