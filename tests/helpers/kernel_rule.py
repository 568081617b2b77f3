"""A user's rule. A pickle in tests/fixtures/release_2 names it, so it keeps its name."""

import lora_fx as lx
from tests.helpers.release_2 import Kernel


class KernelRule(lx.Rule):
    def __init__(self, weight_name):
        self.weight_name = weight_name

    def shape(self, module):
        return tuple(module.kernel.T.shape)

    def to_matrix(self, module, weight):
        return weight.T

    def from_matrix(self, module, matrix):
        return matrix.T


def register_kernel():
    lx.register(Kernel, KernelRule("kernel"))
