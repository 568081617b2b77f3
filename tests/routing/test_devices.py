"""Routing on a GPU, as far as fake CUDA tensors and AOTAutograd's metadata can show it."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import lora_fx as lx
from lora_fx.testing import max_graphs, randomized
from lora_fx.testing._blocks import Chain
from tests.helpers.devices import FIRST, SECOND, Traffic
from tests.helpers.zoo import batch, build, static_cache


class Spread(nn.Module):
    """Two layers on each of two devices, with an input for each device."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4, device="meta") for _ in range(4))
        for layer, device in zip(self.layers, (FIRST, FIRST, SECOND, SECOND), strict=True):
            layer.weight = nn.Parameter(torch.ones(4, 4, device=device), requires_grad=False)
            layer.bias = None

    def forward(self, x, other):
        a, b, c, d = self.layers
        return b(a(x)), d(c(other))


@pytest.mark.parametrize("shape", [(), (3,), (3, 40)])
@pytest.mark.parametrize("kind", ["adapter", "bank", "mixture"])
@pytest.mark.usefixtures("fake")
def test_a_call_makes_one_copy_to_each_device_and_never_waits(kind, shape):
    """A fake tensor has no values, so waiting for one raises."""
    model = Spread()
    value = lx.init(model, rank=2, lora_bias=True).detach()
    if kind != "adapter":
        bank, ids = lx.stack([value] * 5), torch.zeros(*shape, 2, dtype=torch.long, device=FIRST)
        value = bank.select(ids.sum(-1)) if kind == "bank" else bank.mix(ids, ids.float())
        value = lx.scale(value, torch.ones(shape))
    inputs = [torch.ones(3, 40, 4, device=device) for device in (FIRST, SECOND)]
    on = torch.ones(shape, dtype=torch.bool)
    with Traffic() as traffic:
        outputs = lx.functional(model, row_axis=0)(value, *inputs, enabled=on)
    assert [y.device for y in outputs] == [FIRST, SECOND]
    assert traffic.copies == 2


class Inputs:
    """A backend that notes the inputs of each graph, and which a CUDA graph would not copy."""

    def __init__(self):
        self.static, self.copied = [], []
        # A function, because transformers takes a deep copy of any other backend.
        self.backend = lambda *args: aot_autograd(fw_compiler=self.note)(*args)

    def note(self, graph, inputs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        for index, tensor in enumerate(inputs):
            (self.static if index in static else self.copied).append(tensor)
        return graph

    def check(self, slots):
        def is_choice(t):  # the only tensors that are not floats, and a strength for each row
            return t.dtype in (torch.long, torch.bool) or t.shape == (3,)

        assert not [t for t in self.static if torch.is_tensor(t) and is_choice(t)]
        assert [t for t in self.copied if torch.is_tensor(t) and t.dtype == torch.long]
        return [t for t in self.static if t.ndim == 3 and len(t) == slots]


def serving(model):
    bank = lx.Bank.empty(model, slots=7, rank=2)
    bank.set_(0, randomized(lx.init(model, rank=2)))
    return lx.scale(bank.select([0, 1, None]), torch.ones(3))


@pytest.mark.parametrize("how", ["blocks", "bound", "functional", "training"])
def test_the_bank_is_static_and_the_calls_own_tensors_are_not(how):
    model, inputs = nn.Sequential(Chain(nn.Linear(4, 5))).requires_grad_(False), Inputs()
    selection, x, on = serving(model), torch.ones(3, 2, 4), torch.tensor([True, False, True])
    if how == "training":
        selection = lx.stack([lx.init(model) for _ in range(7)]).select([0, 1, 2])
    if how in ("blocks", "training"):
        lx.compile_blocks(model, backend=inputs.backend, fullgraph=True)
        lx.functional(model)(selection, x, enabled=on)
    elif how == "bound":
        torch.compile(lx.bind(model, selection), backend=inputs.backend)(x, enabled=on)
    else:
        torch.compile(lx.functional(model), backend=inputs.backend)(selection, x, enabled=on)
    assert len(inputs.check(slots=7)) == (0 if how == "training" else 2)


def test_the_choice_is_not_static_in_a_compiled_step_of_generate():
    model, inputs = build("llama", num_hidden_layers=1), Inputs()
    bank, options = lx.Bank.empty(model, "q_proj", slots=7, rank=2), static_cache()
    options["compile_config"].backend = inputs.backend
    ids = torch.tensor([[0, 1, 1, -1, 2]] * 3)
    lx.bind(model, bank.select(ids)).generate(batch("llama")["input_ids"], **options)
    inputs.static = [t for t in inputs.static if t.ndim]  # the cache counts its tokens in place
    assert len(inputs.check(slots=7)) == 2


@pytest.mark.parametrize("how", ["blocks", "static cache"])
def test_a_new_adapter_for_each_call_is_copied_into_one_cuda_graph(how):
    """A graph is recorded again for each new address of a static input."""
    model, inputs, options = build("llama", num_hidden_layers=1), Inputs(), {}
    forward, x = lx.functional(model), batch("llama")["input_ids"]
    if how == "blocks":
        lx.compile_blocks(model, backend=inputs.backend, fullgraph=True)
    else:
        forward, options = forward.generate, static_cache()
        options["compile_config"].backend = inputs.backend
    with torch.no_grad(), max_graphs(1):
        for seed in range(2):
            forward(randomized(lx.init(model, "q_proj", rank=7), seed), x, **options)

    def factors(tensors):
        return [t for t in tensors if torch.is_tensor(t) and t.ndim == 2 and 7 in t.shape]

    assert (len(factors(inputs.static)), len(factors(inputs.copied))) == (0, 2)
    assert any(t.shape == (16, 16) for t in inputs.static)  # the base's weights stay in place
