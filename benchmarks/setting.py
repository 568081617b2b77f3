"""The models, adapters and inputs that the workloads share."""

import copy
import warnings
from dataclasses import dataclass

import peft
import torch
import transformers
from peft.utils.hotswap import prepare_model_for_compiled_hotswap

import lora_fx as lx

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 1000}
# TinyLlama-1.1B's block. The vocabulary is cut with the layers, so that the head keeps its share.
WIDE = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 3072,
}
WIDE_LAYERS = 2


@dataclass(eq=False)  # so that it can be the key of a cache
class Setting:
    """`quick` is a smoke test: a tiny random model, small batches and no code generation."""

    name: str
    device: str
    quick: bool
    seconds: float | None = None  # the most that one race may take
    wide: bool = False  # random models of width 2,048 in place of the named one
    offline: bool = False  # the large models, which are in bf16 on any device
    deadline: float | None = None  # for `race.attempt`, in the time of `time.monotonic`

    @property
    def dtype(self):
        return torch.bfloat16 if self.device == "cuda" or self.offline else torch.float32

    def size(self, full):
        return min(full, 3) if self.quick else full

    def layers(self, named):
        """The depth that a row's title gives, when the named model is cut to `named` layers."""
        return WIDE_LAYERS if self.wide else named

    def model(self, layers=6, head=False, dtype=None, **options):
        """The first `layers` layers, or all of them for None. A random model has a fixed depth."""
        auto = transformers.AutoModelForCausalLM if head else transformers.AutoModel
        torch.manual_seed(0)
        if self.quick or self.wide:
            sizes, layers = (TINY, 1) if self.quick else (WIDE, WIDE_LAYERS)
            config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers)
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

    def adapters(self, model, count, rank=16, dropout=0.0):
        template = lx.init(model, rank=rank, alpha=2 * rank, dropout=dropout)
        return [shaken(template, seed, 0.01) for seed in range(count)]


def shaken(adapter, seed, size):
    """A trainable copy with noise on every factor, which is drawn on the factors' device."""
    draw = torch.Generator(adapter.tensors[0].device).manual_seed(seed)

    def shake(t):
        noise = torch.empty_like(t).normal_(std=size, generator=draw)
        return (t.detach() + noise).requires_grad_()

    return adapter.map(shake)


def sharing(model):
    """A copy of the modules on the same storage, for a library that changes what it is given."""
    memo = {id(p): torch.nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, memo)


def with_peft(model, adapters, hotswap=False):
    """A PEFT model on the same weights, with copies of the adapters named "0", "1" and so on."""
    first = next(iter(adapters[0].values()))
    rank, dropout = len(first.a), first.dropout
    targets = sorted({path.rpartition(".")[2] for path in adapters[0]})
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, lora_dropout=dropout, target_modules=targets
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wrapped = peft.get_peft_model(sharing(model), config, "0", low_cpu_mem_usage=True)
        for name in range(1, len(adapters)):
            wrapped.add_adapter(str(name), config, low_cpu_mem_usage=True)
    for name, adapter in enumerate(adapters):
        for mine, layer in zip(adapter.parameters(), _layers(wrapped, adapter, name), strict=True):
            layer.weight = torch.nn.Parameter(mine.detach().clone(), requires_grad=name == 0)
    if hotswap:
        prepare_model_for_compiled_hotswap(wrapped)
    return wrapped.eval()


def _layers(wrapped, adapter, name):
    layers = [wrapped.get_base_model().get_submodule(path) for path in adapter]
    return [factor[str(name)] for layer in layers for factor in (layer.lora_A, layer.lora_B)]


def peft_factors(wrapped, adapter, name=0):
    """PEFT's tensors, in the order of `adapter.parameters()`."""
    return [layer.weight for layer in _layers(wrapped, adapter, name)]


def serving_bank(model, adapters, slots, dtype=None):
    bank = lx.Bank.empty(model, list(adapters[0]), slots=slots, rank=16, dtype=dtype)
    for slot in range(slots):
        bank.set_(slot, adapters[slot % len(adapters)])
    return bank
