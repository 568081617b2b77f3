"""The two models of `--offline`. Each is built once, on the device, when it is first needed."""

import inspect
from functools import lru_cache

import torch
import transformers
from torch import nn

import lora_fx as lx

from .experts import with_expert_adapter
from .setting import TINY, shaken, with_peft

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "num_hidden_layers": 4,  # of 48
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 1000,  # it runs without a head, which would outweigh so few layers
}
TINY_DENSE = TINY | {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
TINY_SPARSE = TINY_DENSE | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONTEXT = 512  # the tokens that a decode step attends to


class Cache:
    """One block's keys and values, full of noise. Each step writes the last position again."""

    def __init__(self, shape, like):
        self.keys, self.values = (like.new_empty(shape).normal_() for _ in range(2))
        self.last = torch.tensor([shape[2] - 1], device=like.device)

    def update(self, keys, values, *_, **__):
        self.keys.index_copy_(2, self.last, keys)
        self.values.index_copy_(2, self.last, values)
        return self.keys, self.values


class Decoder(nn.Module):
    """transformers' blocks in a plain loop, so that one graph serves them all and can be captured.

    With transformers' own cache each block reads its number, and so compiles a graph of its own.
    Its own loop also waits for the device to build a mask, or builds another under capture.
    """

    def __init__(self, model):
        super().__init__()
        inner = model.base_model
        self.embed_tokens, self.rotary_emb = inner.embed_tokens, inner.rotary_emb
        self.layers, self.norm = inner.layers, inner.norm
        self.lm_head = getattr(model, "lm_head", nn.Identity())
        for layer in self.layers:
            layer.self_attn.layer_idx = 0
        is_renamed = "cache" in inspect.signature(self.layers[0].forward).parameters
        self.cache_keyword = "cache" if is_renamed else "past_key_values"

    def forward(self, inputs_embeds, positions, mask=None, caches=None):
        """With `caches` this is a decode step, and gives logits. With no `mask` it is causal."""
        x, angles = inputs_embeds, self.rotary_emb(inputs_embeds, positions)
        for layer, cache in zip(self.layers, caches or [None] * len(self.layers), strict=True):
            x = layer(
                x, attention_mask=mask, position_embeddings=angles, **{self.cache_keyword: cache}
            )
        return (self.norm(x) if caches is None else self.lm_head(self.norm(x)),)


def _built(setting, auto, config):
    torch.manual_seed(0)
    with torch.device(setting.device):
        model = auto.from_config(config, dtype=setting.dtype, attn_implementation="sdpa")
    return Decoder(model).eval().requires_grad_(False)


@lru_cache(1)
def dense(setting):
    """The dense model, and its adapters of rank 16 on every linear layer of the blocks."""
    config = transformers.LlamaConfig(**TINY_DENSE if setting.quick else LLAMA_3_8B)
    model = _built(setting, transformers.AutoModelForCausalLM, config)
    template = lx.init(model, rank=16, alpha=32, exclude="lm_head").to(setting.dtype)
    size = 0.2 if setting.quick else 0.02  # it must change the output far more than rounding does
    return model, [shaken(template, seed, size) for seed in range(setting.size(32))]


@lru_cache(2)
def dense_with_peft(setting, count):
    model, adapters = dense(setting)
    return with_peft(model, adapters[:count])


@lru_cache(1)
def sparse(setting):
    """The mixture of experts, PEFT's model of it, and PEFT's adapter as ours."""
    sizes, size = (TINY_SPARSE, 0.2) if setting.quick else (QWEN3_30B_A3B, 0.05)
    config = transformers.Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")
    model = _built(setting, transformers.AutoModel, config)
    wrapped, adapter = with_expert_adapter(model, size, autocast_adapter_dtype=False)
    return model, wrapped, adapter.to(setting.dtype).detach().requires_grad_()


def prompt(setting, model, rows, tokens):
    """The embeddings of random tokens, and their positions."""
    x = model.embed_tokens(setting.ids(rows, tokens))
    return x, torch.arange(x.shape[1], device=x.device)[None]


def decode_step(setting, model, rows):
    """The arguments of one decode step."""
    (x, positions), context = prompt(setting, model, rows, 1), setting.size(CONTEXT)
    attention = model.layers[0].self_attn
    shape = len(x), attention.config.num_key_value_heads, context, attention.head_dim
    return x, positions + context - 1, None, [Cache(shape, x) for _ in model.layers]
