"""A network that produces the adapter: a style code goes in, and LoRA factors come out."""

import torch
from common import (
    PIRATE,
    PROMPT,
    SCIENTIST,
    arguments,
    continuations,
    encode,
    fit,
    load,
    row_losses,
)
from torch import nn

import lora_fx as lx

options = arguments(__doc__)
model, tokenizer = load(options.model)
forward, template = lx.functional(model), lx.init(model, rank=4).detach()
trunk = nn.Sequential(nn.Linear(2, 8), nn.Tanh())
heads = nn.ModuleList(nn.Linear(8, f.b.numel()) for f in template.values())
for parameter in heads.parameters():
    nn.init.zeros_(parameter)


def adapter_for(*code):
    hidden = trunk(3 * torch.tensor(code))
    pairs = zip(template.items(), heads, strict=True)
    return lx.Adapter(
        {path: lx.Factors(f.a, head(hidden).view_as(f.b), f.scale) for (path, f), head in pairs}
    )


styles = {(1.0, 0.0): encode(tokenizer, PIRATE), (0.0, 1.0): encode(tokenizer, SCIENTIST)}


def loss():
    return sum(
        row_losses(forward, adapter_for(*code), *batch).mean() for code, batch in styles.items()
    )


fit([*trunk.parameters(), *heads.parameters()], loss, options.steps, "hypernetwork", lr=3e-3)
for code in (*styles, (0.5, 0.5)):
    print(code, continuations(lx.bind(model, adapter_for(*code)), tokenizer, [PROMPT]))
