"""What `lora-fx serve` needs of transformers: a tokenizer, and an engine that has been tried."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._errors import FileError, OptionError, UnsupportedError
from ..._many.pool import Pool
from ..._many.tickets import Sampler
from .batching import continuous_batching
from .batching_manager import Manager, context_length, position_limit

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.generation.continuous_batching.requests import GenerationOutput

_PAGE = 32
_DEFAULT_LENGTH = 8192


def load_tokenizer(name: str) -> Any:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:  # transformers and the hub raise many kinds
        reason = str(error).strip().partition("\n")[0]
        raise FileError(f"cannot load the tokenizer of {name!r}: {reason}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # made up from the config alone
        raise FileError(f"{name!r} has no tokenizer files: save the tokenizer beside the model")
    return tokenizer


class Engine:
    """A running manager and the base's tokenizer. Tokens are greedy, or chosen by a sampler."""

    def __init__(
        self, manager: Manager, pool: Pool, tokenizer: Any, ends: list[int], max_length: int
    ) -> None:
        self.pool, self.ends, self.max_length = pool, ends, max_length
        self._manager, self._tokenizer = manager, tokenizer
        self.cancel, self.is_running = manager.cancel_request, manager.is_running

    def encode(self, prompt: str | list[int]) -> list[int]:
        is_text = isinstance(prompt, str)
        return self._manager._prompt(
            self._tokenizer.encode(prompt, verbose=False) if is_text else prompt
        )

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise UnsupportedError("the base has no chat template: ask for a plain completion")
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template may raise whatever it likes
            raise OptionError(f"the chat template refuses the messages: {error!s:.500}") from error
        return self.encode(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return text

    def loses_space(self, token: int) -> bool:
        """SentencePiece drops the space of a word that it takes for the start of a text."""
        piece = self._tokenizer.convert_ids_to_tokens(token) or ""
        return len(piece) - len(piece.lstrip("\u2581")) > self.decode([token]).count(" ")

    def spell(self, token: int) -> str:
        return " " * self.loses_space(token) + self.decode([token], skip_special_tokens=False)

    def add(
        self,
        key: str,
        name: str | None,
        tokens: list[int],
        most: int,
        sampler: Sampler | None,
        streaming: bool,
    ) -> bool:
        add = partial(self._manager.add_request, adapter=name, _sampler=sampler)
        return add(tokens, key, most, streaming, eos_token_id=self.ends) is not None

    def results(self, is_over: threading.Event) -> Iterator[list["GenerationOutput"]]:
        """A step's results at a time, until the event is set or the engine has given its last."""
        is_running, take = True, self._manager.get_result
        while is_running and not is_over.is_set():
            is_running = self.is_running()
            if (first := take(timeout=0.1)) is not None:
                yield [first, *iter(partial(take, timeout=0), None)]


@contextmanager
def running_engine(
    model: "PreTrainedModel", tokenizer: Any, pool: Pool, max_length: int | None, cache_tokens: int
) -> Iterator[Engine]:
    import transformers

    known = min(context_length(model), position_limit(model))
    most = int(min(known, cache_tokens))
    max_length = max_length or min(most, _DEFAULT_LENGTH)
    if max_length > most:
        raise OptionError(
            f"--max-length is {max_length}, but the model can batch {known} positions and "
            f"--cache-tokens is {cache_tokens}"
        )
    config = transformers.ContinuousBatchingConfig(
        page_size=_PAGE,
        num_blocks=math.ceil(cache_tokens / _PAGE) + 1,
        max_batch_tokens=256 if model.device.type == "cpu" else 2048,
        use_async_batching=False,  # it may compute a token twice, and a sampler counts them
    )
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    with ExitStack() as stack:
        try:
            manager = stack.enter_context(
                continuous_batching(
                    model, pool, generation_config=greedy, continuous_batching_config=config
                )
            )
            _require_own_logits(model, manager)
        except Exception as error:  # each architecture has its own way to fail
            raise UnsupportedError(
                f"transformers' batching engine cannot run a {type(model).__name__}: {error}"
            ) from error
        ends = model.generation_config.eos_token_id
        ends = [ends] if isinstance(ends, int) else list(ends or ())
        yield Engine(manager, pool, tokenizer, ends, max_length)


@torch.no_grad()
def _require_own_logits(model: "PreTrainedModel", manager: Manager) -> None:
    """A model that keeps a state outside of attention may run in the engine, and be wrong."""
    texts = torch.arange(1, 13, device=model.device).view(2, 6) % manager._vocabulary
    seen: list[list[Tensor]] = [[], []]

    def dictate(row: int, logits: Tensor) -> Tensor:
        seen[row].append(logits.clone())
        return texts[row, min(3 + len(seen[row]), 5)]

    with manager.pause():
        for row, text in enumerate(texts):
            manager.add_request(text[:4].tolist(), None, 3, _sampler=partial(dictate, row))
    for _ in texts:
        if (result := manager.get_result()) is None or result.error is not None:
            raise UnsupportedError("it stopped" if result is None else result.error)
    expected = model(texts, use_cache=False).logits[:, 3:].float()
    error = torch.stack([torch.stack(row) for row in seen]) - expected
    limit = 0.25 if model.dtype.itemsize < 4 else 0.01
    if not error.norm() <= limit * (expected - expected.mean(-1, keepdim=True)).norm():
        raise UnsupportedError("its logits there are not the model's own")
