"""Real PEFT as an oracle, with non-zero factors."""

import copy

import peft
import torch
from torch import nn

from lora_fx._check.compare import probe_loss
from tests.helpers.scalars import Wrapper
from tests.helpers.zoo import batch, build


def setting(family):
    if family != "torch":
        return build(family), batch(family)

    def run(m, x):
        return m.conv(m.attention(x, x, x)[0])

    conv = nn.Conv1d(4, 6, 3, dilation=2, padding=2, groups=2, padding_mode="reflect")
    model = Wrapper(run, attention=nn.MultiheadAttention(8, 2), conv=conv)
    return model.eval().requires_grad_(False), {"x": torch.randn(3, 4, 8)}


def trained_with_peft(model, **options):
    wrapped = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(**{"r": 3, "lora_alpha": 7} | options)
    )
    with torch.no_grad():
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return wrapped.eval()


QV = ["q_proj", "v_proj"]
KINDS = {
    "plain": {"target_modules": "all-linear"},
    "rank 2": {"target_modules": "all-linear", "r": 2, "use_rslora": True, "lora_dropout": 0.1},
    "rank 64": {"target_modules": "all-linear", "r": 64},
    "q and v": {"target_modules": QV, "r": 5},
    "dora": {"target_modules": "all-linear", "use_dora": True},
    "lora_bias": {"target_modules": QV, "lora_bias": True},
    "biases": {"target_modules": QV, "bias": "all"},
    "norms": {"target_modules": QV, "modules_to_save": ["norm"]},
    "token rows": {"target_modules": QV, "trainable_token_indices": [5, 7]},
    "embedding": {"target_modules": QV, "modules_to_save": ["embed_tokens"]},
    "head": {"target_modules": QV, "modules_to_save": ["lm_head"]},
    "factors on tables": {"target_modules": ["embed_tokens", "lm_head"]},
}


def folder_of_kinds(model, folder):
    """Saves an adapter of each kind, and returns its PEFT model by name."""
    wrapped = {name: trained_with_peft(model, **options) for name, options in KINDS.items()}
    for name, each in wrapped.items():
        each.save_pretrained(folder / name, save_embedding_layers=False)
    return wrapped


def peft_gradients(wrapped, output):
    """PEFT's gradients, under the names that its files have."""
    probe_loss(output).backward()
    state = wrapped.state_dict(keep_vars=True)
    grads = {
        k: t.grad if getattr(t, "grad", None) is not None else torch.zeros_like(t)
        for k, t in state.items()
    }
    grads = peft.get_peft_model_state_dict(wrapped, grads, save_embedding_layers=False)
    head, table = (
        "base_model.model.lm_head.lora_",
        "base_model.model.model.embed_tokens.lora_embedding_",
    )
    if wrapped.peft_config["default"].ensure_weight_tying and f"{head}A.weight" in grads:
        for mine, other in ("AB", "BA"):  # two parameters on one storage, each with its share
            total = grads[f"{table}{mine}"] + grads[f"{head}{other}.weight"].T
            grads[f"{table}{mine}"], grads[f"{head}{other}.weight"] = total, total.T
    return grads
