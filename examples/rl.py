"""Reinforcement learning for three tenants on one base, which both samples and trains.

Each tenant is rewarded for another kind of text. A step makes the rollouts of all in one continuous
batch, and trains all in one backward over a packed row. With --out, it goes on where it stopped.
"""

import random
from pathlib import Path

import torch
import transformers
from common import SMOLLM, arguments, load

import lora_fx as lx

REWARDS = {  # the share of a completion's characters that pass a test
    "numbers": str.isdigit,
    "capitals": str.isupper,
    "marks": lambda character: not character.isalnum() and not character.isspace(),
}
PROMPTS = ["Serial: K7", "Code: 4X", "Part B-2"]

options = arguments(__doc__, SMOLLM, steps=8, rollouts=8, tokens=3, lr=3e-3, seed=0, out=None)
model, tokenizer = load(options.model)
forward, group = lx.functional(model), int(options.rollouts)
adapters = lx.AdapterDict({name: lx.init(model, rank=4, alpha=8) for name in REWARDS})
optimizers = {n: torch.optim.Adam(a.parameters(), float(options.lr)) for n, a in adapters.items()}
trained, first = {"adapters": adapters, **optimizers}, 0
checkpoint = options.out and Path(options.out, "state.pt")
if checkpoint and checkpoint.exists():
    state = torch.load(checkpoint)
    first = state["steps"]
    for key, part in trained.items():
        part.load_state_dict(state[key])

pool = lx.Pool(lx.Bank.empty(model, slots=len(adapters), rank=4), {})
pack = transformers.DataCollatorWithFlattening(return_seq_idx=True)
engine = {
    # No top-k and no other temperature, so that the sampler's distribution is the trainer's.
    "generation_config": transformers.GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1),
    "continuous_batching_config": transformers.ContinuousBatchingConfig(
        page_size=16, num_blocks=8 * group, max_batch_tokens=256, return_logprobs=True
    ),
}


def rollouts(manager, step):
    """The same number for each tenant, in the order of `adapters`."""
    draw, requests = random.Random(f"{options.seed} {step}"), []
    for name, adapter in adapters.items():
        pool.update(name, adapter)
        prompt = tokenizer.encode(draw.choice(PROMPTS), add_special_tokens=False)
        for _ in range(group):
            own = {"adapter": name, "seed": draw.getrandbits(32)}
            requests.append(manager.add_request(prompt, max_new_tokens=int(options.tokens), **own))
    done = {
        result.request_id: result for result in [manager.get_result(timeout=600) for _ in requests]
    }
    if errors := [result.error for result in done.values() if result.error]:
        raise RuntimeError(errors[0])
    return [done[request] for request in requests]


def reward(test, result):
    text = tokenizer.decode(result.generated_tokens, skip_special_tokens=True)
    return sum(map(test, text)) / max(len(text), 1)


def learn(results, rewards):
    """One step of REINFORCE, with each tenant's mean reward as its baseline."""
    sequences = [(r.prompt_ids, r.generated_tokens) for r in results]
    batch = pack([{"input_ids": p + g, "labels": [-100] * len(p) + g} for p, g in sequences])
    sequence = batch.pop("seq_idx").long()  # for each token
    scores = forward.log_probs(adapters.select(sequence // group), **batch)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    (-scores * advantages.flatten()[sequence] / group).sum().backward()
    for name, optimizer in optimizers.items():
        torch.nn.utils.clip_grad_norm_(adapters[name].parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    sampled = torch.tensor([score for result in results for score in result.logprobs])
    return (scores[batch["labels"] != -100] - sampled).abs().max().item()


with lx.continuous_batching(model, pool, **engine) as manager:
    for step in range(first, options.steps):
        results = rollouts(manager, step)
        tests = [test for test in REWARDS.values() for _ in range(group)]
        rewards = torch.tensor(list(map(reward, tests, results))).view(len(adapters), group)
        gap = learn(results, rewards)
        means = [f"{name} {mean:.2f}" for name, mean in zip(adapters, rewards.mean(1), strict=True)]
        print(
            f"step {step + 1:>2}:", *means, f"(sampler and trainer differ by {gap:.0e})", sep="  "
        )
        if checkpoint:
            lx.save(adapters, options.out)  # a PEFT folder for each tenant
            state = {key: part.state_dict() for key, part in trained.items()}
            torch.save(state | {"steps": step + 1}, partial := checkpoint.with_suffix(".partial"))
            partial.replace(checkpoint)
