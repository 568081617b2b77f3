"""Generate for one batch with a different adapter on each row, from a serving bank."""

import torch
from common import (
    PIRATE,
    PROMPT,
    SCIENTIST,
    SMOLLM,
    arguments,
    continuations,
    encode,
    fit,
    load,
    row_losses,
)

import lora_fx as lx

options = arguments(__doc__, SMOLLM, steps=15)
model, tokenizer = load(options.model)
forward = lx.functional(model)
bank = lx.Bank.empty(model, slots=8, rank=16, dtype=torch.bfloat16)


def trained(name, texts, **layout):
    adapter, batch = lx.init(model, **layout), encode(tokenizer, texts)
    fit(
        adapter.parameters(),
        lambda: row_losses(forward, adapter, *batch).mean(),
        options.steps,
        name,
    )
    return adapter


pirate = trained("pirate", PIRATE, rank=8)
scientist = trained("scientist", SCIENTIST, targets=["up_proj", "down_proj"], rank=4, alpha=8)
bank.set_(0, pirate, "pirate")
bank.set_(1, scientist, "scientist")
bank.set_(2, lx.combine([pirate, scientist], [0.6, 0.6]), "both")

names = ["pirate", "scientist", "both", None]
texts = continuations(lx.bind(model, bank.select(names)), tokenizer, [PROMPT] * len(names))
for name, text in zip(names, texts, strict=True):
    print(f"{name or 'base':<10} {text!r}")
