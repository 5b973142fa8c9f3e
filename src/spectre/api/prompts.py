"""Turns a request's body into what the engine takes."""

import json
import secrets
from typing import Any

from jinja2 import TemplateError
from llguidance import LLMatcher

from spectre.api.errors import ApiError
from spectre.api.schemas import ChatRequest, CompletionRequest, Generation, Message
from spectre.commands import Ready, Submit
from spectre.core.messages import Sampling
from spectre.core.noise import noise_key

MAX_SCHEMA_BYTES = 256 << 10


class Prompter:
    def __init__(self, tokenizer: Any, engine: Ready) -> None:
        self._tokenizer = tokenizer
        self._window, self._vocab_size = engine.window, engine.vocab_size
        tokenizer("")  # the first call may change its settings, which threads cannot do at once
        self._longest_token = max(map(len, tokenizer.get_vocab()))

    def submit(self, key: int, body: ChatRequest | CompletionRequest) -> Submit:
        max_tokens = body.max_tokens
        if isinstance(body, ChatRequest):
            prompt = self._encode(self._render(body.messages), "messages")
            max_tokens = body.max_completion_tokens or max_tokens
        else:
            prompt = self._encode(body.prompt, "prompt")
        if outside := [token for token in body.logit_bias if not 0 <= token < self._vocab_size]:
            raise ApiError(
                f"logit_bias: ids run from 0 to {self._vocab_size - 1}, not {outside[0]}",
                "logit_bias",
            )
        seed = secrets.randbits(64) if body.seed is None else body.seed
        top_k = body.top_k if 0 < body.top_k < self._vocab_size else 0
        return Submit(
            key,
            prompt,
            min(max_tokens or self._window, self._window - len(prompt)),
            Sampling(body.temperature, top_k, body.top_p, body.min_p, noise_key(seed)),
            body.ignore_eos,
            body.logit_bias,
            _grammar(body),
        )

    def _render(self, messages: list[Message]) -> str:
        if not self._tokenizer.chat_template:
            raise ApiError(
                "messages: the model has no chat template; use /v1/completions", "messages"
            )
        conversation = [
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": "\n".join(part.text for part in message.content),
                **({"name": message.name} if message.name else {}),
            }
            for message in messages
        ]
        try:
            text: str = self._tokenizer.apply_chat_template(
                conversation, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise ApiError(f"messages: the chat template says: {error}", "messages") from None
        return text

    def _encode(self, text: str, param: str) -> list[int]:
        # Tokenising megabytes takes seconds, so what cannot fit is refused unread.
        if (least := len(text) // self._longest_token) >= self._window:
            raise self._too_long(f"at least {least}", param)
        # A chat template writes the special tokens itself.
        encoded = self._tokenizer(text, add_special_tokens=param == "prompt", verbose=False)
        tokens: list[int] = encoded["input_ids"]
        if len(tokens) >= self._window:
            raise self._too_long(str(len(tokens)), param)
        if not tokens:
            raise ApiError(f"{param}: it has no tokens", param)
        if max(tokens) >= self._vocab_size:
            raise ApiError(f"{param}: the model has no embedding for token {max(tokens)}", param)
        return tokens

    def _too_long(self, tokens: str, param: str) -> ApiError:
        return ApiError(
            f"{param}: it has {tokens} tokens, and the window is {self._window}, answer included",
            param,
            code="context_length_exceeded",
        )


def _grammar(body: Generation) -> str | None:
    wanted, param = body.response_format, "response_format"
    if wanted is None or wanted.type == "text":
        return None
    if body.ignore_eos:
        raise ApiError("ignore_eos: a response_format decides where the answer ends", "ignore_eos")
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise ApiError(f"{param}.json_schema: Field required", f"{param}.json_schema")
    schema = json.dumps(wanted.json_schema.definition if wanted.json_schema else {"type": "object"})
    if len(schema) > MAX_SCHEMA_BYTES:
        raise ApiError(f"{param}: the schema is over {MAX_SCHEMA_BYTES} bytes", param)
    try:
        # With free whitespace, a small model can spend its whole answer on blanks.
        return LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_pattern": " ?"})
    except ValueError as error:
        raise ApiError(f"{param}: {error}", param) from None
