"""Continuous batching with an adapter for each request."""

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import lora_fx as lx

from .race import race, row
from .setting import with_peft

FLOOR = "the base in the same engine"
PEFT = "PEFT, one padded batch"


def _prompts(setting):
    """No prompt fills a page of the cache, so no round finds the blocks of an earlier one."""
    draw = torch.Generator().manual_seed(0)
    lengths = torch.randint(8, 97, (setting.size(48),), generator=draw).tolist()
    return [torch.randint(3, 1000, (length,), generator=draw) for length in lengths]


def _served(manager, requests):
    """The new tokens of each request. `requests` has the keywords for `add_request`."""
    with manager.pause():  # so that the engine forms the same batches in every round
        ids = [manager.add_request(**request) for request in requests]
    results = {r.request_id: r for r in (manager.get_result(timeout=600) for _ in ids)}
    return torch.tensor([results[request].generated_tokens for request in ids])


@torch.no_grad()
def batching(setting):
    model, prompts, new = setting.model(head=True), _prompts(setting), setting.size(24)
    adapters = setting.adapters(model, setting.size(16))
    names = [str(i % len(adapters)) for i in range(len(prompts))]
    source = {str(i): adapter for i, adapter in enumerate(adapters)}
    pool = lx.Pool(lx.Bank.empty(model, slots=len(adapters), rank=16), source)
    greedy = transformers.GenerationConfig(max_new_tokens=new, eos_token_id=-1, pad_token_id=0)
    options = {
        "generation_config": greedy,
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=64, max_batch_tokens=256, auto_switch_to_flash=False
        ),
    }
    plain = [{"input_ids": prompt.tolist()} for prompt in prompts]
    adapted = [request | {"adapter": name} for request, name in zip(plain, names, strict=True)]
    theirs = with_peft(model, adapters)
    padded = pad_sequence(prompts, batch_first=True, padding_side="left").to(setting.device)

    def peft():
        """PEFT's mixed batches need a row for each request, which the engine does not give."""
        inputs = {"input_ids": padded, "attention_mask": padded != 0, "adapter_names": names}
        return theirs.generate(**inputs, generation_config=greedy)[:, -new:].cpu()

    with (
        lx.continuous_batching(model, pool, **options) as ours,
        model.continuous_batching_context_manager(**options) as base,
    ):
        tokens = {}
        contestants = {
            FLOOR: lambda: _served(base, plain),
            "ours": lambda: tokens.setdefault("ours", _served(ours, adapted)),
            PEFT: lambda: tokens.setdefault(PEFT, peft()),
        }
        times = race(setting, contestants)
    # A near tie can part two runs for good, so a few requests may differ; in bf16, more do.
    agreeing = (tokens["ours"] == tokens[PEFT]).all(1).float().mean().item()
    if agreeing < (0.9 if setting.dtype == torch.float32 else 0.25):
        raise AssertionError(f"only {agreeing:.0%} of the requests got PEFT's tokens")
    title = "Continuous batching, 48 requests, 16 adapters"
    yield row(title, times, "ours", FLOOR, [PEFT], 1.25) | {"tokens": len(prompts) * new}
