"""Seeded rollouts, and examples/rl.py on a tiny model that has two tokens for each tenant."""

import re

import pytest
import tokenizers
import torch
import transformers

import lora_fx as lx
from lora_fx.testing import assert_near
from tests.helpers.zoo import build
from tests.integrations.transformers.test_batching import PATIENCE, Server, prompt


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


def test_a_seeded_request_draws_the_same_tokens_in_any_company():
    server = Server()

    def tokens(*seeds):
        requests = [server.add("0", prompt(5), seed=seed) for seed in seeds]
        results = [server.manager.get_result(timeout=PATIENCE) for _ in seeds]
        done = {result.request_id: result.generated_tokens for result in results}
        return [done[request] for request in requests]

    with server.running({"do_sample": True}):
        (alone,), (_, beside, other) = tokens(1), tokens(None, 1, 2)
        with pytest.raises(lx.OptionError, match="seed must be"):
            tokens(-1)
    assert alone == beside != other
