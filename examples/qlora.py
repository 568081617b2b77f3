"""Train on a quantized base and merge: --scheme nf4 or llm-int8 (bitsandbytes), int8 (torchao)."""

import tempfile

import torch
import transformers
from common import PIRATE, PROMPT, SMOLLM, arguments, continuations, encode, fit, load, row_losses

import lora_fx as lx

options = arguments(__doc__, SMOLLM, steps=15, scheme="nf4")
if options.scheme == "int8":
    from torchao.quantization import Int8WeightOnlyConfig

    config = transformers.TorchAoConfig(Int8WeightOnlyConfig())
elif options.scheme == "llm-int8":
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
else:
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

plain, tokenizer = load(options.model)
with tempfile.TemporaryDirectory() as folder:  # only so that --model tiny has files to load
    plain.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
model.train().requires_grad_(False)

adapter, forward, batch = lx.init(model), lx.functional(model), encode(tokenizer, PIRATE)
fit(
    adapter.parameters(),
    lambda: row_losses(forward, adapter, *batch).mean(),
    options.steps,
    options.scheme,
)

with tempfile.TemporaryDirectory() as folder:
    lx.merge(model, adapter, dequantize=True).save_pretrained(folder)
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder)  # needs no quantizer


@torch.no_grad()
def logit_error(candidate):
    """The mean distance from the logits of the quantized model with its adapter."""
    ids, mask = batch
    expected = forward(adapter, ids, attention_mask=mask).logits
    return (candidate(ids, attention_mask=mask).logits - expected)[mask.bool()].abs().mean()


print(f"merged into the dequantized model: mean logit error {logit_error(merged):.1e}")
print(f"merged into the original model: {logit_error(lx.merge(plain, adapter)):.1e}")
print(continuations(merged, tokenizer, [PROMPT]))
