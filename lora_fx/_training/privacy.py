"""Differentially private training of an adapter (DP-SGD)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._distributed.gather import is_distributed
from .._errors import OptionError, UnsupportedError, require
from .._value.adapter import Adapter, as_adapter
from .._value.validate import is_number, positive_int
from .per_example import LossFn, count_rows, per_example_grads, require_independent_rows


class PrivateTraining:
    """For each of `batches(steps)`: `accumulate` its micro-batches, `finish`, step the optimizer.

    `batch_size` is the expected size of a Poisson batch. `steps` counts the finished steps; restore
    it when resuming. Noise comes from `generator` or torch's own, which is not cryptographic.
    """

    def __init__(
        self,
        adapter: Adapter,
        *,
        dataset_size: int,
        batch_size: int,
        clip: float,
        noise_multiplier: float,
        generator: torch.Generator | None = None,
    ) -> None:
        if positive_int("batch_size", batch_size) > positive_int("dataset_size", dataset_size):
            raise OptionError(f"batch_size {batch_size} is more than dataset_size {dataset_size}")
        if not (
            is_number(clip) and clip > 0 and is_number(noise_multiplier) and noise_multiplier >= 0
        ):
            raise OptionError(
                f"need clip > 0 and noise_multiplier >= 0, got {clip!r} and {noise_multiplier!r}"
            )
        trained = list(as_adapter(adapter).parameters())
        if any(map(is_distributed, trained)):
            raise UnsupportedError("private training runs in one process: pass a plain adapter")
        if not any(t.requires_grad for t in trained) or not all(t.is_leaf for t in trained):
            raise OptionError(
                "the adapter must be trainable: use adapter.detach().requires_grad_()"
            )
        self.adapter, self.dataset_size, self.batch_size = adapter, dataset_size, batch_size
        self.clip, self.noise_multiplier, self.generator = clip, noise_multiplier, generator
        self.steps = 0
        self._sums = [
            torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in trained
        ]
        self._checked = False

    def batches(self, steps: int) -> Iterable[list[int]]:
        """The indices of each step's examples, by Opacus's Poisson sampler. Some may be empty."""
        samplers = require("opacus.utils.uniform_sampler", "privacy", "Poisson sampling")
        rate = self.batch_size / self.dataset_size
        sampler: Iterable[list[int]] = samplers.UniformWithReplacementSampler(
            num_samples=self.dataset_size, sample_rate=rate, generator=self.generator, steps=steps
        )
        return sampler

    def accumulate(self, loss_fn: LossFn, *batch: Any) -> None:
        """Add a micro-batch's gradients, each clipped to norm `clip`. An empty one adds nothing."""
        if not self._checked and count_rows(batch) > 1:
            require_independent_rows(loss_fn, self.adapter, *batch)
            self._checked = True
        found = per_example_grads(loss_fn, self.adapter, *batch).parameters()
        grads = [g.to(total.dtype) for g, total in zip(found, self._sums, strict=True)]
        norms = torch.stack(
            [g[..., None].flatten(1).norm(dim=1).to(grads[0].device) for g in grads]
        ).norm(dim=0)
        if not norms.isfinite().all():
            raise UnsupportedError("an example's gradient is not finite, so it cannot be clipped")
        factors = (self.clip / (norms + 1e-6)).clamp(max=1)
        with torch.autocast(norms.device.type, enabled=False):
            for total, grad in zip(self._sums, grads, strict=True):
                total += torch.tensordot(factors.to(grad), grad, dims=1)

    def finish(self) -> None:
        """Set each `.grad` to (clipped sum + noise) / batch_size, and count one step."""
        for tensor, total in zip(self.adapter.parameters(), self._sums, strict=True):
            if tensor.requires_grad:
                noisy = total + self._noise(total) * (self.noise_multiplier * self.clip)
                tensor.grad = (noisy / self.batch_size).to(tensor.dtype)
            total.zero_()
        self.steps += 1

    def _noise(self, like: Tensor) -> Tensor:
        device = like.device if self.generator is None else self.generator.device
        return torch.randn(
            like.shape, generator=self.generator, dtype=like.dtype, device=device
        ).to(like)

    def epsilon(self, delta: float) -> float:
        """The privacy spent so far, by Opacus's RDP accountant."""
        if not (is_number(delta) and 0 < delta < 1):
            raise OptionError(f"delta must be between 0 and 1, got {delta!r}")
        accountant = require("opacus.accountants", "privacy", "privacy accounting").RDPAccountant()
        for _ in range(self.steps):
            accountant.step(
                noise_multiplier=self.noise_multiplier,
                sample_rate=self.batch_size / self.dataset_size,
            )
        return float(accountant.get_epsilon(delta))
