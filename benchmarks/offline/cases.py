"""The contestants of each case. All of them give one tensor, so that they can be compared.

A case is given the models, and `prepared`, which compiles a model or leaves it as it is.
"""

import torch
from torch.nn.utils.rnn import pad_sequence

import lora_fx as lx

from ..experts import trained
from ..packed import LENGTHS
from ..race import gradients
from ..setting import serving_bank

BASE, OURS = "base", "ours"
PEFT = "PEFT"  # compiled when we are, and captured when we are
PEFT_EAGER = "PEFT eager"  # it parametrizes the experts in each call, which breaks a graph
PEFT_MIXED = "PEFT eager, with no CUDA graph"  # it sends lists of rows to the device in each layer


def case(title, compiles=True):
    def described(function):
        function.title, function.compiles = title, compiles
        return function

    return described


def _serving(calls):
    return {name: torch.no_grad()(call) for name, call in calls.items()}


@case("Decode, one adapter, 1 x 1")
def decode(models, prepared):
    model, theirs = prepared(models.dense), prepared(models.peft_with_one)
    forward, adapter, step = lx.functional(model), models.adapters[0], models.step(model, 1)
    calls = {
        BASE: lambda: model(*step)[0],
        OURS: lambda: forward(adapter, *step)[0],
        PEFT: lambda: theirs(*step)[0],
    }
    return _serving(calls)


@case("Decode, 32 adapters, 32 x 1")
def mixed(models, prepared):
    model, theirs, count = prepared(models.dense), models.peft_with_all, len(models.adapters)
    forward, step = lx.functional(model, row_axis=0), models.step(model, count)
    bank, names = serving_bank(model, models.adapters, count), [str(slot) for slot in range(count)]
    slots = torch.arange(count, device=step[0].device)
    calls = {
        BASE: lambda: model(*step)[0],
        OURS: lambda: forward(bank.select(slots), *step)[0],
        PEFT_MIXED: lambda: theirs(*step, adapter_names=names)[0],
    }
    return _serving(calls)


@case("Experts, decode, 8 x 1")
def experts(models, prepared):
    model, theirs, adapter = models.sparse
    model = prepared(model)
    forward, step = lx.functional(model), models.step(model, 8)
    calls = {
        BASE: lambda: model(*step)[0],
        OURS: lambda: forward(adapter, *step)[0],
        PEFT_EAGER: lambda: theirs(*step)[0],
    }
    return _serving(calls)


def _training(models, model, adapter, peer, theirs):
    """Everyone carries the gradient back to the input, and that gradient is what is compared."""
    forward, (x, positions) = lx.functional(model), models.prompt(model, 4, 512)
    ours, peers = [x.requires_grad_(), *adapter.parameters()], [x, *trained(theirs)]
    return {
        BASE: lambda: gradients(model(x, positions), [x])[0],
        OURS: lambda: gradients(forward(adapter, x, positions), ours)[0],
        peer: lambda: gradients(theirs(x, positions), peers)[0],
    }


@case("Train one adapter, 4 x 512")
def train(models, prepared):
    model, theirs = prepared(models.dense), prepared(models.peft_with_one)
    return _training(models, model, models.adapters[0], PEFT, theirs)


@case("Experts, training 4 x 512", compiles=False)
def train_experts(models, prepared):
    model, theirs, adapter = models.sparse
    return _training(models, prepared(model), adapter, PEFT_EAGER, theirs)


@case("8 adapters packed into 1 x 2048")
def packed(models, prepared):
    """PEFT cannot pack, so it gives each text a row, with padding where no token reads it."""
    model, theirs, size = prepared(models.dense), models.peft_with_all, models.setting.size
    lengths = [size(4 * length) for length in LENGTHS[: size(len(LENGTHS))]]
    rows, counting = models.prompt(model, len(lengths), max(lengths))
    texts = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    x, padded = torch.cat(texts)[None], pad_sequence(texts, batch_first=True)
    positions = torch.cat([counting[:, :length] for length in lengths], 1)
    slots = (positions == 0).cumsum(1) - 1
    mask = (slots == slots.T).tril()[None, None]
    forward = lx.functional(model, row_axis=0)
    bank = serving_bank(model, models.adapters, len(lengths))

    def one_padded_batch():
        output = theirs(padded, counting, adapter_names=[str(i) for i in range(len(texts))])[0]
        return torch.cat([text[:n] for text, n in zip(output, lengths, strict=True)])[None]

    calls = {
        BASE: lambda: model(x, positions, mask)[0],
        OURS: lambda: forward(bank.select(slots), x, positions, mask)[0],
        PEFT_MIXED: one_padded_batch,
    }
    return _serving(calls)
