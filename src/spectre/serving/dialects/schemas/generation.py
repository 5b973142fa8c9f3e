"""The fields that all four dialects take: sampling, and vLLM's extensions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictBool, model_validator
from pydantic_core import from_json

from spectre.engine.commands import Penalties
from spectre.serving import limits
from spectre.serving.dialects.schemas.fields import Body, Count, Integer, Number, Parts, Stop
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral

Penalty = Annotated[Number, Field(ge=-2, le=2)]
Filled = Annotated[str, Field(min_length=1)]
ANY_OBJECT = neutral.Schema({"type": "object"}, strict=True)
Verbosity = Literal["low", "medium", "high"]
# No chat template has a setting for verbosity, so the model is asked in words.
VERBOSITY_NOTES = {"low": ["Keep your answers brief."], "medium": [], "high": ["Answer in detail."]}


class JsonSchema(Body):
    name: str = ""
    description: str | None = None
    strict: StrictBool = True
    definition: dict[str, Any] = Field(alias="schema")

    def to_neutral(self, param: str) -> neutral.Format:
        return neutral.Format(neutral.Schema(self.definition, self.strict), param, self.description)


def _decoded(given: Any) -> Any:
    """A schema may come as JSON text, which the limits on a body's shape have not seen into."""
    if not isinstance(given, str):
        return given
    if len(given) > limits.SCHEMA_BYTES:
        raise ValueError(f"the schema is over {limits.SCHEMA_BYTES} bytes")
    return from_json(given, allow_inf_nan=False)


Choices = Annotated[list[str], Field(min_length=1, max_length=limits.OPTIONS, fail_fast=True)]


class StructuredOutputs(Body):
    harmless = {
        "json_object": False,
        "disable_any_whitespace": False,
        "disable_additional_properties": False,
    }
    definition: Annotated[dict[str, Any], BeforeValidator(_decoded)] | None = Field(
        None, alias="json"
    )
    json_object: StrictBool = False
    choice: Choices | None = None
    regex: Filled | None = None
    grammar: Filled | None = None

    @model_validator(mode="after")
    def _has_one(self) -> "StructuredOutputs":
        if len(self.model_fields_set) != 1:
            raise ValueError("give one of json, json_object, choice, regex and grammar")
        return self

    def to_neutral(self) -> neutral.Schema | neutral.Pattern:
        if self.choice:
            return neutral.Pattern("choice", self.choice)
        if self.regex:
            return neutral.Pattern("regex", [self.regex])
        if self.grammar:
            return neutral.Pattern("grammar", [self.grammar])
        return ANY_OBJECT if self.definition is None else neutral.Schema(self.definition, True)


class Prediction(Body):
    type: Literal["content"]
    content: Parts


class CacheOptions(Body):
    ignored = {"comparison_response_id", "mode", "ttl"}  # the prefix cache keeps all that fits
    prewarm: StrictBool = False


class ModelRequest(Body):
    model: str | None = None


class Defaults(Body):
    """What a model's generation_config.json can set, too."""

    temperature: Annotated[Number, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    min_p: Annotated[Number, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[Number, Field(ge=0.001, le=1000)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    max_tokens: Count | None = None


def _few_biases(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > limits.BIASES:
        raise ValueError(f"it has over {limits.BIASES} entries")
    return given


class Generation(Defaults, ModelRequest):
    ignored = {
        # OpenAI's, for billing, tracing and its own cache.
        "metadata", "prompt_cache_key", "prompt_cache_retention", "safety_identifier",
        "service_tier", "store", "user",
        # vLLM's, for tracing and media.
        "media_io_kwargs", "mm_payload", "mm_processor_kwargs", "request_id",
        "session_id", "stream_interval",
    }  # fmt: skip
    harmless = {
        "best_of": 1,
        "echo": False,
        "include_reasoning": True,
        "length_penalty": 1,
        "logprobs": False,
        "modalities": ["text"],
        "return_prompt_text": False,
        "return_token_ids": False,
        "return_token_offsets": False,
        "return_tokens_as_token_ids": False,
        "spaces_between_special_tokens": True,
        "tools": [],
        "use_beam_search": False,
        "vllm_xargs": {},
        "watermarking": False,
    }
    # Whether `max_tokens: 0` asks only to put the prompt in the prefix cache.
    prewarms_with_no_tokens: ClassVar[bool] = False
    min_tokens: Count = 0
    seed: Annotated[Integer, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop_token_ids: Annotated[list[Count], Field(max_length=limits.STOP_TOKENS)] = []
    include_stop_str_in_output: StrictBool = False
    skip_special_tokens: StrictBool = True
    bad_words: Annotated[list[Stop], Field(max_length=limits.BAD_WORDS)] = []
    ignore_eos: StrictBool = False
    logit_bias: Annotated[
        dict[int, Annotated[Number, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)
    ] = {}
    structured_outputs: StructuredOutputs | None = None
    prediction: Prediction | None = None
    prompt_cache_options: CacheOptions = CacheOptions()
    cache_salt: Annotated[str, Field(min_length=1, max_length=limits.SALT_LENGTH)] | None = None
    priority: Annotated[Integer, Field(ge=-(1 << 63), lt=1 << 63)] = 0
    stream: StrictBool = False

    def to_neutral(self) -> neutral.Request:
        raise NotImplementedError

    def _request(
        self,
        prompt: neutral.Chat | neutral.Texts,
        *,
        max_tokens: int | None,
        stop: Sequence[str],
        form: neutral.Format | None,
    ) -> neutral.Request:
        """Takes what each dialect spells in its own way, and adds the fields that they share."""
        echoes = isinstance(prompt, neutral.Texts) and prompt.echo
        if max_tokens == 0 and not (echoes or self.prewarms_with_no_tokens):
            raise ApiError.about("max_tokens", "it can be 0 only with echo")
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise ApiError.about("min_tokens", f"it is over max_tokens, {max_tokens}")
        if self.structured_outputs:
            if form:
                raise ApiError.about("structured_outputs", f"give either this or {form.param}")
            form = neutral.Format(self.structured_outputs.to_neutral(), "structured_outputs")
        if form and form.description and isinstance(prompt, neutral.Chat):
            prompt = replace(prompt, notes=[*prompt.notes, f"Answer in JSON. {form.description}"])
        expected, prewarm = self.prediction, self.prompt_cache_options.prewarm
        return neutral.Request(
            prompt=prompt,
            max_tokens=0 if prewarm else max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            penalties=Penalties(
                self.repetition_penalty, self.frequency_penalty, self.presence_penalty
            ),
            logit_bias=self.logit_bias,
            stop=stop,
            stop_token_ids=self.stop_token_ids,
            includes_stop=self.include_stop_str_in_output,
            skips_special_tokens=self.skip_special_tokens,
            bad_words=self.bad_words,
            ignore_eos=self.ignore_eos,
            format=form,
            prediction="".join(part.text for part in expected.content) if expected else None,
            priority=self.priority,
            prewarm=prewarm,
            stream=self.stream,
        )
