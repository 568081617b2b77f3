"""The workloads of `--offline`, for a GPU that is at hand for minutes and has no network.

The most valuable come first, because the deadline takes the last. Each does all of its work inside
`attempt`, so that a row can fail or be interrupted alone.
"""

import functools
import math
import os

import torch
from torch.nn.utils.rnn import pad_sequence

import lora_fx as lx
from lora_fx.testing import GraphCount

from .experts import trained
from .graphs import captured
from .large_models import decode_step, dense, dense_with_peft, prompt, sparse
from .packed import LENGTHS
from .race import attempt, gradients, race, row
from .setting import serving_bank, sharing

PEFT = "PEFT {}"  # eager or compiled as we are, and captured when we are
PEFT_EAGER = "PEFT eager"  # it parametrizes the experts in each call, which breaks a graph
PEFT_MIXED = "PEFT eager, with no CUDA graph"  # it sends lists of rows to the device in each layer
PLAIN = "ours with no kernels"


def _agreement(base, ours, peer):
    """Raise unless our result is much nearer to PEFT's than the base's is.

    No fixed limit would do: rounding to bf16 adds up over the layers, and can change an expert.
    """
    gap, effect = (float((t - peer).norm() / peer.norm()) for t in (ours, base))
    if not (gap < effect / 2 and math.isfinite(effect)):
        raise AssertionError(f"lora_fx is {gap:.3g} from PEFT, and the base is {effect:.3g}")
    return {"gap": gap, "effect": effect}


def _rows(setting, title, peer, make_calls, compiles=True):
    """A row in eager mode, one compiled per block, and one with a CUDA graph around the faster.

    `make_calls(prepared)` gives the calls of the base, of ours, of the peer and perhaps of `PLAIN`,
    which return one tensor each. `prepared(model)` is the model in the row's mode.
    """

    def compiled(model):
        model, backend = sharing(model), "eager" if setting.quick else "inductor"
        lx.compile_blocks(model, backend=backend, fullgraph=True, dynamic=False)
        return model

    @functools.lru_cache(1)  # a CUDA graph is captured around the calls of the row before it
    def contestants(mode):
        calls = make_calls(compiled if mode == "compiled" else lambda model: model)
        return dict(zip((f"{mode} base", "ours", peer.format(mode), PLAIN), calls, strict=False))

    def measure(title, mode, capture=False):
        calls, graphs = contestants(mode), GraphCount()
        if capture:
            pool = torch.cuda.graph_pool_handle()
            calls = {k: f if k == PEFT_MIXED else captured(f, pool) for k, f in calls.items()}
        results = {name: call().to(torch.float32, copy=True) for name, call in calls.items()}
        base, ours, theirs, *plain = calls
        for name in (*plain, ours):
            checked = _agreement(results[base], results[name], results[theirs])
        result = row(title, race(setting, calls, seconds=2), ours, base, [theirs, *plain])
        return result | checked | {"graphs": graphs.count}

    for mode in ("eager", "compiled") if compiles else ("eager",):
        yield attempt(setting, f"{title}, {mode}", measure, mode)
    title = f"{title}, {mode}, CUDA graph"
    if setting.device == "cuda":
        yield attempt(setting, title, measure, mode, capture=True)
    else:
        yield {"workload": title, "skipped": "it needs a CUDA device"}


def _without_kernels(call):
    """A compiled graph keeps the form that it was traced with, so `call` needs its own blocks."""

    def plain():
        before, os.environ["LORA_FX_KERNELS"] = os.environ.get("LORA_FX_KERNELS", ""), "0"
        try:
            return call()
        finally:
            os.environ["LORA_FX_KERNELS"] = before

    return plain


def _decoding(model, theirs, adapter, step):
    forward = lx.functional(model)
    return lambda: model(*step)[0], lambda: forward(adapter, *step)[0], lambda: theirs(*step)[0]


