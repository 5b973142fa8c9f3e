"""`spectre.LLM`: offline batches, with the server's engine, drafters and request fields."""

import asyncio
import contextlib
import json
import os
import queue
import threading
import weakref
from collections.abc import AsyncIterator, Coroutine, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self, TypedDict, TypeVar, Unpack

import msgspec

from spectre.cli.inputs.keywords import settings_of
from spectre.models.checkpoint import open_models
from spectre.serving.batch.runner import progress_bar, start_runner
from spectre.serving.dialects.schemas import ChatRequest, CompletionRequest
from spectre.serving.dialects.shapes.choices import ChoiceShaper
from spectre.serving.errors import ApiError
from spectre.serving.generation.choices import Choices
from spectre.serving.generation.events import Reasoning, Text
from spectre.serving.generation.transcript import PreparedRequest
from spectre.serving.http.bodies import parse
from spectre.settings import PolicyName

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]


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
    bad_words: Sequence[str]
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    truncate_prompt_tokens: int
    prompt_logprobs: int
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
    """`tool_calls` and both logprobs have their shapes over HTTP, but token ids are numbers."""

    text: str
    token_ids: list[int]
    finish_reason: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    logprobs: dict[str, Any] | None
    prompt_tokens: int
    accepted_tokens: int
    rejected_tokens: int
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, dict[str, Any]] | None] | None


# An input's index, and its `n` completions.
Finished = tuple[int, list[Completion]]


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
            starting = stack.enter_async_context(start_runner(settings, checkpoint, draft))
            self._runner = self._wait(starting)
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: str | Iterable[str | Sequence[int]],
        each: Sequence[GenerateOptions] | None = None,
        *,
        progress: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion]:
        """Continues each text or list of token ids. Returns `n` completions for each, in order.

        `each` has fields for every prompt, which override the `options` that they all share.
        """
        return _in_order(self.generate_as_completed(prompts, each, progress=progress, **options))

    def generate_as_completed(
        self,
        prompts: str | Iterable[str | Sequence[int]],
        each: Sequence[GenerateOptions] | None = None,
        *,
        progress: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Finished, None, None]:
        """As `generate`, but yields a prompt's index and its completions as soon as it has them.

        The engine works on while the caller does. Closing the generator aborts what is left.
        """
        listed = [prompts] if isinstance(prompts, str) else prompts
        inputs = [{"prompt": [prompt]} for prompt in listed]
        return self._run(self._prepare(CompletionRequest, inputs, each, options), progress)

    def chat(
        self,
        conversations: Messages | Sequence[Messages],
        each: Sequence[ChatOptions] | None = None,
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Answers one list of messages, or each of several. Returns `n` answers for each."""
        return _in_order(self.chat_as_completed(conversations, each, progress=progress, **options))

    def chat_as_completed(
        self,
        conversations: Messages | Sequence[Messages],
        each: Sequence[ChatOptions] | None = None,
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> Generator[Finished, None, None]:
        """As `chat`, but it yields as `generate_as_completed` does."""
        single = conversations and isinstance(conversations[0], Mapping)
        listed = [conversations] if single else conversations
        inputs = [{"messages": messages} for messages in listed]
        return self._run(self._prepare(ChatRequest, inputs, each, options), progress)

    def close(self) -> None:
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(
        self,
        schema: type[ChatRequest | CompletionRequest],
        inputs: Sequence[Mapping[str, Any]],
        each: Sequence[Mapping[str, Any]] | None,
        shared: Mapping[str, Any],
    ) -> list[PreparedRequest]:
        """All are checked before any runs, so that a bad one does not waste an hour's work."""
        self._check_open()
        each = [{}] * len(inputs) if each is None else each
        if not (isinstance(each, Sequence) and all(isinstance(own, Mapping) for own in each)):
            raise ValueError("each: give a list of dicts. Fields for all inputs are keywords")
        if len(each) != len(inputs):
            raise ValueError(f"each: it has {len(each)} entries for {len(inputs)} inputs")
        requests = []
        for index, (given, own) in enumerate(zip(inputs, each, strict=True)):
            body = json.dumps({**shared, **own, **given, "stream": False}, default=_plain)
            try:
                requests.append(self._runner.prepare(parse(body.encode(), schema)))
            except ApiError as error:
                raise _failure(index, error) from None
        return requests

    def _run(
        self, requests: list[PreparedRequest], progress: bool
    ) -> Generator[Finished, None, None]:
        self._check_open()
        finished: queue.SimpleQueue[Finished | None] = queue.SimpleQueue()

        async def numbered() -> AsyncIterator[tuple[int, PreparedRequest]]:
            for pair in enumerate(requests):
                yield pair

        def deliver(index: int, outcome: Choices | ApiError) -> None:
            if isinstance(outcome, ApiError):
                raise _failure(index, outcome)
            finished.put((index, _completions(requests[index], outcome)))

        work = asyncio.run_coroutine_threadsafe(self._runner.run(numbered(), deliver), self._loop)
        work.add_done_callback(lambda _: finished.put(None))
        try:
            with progress_bar(len(requests), shown=progress) as bar:
                for result in iter(finished.get, None):
                    bar.update()
                    yield result
            if work.cancelled():
                self._check_open()
            work.result()
        finally:
            if self._closer.alive:
                work.cancel()  # after Ctrl-C or a `break`, which reach only this thread

    def _check_open(self) -> None:
        if not self._closer.alive:
            raise RuntimeError("This LLM is closed")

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


def _failure(index: int, error: ApiError) -> Exception:
    kind = ValueError if error.status < HTTPStatus.INTERNAL_SERVER_ERROR else RuntimeError
    return kind(f"Input {index}: {error}")


def _in_order(finished: Iterable[Finished]) -> list[Completion]:
    by_index = dict(finished)
    return [completion for index in range(len(by_index)) for completion in by_index[index]]


def _completions(prepared: PreparedRequest, choices: Choices) -> list[Completion]:
    shaper, prompt_logprobs = ChoiceShaper(prepared), None
    completions: list[Completion] = []
    for transcript in choices.transcripts.values():
        choice = shaper.choice(transcript, delta := transcript.take())
        # They can be large, so a prompt's completions share them.
        if not completions and (
            raw := shaper.prompt_fields(transcript, delta).get("prompt_logprobs")
        ):
            prompt_logprobs = msgspec.json.decode(raw, type=list[dict[int, Any] | None])
        completion = Completion(
            delta.joined(Text),
            transcript.tokens,
            choice["finish_reason"],
            delta.joined(Reasoning),
            choice.get("message", {}).get("tool_calls", []),
            choice["logprobs"],
            len(transcript.submit.prompt),
            transcript.accepted,
            transcript.rejected,
            transcript.submit.prompt,
            prompt_logprobs,
        )
        completions.append(completion)
    return completions
