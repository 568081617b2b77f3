"""Tiny Llama and T5 models on two real ranks, wrapped as their users wrap them."""

import functools

import pytest
import torch
from torch import distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel as DDP

import lora_fx as lx
from lora_fx.testing import assert_near, randomized
from tests.helpers.zoo import batch, build

pytestmark = pytest.mark.xdist_group("distributed")


def start(family):
    model = build(family, **({"dropout_rate": 0.0} if family == "t5" else {})).train()
    return model, randomized(lx.init(model, rank=3, generator=torch.Generator()), size=0.05)


def wrap(model, mesh, engine):
    blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    if engine == "ddp":
        return DDP(model)
    if engine == "fsdp2":
        for unit in (*blocks, model):
            fully_shard(unit, mesh=mesh)
        return model
    # Users name the class that transformers defines, not the one that a bound block has.
    classes = {getattr(type(block), "_lora_fx_class", type(block)) for block in blocks}
    policy = ModuleWrapPolicy(classes if engine == "fsdp" else classes | {lx.Slots})
    cpu = torch.device("cpu")
    return FSDP(model, auto_wrap_policy=policy, use_orig_params=engine == "fsdp", device_id=cpu)


def train(call, parameters, family, part=slice(None)):
    """Each step has a call that is on and one that is off, in either order."""
    optimizer, losses = torch.optim.SGD([p for p in parameters if p.requires_grad], lr=0.05), []
    for step in range(4):
        inputs = batch(family, rows=4, seed=step)
        inputs = {k: v[part] if torch.is_tensor(v) else v for k, v in inputs.items()}
        logits = {}
        for enabled in (step % 2 == 0, step % 2 == 1):
            with torch.set_grad_enabled(enabled):
                logits[enabled] = call(**inputs, enabled=enabled).logits
        loss = logits[True].logsumexp(-1).mean() + (logits[True] - logits[False]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def on_ranks(mesh, family, engine, bind):
    model, adapter = start(family)
    if bind:
        call = wrap(lx.bind(model, adapter), mesh, engine)
        parameters = call.parameters()
    else:
        forward, adapter = lx.functional(wrap(model, mesh, engine)), lx.distribute(adapter, mesh)
        call, parameters = functools.partial(forward, adapter), adapter.parameters()
    return train(
        call, parameters, family, slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    ).tolist()


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(
    ("engine", "bind"),
    [
        *[(engine, True) for engine in ("ddp", "fsdp", "fsdp flat", "fsdp2")],
        *[(engine, False) for engine in ("fsdp", "fsdp flat", "fsdp2")],
    ],
)
def test_two_ranks_give_the_losses_of_one_process(ranks, family, engine, bind):
    model, adapter = start(family)
    expected = train(functools.partial(lx.functional(model), adapter), adapter.parameters(), family)
    assert_near(torch.tensor(ranks.run(2, on_ranks, family, engine, bind)).mean(0), expected, 1e-5)
