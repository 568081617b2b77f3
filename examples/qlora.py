"""Train on a quantized base: --scheme nf4 (bitsandbytes) or int8 (torchao)."""

import tempfile

import torch
import transformers
from common import PIRATE, PROMPT, SMOLLM, arguments, continuations, encode, fit, load, row_losses

import lora_fx as lx

options = arguments(__doc__, SMOLLM, steps=15, scheme="nf4")
if options.scheme == "int8":
    from torchao.quantization import Int8WeightOnlyConfig

    config = transformers.TorchAoConfig(Int8WeightOnlyConfig())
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
print("quantized:", continuations(lx.bind(model, adapter).eval(), tokenizer, [PROMPT]))
print("merged into the plain model:", continuations(lx.merge(plain, adapter), tokenizer, [PROMPT]))
