"""The body of /v1/completions, and the fields that a chat shares with it."""

from dataclasses import replace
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
    prompt_logprobs: TopCount | None = None
    return_token_ids: StrictBool = False
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1, lt=1 << 63)] | None = None

    def _choices_request(
        self, prompt: neutral.Chat | neutral.Texts, max_tokens: int | None, logprobs: int | None
    ) -> neutral.Request:
        # As in vLLM, a stream has no place for them, and takes 0 to ask for none.
        if self.stream and self.prompt_logprobs:
            raise ApiError.about("prompt_logprobs", "they cannot be streamed. Leave out stream")
        if self.truncate_prompt_tokens == 0:
            raise ApiError.about("truncate_prompt_tokens", "0 would leave no prompt")
        return replace(
            self._request(prompt, max_tokens=max_tokens, stop=self.stop, form=self._format()),
            n=self.n,
            logprobs=logprobs,
            prompt_logprobs=None if self.stream else self.prompt_logprobs,
            most_prompt_tokens=self.truncate_prompt_tokens,
            returns_token_ids=self.return_token_ids,
        )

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
        return self._choices_request(
            neutral.Texts(self.prompt, self.add_special_tokens, self.echo),
            max_tokens=usual if self.max_tokens is None else self.max_tokens,
            logprobs=self.logprobs,
        )
