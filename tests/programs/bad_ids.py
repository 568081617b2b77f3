"""Out-of-range ids inside an Inductor graph that is large enough to run on several threads."""

from concurrent.futures import ThreadPoolExecutor

import torch

import lora_fx as lx
from lora_fx.testing import assert_near, randomized

torch.set_num_threads(2)
model = torch.nn.Sequential(torch.nn.Linear(512, 384)).requires_grad_(False)
bank = lx.stack([randomized(lx.init(model, rank=16), seed).detach() for seed in range(2)])
forward, x = lx.functional(model), torch.randn(64, 512)
step = torch.compile(lambda ids: forward(bank.select(ids), x))
good = torch.arange(64) % 3 - 1
step(good)


def attempt(bad):
    try:
        step(torch.where(torch.arange(64) == 40, bad, good))
    except RuntimeError as error:
        return "raised" if "outside the bank" in str(error) else "unclear"
    return "silent"


with ThreadPoolExecutor(4) as pool:
    print(*pool.map(attempt, [2, -2, 10**9] * 4))
assert_near(step(good), forward(bank.select(good), x))
print("right")
