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
