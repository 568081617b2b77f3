"""Opacus: Poisson sampling and the accounting of privacy. Its own training hooks are refused."""

from collections.abc import Callable, Sequence

import torch

from .._errors import require
from .._model.libraries import ModelLibrary


def poisson_batch(dataset_size: int, rate: float, generator: torch.Generator) -> list[int]:
    samplers = require("opacus.utils.uniform_sampler", "privacy", "Poisson sampling")
    sampler = samplers.UniformWithReplacementSampler(
        num_samples=dataset_size, sample_rate=rate, generator=generator, steps=1
    )
    # The sampler draws on the default device, and torch refuses a generator of any other.
    with torch.device(generator.device):
        (indices,) = sampler
    return list(indices)


def privacy_spent(history: Sequence[tuple[float, float, int]], delta: float) -> float:
    """Epsilon after these stages. Each is a noise multiplier, a sampling rate and its steps."""
    accountant = require("opacus.accountants", "privacy", "privacy accounting").RDPAccountant()
    accountant.history = list(history)
    return float(accountant.get_epsilon(delta))


class Opacus(ModelLibrary):
    def hook_refusal(self, hook: Callable[..., object]) -> str | None:
        if not str(getattr(hook, "__module__", "")).startswith("opacus."):
            return None
        return (
            "Opacus takes per-example gradients from the input and output of each module that it "
            "trains, and an adapter's factors are no such module. Train with lx.PrivateTraining, "
            "which uses Opacus's sampler and accountant, or call lx.per_example_grads"
        )
