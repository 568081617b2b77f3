"""Writes tests/fixtures/torchtune with the real torchtune, which needs an environment of its own:

pip install torchtune==0.6.1 torchao==0.11.0
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torchtune.models import convert_weights, llama2
from torchtune.modules.peft import get_adapter_state_dict

folder = Path(__file__).parents[1] / "fixtures" / "torchtune"
heads = {"num_heads": 4, "num_kv_heads": 2, "dim": 16}
expected = {"input_ids": torch.tensor([[5, 9, 33, 7, 21]])}
for variant in ("lora", "dora"):
    torch.manual_seed(0)
    model = llama2.lora_llama2(
        ["q_proj", "k_proj", "v_proj", "output_proj"],
        apply_lora_to_mlp=True,
        vocab_size=61,
        num_layers=1,
        num_heads=4,
        num_kv_heads=2,
        embed_dim=16,
        intermediate_dim=24,
        max_seq_len=16,
        norm_eps=1e-6,
        lora_rank=3,
        lora_alpha=5,
        use_dora=variant == "dora",
    ).eval()
    state = model.state_dict()
    for key in sorted(state):
        seed = torch.Generator().manual_seed(sum(key.encode()))
        state[key].copy_(
            0.3 * torch.randn(state[key].shape, generator=seed) + (state[key].ndim == 1)
        )
    adapter = get_adapter_state_dict(state)
    export = folder / f"{variant}_export"
    export.mkdir(parents=True, exist_ok=True)
    torch.save(adapter, folder / f"{variant}.pt")
    exported = convert_weights.tune_to_peft_adapter_weights(adapter, **heads)
    save_file(exported, export / "adapter_model.safetensors")
    targets = ["q_proj", "k_proj", "v_proj", "output_proj", "w1", "w2", "w3"]
    config = {"r": 3, "lora_alpha": 5, "target_modules": targets, "peft_type": "LORA"}
    config = convert_weights.tune_to_peft_adapter_config(config)
    (export / "adapter_config.json").write_text(json.dumps(config) + "\n")
    expected[variant] = model(expected["input_ids"]).detach()
base = {key: value for key, value in state.items() if key not in adapter}
save_file(convert_weights.tune_to_hf(base, **heads), folder / "base.safetensors")
save_file(expected, folder / "expected.safetensors")
