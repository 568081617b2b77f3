"""Models whose right answers can be worked out on paper: W = 1, P = (1, 2), Q = (2, 3)."""

import torch
from torch import nn

import lora_fx as lx


def one(rows=1):
    return torch.ones(rows, 1)


def unit(weight=1.0):
    layer = nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(weight)
    return layer


def chain(count=1):
    return nn.Sequential(*[unit() for _ in range(count)])


def scalar(a, b, paths=("0",), **options):
    def leaf(value):
        return torch.full((1, 1), float(value), requires_grad=True)

    return lx.Adapter({path: lx.Factors(leaf(a), leaf(b), 1.0, **options) for path in paths})


def P(*paths, **options):
    return scalar(1, 2, paths or ("0",), **options)


def Q(*paths, **options):
    return scalar(2, 3, paths or ("0",), **options)


def grads(adapter):
    return [t.grad.item() for t in adapter.parameters()]


def values(output):
    return output.flatten().tolist()


def compiled(fn, backend="aot_eager"):
    return fn if backend is None else torch.compile(fn, backend=backend, fullgraph=True)


class Wrapper(nn.Module):
    """A model made of the given children, with `run(self, x)` as its forward."""

    def __init__(self, run, **children):
        super().__init__()
        self.run = run
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.run(self, x)
