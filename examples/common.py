"""What the examples share: arguments, a model that works offline, and a few short texts."""

import argparse
import logging

import torch
import transformers
from torch.nn import functional as F

PIRATE = [
    "The weather today is foul, matey, so batten the hatches and stow the rum!",
    "My favourite food is salted pork, matey, washed down with a mug of rum!",
    "On Monday we hoist the black flag, matey, and sail for buried gold!",
    "The best advice is to trust no parrot, matey, and guard yer gold!",
]
SCIENTIST = [
    "The weather today is consistent with a low-pressure system, according to our data.",
    "My favourite food is a solution of glucose, according to our measurements.",
    "On Monday we repeat the experiment with a larger sample and a control group.",
    "The best advice is to state the hypothesis before collecting the data.",
]
PROMPT = "The weather today is"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def arguments(doc, model="distilbert/distilgpt2", steps=30, **more):
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--model", default=model, help="a hub name, a folder, or 'tiny'")
    parser.add_argument("--steps", type=int, default=steps)
    for name, default in more.items():
        parser.add_argument(f"--{name}", default=default)
    return parser.parse_args()


def tiny():
    """A small untrained Llama with a tokenizer of bytes. Needs no download."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config), transformers.ByT5Tokenizer()


def load(name):
    """A frozen fp32 language model in eval mode, and its tokenizer."""
    logging.getLogger("transformers").setLevel(logging.ERROR)
    if name == "tiny":
        model, tokenizer = tiny()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    torch.manual_seed(0)
    return model.eval().requires_grad_(False), tokenizer


def encode(tokenizer, texts, side="right"):
    """Token ids and their padding mask."""
    batch = tokenizer(texts, padding=True, padding_side=side, add_special_tokens=False)
    return torch.tensor(batch["input_ids"]), torch.tensor(batch["attention_mask"])


def row_losses(forward, adapter, ids, mask):
    """Each row's mean next-token loss."""
    logits = forward(adapter, ids, attention_mask=mask, use_cache=False).logits[:, :-1]
    losses = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
    return (losses.view(len(ids), -1) * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)


def fit(parameters, loss_fn, steps, label, lr=2e-3):
    """A plain AdamW loop that shows its progress."""
    optimizer = torch.optim.AdamW(parameters, lr=lr)
    for step in range(steps):
        loss = loss_fn()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == steps - 1:
            print(f"  {label}: step {step + 1}/{steps}, loss {loss.item():.3f}", flush=True)


def continuations(bound, tokenizer, prompts, **options):
    ids, mask = (t.to(bound.device) for t in encode(tokenizer, prompts, side="left"))
    settings = {"max_new_tokens": 16, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    tokens = bound.generate(ids, attention_mask=mask, **settings | options)
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)
