"""Differentially private training: Poisson batches, per-example clipping, noise and epsilon."""

from functools import partial

import torch
from common import arguments, encode, load, row_losses

import lora_fx as lx

options = arguments(__doc__, steps=15)
model, tokenizer = load(options.model)
notes = [f"Parcel {i} weighs {i * 7 % 23} kilos and leaves on day {i % 28}." for i in range(2000)]
ids, mask = encode(tokenizer, notes)
loss_fn = partial(row_losses, lx.functional(model))

adapter = lx.init(model, rank=4, compute_dtype=torch.float32)
optimizer = torch.optim.AdamW(adapter.parameters(), lr=3e-3)
private = lx.PrivateTraining(
    adapter, dataset_size=len(notes), batch_size=32, clip=1.0, noise_multiplier=0.8
)

for indices in private.batches(options.steps):
    for micro_batch in torch.tensor(indices, dtype=torch.long).split(16):
        private.accumulate(loss_fn, ids[micro_batch], mask[micro_batch])
    private.finish()
    optimizer.step()
    with torch.no_grad():  # on a public text: a loss on the private ones would leak
        loss = loss_fn(
            adapter, *encode(tokenizer, ["Parcel 5000 weighs 3 kilos and leaves on day 9."])
        )
    print(f"step {private.steps}: public loss {loss.item():.3f}", flush=True)
print(f"epsilon = {private.epsilon(delta=1e-5):.2f} at delta = 1e-5")
