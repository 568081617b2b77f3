"""Differentially private training of an adapter (DP-SGD)."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from .._distributed.gather import is_distributed
from .._errors import OptionError, UnsupportedError
from .._integrations.opacus import poisson_batch, privacy_spent
from .._libraries import load_integrations
from .._value.adapter import Adapter, as_adapter
from .._value.validate import is_number, positive_int
from .per_example import LossFn, count_rows, per_example_grads, require_independent_rows


class Stage(NamedTuple):
    """Steps in a row that had the same settings."""

    noise_multiplier: float
    sample_rate: float
    steps: int


class PrivateState(TypedDict):
    history: list[tuple[float, float, int]]
    generator: Tensor  # its state
    device: str  # the generator's kind of device


class PrivateTraining:
    """For each of `batches(steps)`: `accumulate` its micro-batches, `finish`, step the optimizer.

    `clip`, `noise_multiplier` and `batch_size` may be changed between steps: each step is counted
    with the settings that it had. The random numbers are torch's, which are not cryptographic.

    Args:
        adapter: A trainable adapter that is not distributed.
        dataset_size: The number of examples.
        batch_size: The expected size of a Poisson batch.
        clip: The largest norm that one example's gradient may have.
        noise_multiplier: The noise's standard deviation, as a multiple of `clip`.
        generator: The source of batches and noise, on any device. By default there is one on the
            adapter's device, seeded from torch's global generator.

    Example:
        >>> layer, x = nn.Linear(4, 1).requires_grad_(False), torch.randn(100, 4)
        >>> adapter, forward = lx.init(layer), lx.functional(layer)
        >>> private = lx.PrivateTraining(
        ...     adapter, dataset_size=100, batch_size=10, clip=1.0, noise_multiplier=1.1
        ... )
        >>> for indices in private.batches(steps=2):
        ...     private.accumulate(lambda a, x: forward(a, x)[:, 0] ** 2, x[indices])
        ...     private.finish()  # and then optimizer.step()
        >>> round(private.epsilon(delta=1e-3), 1)
        1.1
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
        self.adapter, self.dataset_size, self.batch_size = adapter, dataset_size, batch_size
        self.clip, self.noise_multiplier, self.generator = clip, noise_multiplier, generator
        self._require_valid_settings()
        if generator is not None and not isinstance(generator, torch.Generator):
            raise OptionError(f"generator must be None or a torch.Generator, got {generator!r}")
        trained = list(as_adapter(adapter).parameters())
        if any(map(is_distributed, trained)):
            raise UnsupportedError("private training runs in one process: pass a plain adapter")
        if not any(t.requires_grad for t in trained) or not all(t.is_leaf for t in trained):
            raise OptionError(
                "the adapter must be trainable: use adapter.detach().requires_grad_()"
            )
        self._sums = [
            torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in trained
        ]
        self._checked = False
        self._history: list[Stage] = []
        self._drawn_rates: deque[float] = deque()  # of the batches that no step has finished yet
        self._largest_clip = 0.0  # among the gradients in the sums

    def __setstate__(self, state: dict[str, object]) -> None:
        load_integrations()
        vars(self).update({"_history": [], "_drawn_rates": deque(), "_largest_clip": 0.0} | state)
        self._count(vars(self).pop("steps", 0), self._rate())  # release 0.1 kept only this count

    def _require_valid_settings(self) -> None:
        size, clip, noise = self.batch_size, self.clip, self.noise_multiplier
        if positive_int("batch_size", size) > positive_int("dataset_size", self.dataset_size):
            raise OptionError(f"batch_size {size} is more than dataset_size {self.dataset_size}")
        if not (is_number(clip) and clip > 0 and is_number(noise) and noise >= 0):
            raise OptionError(
                f"need clip > 0 and noise_multiplier >= 0, got {clip!r} and {noise!r}"
            )

    def _rate(self) -> float:
        return self.batch_size / self.dataset_size

    def _count(self, steps: int, rate: float) -> None:
        settings = float(self.noise_multiplier), float(rate)
        if self._history and self._history[-1][:2] == settings:
            steps += self._history.pop().steps
        if steps:
            self._history.append(Stage(*settings, steps))

    def _random(self) -> torch.Generator:
        if self.generator is None:
            self.generator = torch.Generator(self._sums[0].device)
            self.generator.manual_seed(_seed(torch.randint(2**62, (4,), device="cpu"), self.steps))
        return self.generator

    @property
    def steps(self) -> int:
        """The number of finished steps.

        Setting it counts any further steps at the present settings, and reseeds the generator so
        that a resumed run repeats no batch and no noise. `load_state_dict` resumes exactly.
        """
        return sum(stage.steps for stage in self._history)

    @steps.setter
    def steps(self, steps: int) -> None:
        steps = positive_int("steps", steps) if steps != 0 else 0
        if steps == self.steps:
            return
        old, self._history = self._history, []
        for stage in old:
            if self.steps < steps:
                self._history.append(stage._replace(steps=min(stage.steps, steps - self.steps)))
        self._count(steps - self.steps, self._rate())
        if self.generator is not None:
            self.generator.manual_seed(_seed(self.generator.get_state(), steps))

    def batches(self, steps: int) -> "Batches":
        """Draw Poisson batches. Epsilon holds only for these, each used in one step.

        Args:
            steps: How many batches to draw.

        Returns:
            An iterable of lists of indices into the dataset. Some lists may be empty.
        """
        return Batches(self._draw, positive_int("steps", steps) if steps != 0 else 0)

    def _draw(self) -> list[int]:
        self._require_valid_settings()
        indices = poisson_batch(self.dataset_size, self._rate(), self._random())
        self._drawn_rates.append(self._rate())
        return indices

    def accumulate(self, loss_fn: LossFn, *batch: object) -> None:
        """Add a micro-batch's gradients, each clipped to norm `clip`. An empty one adds nothing.

        Args:
            loss_fn: As for `lx.per_example_grads`: it returns one loss for each row.
            *batch: Its arguments after the adapter.
        """
        self._require_valid_settings()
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
        self._largest_clip = max(self._largest_clip, self.clip)
        with torch.autocast(norms.device.type, enabled=False):
            for total, grad in zip(self._sums, grads, strict=True):
                total += torch.tensordot(factors.to(grad), grad, dims=1)

    def finish(self) -> None:
        """Set each `.grad` to (clipped sum + noise) / batch_size, and count one step."""
        self._require_valid_settings()
        # A setting may have changed since the batch was drawn or clipped: go by the less private.
        deviation = self.noise_multiplier * max(self.clip, self._largest_clip)
        rate = max(self._rate(), self._drawn_rates.popleft() if self._drawn_rates else 0)
        generator = self._random()
        self._count(1, rate)
        for tensor, total in zip(self.adapter.parameters(), self._sums, strict=True):
            if tensor.requires_grad:
                noise = torch.randn(
                    total.shape, generator=generator, dtype=total.dtype, device=generator.device
                )
                noisy = total + noise.to(total.device) * deviation
                tensor.grad = (noisy / self.batch_size).to(tensor.dtype)
        self._drop_sums()

    def _drop_sums(self) -> None:
        self._largest_clip = 0.0
        for total in self._sums:
            total.zero_()

    def epsilon(self, delta: float) -> float:
        """The privacy that the finished steps have spent, by Rényi accounting.

        Args:
            delta: The probability with which the guarantee may fail.
        """
        if not (is_number(delta) and 0 < delta < 1):
            raise OptionError(f"delta must be between 0 and 1, got {delta!r}")
        return privacy_spent(self._history, delta)

    def state_dict(self) -> PrivateState:
        """The finished steps' settings and the random state, to save between two steps.

        Keep it as secret as the data: the noise can be worked out from it.
        """
        generator = self._random()
        history = [
            (stage.noise_multiplier, stage.sample_rate, stage.steps) for stage in self._history
        ]
        device = generator.device.type
        return {"history": history, "generator": generator.get_state(), "device": device}

    def load_state_dict(self, state: PrivateState) -> None:
        """Go on from a saved state. The settings stay those that this object was given.

        Args:
            state: What `state_dict` returned, with a generator on the same kind of device.
        """
        generator = self._random()
        try:
            history = [Stage(float(s), float(q), int(n)) for s, q, n in state["history"]]
            if state["device"] != generator.device.type:
                raise ValueError(f"pass generator=torch.Generator({state['device']!r})")
            generator.set_state(state["generator"].cpu())
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise OptionError(
                "expected the state_dict of a PrivateTraining whose generator was on "
                f"{generator.device.type}: {error!r}"
            ) from error
        self._history = history
        self._drawn_rates.clear()
        self._drop_sums()


class Batches:
    """A number of batches, each drawn when it is asked for. It serves as a `batch_sampler`."""

    def __init__(self, draw: Callable[[], list[int]], steps: int) -> None:
        self._draw, self.steps = draw, steps

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        return (self._draw() for _ in range(self.steps))


def _seed(entropy: Tensor, steps: int) -> int:
    """A seed that differs with the number of steps, though a resumed program seeds as before."""
    digest = hashlib.sha256(f"{entropy.tolist()} {steps}".encode()).digest()
    return int.from_bytes(digest[:8])
