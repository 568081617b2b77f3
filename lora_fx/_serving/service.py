"""From a parsed request to the engine, and from the engine's results to the response."""

import asyncio
import json
import logging
import os
import re
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .._errors import LoraError, OptionError
from .._integrations.transformers.serving import Engine
from .._many.folder import Folder, UnknownNameError
from .choices import Choice
from .metrics import Metrics
from .protocol import ApiError, Chat, Completion, Json
from .sampling import Sampling

if TYPE_CHECKING:
    from transformers.generation.continuous_batching.requests import GenerationOutput

_PATH = re.compile(r"(?<![\w.])(?:[A-Za-z]:\\|/)[^\s'\":]+")
_HUNG_UP = 499  # the status that proxies log for it
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Service:
    """All but `tokenize` runs on the event loop."""

    def __init__(self, engine: Engine, folder: Folder, base: str, max_queue: int) -> None:
        self.engine, self.folder, self.base, self.max_queue = engine, folder, base, max_queue
        self.metrics = Metrics(engine.pool)
        # By the engine's id: each choice that is waiting or running, and how to wake its response.
        self.running: dict[str, tuple[Choice, Callable[[], None]]] = {}
        self.metrics.queue.set_function(lambda: len(self.running))

    def deliver(self, results: list["GenerationOutput"]) -> None:
        """A result has all tokens so far, so a slow client costs no more than a quick one."""
        for result in results:
            if result.request_id in self.running:
                choice, wake = self.running[result.request_id]
                choice.result = result
                wake()

    def require_model(self, name: str) -> None:
        if name != self.base and not self.folder.stamp(name):
            raise self.failure(UnknownNameError(name))

    def require_room(self, query: Chat | Completion) -> None:
        choices = (query.n or 1) * (1 if isinstance(query, Chat) else len(query.prompts()))
        if choices > self.max_queue:
            message = f"a request may ask for {self.max_queue} choices, and this one has {choices}"
            raise ApiError(400, "too_many_choices", message, "n")
        if len(self.running) + choices > self.max_queue:
            message = f"the queue of {self.max_queue} choices is full: try again later"
            raise ApiError(429, "queue_full", message)

    def tokenize(self, query: Chat | Completion) -> list[tuple[list[int], int]]:
        """Each prompt's tokens, and the most that may follow them."""
        engine, wanted, is_chat = self.engine, query.max_tokens, isinstance(query, Chat)
        param = "messages" if is_chat else "prompt"
        try:
            if isinstance(query, Chat):
                wanted = query.max_completion_tokens or wanted
                prompts = [engine.encode_chat([each.for_template() for each in query.messages])]
            else:
                prompts = list(map(engine.encode, query.prompts()))
        except LoraError as error:
            raise ApiError(400, "invalid_prompt", self._without_paths(error), param) from None
        longest, limit = max(map(len, prompts)), engine.max_length
        if longest + (wanted or 1) > limit:
            sizes = f"the prompt's {longest} tokens and {wanted or 1} new ones"
            message = f"{sizes} are over the limit of {limit} in all"
            raise ApiError(400, "context_length_exceeded", message, param)
        return [(p, min(wanted or (limit if is_chat else 16), limit - len(p))) for p in prompts]

    def failure(self, error: BaseException | None) -> ApiError:
        if isinstance(error, UnknownNameError):
            message = "there is no such model: GET /v1/models lists them"
            return ApiError(404, "model_not_found", message, "model")
        if isinstance(error, LoraError) and not isinstance(error, OptionError):
            return ApiError(500, "broken_model", self._without_paths(error), "model")
        logging.getLogger("lora_fx").error("a request failed", exc_info=error)
        return ApiError(500, "internal_error", "the request failed: the server's log says why")

    def _without_paths(self, error: Exception) -> str:
        return _PATH.sub("(a path)", str(error).replace(f"{self.folder.path}{os.sep}", ""))


