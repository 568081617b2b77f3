"""Which tokens a call of a transformers model runs on, and each step of its `generate`."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, cast

from torch import Tensor, nn

from ..._call.routing import KEPT, MAIN_INPUT
from ..._call.steps import BEFORE_STEP, STEP_ROWS, Method, Steps
from ..._errors import RowError
from ..._model.tree import is_a

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MAIN_INPUTS = ("inputs_embeds", "input_ids", "inputs", "pixel_values", "input_features")
_PREPARE = "prepare_inputs_for_generation"


@MAIN_INPUT.register
def _main_input(kwargs: Mapping[str, object]) -> Tensor | None:
    given = [x for x in map(kwargs.get, _MAIN_INPUTS) if isinstance(x, Tensor)]
    return given[0] if given else None


@KEPT.register
def _logits_to_keep(kwargs: Mapping[str, object]) -> int | Tensor | None:
    kept = kwargs.get("logits_to_keep")
    return kept if isinstance(kept, Tensor) or (isinstance(kept, int) and kept != 0) else None


@BEFORE_STEP.register
def _before_step(model: nn.Module, steps: Steps) -> tuple[str, Method] | None:
    """Every way of decoding hands this method the sequence so far, outside any compiled step."""
    if not is_a(model, "transformers", "GenerationMixin"):
        return None
    prepare: Callable[..., dict[str, object]] = getattr(model, _PREPARE)
    if cast("PreTrainedModel", model).config.is_encoder_decoder:
        return _PREPARE, prepare  # the choice is for the encoder, which runs once on the prompt
    unseen = 0  # the tokens of a prompt that came as embeddings, and so are not in the sequence

    @functools.wraps(prepare)
    def prepared(input_ids: Tensor, *args: object, **kwargs: object) -> dict[str, object]:
        nonlocal unseen
        inputs = prepare(input_ids, *args, **kwargs)
        x, so_far = cast(Tensor, _main_input(inputs)), input_ids.shape[1]
        if not steps.end and x.is_floating_point():
            unseen = max(steps.length - so_far, 0)
        if so_far + unseen < steps.length:
            raise RowError(
                f"the choice is for a prompt of {steps.length} tokens, but a step of generate has "
                f"only {so_far}: leave out prefill_chunk_size, or choose for each row"
            )
        steps.move(so_far + unseen, x, inputs)
        return inputs

    return _PREPARE, prepared


@STEP_ROWS.register
def _step_rows(model: nn.Module, report: Callable[[int], None]) -> tuple[str, Method] | None:
    if not is_a(model, "transformers", "GenerationMixin"):
        return None
    prepare: Method = getattr(model, _PREPARE)

    @functools.wraps(prepare)
    def prepared(*args: object, **kwargs: object) -> object:
        if isinstance(sequence := args[0] if args else kwargs.get("input_ids"), Tensor):
            report(len(sequence))
        return prepare(*args, **kwargs)

    return _PREPARE, prepared
