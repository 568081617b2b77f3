"""Train two adapters, compile on and off once each, and switch among them and the base."""

import os
import statistics
import sys
import time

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

import lora_fx as lx
from lora_fx.testing import max_graphs

options = arguments(__doc__, backend="inductor")
print(f"Loading {options.model}", flush=True)
try:
    model, tokenizer = load(options.model)
except (OSError, ValueError) as error:
    reason = str(error).splitlines()[0]
    if os.path.exists(options.model) or "connect" not in str(error).lower():
        sys.exit(f"Cannot load {options.model}: {reason}")
    print("No network, and no cached copy: running a small built-in model instead.")
    model, tokenizer = load("tiny")
eager = lx.functional(model)


def trained(name, texts):
    adapter, batch = lx.init(model, rank=8, alpha=16), encode(tokenizer, texts)
    fit(
        adapter.parameters(), lambda: row_losses(eager, adapter, *batch).mean(), options.steps, name
    )
    return adapter


print("Training two adapters")
pirate, scientist = trained("pirate", PIRATE), trained("scientist", SCIENTIST)
choices = {"base": (pirate, False), "pirate": (pirate, True), "scientist": (scientist, True)}
forward = torch.compile(eager, fullgraph=True, backend=options.backend)
ids, _ = encode(tokenizer, [PROMPT])

print(f"Compiling with {options.backend}")
seconds, difference = {name: [] for name in choices}, 0.0
with torch.no_grad(), max_graphs(2) as graphs:
    for turn in range(21):
        for name, (adapter, enabled) in choices.items():
            start = time.perf_counter()
            logits = forward(adapter, ids, enabled=enabled, use_cache=False).logits
            seconds[name].append(time.perf_counter() - start)
            expected = eager(adapter, ids, enabled=enabled, use_cache=False).logits
            difference = max(difference, (logits - expected).abs().max().item())
            if turn == 0:
                print(
                    f"  {name}: first call {seconds[name][0]:.2f} s, {graphs.count} graph(s)",
                    flush=True,
                )

print()
for name, (adapter, enabled) in choices.items():
    (text,) = continuations(lx.bind(model, adapter), tokenizer, [PROMPT], enabled=enabled)
    print(f"{name:<10} {1e3 * statistics.median(seconds[name]):6.1f} ms a call  {text!r}")
print(f"\nGraphs after {21 * len(choices)} switches: {graphs.count}")
print(f"Largest difference from eager, in logits: {difference:.1e}")
