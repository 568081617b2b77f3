"""One request's way to choose tokens.

The engine's own processors for each request have no temperature of 0 and no seed, give no
alternatives, and sort the vocabulary for every row of a step if one row has a `top_p`.
"""

import random

from torch import Tensor

_COLD = 1e-5  # below this temperature, the likeliest token is taken


class Sampling:
    """It notes log-probabilities if `top` is not None: the model's own, before the temperature."""

    def __init__(self, temperature: float, top_p: float, top: int | None, seed: str | None) -> None:
        self._temperature, self._top_p, self._top = temperature, top_p, top
        self._draw = random.Random(seed)
        # For each new token: itself and then the likeliest, each with its log-probability.
        self.logprobs: list[list[tuple[int, float]]] = []

    def is_needed(self) -> bool:
        """If not, the engine's greedy choice is right."""
        return self._temperature >= _COLD or self._top is not None

    def __call__(self, logits: Tensor) -> Tensor:
        token = logits.argmax() if self._temperature < _COLD else self._sample(logits)
        if self._top is not None:
            scores = logits.log_softmax(0).clamp(min=-9999)  # JSON has no infinity
            ids = [int(token), *scores.topk(min(self._top, len(scores))).indices.tolist()]
            self.logprobs.append(list(zip(ids, scores[ids].tolist(), strict=True)))
        return token

    def _sample(self, logits: Tensor) -> Tensor:
        weights, order = ((logits - logits.max()) / self._temperature).softmax(0), None
        if self._top_p < 1:
            weights, order = weights.sort(descending=True)
        totals = weights.cumsum(0)
        # The nucleus ends with the token that takes the total to top_p.
        mass = totals[-1] if order is None else totals[(totals[:-1] < self._top_p).sum()]
        place = (totals < mass * (1 - self._draw.random())).sum()
        return place if order is None else order[place]
