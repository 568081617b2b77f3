"""Writes tests/fixtures/release_1. Run it with the package of commit 9c1d0de on the path.

The models are made of torch's own classes, so that the files depend on no other library.
"""

import pickle
import sys
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import lora_fx as lx
from lora_fx.testing import randomized

out = Path(sys.argv[1])
out.mkdir(parents=True)
torch.manual_seed(0)
inner = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.LayerNorm(4))
parts = OrderedDict(embed=nn.Embedding(7, 4), body=inner, head=nn.Linear(4, 7, bias=False))
model = nn.Sequential(parts)
model[2].weight = model[0].weight
model.eval().requires_grad_(False)
ids = torch.tensor([[1, 5, 2], [6, 0, 5]])

adapter = lx.init(
    model, ["body.0", "body.2"], rank=2, alpha=3, dropout=0.25, full="body.3", tokens=[5]
)
adapter, other = randomized(adapter), randomized(lx.init(model, "body.0", rank=1, dora=True), 1)
bank = lx.Bank.empty(
    model, ["body.0", "body.2"], slots=3, rank=2, dora=True, full="body.3", tokens=[5]
)
bank.set_(0, adapter, "first")
bank.set_(2, other, "second")
selection, forward = bank.select(["second", "first"]), lx.functional(model, row_axis=0)
bound = lx.bind(model, adapter)

values = {
    "model": model,
    "adapter": adapter,
    "bank": bank,
    "stack": lx.stack({"first": adapter, "second": other}),
    "selection": selection,
    "functional": forward,
    "bound": bound,
    "bound_selection": lx.bind(model, selection, row_axis=0),
    "report": lx.Report("eager", graphs=2),
    "private": lx.PrivateTraining(
        adapter, dataset_size=9, batch_size=3, clip=1, noise_multiplier=2
    ),
}
values["private"].steps = 5
for name, value in values.items():
    (out / f"{name}.pickle").write_bytes(pickle.dumps(value))
torch.save(bound.state_dict(), out / "bound_state.pt")
with torch.no_grad():
    expected = {"ids": ids, "on": forward(adapter, ids), "rows": forward(selection, ids)}

trained = adapter.clone()
optimizer = torch.optim.AdamW(trained.parameters(), lr=0.05)
for step in range(3):
    if step == 2:
        state = {"lora": lx.TrainingState(trained, optimizer), "bound": bound}
        dcp.save(state, checkpoint_id=out.name)
    optimizer.zero_grad()
    forward(trained, ids).square().mean().backward()
    optimizer.step()
Path(out.name).rename(out / "checkpoint")
expected["resumed"] = forward(trained, ids).detach()
torch.save(expected, out / "expected.pt")
