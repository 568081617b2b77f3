"""An adapter on fused experts, in decoding and in training."""

import warnings

import peft
import torch
import transformers

import lora_fx as lx

from .race import gradients, race, row
from .setting import sharing

FLOOR = "eager base"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def _models(setting):
    """A random Qwen3-MoE, the same with a PEFT adapter on its experts, and that adapter as ours."""
    sizes = (2048, 32, 768) if setting.wide else (512, 64, 192)
    width, experts, inner = (32, 8, 16) if setting.quick else sizes
    config = transformers.Qwen3MoeConfig(
        vocab_size=1000,
        hidden_size=width,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_experts=experts,
        num_experts_per_tok=4,
        moe_intermediate_size=inner,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, dtype=setting.dtype)
    model = model.to(setting.device).eval().requires_grad_(False)
    return model, *with_expert_adapter(model)


def with_expert_adapter(model, size=0.01, **options):
    """PEFT's model on the same weights, with a random adapter on the experts, and that as ours."""
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=STACKS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wrapped = peft.get_peft_model(sharing(model), config, **options).eval()
    for parameter in trained(wrapped):
        parameter.data.normal_(std=size)
    return wrapped, lx.load(wrapped, model)


def trained(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


@torch.no_grad()
def _decoding(setting, model, wrapped, adapter):
    ids, forward = setting.ids(1, 1), lx.functional(model)
    contestants = {
        FLOOR: lambda: model(ids)[0],
        "ours": lambda: forward(adapter, ids)[0],
        "eager PEFT": lambda: wrapped(ids)[0],
    }
    times = race(setting, contestants, [("ours", "eager PEFT")])
    return row("Experts, 1 x 1, eager", times, "ours", FLOOR, ["eager PEFT"], 1.25)


def _training(setting, model, wrapped, adapter):
    """PEFT lays its factors out in another way, so only the input's gradients are compared."""
    x = model.get_input_embeddings()(setting.ids(2, 128)).requires_grad_()
    forward = lx.functional(model)
    contestants = {
        FLOOR: lambda: gradients(model(inputs_embeds=x), [x])[0],
        "ours": lambda: gradients(forward(adapter, inputs_embeds=x), [x, *adapter.parameters()])[0],
        "eager PEFT": lambda: gradients(wrapped(inputs_embeds=x), [x, *trained(wrapped)])[0],
    }
    times = race(setting, contestants, [("ours", "eager PEFT")], seconds=20)
    return row("Experts, training 2 x 128, eager", times, "ours", FLOOR, ["eager PEFT"], 1.4)


def experts(setting):
    models = _models(setting)
    yield _decoding(setting, *models)
    yield _training(setting, *models)