class Answer(Response):
    """It starts only with the first token, so that a failure before that has its own status."""

    def __init__(
        self, service: Service, query: Chat | Completion, prompts: list[tuple[list[int], int]]
    ) -> None:
        super().__init__()
        self._service, self._query, self._prompts = service, query, prompts
        self._is_chat = isinstance(query, Chat)
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._choices: dict[str, Choice] = {}
        self._changed, self._created = asyncio.Event(), time.time()
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, status = self._service, _HUNG_UP
        hang_up = asyncio.ensure_future(receive())  # the body has been read: nothing else can come
        hang_up.add_done_callback(lambda _: self._changed.set())
        try:
            self._begin()
            if await self._follow(send, hang_up.done):
                status = 200
                await self._finish(scope, receive, send)
        except ApiError as error:
            status = error.status
            if not self._is_streaming:
                status = 0  # it is counted with the other refusals
                raise
            await self._send(send, json.dumps(error.body), is_last=True)
        finally:
            hang_up.cancel()
            for key in self._choices:
                self._drop(key)
            if status:
                service.metrics.requests.labels(status).inc()
                service.metrics.seconds.observe(time.time() - self._created)
                for kind, count in zip(("prompt", "completion"), self._counts(), strict=True):
                    service.metrics.tokens.labels(kind).inc(count)

    def _begin(self) -> None:
        service, query, count = self._service, self._query, self._query.n or 1
        service.require_room(query)  # others may have come while it was tokenized
        top, is_watched = query.alternatives(), bool(query.stream or query.stop)
        temperature, top_p = [1.0 if v is None else v for v in (query.temperature, query.top_p)]
        name = None if query.model == service.base else query.model
        for index, (tokens, most) in enumerate(p for p in self._prompts for _ in range(count)):
            seed = None if query.seed is None else f"{query.seed} {index % count}"
            key, sampling = f"{self._id}-{index}", Sampling(temperature, top_p, top, seed)
            choice = Choice(service.engine, index, query.stops(), sampling, self._is_chat)
            self._choices[key], service.running[key] = choice, (choice, self._changed.set)
            sampler = sampling if sampling.is_needed() else None
            if not service.engine.add(key, name, tokens, most, sampler, is_watched):
                raise ApiError(503, "stopping", "the server is stopping")

    async def _follow(self, send: Send, has_hung_up: Callable[[], bool]) -> bool:
        """Read, and stream if asked to, until all choices have ended. False if the client left."""
        while any(choice.finish_reason is None for choice in self._choices.values()):
            await self._changed.wait()
            self._changed.clear()
            if has_hung_up():
                return False
            for key, choice in self._choices.items():
                if choice.finish_reason is not None or choice.result is None:
                    continue
                if choice.result.error is not None:
                    raise self._service.failure(vars(choice.result)["exception"])
                if choice.read(choice.result):
                    if choice.finish_reason is not None:
                        self._drop(key)
                    if self._query.stream:
                        await self._send(send, json.dumps(self._body([choice])))
        return True

    async def _finish(self, scope: Scope, receive: Receive, send: Send) -> None:
        (prompt, new), options = self._counts(), self._query.stream_options
        usage = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        if not self._query.stream:
            body = self._body(list(self._choices.values())) | {"usage": usage}
            return await JSONResponse(body)(scope, receive, send)
        if options is not None and options.include_usage:
            await self._send(send, json.dumps(self._body([]) | {"usage": usage}))
        await self._send(send, "[DONE]", is_last=True)

    def _drop(self, key: str) -> None:
        result = self._choices[key].result
        if self._service.running.pop(key, None) and not (result and result.is_finished()):
            self._service.engine.cancel(key)

    def _counts(self) -> tuple[int, int]:
        prompts = sum(len(tokens) for tokens, _ in self._prompts)
        return prompts, sum(len(choice.offsets) for choice in self._choices.values())

    def _body(self, choices: list[Choice]) -> Json:
        is_chunk = bool(self._query.stream)
        chat = "chat.completion.chunk" if is_chunk else "chat.completion"
        result = next(c.result for c in (*choices, *self._choices.values()) if c.result)
        return {
            "id": self._id,
            "object": chat if self._is_chat else "text_completion",
            "created": int(self._created),
            "model": self._query.model,
            "system_fingerprint": vars(result)["fingerprint"],
            "choices": [choice.take(is_chunk) for choice in choices],
        }

    async def _send(self, send: Send, data: str, is_last: bool = False) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        body = f"data: {data}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})
