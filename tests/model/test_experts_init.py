"""Which parameters `experts=True` takes, and what the default targets say of them."""

import warnings

import pytest
import torch
from torch import nn

import lora_fx as lx
from tests.helpers.zoo import build

STACKS = ["down_proj", "gate_up_proj"]


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_experts = 3
        self.w1 = nn.Parameter(torch.randn(3, 7, 5))
        self.positions = nn.Parameter(torch.randn(1, 9, 5))
        self.conv = nn.Conv1d(5, 3, 2)
        self.conv.n_experts = 3


def stacks_of(adapter):
    return [key for key, entry in adapter.items() if entry.a.ndim == 3]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "llama4"])
def test_experts_are_added_to_the_targets(family):
    model = build(family)
    adapter = lx.init(model, experts=True, rank={"experts.down_proj": 2, "*": 3})
    named = lx.init(model, parameters=[f"experts.{name}" for name in STACKS])
    assert list(adapter) == list(named)
    assert [adapter[key].a.shape[1] for key in stacks_of(adapter)[-2:]] == [2, 3]
    assert list(lx.init(model, None, experts=True)) == stacks_of(adapter)


def test_experts_are_found_whatever_they_are_called():
    assert list(lx.init(Sparse().requires_grad_(False), None, experts=True)) == ["w1"]


def test_exclude_full_and_parameters_go_with_experts():
    model = build("mixtral")
    second = [f"model.layers.1.mlp.experts.{name}" for name in STACKS]
    assert list(lx.init(model, None, experts=True, exclude="layers.0")) == second
    assert len(lx.init(model, None, experts=True, parameters="down_proj")) == 4
    adapter = lx.init(model, None, experts=True, full="0.mlp.experts")
    assert [key for key, entry in adapter.items() if isinstance(entry, lx.Factors)] == second


def test_bad_uses_of_experts_are_refused():
    with pytest.raises(lx.TargetError, match="finds no parameter"):
        lx.init(build("llama"), experts=True)
    model = build("mixtral")
    with pytest.raises(lx.OptionError, match="parameters="):
        lx.init(model, experts="down_proj")
    with pytest.raises(lx.OptionError, match="experts get no dropout"):
        lx.init(model, None, experts=True, dora=True)
    experts = model.model.layers[1].mlp.experts
    experts.down_proj = nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn), False)
    with pytest.raises(lx.TargetError, match=r"1\.mlp\.experts\.down_proj' is quantized"):
        lx.init(model, None, experts=True)


def test_all_linear_says_once_that_it_passes_experts_over():
    model = build("qwen3_moe")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for options in ({"experts": False}, {"exclude": "experts"}, {"parameters": "down_proj"}):
            lx.init(model, **options)
        lx.init(model, "q_proj")
        lx.init(build("llama"))
    with pytest.warns(lx.LoraWarning, match="experts=True") as caught:
        adapters = [lx.init(model), lx.init(model)]
    assert [warning.filename for warning in caught] == [__file__]
    assert stacks_of(adapters[0]) == []
