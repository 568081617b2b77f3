"""OpenAI's requests and errors. A parameter is honoured, changes nothing, or is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .._errors import few

Json = dict[str, Any]

# These do not bear on the answer.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# These are not honoured, but have values that ask for nothing.
_IDLE: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
}


class ApiError(Exception):
    """Its message goes to the client."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")


class _StreamOptions(_Strict):
    include_usage: bool | None = None


_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Query(_Strict):
    """What the two kinds of request share."""

    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    n: int | None = Field(None, ge=1, le=128)
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class Completion(Query):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = Field(None, ge=0, le=20)

    def prompts(self) -> list[Any]:
        prompt = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if is_one else list(prompt)

    def alternatives(self) -> int | None:
        """How many of the likeliest tokens go with each one, or None for no log-probabilities."""
        return self.logprobs


class _Text(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        _refuse([key for key, value in (self.model_extra or {}).items() if value])
        content = self.content
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text} | ({"name": self.name} if self.name else {})


class Chat(Query):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "invalid_value", "top_logprobs needs logprobs", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None


Q = TypeVar("Q", bound=Query)


def parse(kind: type[Q], body: bytes) -> Q:
    try:
        query = kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = str(first["loc"][0]) if first["loc"] else None
        message = f"{param or 'the body'}: {first['msg']}"
        raise ApiError(400, "invalid_value", message, param) from None
    extra = {k: v for k, v in (query.model_extra or {}).items() if k not in _HARMLESS}
    _refuse([k for k, v in extra.items() if v is not None and v not in _IDLE.get(k, ())])
    return query


def _refuse(names: list[str]) -> None:
    if names:
        message = f"this server does not honour {few(names)}: leave it out of the request"
        raise ApiError(400, "unsupported_parameter", message, names[0][:100])
