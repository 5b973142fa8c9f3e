"""`spectre.LLM`: offline batches, with the server's engine, drafters and request fields."""

import asyncio
import contextlib
import json
import math
import os
import threading
import weakref
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self, TypedDict, TypeVar, Unpack

from spectre.cli.inputs.keywords import settings_of
from spectre.engine.process.client import EngineClient, start_engine
from spectre.models.checkpoint import open_models
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.dialects.schemas import ChatRequest, CompletionRequest
from spectre.serving.dialects.shapes.choices import ChoiceShaper
from spectre.serving.errors import ApiError
from spectre.serving.generation.choices import Choices
from spectre.serving.generation.events import Reasoning, Text
from spectre.serving.generation.transcript import PreparedRequest, Transcript
from spectre.serving.http.bodies import parse
from spectre.settings import PolicyName

T = TypeVar("T")
# A batch may be short, so a drafter gets this long to answer before the first one starts.
DRAFTER_SECONDS = 2.0


class Options(TypedDict, total=False):
    """The fields of an HTTP request, with the same meanings and defaults."""

    max_tokens: int
    min_tokens: int
    n: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    response_format: Mapping[str, Any]
    structured_outputs: Mapping[str, Any]
    prediction: Mapping[str, Any]
    cache_salt: str
    priority: int


class GenerateOptions(Options, total=False):
    logprobs: int
    echo: bool


class ChatOptions(Options, total=False):
    logprobs: bool
    top_logprobs: int
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any]
    reasoning_effort: str
    continue_final_message: bool


@dataclass(frozen=True)
class Completion:
    """`tool_calls` and `logprobs` have the shapes that they have over HTTP."""

    text: str
    token_ids: list[int]
    finish_reason: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    logprobs: dict[str, Any] | None
    prompt_tokens: int
    accepted_tokens: int
    rejected_tokens: int


class LLM:
    """Loads a model in a process of its own, which ends with `close`, the `with` or the program.

    Any flag of `spectre serve` is a keyword too. A model or setting that cannot be used raises
    `SetupError`, a bad prompt or option `ValueError`, and an engine that fails `RuntimeError`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        drafter: str | Sequence[str] = (),
        draft_model: str | os.PathLike[str] | None = None,
        policy: PolicyName = "auto",
        num_speculative_tokens: int | None = None,
        **flags: Any,
    ) -> None:
        named: dict[str, Any] = {
            "model": model,
            "drafter": drafter,
            "draft_model": draft_model or None,
            "policy": policy,
        }
        settings = settings_of({**named, "num_speculative_tokens": num_speculative_tokens, **flags})
        checkpoint, draft = open_models(settings)
        # A loop of its own, so that it works where one is already running, as in a notebook.
        self._loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        thread = threading.Thread(target=_run_loop, args=(self._loop, stack), daemon=True)
        thread.start()
        self._closer = weakref.finalize(self, _stop, self._loop, thread)
        try:
            starting = stack.enter_async_context(start_engine(settings, checkpoint, draft))
            self._engine = self._wait(starting)
            self._prompter = Prompter(settings, checkpoint, self._engine.ready.result())
            stack.callback(self._prompter.grammars.close)
            if settings.borrows:
                self._wait(self._engine.await_drafter(DRAFTER_SECONDS))
        except BaseException:
            self.close()
            raise
        self._names = settings.names
        # Twice what can run, so that the engine always has a request ready to admit.
        self._most_in_flight = 2 * settings.max_num_seqs

    def generate(
        self, prompts: str | Sequence[str | Sequence[int]], **options: Unpack[GenerateOptions]
    ) -> list[Completion]:
        """Continues each text or list of token ids. Returns `n` completions for each, in order."""
        listed = [prompts] if isinstance(prompts, str) else prompts
        return self._run(CompletionRequest, [{**options, "prompt": [each]} for each in listed])

    def chat(
        self,
        conversations: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Answers one list of messages, or each of several. Returns `n` answers for each."""
        single = conversations and isinstance(conversations[0], Mapping)
        listed = [conversations] if single else conversations
        return self._run(ChatRequest, [{**options, "messages": each} for each in listed])

    def close(self) -> None:
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, schema: type[ChatRequest | CompletionRequest], bodies: list[dict[str, Any]]
    ) -> list[Completion]:
        if not self._closer.alive:
            raise RuntimeError("This LLM is closed")
        requests = []
        # All are checked before any runs, so that a bad one does not waste an hour's work.
        for index, body in enumerate(bodies):
            try:
                parsed = parse(
                    json.dumps(body | {"stream": False}, default=_plain).encode(), schema
                )
                if parsed.model is not None and parsed.model not in self._names:
                    raise ApiError.about("model", f"this LLM runs only {self._names[0]}")
                requests.append(self._prompter.prepare(parsed, self._engine.new_id))
            except ApiError as error:
                raise ValueError(f"Input {index}: {error}") from None
        try:
            return self._wait(_complete_all(self._engine, requests, self._most_in_flight))
        except ApiError as error:
            kind = ValueError if error.status == HTTPStatus.BAD_REQUEST else RuntimeError
            raise kind(str(error)) from None

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C interrupts only this thread, so the work must be told


def _plain(value: Any) -> Any:
    """For what JSON does not know: other mappings and sequences, and numpy's numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else list(value)


def _run_loop(loop: asyncio.AbstractEventLoop, stack: contextlib.AsyncExitStack) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # it cancels what is left
        runner.get_loop().run_forever()
        runner.run(stack.aclose())


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(loop.stop)
    if thread is not threading.current_thread():
        thread.join()


async def _complete_all(
    engine: EngineClient, requests: list[PreparedRequest], width: int
) -> list[Completion]:
    """Keeps about `width` choices in the engine. The requests all have the same `n`."""
    remaining, done = enumerate(requests), {}
    n = requests[0].request.n if requests else 1

    async def work() -> None:
        for place, prepared in remaining:
            done[place] = await _complete(engine, prepared)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(math.ceil(width / n), len(requests))):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [completion for place in range(len(requests)) for completion in done[place]]


async def _complete(engine: EngineClient, prepared: PreparedRequest) -> list[Completion]:
    with contextlib.closing(Choices(prepared, engine)) as choices:
        while choices.unfinished:
            await choices.next()
    shaper = ChoiceShaper(prepared)
    return [_completion_of(shaper, transcript) for transcript in choices.transcripts.values()]


def _completion_of(shaper: ChoiceShaper, transcript: Transcript) -> Completion:
    choice = shaper.choice(transcript, delta := transcript.take())
    return Completion(
        delta.joined(Text),
        transcript.tokens,
        choice["finish_reason"],
        delta.joined(Reasoning),
        choice.get("message", {}).get("tool_calls", []),
        choice["logprobs"],
        len(transcript.submit.prompt),
        transcript.accepted,
        transcript.rejected,
    )
