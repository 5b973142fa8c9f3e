"""The body of /v1/completions, and the fields that a chat shares with it."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, StrictBool

from spectre.serving import limits
from spectre.serving.dialects.schemas.fields import Body, Count, Integer, Stops, TopCount
from spectre.serving.dialects.schemas.generation import ANY_OBJECT, Generation, JsonSchema
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral

COMPLETION_TOKENS = 16  # OpenAI's default for max_tokens


class StreamOptions(Body):
    ignored = {"include_obfuscation"}
    include_usage: StrictBool = False
    continuous_usage_stats: StrictBool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChoicesRequest(Generation):
    """A request that is answered with a list of choices."""

    n: Annotated[Integer, Field(ge=1, le=limits.N)] = 1
    stop: Stops = []
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = StreamOptions()

    def _format(self) -> neutral.Format | None:
        if (wanted := self.response_format) is None or wanted.type == "text":
            return None
        if wanted.json_schema is None and wanted.type == "json_schema":
            raise ApiError.about("response_format.json_schema", "Field required")
        if wanted.json_schema:
            return wanted.json_schema.to_neutral("response_format")
        return neutral.Format(ANY_OBJECT, "response_format")


def _prompts(given: Any) -> list[str | list[int]]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and set(map(type, value)) <= {int}

    prompts = [given] if isinstance(given, str) or is_ids(given) else given
    if isinstance(prompts, list) and len(prompts) > limits.CHOICES:
        raise ValueError(f"a batch has {limits.CHOICES} prompts at most")
    if isinstance(prompts, list) and all(isinstance(p, str) or is_ids(p) for p in prompts):
        return prompts
    raise ValueError("give text or token ids, or a list of either")


class CompletionRequest(ChoicesRequest):
    harmless = {"suffix": ""}
    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_prompts, str | list[str] | list[Count] | list[list[Count]]),
    ]
    logprobs: TopCount | None = None
    echo: StrictBool = False
    add_special_tokens: StrictBool = True

    def to_neutral(self) -> neutral.Request:
        usual = max(COMPLETION_TOKENS, self.min_tokens)
        return self._request(
            neutral.Texts(self.prompt, self.add_special_tokens, self.echo),
            max_tokens=usual if self.max_tokens is None else self.max_tokens,
            stop=self.stop,
            form=self._format(),
            n=self.n,
            logprobs=self.logprobs,
        )
