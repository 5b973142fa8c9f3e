"""One choice of a request, from its tokens to events: text, reasoning and tool calls, in order.

A stream takes what has gathered after each output, and a whole answer takes it once at the end.
Tokens go through one at a time, so neither streaming nor the length of a round changes the result.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from spectre.engine.commands import Output, Submit
from spectre.errors import GRAMMAR_ERROR
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral
from spectre.serving.generation.calls.formats import CallFormat
from spectre.serving.generation.calls.parser import CallParser, CallPart
from spectre.serving.generation.constraints.grammars import grammar_error
from spectre.serving.generation.events import Delta, Echo, Event, Reasoning, Scored, Text, Usage
from spectre.serving.generation.reasoning import ReasoningSplitter, Thinking, ThoughtTags
from spectre.serving.generation.text import Detokenizer, Stopper, Stops
from spectre.serving.generation.vocabulary import Vocabulary
from spectre.speculation.arrays import Origin

# Llama may write this special token before a call. It is no part of the call's syntax.
_LLAMA_MARKER = "<|python_tag|>"


@dataclass(frozen=True)
class PreparedRequest:
    """A request that is ready to run: a `Submit` for each choice, `n` for each prompt in turn."""

    request: neutral.Request
    submits: list[Submit]
    vocabulary: Vocabulary
    thinking: Thinking
    thought_tags: ThoughtTags | None  # None leaves any thought in the content
    calls: CallFormat
    stops: Stops
    shown_tags: Mapping[int, str]  # special tokens that are part of the answer's text all the same


class Transcript:
    def __init__(self, prepared: PreparedRequest, index: int, usage: Usage) -> None:
        request, tools = prepared.request, prepared.request.tools
        self.index, self.submit, self.usage = index, prepared.submits[index], usage
        self.tokens: list[int] = []
        self.accepted = self.rejected = 0  # drafts
        self.finish: str | None = None
        self.is_taken = False  # at least once
        self._prepared = prepared
        starts_afresh = isinstance(request.prompt, neutral.Chat) and not request.prompt.continues
        context = () if starts_afresh else self.submit.prompt
        self._detokenizer = Detokenizer(
            prepared.vocabulary.backend, context, skip_special=request.skips_special_tokens
        )
        self._stopper = Stopper(prepared.stops.strings, shows_match=request.includes_stop)
        self._parser = self._splitter = None
        if tools.allowed:
            exact = self.submit.grammar is not None
            self._parser = CallParser(
                prepared.calls, tools.allowed, parallel=tools.parallel, exact=exact
            )
        if prepared.thought_tags:
            opener = prepared.calls.opener if self._parser else ""
            self._splitter = ReasoningSplitter(prepared.thinking, prepared.thought_tags, opener)
        self._held_call_tokens = 0  # counted as reasoning, though they may turn out to be a call
        self._echo: Echo | None = None
        self._events: list[Event] = []
        self._scored: list[Scored] = []
        self._offset = 0

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer, if any did."""
        return self._prepared.stops.strings.get(self._stopper.match)

    @property
    def ends_within_call(self) -> bool:
        return self._parser is not None and self._parser.in_arguments

    def begin_with(self, echo: Echo) -> None:
        self._echo, self._offset = echo, len(echo.text)
        self._append(Text, echo.text)

    def add(self, output: Output) -> None:
        """If this sets `finish` and the output has none, the caller aborts the request."""
        request, usage, before = self._prepared.request, self.usage, len(self.tokens)
        if output.finish == "error":
            raise engine_error(request, output.error)
        if output.start and self.index % request.n == 0:
            usage.cached += output.start.cached
        if request.max_tokens == 0:  # the prompt is only to be echoed or cached
            self.finish = "length"
            return
        ending_at = len(output.tokens) - 1 if output.finish == "stop" else -1
        stopped = False
        for at, token in enumerate(output.tokens):
            if output.scores:
                self._scored.append(Scored(token, self._offset, output.scores[at]))
            self._write(token, ends_answer=at == ending_at)
            if stopped := self._stopper.stopped or bool(self._parser and self._parser.done):
                break
        taken = len(self.tokens) - before
        accepted = min(output.accepted, taken)
        rejected = output.drafted - accepted if taken > accepted else 0
        self.accepted, self.rejected = self.accepted + accepted, self.rejected + rejected
        usage.completion += taken
        # With no prediction, these two count the drafts of every source.
        if request.prediction is None or output.origin == Origin.PREDICTION:
            usage.accepted += accepted
            usage.rejected += rejected
        if stopped or output.finish:
            self._end("stop" if stopped else output.finish)

    def _write(self, token: int, ends_answer: bool) -> None:
        """The token that ends an answer may complete a stop string, even if it is not shown."""
        self.tokens.append(token)
        prepared, text = self._prepared, ""
        if not ends_answer or (prepared.request.includes_stop and not self.ends_within_call):
            text = self._detokenizer.add(token) + prepared.shown_tags.get(token, "")
        if self._parser and text == _LLAMA_MARKER:
            text = ""
        self._offset += len(text)
        if len(self.tokens) > self.submit.min_tokens:
            text = self._stopper.add(text + prepared.stops.stand_ins.get(token, ""))
        self._distribute(text, tokens=0 if ends_answer else 1)

    def _distribute(self, text: str, tokens: int) -> None:
        """Sends text on to the reasoning, the calls and the content."""
        if (splitter := self._splitter) and not self.ends_within_call:
            state_before = splitter.state
            thought, text = splitter.add(text)
            self._append(Reasoning, thought)
            if Thinking.UNDER_WAY in (state_before, splitter.state):
                self.usage.reasoning += tokens
            if splitter.holds_call:
                self._held_call_tokens += tokens
        if self._parser:
            self._append_parsed(Text, self._parser.add(text), self._parser.take())
        else:
            self._append(Text, text)

    def _append(self, kind: type[Text | Reasoning], text: str) -> None:
        if not text:
            return
        if self._events and isinstance(last := self._events[-1], kind):
            last.pieces.append(text)
        else:
            self._events.append(kind([text]))

    def _append_parsed(
        self, kind: type[Text | Reasoning], content: str, calls: list[CallPart]
    ) -> None:
        """The content comes after the rest of a call that was under way, and before new calls."""
        if calls and calls[0].name is None:
            rest = calls.pop(0)
            if self._events and isinstance(last := self._events[-1], CallPart):
                last.arguments += rest.arguments
            else:
                self._events.append(rest)
        self._append(kind, content)
        self._events += calls

    def _end(self, finish: str | None) -> None:
        stopper, splitter, parser = self._stopper, self._splitter, self._parser
        if not stopper.stopped:
            self._distribute(stopper.add(self._detokenizer.flush()) + stopper.flush(), tokens=0)
        model_ended = finish == "stop" and not stopper.stopped
        calls_in_thought = splitter is not None and splitter.holds_call and model_ended
        thought, text = splitter.flush() if splitter else ("", "")
        if parser and calls_in_thought:
            thought = parser.add(thought) + parser.flush(model_ended=True)
            self._append_parsed(Reasoning, thought, parser.take())
            self.usage.reasoning -= self._held_call_tokens if parser.count else 0
        elif parser:
            self._append(Reasoning, thought)
            text = parser.add(text) + parser.flush(model_ended=model_ended)
            self._append_parsed(Text, text, parser.take())
        else:
            self._append(Reasoning, thought)
            self._append(Text, text)
        finish = "stop" if stopper.stopped else finish
        has_whole_calls = parser and parser.count and not parser.in_arguments
        self.finish = "tool_calls" if finish == "stop" and has_whole_calls else finish

    def take(self) -> Delta:
        delta = Delta(self._events, self._scored, self._echo, is_first=not self.is_taken)
        self._events, self._scored, self._echo, self.is_taken = [], [], None, True
        return delta


def transcripts_of(prepared: PreparedRequest) -> tuple[dict[int, Transcript], Usage]:
    """By the id of each choice in the engine."""
    submits = prepared.submits
    usage = Usage(sum(len(submit.prompt) for submit in submits[:: prepared.request.n]))
    return {s.id: Transcript(prepared, index, usage) for index, s in enumerate(submits)}, usage


def engine_error(request: neutral.Request, error: str) -> ApiError:
    """A grammar that fails is the request's fault. Anything else, such as an overflow, is ours."""
    if error.startswith(GRAMMAR_ERROR):
        return grammar_error(request, error.removeprefix(GRAMMAR_ERROR))
    return ApiError(error, status=500)
