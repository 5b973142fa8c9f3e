"""Request bodies. A field that is not here is refused by name, never ignored."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    FailFast,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_MESSAGES = 16_384

Integer = Annotated[int, Field(strict=True)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]

# Clients often send these at the value that asks for nothing.
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logprobs": False,
    "echo": False,
    "store": False,
    "tools": [],
    "tool_calls": [],
    "annotations": [],
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if not _asks_nothing(key, value)}


def _asks_nothing(key: str, value: Any) -> bool:
    neutral = _NEUTRAL.get(key)
    return value is None or (value == neutral and isinstance(value, bool) == (neutral is False))


class StreamOptions(Body):
    include_usage: StrictBool = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    strict: StrictBool = False
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generation(Body):
    model: str | None = None
    max_tokens: Annotated[Integer, Field(ge=1)] | None = None
    temperature: Annotated[Number, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    min_p: Annotated[Number, Field(ge=0, le=1)] = 0.0
    seed: Annotated[Integer, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    ignore_eos: StrictBool = False
    logit_bias: Annotated[
        dict[int, Annotated[Number, Field(ge=-100, le=100)]], Field(max_length=4096)
    ] = {}
    response_format: ResponseFormat | None = None
    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionRequest(Generation):
    prompt: str
    max_tokens: Annotated[Integer, Field(ge=1)] = 16


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], FailFast()]
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatRequest(Generation):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES), FailFast()]
    max_completion_tokens: Annotated[Integer, Field(ge=1)] | None = None


class LendingChange(Body):
    enabled: StrictBool | None = None
    time_share: Annotated[Number, Field(ge=0.01, le=1)] | None = None
    kv_share: Annotated[Number, Field(ge=0.01, le=1)] | None = None
