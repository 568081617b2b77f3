"""Sweep eight learning rates in a single run: one base, and an adapter for each rate."""

import torch
from common import PIRATE, SMOLLM, arguments, encode, load, row_losses

import lora_fx as lx

options = arguments(__doc__, SMOLLM, steps=12)
model, tokenizer = load(options.model)
forward, start = lx.functional(model), lx.init(model)
rates = torch.logspace(-4.5, -1, 8).tolist()
adapters = [start.clone() for _ in rates]
optimizer = torch.optim.AdamW(
    [{"params": a.parameters(), "lr": lr} for a, lr in zip(adapters, rates, strict=True)]
)


def losses_on(text):
    rows = lx.stack(adapters).select(torch.arange(len(rates)))
    return row_losses(forward, rows, *encode(tokenizer, [text] * len(rates)))


*training, held_out = PIRATE
for step in range(options.steps):
    losses = losses_on(training[step % len(training)])
    losses.sum().backward()  # a sum, so that each adapter gets the gradient it would get alone
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1:>3}:", *(f"{loss:6.2f}" for loss in losses.tolist()), flush=True)

with torch.no_grad():
    for rate, loss in zip(rates, losses_on(held_out).tolist(), strict=True):
        print(f"learning rate {rate:.0e}: held-out loss {loss:.2f}")
