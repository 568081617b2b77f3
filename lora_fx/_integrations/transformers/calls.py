"""How a transformers model is called: its arguments, and each step of its `generate`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

from torch import Tensor, nn

from ..._call.conventions import CallConvention, Kwargs, Method
from ..._call.layer import Layer
from ..._errors import RowError, UnsupportedError
from ..._model.tree import is_a, unwrap
from ..._routing.steps import Steps
from ..._torch.constant import class_constant
from ..._value.selection import Selection
from .experts import experts_layer_class

_MAIN_INPUTS = ("inputs_embeds", "input_ids", "inputs", "pixel_values", "input_features")
_PREPARE = "prepare_inputs_for_generation"


@class_constant
def _swallows_keywords(cls: type[nn.Module]) -> bool:
    """transformers' own forwards take any keyword. Someone else's may have a use for it."""
    return str(cls.forward.__module__).startswith("transformers.")


class TransformersCalls(CallConvention):
    def main_input(self, kwargs: Mapping[str, object]) -> Tensor | None:
        given = [x for x in map(kwargs.get, _MAIN_INPUTS) if isinstance(x, Tensor)]
        return given[0] if given else None

    def kept_tokens(self, kwargs: Mapping[str, object]) -> int | Tensor | None:
        kept = kwargs.get("logits_to_keep")
        return kept if isinstance(kept, Tensor) or (isinstance(kept, int) and kept != 0) else None

    def steer(self, model: nn.Module, selection: Selection | None, kwargs: Kwargs) -> None:
        if kwargs.get("adapter_names") is not None and _swallows_keywords(type(unwrap(model))):
            raise UnsupportedError(
                "adapter_names= is PEFT's, and this model would ignore it: run or bind "
                "lx.stack({name: adapter}).select(names), with None for a row of the base"
            )

    def layer_class(self, cls: type) -> type[Layer] | None:
        return experts_layer_class(cls)

    def follow_tokens(self, model: Any, steps: Steps) -> tuple[str, Method] | None:
        """Every way of decoding hands this method the sequence so far, outside any graph."""
        if not is_a(model, "transformers", "GenerationMixin"):
            return None
        prepare: Callable[..., Kwargs] = getattr(model, _PREPARE)
        if model.config.is_encoder_decoder:
            return _PREPARE, prepare  # the choice is for the encoder, which runs once on the prompt
        unseen = 0  # the tokens of a prompt that came as embeddings, and so are not in the sequence

        @functools.wraps(prepare)
        def prepared(input_ids: Tensor, *args: object, **kwargs: object) -> Kwargs:
            nonlocal unseen
            inputs = prepare(input_ids, *args, **kwargs)
            x, so_far = cast(Tensor, self.main_input(inputs)), input_ids.shape[1]
            if not steps.end and x.is_floating_point():
                unseen = max(steps.length - so_far, 0)
            if so_far + unseen < steps.length:
                raise RowError(
                    f"the choice is for a prompt of {steps.length} tokens, but a step of generate "
                    f"has only {so_far}: leave out prefill_chunk_size, or choose for each row"
                )
            steps.move(so_far + unseen, x, functools.partial(self.kept_tokens, inputs))
            return inputs

        return _PREPARE, prepared

    def follow_rows(self, model: Any, report: Callable[[int], None]) -> tuple[str, Method] | None:
        if not is_a(model, "transformers", "GenerationMixin"):
            return None
        prepare: Method = getattr(model, _PREPARE)

        @functools.wraps(prepare)
        def prepared(*args: object, **kwargs: object) -> object:
            if isinstance(sequence := args[0] if args else kwargs.get("input_ids"), Tensor):
                report(len(sequence))
            return prepare(*args, **kwargs)

        return _PREPARE, prepared
