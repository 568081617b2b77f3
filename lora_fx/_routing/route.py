"""`Route`: everything about one call that its adapted layers share."""

from collections.abc import Callable

import torch
from torch import Tensor

from .choice import Choice, trains
from .kernels import dispatch


class Route:
    """With no `choice`, one adapter is on for the whole batch.

    Args:
        choice: Which slot each span takes. The spans are flattened, row after row.
        slots: The length of the slot axis of the adapter's tensors, or 0 if they have none.
        extent: Of shape (rows,) or (rows, tokens) if anything differs by those. It is a tensor
            because Dynamo would compile a block again for each new value of a plain number.
    """

    wants_gradients = False  # whether the caller expects gradients for the adapter
    generating = False  # in `generate`, where each row may have become several beams
    beams = 1  # how many, in the step that is running, if the model says
    rows_equal_tokens = False  # whether the first two axes of the call's input have one size
    # Gives the tokens that reach the output head: the last so many, those at some indices, or all.
    kept: Callable[[], int | Tensor | None] | None = None

    def __init__(
        self, choice: Choice | None = None, slots: int = 0, extent: Tensor | None = None
    ) -> None:
        self.choice, self.slots, self.extent = choice, slots, extent
        self.stacked = slots > 0
        self._copies: dict[torch.device, Choice] = {}

    @property
    def by_token(self) -> bool:
        return self.extent is not None and self.extent.ndim == 2

    def send_to(self, device: torch.device) -> None:
        """Copy the choice to a layer's device, unless an earlier layer has."""
        if self.choice is not None and device not in self._copies:
            choice = self._copies[device] = self.choice.to(device)
            trains_by_token = self.by_token and choice.slots_differ and torch.is_grad_enabled()
            if trains_by_token and not dispatch.are_expected(device):  # the kernels do not sort
                choice.sort(self.slots)

    def choice_on(self, device: torch.device) -> Choice:
        return Choice() if self.choice is None else self._copies[device]

    def leaders(self) -> list[int]:
        """For each span, the first span that makes the same choice. This waits for the device."""
        choice = self.choice
        assert choice is not None
        assert self.extent is not None
        count, strength, on = self.extent.numel(), choice.strength, choice.any_on
        # Strengths that learn each need a gradient of their own, even where they are equal.
        if (self.stacked and choice.ids is None) or (strength is not None and trains(strength)):
            return list(range(count))
        parts = [t for t in (choice.ids, choice.on, strength) if t is not None]
        table = [t.reshape(count, -1).cpu().double() for t in parts if t.ndim > choice.mixed]
        choices = torch.cat(table, 1) if table else torch.zeros(count, 1)
        if on is not None:
            choices = choices.where(on.cpu().reshape(-1, 1), -1)
        firsts: dict[tuple[float, ...], int] = {}
        return [firsts.setdefault(tuple(row), span) for span, row in enumerate(choices.tolist())]

    def of_span(self, span: int) -> "Route":
        """The route on which the whole batch makes the choice of this span."""
        assert self.choice is not None
        assert self.extent is not None
        choice = self.choice.map_spans(lambda values: values[span])
        if self.stacked and choice.ids is None:
            choice.ids = torch.tensor(span, device=self.extent.device)
        route = Route(choice, self.slots)
        route.wants_gradients, route.generating = self.wants_gradients, self.generating
        return route

    def rearranged(self, rearrange: Callable[[Tensor], Tensor]) -> "Route":
        """A route by token, with `rearrange` applied to each of its (rows, tokens, ...) tensors."""
        assert self.choice is not None
        assert self.extent is not None
        shape, extent = self.extent.shape, rearrange(self.extent)

        def flat(values: Tensor) -> Tensor:
            values = rearrange(values.unflatten(0, shape))
            return values.flatten(0, 1) if extent.ndim == 2 else values

        route = Route(self.choice.map_spans(flat), self.slots, extent if extent.ndim else None)
        route._copies = {device: choice.map_spans(flat) for device, choice in self._copies.items()}
        route.wants_gradients, route.generating = self.wants_gradients, self.generating
        return route

    def at_head(self) -> "Route":
        """The route of the tokens that reach the output head."""
        kept = None if self.kept is None else self.kept()
        if kept is None:
            return self
        if isinstance(kept, Tensor):
            return self.rearranged(lambda values: values[:, kept.to(values.device)])
        return self.rearranged(lambda values: values[:, -kept:])
