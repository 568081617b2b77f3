"""How a transformers model is called: its arguments, and each step of its `generate`."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._call.conventions import Args, CallConvention, Kwargs, Method, Splitters
from ..._call.layer import Layer
from ..._errors import RowError, UnsupportedError
from ..._libraries import first, require_names
from ..._model.references import SCALARS
from ..._model.tree import Modules, is_a, plain_class, unwrap
from ..._routing.joining import Outputs
from ..._routing.route import Route
from ..._routing.spans import RowsLost
from ..._routing.steps import Steps
from ..._torch.constant import class_constant
from ..._value.selection import Selection
from .experts import experts_layer_class
from .rows import ONE_FOR_EACH_ROW, is_stock
from .towers import KINDS, placeholder, tower_splitters

_MAIN_INPUTS = (
    "inputs_embeds",
    "input_ids",
    "inputs",
    "grid_thw",
    "pixel_values",
    "input_features",
)
_PREPARE = "prepare_inputs_for_generation"
_EXPAND = "_expand_inputs_for_generation"
# The outputs that cannot be put together from a run for each adapter, and come back as None.
_OF_MEDIA = re.compile("(image|video|audio|vision|qformer)_(outputs|hidden_states)")
_CACHES = re.compile("cache|cache_params|past_key_values")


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

    def scoring_arguments(self, model: nn.Module) -> Kwargs | None:
        """With a cache, sequences that are packed into a row would attend to each other."""
        taken = inspect.signature(plain_class(model).forward).parameters
        is_theirs = is_a(model, "transformers", "PreTrainedModel")
        return (
            {"use_cache": False} if is_theirs and taken.keys() & {"use_cache", "kwargs"} else None
        )

    def scoring_refusal(self, model: Any) -> str | None:
        if not is_a(model, "transformers", "PreTrainedModel"):
            return None
        is_stock = _swallows_keywords(plain_class(model))
        if model.config.is_encoder_decoder or (is_stock and not model.can_generate()):
            return (
                f"log_probs is for a causal language model with its head, and a "
                f"{type(model).__name__} is none: take the logits from its own output"
            )
        return None

    def sequence_starts(self, kwargs: Mapping[str, object]) -> Tensor | None:
        positions = kwargs.get("position_ids")
        if not isinstance(positions, Tensor) or positions.ndim != 2:
            return None
        return positions == 0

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

    def follow_rows(self, model: Any, route: Route) -> dict[str, Method]:
        """A `generate` of a model's own may drop rows, as Whisper's does, or double the batch."""
        if not is_a(model, "transformers", "GenerationMixin"):
            return {}
        require_names("transformers", "generate with an adapter for each row", model, _EXPAND)
        assert route.extent is not None
        prepare, expand, rows = getattr(model, _PREPARE), getattr(model, _EXPAND), len(route.extent)
        loops = 0

        def require(is_in_step: bool) -> None:
            if not is_in_step:
                raise RowsLost(f"{type(model).__name__}.generate drops or repeats rows", "")

        @functools.wraps(expand)
        def expanded(*args: object, **kwargs: Any) -> object:
            nonlocal loops
            loops, route.beams = loops + 1, kwargs.get("expand_size", 1)
            ids = kwargs.get("input_ids")
            require(loops == 1 and (ids is None or len(ids) == rows))
            return expand(*args, **kwargs)

        @functools.wraps(prepare)
        def prepared(*args: object, **kwargs: object) -> object:
            inputs = prepare(*args, **kwargs)
            x = inputs.get("decoder_input_ids")
            x = self.main_input(inputs) if x is None else x
            require(x is None or len(x) == rows * route.beams)
            return inputs

        return {_EXPAND: expanded, _PREPARE: prepared}

    def splitters(self, modules: Modules) -> Splitters:
        return tower_splitters(modules)

    def outputs(
        self, model: Any, inputs: tuple[Args, Kwargs] | None, rows: int, generating: bool
    ) -> Outputs | None:
        if not is_stock(model):
            return None
        if inputs is None:
            return Outputs(is_known=True)
        args, kwargs = inputs
        for value in (*args, *kwargs.values()):
            if is_a(value, "transformers", "Cache") or is_a(value, "transformers", "BaseStreamer"):
                raise RowError(f"the runs would share the {type(value).__name__}")
        config = model.config
        has_media = hasattr(config, "text_config") and not ONE_FOR_EACH_ROW.match(config.model_type)
        has_media = has_media or any(placeholder(config, kind) is not None for kind in KINDS)
        given = [*args, *[value for name, value in kwargs.items() if name != "generation_config"]]
        is_cut = not has_media and all(_can_cut(value, rows) for value in given)
        if not generating:
            return Outputs(True, is_cut, is_left_out=_OF_MEDIA.match if has_media else None)
        configs = (kwargs.get("generation_config"), model.generation_config)

        def setting(name: str) -> Any:
            return first([kwargs.get(name), *[getattr(own, name, None) for own in configs]])

        pad = first(map(setting, ("pad_token_id", "eos_token_id")))
        pad = 0 if pad is None else int(torch.as_tensor(pad).flatten()[0])
        padding = {"output": pad, "sequences": pad, "beam_indices": -1, "token_timestamps": 0}
        is_cut = is_cut and not setting("return_dict_in_generate")  # it numbers the batch's beams
        return Outputs(True, is_cut, padding=padding, is_left_out=_CACHES.fullmatch)


def _can_cut(value: object, rows: int) -> bool:
    """Whether it is certain that an argument has the rows first, or else has nothing by row."""
    if isinstance(value, Tensor):
        # Positions in several dimensions have those first, and the rows second.
        is_unsure = value.ndim == 3 and value.shape[1] == rows and not value.is_floating_point()
        return not value.ndim or (value.ndim > 1 and len(value) == rows and not is_unsure)
    if isinstance(value, (list, tuple)):
        return len(value) != rows and all(type(item) in SCALARS for item in value)
    return type(value) in SCALARS
