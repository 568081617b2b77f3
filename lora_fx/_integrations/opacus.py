"""Opacus: Poisson sampling and the accounting of privacy. Its own training hooks are refused."""

from collections.abc import Callable, Sequence

import torch

from .._bind.slots import HOOK_REFUSAL
from .._errors import require
from .._training.privacy import Stage, poisson_batch, privacy_spent


@poisson_batch.register
def _poisson_batch(dataset_size: int, rate: float, generator: torch.Generator) -> list[int]:
    samplers = require("opacus.utils.uniform_sampler", "privacy", "Poisson sampling")
    sampler = samplers.UniformWithReplacementSampler(
        num_samples=dataset_size, sample_rate=rate, generator=generator, steps=1
    )
    # The sampler draws on the default device, and torch refuses a generator of any other.
    with torch.device(generator.device):
        (indices,) = sampler
    return list(indices)


@privacy_spent.register
def _privacy_spent(history: Sequence[Stage], delta: float) -> float:
    accountant = require("opacus.accountants", "privacy", "privacy accounting").RDPAccountant()
    accountant.history = list(history)  # it keeps the same three fields for each stage
    return float(accountant.get_epsilon(delta))


@HOOK_REFUSAL.register
def _refuse_grad_sample_hook(hook: Callable[..., object]) -> str | None:
    if not str(getattr(hook, "__module__", "")).startswith("opacus."):
        return None
    return (
        "Opacus takes per-example gradients from the input and output of each module that it "
        "trains, and an adapter's factors are no such module. Train with lx.PrivateTraining, "
        "which uses Opacus's sampler and accountant, or call lx.per_example_grads"
    )
