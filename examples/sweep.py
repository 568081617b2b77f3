"""Sweep eight learning rates in a single run: one base, and an adapter for each rate."""

import torch
from common import PIRATE, SMOLLM, arguments, encode, load

import lora_fx as lx

options = arguments(__doc__, SMOLLM, steps=12)
model, tokenizer = load(options.model)
rates = {f"{rate:.0e}": rate for rate in torch.logspace(-4.5, -1, 8).tolist()}
forward, adapters = lx.functional(model), lx.AdapterDict(dict.fromkeys(rates, lx.init(model)))
optimizer = torch.optim.AdamW(
    [{"params": adapters[name].parameters(), "lr": rate} for name, rate in rates.items()]
)


def losses_on(text):
    ids, _ = encode(tokenizer, [text] * len(rates))
    return -forward.log_probs(adapters.select(list(rates)), ids)[:, 1:].mean(1)


*training, held_out = PIRATE
for step in range(options.steps):
    losses = losses_on(training[step % len(training)])
    losses.sum().backward()  # a sum, so that each adapter gets the gradient it would get alone
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1:>3}:", *(f"{loss:6.2f}" for loss in losses.tolist()), flush=True)

with torch.no_grad():
    for name, loss in zip(rates, losses_on(held_out).tolist(), strict=True):
        print(f"learning rate {name}: held-out loss {loss:.2f}")
