"""examples/rl.py, on a tiny model that has a token or two for each tenant."""

import re

import tokenizers
import torch
import transformers

from lora_fx.testing import assert_near
from tests.helpers.zoo import build


def test_rewards_rise_and_a_run_resumes_exactly(run, tmp_path):
    words = {word: i for i, word in enumerate("ab47KX:-")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    model = build("llama", vocab_size=len(words), num_hidden_layers=1, initializer_range=0.3)
    model.save_pretrained(tmp_path)

    def steps(count, folder):
        options = f"--steps {count} --lr 2e-2 --tokens 2".split()
        text = run("rl", "--model", str(tmp_path), "--out", str(tmp_path / folder), *options)
        shown = re.findall(r"^step +\d+:(.*)", text, re.MULTILINE)
        lines = [re.findall(r"\d[-+.\de]+", line) for line in shown]
        figures = torch.tensor([[*map(float, line)] for line in lines])
        return figures[:, :3], figures[:, 3], torch.load(tmp_path / folder / "state.pt")

    rewards, gaps, whole = steps(10, "whole")
    assert (rewards[-3:].mean(0) > rewards[:3].mean(0) + 0.1).all()
    assert gaps.max() < 1e-4
    before, (after, _, resumed) = steps(2, "parts")[0], steps(10, "parts")
    assert torch.equal(torch.cat([before, after]), rewards)
    assert_near(resumed["adapters"], whole["adapters"], 0)
