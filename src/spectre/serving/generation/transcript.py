"""One choice of a request, from its tokens to text, reasoning, tool calls and logprobs.

A stream takes what has gathered after each output, and a whole answer takes it once at the end.
Tokens go through one at a time, so neither streaming nor the length of a round changes the result.
"""

from dataclasses import dataclass
from typing import NamedTuple

from spectre.engine.commands import Output, Score
from spectre.serving.dialects.prompts import PreparedRequest
from spectre.serving.dialects.schemas import ChatRequest, CompletionRequest
from spectre.serving.errors import ApiError
from spectre.serving.generation.calls import CallParser, CallPart
from spectre.serving.generation.reasoning import ReasoningSplitter, Thinking
from spectre.serving.generation.text import Detokenizer, Stopper


class Scored(NamedTuple):
    token: int
    offset: int  # in the text
    score: Score | None  # a prompt's first token has none


@dataclass(slots=True)
class Delta:
    text: str
    reasoning: str
    calls: list[CallPart]
    scored: list[Scored]

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.calls or self.scored)


@dataclass(slots=True)
class Usage:
    """Of a whole request. A prompt counts once, whatever `n` is."""

    prompt: int
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
    accepted: int = 0
    rejected: int = 0


class Transcript:
    def __init__(self, prepared: PreparedRequest, index: int, usage: Usage) -> None:
        body = prepared.body
        self.index, self.submit = index, prepared.submits[index]
        self.count = 0
        self.finish: str | None = None
        self._prepared, self._usage = prepared, usage
        self.echoes = isinstance(body, CompletionRequest) and body.echo
        # A completion continues its prompt; a chat answer starts afresh.
        context = () if isinstance(body, ChatRequest) else self.submit.prompt
        self._detokenizer = Detokenizer(prepared.vocabulary.backend, context)
        self._stopper = Stopper(body.stop)
        self._splitter = (
            None if prepared.thinking is Thinking.OVER else ReasoningSplitter(prepared.thinking)
        )
        self._parser = None
        if isinstance(body, ChatRequest) and prepared.functions:
            parallel = body.parallel_tool_calls and isinstance(body.tool_choice, str)
            self._parser = CallParser(prepared.calls, prepared.functions, parallel=parallel)
        self._tags = prepared.vocabulary.tags if self._splitter or self._parser else {}
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._scored: list[Scored] = []
        self._offset = 0

    def echo(self, scores: list[Score]) -> None:
        """Puts the prompt before the answer. It takes time in proportion to the prompt."""
        body, tokens, backend = (
            self._prepared.body,
            self.submit.prompt,
            self._prepared.vocabulary.backend,
        )
        assert isinstance(body, CompletionRequest)
        given = body.prompt[self.index // body.n]
        text = given if isinstance(given, str) else backend.decode(tokens)
        if self.submit.score_prompt:
            detokenizer, offset = Detokenizer(backend), 0
            for token, score in zip(tokens, [None, *scores], strict=True):
                self._scored.append(Scored(token, offset, score))
                offset += len(detokenizer.add(token))
        self._text.append(text)
        self._offset = len(text)

    def add(self, output: Output) -> None:
        """If this sets `finish` and the output has none, the caller aborts the request."""
        prepared, usage, before = self._prepared, self._usage, self.count
        if output.finish == "error":
            raise _grammar_error(prepared, output.error)
        if output.start and self.index % prepared.body.n == 0:
            usage.cached += output.start.cached
        if self.echoes and prepared.body.max_tokens == 0:
            self.finish = "length"
            return
        end = len(output.tokens) - 1 if output.finish == "stop" else -1
        for at, token in enumerate(output.tokens):
            self.count += 1
            if output.scores:
                self._scored.append(Scored(token, self._offset, output.scores[at]))
            if at != end:  # the token that ends an answer is no part of its text
                self._write(self._detokenizer.add(token) or self._tags.get(token, ""))
            if stopped := self._stopper.stopped or (self._parser and self._parser.done):
                break
        taken = self.count - before
        usage.completion += taken
        usage.accepted += min(output.accepted, taken)
        if taken > output.accepted:
            usage.rejected += output.drafted - output.accepted
        if stopped or output.finish:
            self._end("stop" if stopped else output.finish)

    def _write(self, text: str) -> None:
        self._offset += len(text)
        if self.count > self.submit.min_tokens:
            text = self._stopper.add(text)
        self._distribute(text, tokens=1)

    def _distribute(self, text: str, tokens: int = 0) -> None:
        if (splitter := self._splitter) and splitter.state is not Thinking.OVER:
            was = splitter.state
            thought, text = splitter.add(text)
            self._reasoning.append(thought)
            self._usage.reasoning += tokens * (Thinking.UNDER_WAY in (was, splitter.state))
        self._text.append(self._parser.add(text) if self._parser else text)

    def _end(self, finish: str | None) -> None:
        if not self._stopper.stopped:
            self._distribute(self._stopper.add(self._detokenizer.flush()) + self._stopper.held)
        thought, text = self._splitter.flush() if self._splitter else ("", "")
        self._reasoning.append(thought)
        parser = self._parser
        self._text.append(parser.add(text) + parser.flush() if parser else text)
        finish = "stop" if self._stopper.stopped else finish
        self.finish = "tool_calls" if finish == "stop" and parser and parser.count else finish

    def take(self) -> Delta:
        calls = self._parser.take() if self._parser else []
        delta = Delta("".join(self._text), "".join(self._reasoning), calls, self._scored)
        self._text, self._reasoning, self._scored = [], [], []
        return delta


def transcripts_of(prepared: PreparedRequest) -> tuple[dict[int, Transcript], Usage]:
    """By the id of each choice in the engine."""
    usage = Usage(sum(len(submit.prompt) for submit in prepared.submits[:: prepared.body.n]))
    return {
        s.id: Transcript(prepared, index, usage) for index, s in enumerate(prepared.submits)
    }, usage


def _grammar_error(prepared: PreparedRequest, problem: str) -> ApiError:
    formatted = prepared.body.response_format and prepared.body.response_format.type != "text"
    if formatted and prepared.functions:
        return ApiError(f"response_format or tools: {problem}", "response_format")
    return ApiError.about("response_format" if formatted else "tools", problem)
