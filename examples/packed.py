"""Train several adapters in one packed row with no padding, each with an optimizer of its own."""

import torch
from common import PIRATE, PROMPT, SCIENTIST, SMOLLM, arguments, continuations, load
from torch.nn import functional as F
from transformers import DataCollatorWithFlattening

import lora_fx as lx

options = arguments(__doc__, SMOLLM, steps=20)
model, tokenizer = load(options.model)
texts = {
    "pirate": PIRATE,
    "scientist": SCIENTIST[:3],
    "terse": ["The weather today is bad.", "My favourite food is soup."],
}
adapters = {
    "pirate": lx.init(model, rank=8),
    "scientist": lx.init(model, rank=16, alpha=32),
    "terse": lx.init(model, ["q_proj", "v_proj"], rank=4, dora=True),
}
optimizers = [
    torch.optim.AdamW(adapters["pirate"].parameters(), lr=2e-3),
    torch.optim.RMSprop(adapters["scientist"].parameters(), lr=2e-4),
    torch.optim.Adam(adapters["terse"].parameters(), lr=1e-2),
]

# One row holds every text. Its position ids start again with each, which keeps attention apart.
sequences, slots = [], []
for slot, own in enumerate(texts.values()):
    for tokens in tokenizer(own, add_special_tokens=False)["input_ids"]:
        sequences.append({"input_ids": tokens})
        slots += [slot] * len(tokens)
batch, ids = DataCollatorWithFlattening()(sequences), torch.tensor([slots])
labels = batch.pop("labels")[0, 1:]  # each text's first token is left out, as -100
counted = F.one_hot(ids[0, 1:]).float() * (labels >= 0)[:, None]  # (tokens, adapters)

forward = lx.functional(model)
for step in range(options.steps):
    logits = forward(lx.stack(adapters).select(ids), **batch, use_cache=False).logits
    losses = F.cross_entropy(logits[0, :-1], labels, reduction="none") @ counted / counted.sum(0)
    losses.sum().backward()  # a sum of means, so each adapter gets the gradient it would get alone
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    shown = (f"{name} {loss:.2f}" for name, loss in zip(adapters, losses.tolist(), strict=True))
    print(f"step {step + 1:>3}:", *shown, flush=True)

bank = lx.stack({name: adapter.detach() for name, adapter in adapters.items()})
answers = continuations(lx.bind(model, bank.select([*texts])), tokenizer, [PROMPT] * len(texts))
for name, answer in zip(texts, answers, strict=True):
    print(f"{name:<10} {answer!r}")
