"""Train an adapter over a base sharded by FSDP2: torchrun --nproc-per-node 2 examples/fsdp2.py"""

import os

import torch
from common import PIRATE, SMOLLM, arguments, encode, fit, load, row_losses
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lora_fx as lx

options = arguments(__doc__, SMOLLM, steps=10, out="pirate-adapter")
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh(device, (size,))

model, tokenizer = load(options.model)
for block in [m for m in model.modules() if type(m).__name__ in model._no_split_modules]:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)
adapter, forward = lx.distribute(lx.init(model), mesh, shard=True), lx.functional(model)

texts = PIRATE[rank % len(PIRATE) :: size]
batch = [t.to(device) for t in encode(tokenizer, texts)]
fit(
    adapter.parameters(),
    lambda: row_losses(forward, adapter, *batch).mean(),
    options.steps,
    f"rank {rank}",
)

lx.save(adapter, options.out)  # every rank calls it, and one writes
if rank == 0:
    print(f"saved {adapter} to {options.out}")
dist.barrier()
dist.destroy_process_group()
