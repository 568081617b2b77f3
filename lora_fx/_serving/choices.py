"""One answer as it grows: from tokens to text, stop strings, and OpenAI's shapes for it."""

from typing import TYPE_CHECKING

from .._integrations.transformers.serving import Engine
from .protocol import Json
from .sampling import Sampling

if TYPE_CHECKING:
    from transformers.generation.continuous_batching.requests import GenerationOutput

_INCOMPLETE = "\ufffd"  # what a part of a character's bytes decodes to


class Choice:
    def __init__(
        self, engine: Engine, index: int, stops: list[str], sampling: Sampling, is_chat: bool
    ) -> None:
        self.index, self.sampling = index, sampling
        self._engine, self._stops, self._is_chat = engine, stops, is_chat
        self.result: GenerationOutput | None = None  # the engine's latest
        self.finish_reason: str | None = None
        self.offsets: list[int] = []  # where each token that has been read starts in the text
        self._text = ""
        # A token's text depends on its neighbours. So the tokens from `_context` on are decoded
        # together, and of those the ones before `_decoded` are in the text already.
        self._context = self._decoded = 0
        self._sent_text = self._sent_tokens = 0

    def read(self, result: "GenerationOutput") -> bool:
        """Take in the result's new tokens, and say whether it had any."""
        tokens, start = result.generated_tokens, len(self.offsets)
        for end in range(start + 1, len(tokens) + 1):
            self.offsets.append(old := len(self._text))
            is_last = end == len(tokens) and result.is_finished()
            is_end = tokens[end - 1] in self._engine.ends
            self._decode(tokens, end - is_end, is_last)
            found = [self._text.find(stop, max(0, old - len(stop))) for stop in self._stops]
            if found := [place for place in found if place >= 0]:
                self._text, self.finish_reason = self._text[: min(found)], "stop"
                break
            if is_last:
                self.finish_reason = "stop" if is_end else "length"
        return len(self.offsets) > start

    def _decode(self, tokens: list[int], end: int, is_last: bool) -> None:
        decode = self._engine.decode
        before, text = [decode(tokens[self._context : stop]) for stop in (self._decoded, end)]
        if len(text) > len(before) and (is_last or not text.endswith(_INCOMPLETE)):
            if not self._decoded and not self._is_chat and self._engine.loses_space(tokens[0]):
                text = f" {text}"
            self._text += text[len(before) :]
            self._context, self._decoded = self._decoded, end

    def take(self, is_chunk: bool) -> Json:
        """What has not been sent yet, less an ending that may turn out to start a stop string."""
        text, is_first = self._text[self._sent_text :], not self._sent_tokens
        if self.finish_reason is None:
            starts = (i for i in range(len(text)) for s in self._stops if s.startswith(text[i:]))
            text = text[: next(starts, None)]
        logprobs = self._logprobs(range(self._sent_tokens, len(self.offsets)))
        self._sent_text, self._sent_tokens = self._sent_text + len(text), len(self.offsets)
        shared = {"index": self.index, "logprobs": logprobs, "finish_reason": self.finish_reason}
        if not self._is_chat:
            return shared | {"text": text}
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return shared | {"delta" if is_chunk else "message": message}

    def _logprobs(self, places: range) -> Json | None:
        if not self.sampling.logprobs:
            return None
        spell = self._engine.spell
        rows = [[(spell(token), p) for token, p in self.sampling.logprobs[i]] for i in places]
        if self._is_chat:
            content = [
                _entry(*own) | {"top_logprobs": [_entry(*t) for t in top]} for own, *top in rows
            ]
            return {"content": content}
        return {
            "tokens": [row[0][0] for row in rows],
            "token_logprobs": [row[0][1] for row in rows],
            # Of tokens that are spelt alike, the likelier stays.
            "top_logprobs": [dict(sorted(row, key=lambda pair: pair[1])) for row in rows],
            "text_offset": [self.offsets[i] for i in places],
        }


def _entry(text: str, logprob: float) -> Json:
    data = None if _INCOMPLETE in text else list(text.encode())
    return {"token": text, "logprob": logprob, "bytes": data}
