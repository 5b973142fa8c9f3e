"""From the engine's outputs to an OpenAI response, whole or streamed."""

import asyncio
import contextlib
import logging
import time
from http import HTTPStatus

import msgspec
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from spectre.engine.process.client import EngineClient, EngineDiedError
from spectre.metrics.requests import ChoiceTimer, RequestMetrics
from spectre.serving.dialects.choices import Choices
from spectre.serving.dialects.prompts import PreparedRequest
from spectre.serving.dialects.schemas import ChatRequest
from spectre.serving.dialects.shapes import Json, choice_of, usage_of
from spectre.serving.errors import ApiError
from spectre.serving.generation.transcript import Delta, Transcript
from spectre.serving.http.gate import RequestRecord, while_connected

log = logging.getLogger(__name__)

_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
# A choice with more scored tokens than this is written in a thread, or other streams would pause.
THREADED_SCORES = 256
# Outputs that are already queued come with no await, so a backlog would starve other requests.
OUTPUTS_BETWEEN_PAUSES = 64


class Answer(Response):
    """Generates from the moment it is made, and stops as soon as the client leaves."""

    def __init__(
        self,
        prepared: PreparedRequest,
        model: str,
        engine: EngineClient,
        metrics: RequestMetrics,
        record: RequestRecord,
    ) -> None:
        super().__init__()
        self._prepared, self._metrics, self._record = prepared, metrics, record
        self._choices = Choices(prepared, engine)
        self._transcripts, self._usage = self._choices.transcripts, self._choices.usage
        self._timers = {each: ChoiceTimer(metrics, record.arrived_at) for each in self._transcripts}
        chat = isinstance(prepared.body, ChatRequest)
        chat_object = "chat.completion.chunk" if prepared.body.stream else "chat.completion"
        self._envelope: Json = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{record.id}",
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._outputs = 0
        self._cut_short_by = "abort"  # the finish of the choices that do not reach their end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(ClientDisconnect):
                await while_connected(receive, self._answer(scope, receive, send))
        finally:
            self._choices.close()
            self._report()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # The status waits for the first token, so that an early error is a plain one.
            first = await self._next()
            if self._prepared.body.stream:
                await self._send_events(first, send)
                return
            response = await self._whole()
        except ApiError as error:
            response = error.response()
        await response(scope, receive, send)

    async def _next(self) -> Transcript:
        """The next choice to have something new."""
        self._outputs += 1
        if self._outputs % OUTPUTS_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)
        try:
            transcript, output = await self._choices.next()
        except EngineDiedError as error:
            self._cut_short_by = "error"
            raise ApiError(str(error), status=503) from None
        except ApiError as error:
            self._cut_short_by = "error"
            if error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                log.error("%s", error, extra={"fields": {"request_id": self._record.id}})
            raise
        self._timers[output.id].record_output(output)
        if transcript.finish:
            timer = self._timers.pop(output.id)
            timer.record_finish(transcript.submit, len(transcript.tokens), transcript.finish)
        return transcript

    async def _choice(self, transcript: Transcript, delta: Delta, first: bool) -> msgspec.Raw:
        def write() -> msgspec.Raw:
            choice = choice_of(self._prepared, transcript, delta, first=first)
            return msgspec.Raw(msgspec.json.encode(choice))

        is_long = len(delta.scored) > THREADED_SCORES or (delta.echo and delta.echo.logprobs)
        return await asyncio.to_thread(write) if is_long else write()

    async def _chunk(self, transcript: Transcript, delta: Delta, first: bool) -> Json:
        choice = (
            await self._choice(transcript, delta, first)
            if delta.scored or delta.echo
            else choice_of(self._prepared, transcript, delta, first=first)
        )
        chunk = {**self._envelope, "choices": [choice]}
        if self._prepared.body.stream_options.continuous_usage_stats:
            chunk["usage"] = usage_of(self._usage)
        return chunk

    async def _whole(self) -> Response:
        while self._choices.unfinished:
            await self._next()
        choices: list[msgspec.Raw] = []
        for transcript in self._transcripts.values():
            if choices:
                await asyncio.sleep(0)
            choices.append(await self._choice(transcript, transcript.take(), first=True))
        body = {**self._envelope, "choices": choices, "usage": usage_of(self._usage)}
        return Response(msgspec.json.encode(body), media_type="application/json")

    async def _send_events(self, transcript: Transcript, send: Send) -> None:
        async def event(data: Json) -> None:
            body = b"data: " + msgspec.json.encode(data) + b"\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        several, begun = len(self._transcripts) > 1, set()
        try:
            while True:
                first = transcript.index not in begun
                # When this process or its reader is behind, what has piled up goes as one chunk.
                if first or transcript.finish or several or self._choices.caught_up:
                    begun.add(transcript.index)
                    delta = transcript.take()
                    if delta or first or transcript.finish:
                        await event(await self._chunk(transcript, delta, first))
                if not self._choices.unfinished:
                    break
                transcript = await self._next()
            if self._prepared.body.stream_options.include_usage:
                await event({**self._envelope, "choices": [], "usage": usage_of(self._usage)})
        except ApiError as error:
            await event(error.body())
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _report(self) -> None:
        fields, usage, transcripts = self._record.fields, self._usage, self._transcripts.values()
        cut = self._cut_short_by
        self._metrics.finished.labels(cut).inc(self._choices.unfinished)
        if not self._choices.unfinished:
            self._metrics.n.observe(self._prepared.body.n)
            self._metrics.longest.observe(max(len(each.tokens) for each in transcripts))
        fields.update(
            finish=",".join(sorted({transcript.finish or cut for transcript in transcripts})),
            prompt_tokens=usage.prompt,
            cached_tokens=usage.cached,
            completion_tokens=usage.completion,
            accepted_tokens=usage.accepted,
        )