def _training(setting, model, theirs, adapter):
    """Everyone carries the gradient back to the input, and that gradient is what is compared."""
    forward, (x, positions) = lx.functional(model), prompt(setting, model, 4, 512)
    ours, peers = [x.requires_grad_(), *adapter.parameters()], [x, *trained(theirs)]
    return (
        lambda: gradients(model(x, positions), [x])[0],
        lambda: gradients(forward(adapter, x, positions), ours)[0],
        lambda: gradients(theirs(x, positions), peers)[0],
    )


def _with_one_adapter(setting, prepared):
    model, adapters = dense(setting)
    return prepared(model), prepared(dense_with_peft(setting, 1)), adapters[0]


@torch.no_grad()
def decode(setting):
    def calls(prepared):
        model, theirs, adapter = _with_one_adapter(setting, prepared)
        return _decoding(model, theirs, adapter, decode_step(setting, model, 1))

    yield from _rows(setting, "Decode, one adapter, 1 x 1", PEFT, calls)


@torch.no_grad()
def mixed(setting):
    def calls(prepared):
        model, adapters = dense(setting)
        plain = lx.functional(prepared(model), row_axis=0)
        model, theirs, count = prepared(model), dense_with_peft(setting, 32), len(adapters)
        forward, step = lx.functional(model, row_axis=0), decode_step(setting, model, count)
        bank, names = serving_bank(model, adapters, count), [str(slot) for slot in range(count)]
        slots = torch.arange(count, device=setting.device)
        return (
            lambda: model(*step)[0],
            lambda: forward(bank.select(slots), *step)[0],
            lambda: theirs(*step, adapter_names=names)[0],
            _without_kernels(lambda: plain(bank.select(slots), *step)[0]),
        )

    yield from _rows(setting, "Decode, 32 adapters, 32 x 1", PEFT_MIXED, calls)


@torch.no_grad()
def experts(setting):
    def calls(prepared):
        model, theirs, adapter = sparse(setting)
        plain, step = lx.functional(prepared(model)), decode_step(setting, model, 8)
        usual = _decoding(prepared(model), theirs, adapter, step)
        return *usual, _without_kernels(lambda: plain(adapter, *step)[0])

    yield from _rows(setting, "Experts, decode, 8 x 1", PEFT_EAGER, calls)


def train(setting):
    def calls(prepared):
        return _training(setting, *_with_one_adapter(setting, prepared))

    yield from _rows(setting, "Train one adapter, 4 x 512", PEFT, calls)


@torch.no_grad()
def packed(setting):
    """PEFT cannot pack, so it gives each text a row, with padding where no token reads it."""

    def calls(prepared):
        model, adapters = dense(setting)
        plain = lx.functional(prepared(model), row_axis=0)
        model, theirs = prepared(model), dense_with_peft(setting, 32)
        lengths = [setting.size(4 * length) for length in LENGTHS[: setting.size(len(LENGTHS))]]
        rows, counting = prompt(setting, model, len(lengths), max(lengths))
        texts = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        x, padded = torch.cat(texts)[None], pad_sequence(texts, batch_first=True)
        positions = torch.cat([counting[:, :length] for length in lengths], 1)
        slots = (positions == 0).cumsum(1) - 1
        mask, names = (slots == slots.T).tril()[None, None], [str(i) for i in range(len(texts))]
        forward, bank = lx.functional(model, row_axis=0), serving_bank(model, adapters, len(texts))

        def one_padded_batch():
            output = theirs(padded, counting, adapter_names=names)[0]
            return torch.cat([text[:n] for text, n in zip(output, lengths, strict=True)])[None]

        return (
            lambda: model(x, positions, mask)[0],
            lambda: forward(bank.select(slots), x, positions, mask)[0],
            one_padded_batch,
            _without_kernels(lambda: plain(bank.select(slots), x, positions, mask)[0]),
        )

    yield from _rows(setting, "8 adapters packed into 1 x 2048", PEFT_MIXED, calls)


def train_experts(setting):
    def calls(_):
        base, ours, theirs = _training(setting, *sparse(setting))
        return base, ours, theirs, _without_kernels(ours)

    yield from _rows(setting, "Experts, training 4 x 512", PEFT_EAGER, calls, compiles=False)
