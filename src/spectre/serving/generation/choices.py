"""Runs the choices of one request in the engine, and keeps the transcript of each."""

import asyncio
from collections import defaultdict, deque

from spectre.engine.commands import Output, Score
from spectre.engine.process.client import EngineClient
from spectre.serving.generation import neutral
from spectre.serving.generation.events import Echo, Scored
from spectre.serving.generation.transcript import PreparedRequest, Transcript, transcripts_of


class Choices:
    """Generates from the moment it is made. Closing it aborts what has not finished."""

    def __init__(self, prepared: PreparedRequest, engine: EngineClient) -> None:
        self._prepared, request = prepared, prepared.request
        self._has_echoes = request.echoes or request.prompt_logprobs is not None
        self.transcripts, self.usage = transcripts_of(prepared)
        self.unfinished = len(self.transcripts)
        # Only a prompt's first choice scores it, so the outputs of the others wait for its echo.
        self._echoes: dict[int, Echo] = {}  # by the prompt's place in the batch, as is the next
        self._awaiting_echo: defaultdict[int, list[Output]] = defaultdict(list)
        self._released: deque[Output] = deque()
        self._stream = engine.open(prepared.submits)

    @property
    def caught_up(self) -> bool:
        """Whether `next` would have to wait for the engine."""
        return not self._released and self._stream.queue.empty()

    async def next(self) -> tuple[Transcript, Output]:
        """Adds one more output to its transcript."""
        while True:
            output = self._released.popleft() if self._released else await self._stream.next()
            transcript = self.transcripts[output.id]
            if transcript.finish:
                continue
            needs_echo = self._has_echoes and output.finish != "error"
            if needs_echo and not await self._add_echo(transcript, output):
                continue
            transcript.add(output)
            if transcript.finish:
                self.unfinished -= 1
                self._stream.abort(output.id, answer_tokens=len(transcript.tokens))
            return transcript, output

    async def _add_echo(self, transcript: Transcript, output: Output) -> bool:
        """False if the echo is not ready, and the output has been set aside until it is."""
        place, choice = divmod(transcript.index, self._prepared.request.n)
        if choice == 0 and output.start:
            scores = output.start.scores
            self._echoes[place] = await asyncio.to_thread(echo_of, self._prepared, place, scores)
            self._released += self._awaiting_echo.pop(place, ())
        if place not in self._echoes:
            self._awaiting_echo[place].append(output)
            return False
        if output.start:
            transcript.begin_with(self._echoes[place])
        return True

    def close(self) -> None:
        self._stream.close()


def echo_of(prepared: PreparedRequest, place: int, scores: list[Score]) -> Echo:
    """For the prompt at this place in the batch. It takes time in proportion to the prompt."""
    request, vocabulary = prepared.request, prepared.vocabulary
    texts, submit = request.prompt, prepared.submits[place * request.n]
    text, offsets = "", [0] * len(submit.prompt)
    # As in vLLM, the prompt's token ids take the place of its echoed text.
    if isinstance(texts, neutral.Texts) and texts.echo and not request.returns_token_ids:
        given = texts.prompts[place]
        text = given if isinstance(given, str) else vocabulary.decode(given)
        if request.scores_prompts and isinstance(given, str):
            offsets = vocabulary.offsets_in_text(given, texts.add_special_tokens)
        elif request.scores_prompts:
            offsets = vocabulary.offsets_in_decoded(submit.prompt)
    if submit.prompt_logprobs is None:
        return Echo(text, [])
    scored = [Scored(*each) for each in zip(submit.prompt, offsets, [None, *scores], strict=True)]
    return Echo(text, scored)
