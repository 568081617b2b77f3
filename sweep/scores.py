"""The check of `log_probs`, against the log-softmax of the dense model's own logits."""

import warnings

import torch
from torch.nn import functional as F

import lora_fx as lx
from lora_fx.testing import dense_model

from .checks import NotApplicable
from .outputs import require_near, run


def _scores(model, ids, **inputs):
    logits = run(model, input_ids=ids, **inputs).get("output.logits")
    if logits is None or logits.shape[:-1] != ids.shape or logits.shape[-1] <= ids.max():
        raise NotApplicable("it gives no logits for each token of its input")
    picked = (logits[:, :-1].float() / 0.7).log_softmax(-1).gather(2, ids[:, 1:, None])
    return F.pad(picked[..., 0], (1, 0))


def log_probs(s):
    """With one adapter, and with one for each row on the head alone."""
    inputs = dict(s.batch)
    ids, model = inputs.pop("input_ids", None), s.model
    if ids is None or ids.ndim != 2 or not model.can_generate() or model.config.is_encoder_decoder:
        raise NotApplicable("it is no causal language model")
    cases = [("one adapter", s.adapter(), _scores(s.dense(), ids, **inputs))]
    heads = [k for k, m in model.named_modules() if m is model.get_output_embeddings()]
    if heads and heads[0] in s.layers:
        own, on = lx.Adapter({heads[0]: s.adapter()[heads[0]]}), torch.arange(len(ids)) % 2 == 0
        alone = [_scores(m, ids, **inputs) for m in (dense_model(model, own), model)]
        cases += [
            ("by row", lx.stack([own]).select(on.long() - 1), torch.where(on[:, None], *alone))
        ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", lx.LoraWarning)
        for what, value, expected in cases:
            got = run(s.forward.log_probs, value, ids, temperature=0.7, **inputs)
            require_near(what, got, {"output": expected})
    # Holding all the logits is reported as passing slowly.
    s.forward.plan.warned_apart |= any("holds all the logits" in str(w.message) for w in caught)
