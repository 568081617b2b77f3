"""The models, adapters and inputs that the workloads share."""

import copy
import warnings
from dataclasses import dataclass

import peft
import torch
import transformers
from peft.utils.hotswap import prepare_model_for_compiled_hotswap

import lora_fx as lx
from lora_fx.testing import randomized

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 1000}


@dataclass
class Setting:
    """`quick` is a smoke test: a tiny random model, small batches and no code generation."""

    name: str
    device: str
    quick: bool
    seconds: float | None = None  # the most that one race may take

    @property
    def dtype(self):
        return torch.bfloat16 if self.device == "cuda" else torch.float32

    def size(self, full):
        return min(full, 3) if self.quick else full

    def model(self, layers=6, head=False, dtype=None, **options):
        """The first `layers` layers, or all of them for None."""
        auto = transformers.AutoModelForCausalLM if head else transformers.AutoModel
        torch.manual_seed(0)
        if self.quick:
            config = transformers.LlamaConfig(**TINY, num_hidden_layers=1)
            model = auto.from_config(config, dtype=dtype or self.dtype)
        else:
            options |= {"num_hidden_layers": layers} if layers else {}
            model = auto.from_pretrained(self.name, dtype=dtype or self.dtype, **options)
        model.config.use_cache = head
        return model.to(self.device).eval().requires_grad_(False)

    def compile_options(self):
        if self.quick:
            return {"backend": "eager", "dynamic": False}
        return {"mode": "reduce-overhead" if self.device == "cuda" else None, "dynamic": False}

    def compile(self, fn, fullgraph=True):
        return torch.compile(fn, fullgraph=fullgraph, **self.compile_options())

    def ids(self, rows, tokens):
        shape, generator = (self.size(rows), self.size(tokens)), torch.Generator().manual_seed(0)
        return torch.randint(3, 1000, shape, generator=generator).to(self.device)

    def adapters(self, model, count, rank=16):
        template = lx.init(model, rank=rank, alpha=2 * rank)
        return [randomized(template, seed, size=0.01) for seed in range(count)]


def with_peft(model, adapters, hotswap=False):
    """A PEFT model that holds the same adapters, named "0", "1" and so on."""
    rank = len(next(iter(adapters[0].values())).a)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(adapters[0]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wrapped = peft.get_peft_model(copy.deepcopy(model), config, "0")
        for name in range(1, len(adapters)):
            wrapped.add_adapter(str(name), config)
    for name, adapter in enumerate(adapters):
        for mine, theirs in zip(
            adapter.parameters(), peft_factors(wrapped, adapter, name), strict=True
        ):
            theirs.data.copy_(mine.detach())
    if hotswap:
        prepare_model_for_compiled_hotswap(wrapped)
    return wrapped.eval()


def peft_factors(wrapped, adapter, name=0):
    """PEFT's tensors, in the order of `adapter.parameters()`."""
    layers = [wrapped.get_base_model().get_submodule(path) for path in adapter]
    return [factor[str(name)].weight for m in layers for factor in (m.lora_A, m.lora_B)]


def serving_bank(model, adapters, slots, dtype=None):
    bank = lx.Bank.empty(model, slots=slots, rank=16, dtype=dtype)
    for slot in range(slots):
        bank.set_(slot, adapters[slot % len(adapters)])
    return bank
