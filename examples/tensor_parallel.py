"""Train an adapter on a base that is split by tensor parallelism, then generate with and without.

torchrun --nproc-per-node 3 examples/tensor_parallel.py

The number of ranks must divide the model's key-value heads, of which SmolLM2-135M has three.
"""

import os
import tempfile

import torch
import transformers
from common import PIRATE, PROMPT, SMOLLM, arguments, continuations, encode, fit, row_losses, tiny
from torch import distributed as dist

import lora_fx as lx

options = arguments(__doc__, SMOLLM, steps=20, out="pirate-adapter")
split = transformers.distributed.DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
with tempfile.TemporaryDirectory() as folder:
    if options.model == "tiny":  # transformers splits a model while it loads it
        for part in tiny():
            part.save_pretrained(folder)
        options.model = folder
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, distributed_config=split
    ).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

# Every rank holds the whole adapter, and runs the same batch.
adapter, forward = lx.init(model), lx.functional(model)
batch = [t.to(model.device) for t in encode(tokenizer, PIRATE)]
fit(
    adapter.parameters(),
    lambda: row_losses(forward, adapter, *batch).mean(),
    options.steps,
    f"rank {dist.get_rank()}",
)

both = lx.bind(model, lx.stack([adapter.detach()]).select([-1, 0]))
before, after = continuations(both, tokenizer, [PROMPT, PROMPT])
if dist.get_rank() == 0:
    lx.save(adapter, options.out)
    print(f"base:    {before!r}\nadapter: {after!r}\nsaved {adapter} to {options.out}")
dist.barrier()
dist.destroy_process_group()
