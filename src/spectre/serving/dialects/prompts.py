"""Turns a request's body into what the engine takes."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from spectre.engine.commands import Penalties, Ready, Submit
from spectre.errors import SetupError
from spectre.models.checkpoint import Checkpoint
from spectre.protocol.messages import Sampling
from spectre.protocol.noise import noise_key
from spectre.serving import limits
from spectre.serving.dialects.schemas import (
    ChatRequest,
    CompletionRequest,
    Defaults,
    TokenizeRequest,
)
from spectre.serving.errors import ApiError
from spectre.serving.generation.calls import CallFormat
from spectre.serving.generation.grammars import Grammars, callable_functions
from spectre.serving.generation.reasoning import Thinking, thinking_after
from spectre.serving.generation.templates import ChatTemplate
from spectre.serving.generation.vocabulary import Vocabulary
from spectre.settings import Settings

COMPLETION_TOKENS = 16


@dataclass(frozen=True)
class PreparedRequest:
    """A request that is ready to run: a `Submit` for each choice, `n` for each prompt in turn."""

    body: ChatRequest | CompletionRequest
    submits: list[Submit]
    vocabulary: Vocabulary
    thinking: Thinking
    calls: CallFormat
    functions: frozenset[str]


def model_defaults(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    given = checkpoint.generation if settings.generation_defaults else {}
    wanted = {name: given.get(name) for name in Defaults.model_fields}
    try:
        defaults = Defaults.model_validate(wanted | {"max_tokens": given.get("max_new_tokens")})
    except ValidationError as error:
        raise SetupError(
            f"The generation_config.json of {checkpoint.name} has a bad {ApiError.invalid(error)}. "
            "Correct it, or pass --no-generation-defaults"
        ) from None
    return defaults.model_dump(exclude_unset=True)


class Prompter:
    """Safe to call from several threads."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, engine: Ready) -> None:
        self._window, self._vocab_size = engine.window, engine.vocab_size
        self._defaults = model_defaults(settings, checkpoint)
        self.vocabulary = Vocabulary(checkpoint.tokenizer)
        self._template = ChatTemplate(checkpoint.tokenizer)
        self._splits = settings.split_reasoning and self._template.thinks
        self._grammars = Grammars(self.vocabulary.added, self._template.calls)

    def prepare(
        self, body: ChatRequest | CompletionRequest, new_id: Callable[[], int]
    ) -> PreparedRequest:
        unset = {k: v for k, v in self._defaults.items() if k not in body.model_fields_set}
        body, thinking, functions = body.model_copy(update=unset), Thinking.OVER, []
        self.check_ids(body.logit_bias, "logit_bias")
        self.check_ids(body.stop_token_ids, "stop_token_ids")
        if isinstance(body, ChatRequest):
            functions = callable_functions(body)
            text = self._template.render(body.messages, body.tools if functions else [], body)
            thinking = thinking_after(text) if self._splits else thinking
            # A chat template writes the special tokens itself.
            prompts = [self._encode(text, "messages", special=False)]
        else:
            prompts = [self._encode(p, "prompt", body.add_special_tokens) for p in body.prompt]
        submits = self._submits(body, prompts, self._grammars.write(body, thinking), new_id)
        names = frozenset(function.name for function in functions)
        return PreparedRequest(
            body, submits, self.vocabulary, thinking, self._template.calls, names
        )

    def _submits(
        self,
        body: ChatRequest | CompletionRequest,
        prompts: list[list[int]],
        grammar: str | None,
        new_id: Callable[[], int],
    ) -> list[Submit]:
        most, logprobs = _most_tokens(body, self._window), _logprobs(body)
        scored = isinstance(body, CompletionRequest) and body.echo and logprobs is not None
        _check_size(prompts, body.n, 1 + (logprobs or 0) * scored)
        top_k = body.top_k if 0 < body.top_k < self._vocab_size else 0
        penalties = Penalties(
            body.repetition_penalty, body.frequency_penalty, body.presence_penalty
        )
        submits = []
        for prompt in prompts:
            seed = secrets.randbits(64) if body.seed is None else body.seed
            room = self._window - len(prompt)
            submits += [
                Submit(
                    new_id(),
                    prompt,
                    min(max(most, 1), room),
                    Sampling(
                        body.temperature, top_k, body.top_p, body.min_p, noise_key(seed, choice)
                    ),
                    body.ignore_eos,
                    body.logit_bias,
                    grammar,
                    penalties=None if penalties == Penalties() else penalties,
                    min_tokens=min(body.min_tokens, room),
                    stop_tokens=body.stop_token_ids,
                    logprobs=logprobs,
                    score_prompt=scored,
                )
                for choice in range(body.n)
            ]
        return submits

    def tokenize(self, body: TokenizeRequest) -> list[int]:
        if body.messages is not None and body.prompt is None:
            text = self._template.render(body.messages, body.tools, body)
            return self.vocabulary.encode(text, special=bool(body.add_special_tokens))
        if body.prompt is None or body.messages is not None:
            raise ApiError.about("prompt", "give either this or messages")
        if unused := [name for name in ("tools", "chat_template_kwargs") if getattr(body, name)]:
            raise ApiError.about(unused[0], "this goes with messages")
        return self.vocabulary.encode(body.prompt, special=body.add_special_tokens is not False)

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        lowest, highest = min(tokens, default=0), max(tokens, default=0)
        if lowest < 0 or highest >= self._vocab_size:
            wrong = lowest if lowest < 0 else highest
            raise ApiError.about(param, f"ids run from 0 to {self._vocab_size - 1}, not {wrong}")

    def _encode(self, prompt: str | list[int], param: str, special: bool) -> list[int]:
        if isinstance(prompt, str):
            # Tokenising megabytes takes seconds, so what cannot fit is refused unread.
            if (least := len(prompt) // self.vocabulary.longest) >= self._window:
                raise self._too_long(f"at least {least}", param)
            prompt = self.vocabulary.encode(prompt, special)
        if len(prompt) >= self._window:
            raise self._too_long(str(len(prompt)), param)
        if not prompt:
            raise ApiError.about(param, "it has no tokens")
        self.check_ids(prompt, param)
        return prompt

    def _too_long(self, tokens: str, param: str) -> ApiError:
        problem = f"it has {tokens} tokens, and the window is {self._window}, answer included"
        return ApiError.about(param, problem, "context_length_exceeded")


def _most_tokens(body: ChatRequest | CompletionRequest, window: int) -> int:
    if isinstance(body, ChatRequest):
        most, default = body.max_completion_tokens or body.max_tokens, window
    else:
        most, default = body.max_tokens, COMPLETION_TOKENS
    if most is None:
        return max(default, body.min_tokens)
    if most == 0 and not (isinstance(body, CompletionRequest) and body.echo):
        raise ApiError.about("max_tokens", "it can be 0 only with echo")
    if body.min_tokens > most:
        raise ApiError.about("min_tokens", f"it is over max_tokens, {most}")
    return most


def _logprobs(body: ChatRequest | CompletionRequest) -> int | None:
    if isinstance(body, CompletionRequest):
        return body.logprobs
    if body.top_logprobs and not body.logprobs:
        raise ApiError.about("top_logprobs", "it needs logprobs to be true")
    return body.top_logprobs if body.logprobs else None


def _check_size(prompts: list[list[int]], n: int, entries: int) -> None:
    if len(prompts) * n > limits.CHOICES:
        raise ApiError.about("n", f"prompts times n is over {limits.CHOICES}")
    if sum(map(len, prompts)) * n * entries > limits.TOKENS:
        counted = "prompt tokens times n" + " times (1 + logprobs)" * (entries > 1)
        raise ApiError.about("n" if n > 1 else "prompt", f"{counted} is over {limits.TOKENS}")
