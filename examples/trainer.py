"""Train with transformers' Trainer and LoRA+, then open the checkpoint that it wrote."""

import tempfile

import torch
import transformers
from common import PIRATE, PROMPT, arguments, continuations, load

import lora_fx as lx

options = arguments(__doc__)
model, tokenizer = load(options.model)
bound = lx.bind(model, lx.init(model, dropout=0.05))
optimizer = torch.optim.AdamW(lx.parameter_groups(bound, lr=5e-4, b_ratio=16))

with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        logging_steps=10,
        report_to=[],
    )
    transformers.Trainer(
        bound,
        settings,
        train_dataset=[tokenizer(text) for text in PIRATE],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        optimizers=(optimizer, None),
    ).train()
    adapter = lx.load(f"{folder}/checkpoint-{options.steps}", model)

print(adapter, continuations(lx.bind(model, adapter), tokenizer, [PROMPT]))
