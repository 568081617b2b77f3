"""Preference tuning (DPO) with one copy of the base. The reference is the adapter switched off,
or a frozen clone of the adapter given by --start."""

import torch
from common import PIRATE, SCIENTIST, arguments, encode, fit, load, row_losses
from torch.nn import functional as F

import lora_fx as lx
from lora_fx.testing import max_graphs

options = arguments(__doc__, steps=20, backend="inductor", start=None)
model, tokenizer = load(options.model)
policy = lx.load(options.start, model) if options.start else lx.init(model)
reference = policy.clone().detach() if options.start else None
forward = torch.compile(lx.functional(model), fullgraph=True, backend=options.backend)
ids, mask = encode(tokenizer, SCIENTIST + PIRATE)  # the chosen texts, then the rejected ones


def margins(adapter):
    log_probabilities = -row_losses(forward, adapter, ids, mask) * mask[:, 1:].sum(1)
    chosen, rejected = log_probabilities.chunk(2)
    return chosen - rejected


def loss():
    with torch.no_grad():
        expected = margins(reference)
    return -F.logsigmoid(0.1 * (margins(policy) - expected)).mean()


with max_graphs(2) as graphs:
    fit(policy.parameters(), loss, options.steps, "dpo", lr=2e-4)
print(f"{graphs.count} graphs in all")
