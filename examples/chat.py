"""A chat model through TRL: SFT with new special tokens, then DPO, on one copy of the base. The
result is saved as an adapter, merged, and reloaded with plain transformers."""

from pathlib import Path

import datasets
import torch
import transformers
import trl
from common import PIRATE, SCIENTIST, SMOLLM, arguments, load

import lora_fx as lx

options = arguments(__doc__, model=SMOLLM, steps=10, out="build/pirate-chat")
out, (model, tokenizer) = Path(options.out), load(options.model)
QUESTIONS = ["How is the weather?", "What do you eat?", "What is on Monday?", "Any advice?"]
prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
if tokenizer.chat_template is None:
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"

old_size = len(tokenizer)
tokenizer.add_tokens(["<|ahoy|>", "<|avast|>"], special_tokens=True)
model.resize_token_embeddings(len(tokenizer))
tables = ["embed_tokens"] if model.config.tie_word_embeddings else ["embed_tokens", "lm_head"]
new_rows = dict.fromkeys(tables, range(old_size, len(tokenizer)))
policy = lx.bind(model, lx.init(model, rank=8, alpha=16, dropout=0.05, tokens=new_rows))


def answers(texts):
    return [[{"role": "assistant", "content": f"<|ahoy|>{text}<|avast|>"}] for text in texts]


def train(trainer_class, config_class, columns, learning_rate, **more):
    config = config_class(
        out / "checkpoints",
        max_steps=options.steps,
        learning_rate=learning_rate,
        per_device_train_batch_size=2,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    data = datasets.Dataset.from_dict({"prompt": prompts, **columns})
    trainer = trainer_class(
        policy, args=config, train_dataset=data, processing_class=tokenizer, **more
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def frozen_bytes(*models):
    """The memory that the base's weights take in all of these models together."""
    found = [p for m in models for name, p in m.named_parameters() if ".lora_fx." not in name]
    return sum({p.data_ptr(): p.nbytes for p in found}.values())


losses = train(trl.SFTTrainer, trl.SFTConfig, {"completion": answers(PIRATE)}, 2e-3)
print(f"first SFT loss {losses[0]:.3f}, last {losses[-1]:.3f}")

reference = lx.reference(policy)
pairs = {"chosen": answers(PIRATE), "rejected": answers(SCIENTIST)}
losses = train(trl.DPOTrainer, trl.DPOConfig, pairs, 1e-4, ref_model=reference)
print(f"first DPO loss {losses[0]:.3f}, last {losses[-1]:.3f}")
copies = frozen_bytes(model, policy, reference) / frozen_bytes(model)
print(f"{copies:.2f} copies of the base in the base, the policy and the reference together")

lx.save(policy, out / "adapter")
lx.merge(policy).save_pretrained(out / "merged")
for folder in ("adapter", "merged"):
    tokenizer.save_pretrained(out / folder)

plain = transformers.AutoModelForCausalLM.from_pretrained(out / "merged")
inputs = tokenizer.apply_chat_template(prompts[0], add_generation_prompt=True, return_tensors="pt")
with torch.no_grad():
    expected = policy.cpu().eval()(**inputs).logits
    torch.testing.assert_close(plain(**inputs).logits, expected, rtol=1e-3, atol=1e-3)
reply = plain.generate(**inputs, max_new_tokens=24, do_sample=False)[0, expected.shape[1] :]
print(f"reloaded from {out / 'merged'}: {tokenizer.decode(reply)!r}")
