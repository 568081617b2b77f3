"""One model under test: its batch, two adapters, and what the dense formula says they give."""

import contextlib
import copy
import re
from collections import defaultdict

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import lora_fx as lx
from lora_fx.testing import dense_model

from .inputs import joined
from .outputs import TOLERANCE, distance, run

LINEAR = (nn.Linear, Conv1D, nn.MultiheadAttention)


def is_target(_, module):
    """Wider than "all-linear": heads, embeddings and convolutions with a dense form too."""
    if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        return module.groups == 1
    is_empty = isinstance(module, nn.Linear) and not module.weight.numel()
    return isinstance(module, (*LINEAR, nn.Embedding)) and not is_empty


def has_fused_experts(model):
    return any(
        "expert" in f"{name} {type(module).__name__}".lower() and min(p.shape[1:]) > 1
        for name, module in model.named_modules()
        for p in module.parameters(recurse=False)
        if p.ndim == 3 and not isinstance(module, nn.Conv1d)
    )


def _trained(model, adapter, seed):
    """Random factors whose update is about a third of a weight, however wide the layer is."""
    generator = torch.Generator().manual_seed(seed)

    modules, entries = dict(model.named_modules()), {}
    for key, f in adapter.items():
        a = torch.randn(f.a.shape, generator=generator) * f.a.shape[-1] ** -0.5
        b = torch.randn(f.b.shape, generator=generator) * 0.1
        if (padding := getattr(modules.get(key), "padding_idx", None)) is not None:
            a[:, padding] = 0  # it starts there, and gets no gradient
        entries[key] = f._replace(a=a.requires_grad_(), b=b.requires_grad_())
    return entries


def shaken(adapter):
    return adapter.map(lambda t: t * (1 + 2e-6 * torch.randn_like(t)))


class Subject:
    def __init__(self, model, rows):
        self.model, self.rows, self.batch = model, rows, joined(rows)
        self.base = run(model, **self.batch)
        self.shapes = self.input_shapes(self.batch)
        self.experts = has_fused_experts(model)
        self.forward = lx.functional(model)
        self.layers, self.ordinary, self._entries, self._dense = [], [], [], {}

    def make_adapters(self):
        fresh = lx.init(self.model, is_target, rank=4, alpha=6, experts=self.experts)
        self._entries = [_trained(self.model, fresh, seed) for seed in (1, 2)]
        self.layers = list(fresh)
        with contextlib.suppress(lx.TargetError):  # it has no linear layer
            self.ordinary = [key for key in lx.init(self.model, rank=1) if key in fresh]

    def adapter(self, which=0):
        return lx.Adapter({key: self._entries[which][key] for key in self.layers})

    def dense(self, which=0):
        """The oracle: a plain copy of the model with `W + scale * B @ A` for weights."""
        key = which, tuple(self.layers)
        if key not in self._dense:
            with torch.enable_grad():
                dense = self._dense[key] = dense_model(self.model, self.adapter(which))
            if next(dense.parameters(), None) is None:  # `generate` reads its device from one
                dense.anchor = nn.Parameter(torch.zeros(()), requires_grad=False)
        return self._dense[key]

    def in_float64(self):
        """The same model, batch and adapters, with almost no rounding."""

        def wide(t):
            return (
                t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t
            )

        rows = [{name: wide(value) for name, value in row.items()} for row in self.rows]
        twin = Subject(copy.deepcopy(self.model).double(), rows)
        twin.layers = self.layers
        twin._entries = [self.adapter(which).map(wide) for which in (0, 1)]
        return twin

    def is_steady(self):
        """Whether the oracle can judge. A top-k among near ties turns on rounding alone."""
        for which in (0, 1):
            adapter, expected = self.adapter(which), run(self.dense(which), **self.batch)
            got = run(dense_model(self.model, shaken(adapter)), **self.batch)
            if any(distance(got.get(name), y) > TOLERANCE for name, y in expected.items()):
                return False
        return True

    def input_shapes(self, inputs):
        """For each layer that the plain model calls, the axes of its inputs before the features."""
        shapes = defaultdict(set)

        def note(path):
            def hook(module, args):
                if args and isinstance(args[0], torch.Tensor):
                    features = len(getattr(module, "kernel_size", ())) + args[0].is_floating_point()
                    shapes[path].add(args[0].shape[: args[0].ndim - features])

            return hook

        modules = [(p, m) for p, m in self.model.named_modules() if is_target(p, m)]
        hooks = [module.register_forward_pre_hook(note(path)) for path, module in modules]
        try:
            run(self.model, **inputs)
        finally:
            for hook in hooks:
                hook.remove()
        return dict(shapes)

    def is_linear(self, key):
        """Whether a key is of the kinds that users adapt by default: linear layers and experts."""
        module = dict(self.model.named_modules()).get(key)
        return module is None or isinstance(module, LINEAR)

    def leave_out(self, error):
        """Drops the layer that a refusal names and those like it. Gives its key, if it has one."""
        quoted = re.findall(r"'([^']*)'", str(error))
        named = [k for name in quoted for k in self.layers if name in (k, k.rpartition(".")[0])]
        if not named:
            return None
        key, modules = next((k for k in quoted if k in named), named[0]), self.model.named_modules()
        kinds = {path: type(module) for path, module in modules}

        def place(k):
            return kinds.get(k), k.split(".")[:2], self.shapes.get(k, k)

        def role(k):
            return re.sub(r"\d+", "", k)

        self.layers = [k for k in self.layers if place(k) != place(key) and role(k) != role(key)]
        return key
