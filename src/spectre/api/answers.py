"""From the engine's outputs to an OpenAI response, whole or streamed."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send
from tokenizers import Tokenizer

from spectre.api.errors import ApiError
from spectre.api.schemas import ChatRequest, Generation
from spectre.api.text import Detokenizer, Stopper
from spectre.client import EngineClient, EngineDiedError
from spectre.commands import Submit

_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Piece(NamedTuple):
    text: str
    tokens: int  # of the whole answer so far
    finish: str | None


async def pieces(
    engine: EngineClient, submit: Submit, tokenizer: Tokenizer, body: Generation
) -> AsyncGenerator[Piece]:
    # A completion continues its prompt; a chat answer starts afresh.
    detokenizer = Detokenizer(tokenizer, () if isinstance(body, ChatRequest) else submit.prompt)
    stopper, count = Stopper(body.stop), 0
    try:
        async with aclosing(engine.generate(submit)) as outputs:
            async for output in outputs:
                if output.finish == "error":
                    raise ApiError(f"response_format: {output.error}", "response_format")
                text = ""
                for index, token in enumerate(output.tokens, 1):
                    count += 1
                    if output.finish != "stop" or index < len(output.tokens):  # not the EOS
                        text += stopper.add(detokenizer.add(token))
                    if stopper.stopped:
                        break
                if output.finish and not stopper.stopped:
                    text += stopper.add(detokenizer.flush()) + stopper.held
                yield Piece(text, count, "stop" if stopper.stopped else output.finish)
                if stopper.stopped:
                    return
    except EngineDiedError as error:
        raise ApiError(str(error), status=503) from None


class Answer(Response):
    """Generates while it sends, and stops generating as soon as the client leaves."""

    def __init__(
        self, source: AsyncGenerator[Piece], body: Generation, model: str, prompt_tokens: int
    ) -> None:
        super().__init__()
        self._source, self._request, self._prompt_tokens = source, body, prompt_tokens
        self._chat = isinstance(body, ChatRequest)
        kind = "chat.completion" + ".chunk" * body.stream if self._chat else "text_completion"
        self._envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_left() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with asyncio.TaskGroup() as group:
            answering = group.create_task(self._answer(scope, receive, send))
            watching = group.create_task(client_left())
            answering.add_done_callback(lambda _: watching.cancel())
            watching.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            try:
                # The status waits for the first token, so that an early error is a plain one.
                first = await anext(self._source)
                if self._request.stream:
                    await self._stream(first, send)
                    return
                response = self._whole([first, *[piece async for piece in self._source]])
            except ApiError as error:
                response = error.response()
        await response(scope, receive, send)

    def _usage(self, last: Piece) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": last.tokens,
            "total_tokens": self._prompt_tokens + last.tokens,
        }

    def _with_choice(self, content: dict[str, Any], finish: str | None) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
        return {**self._envelope, "choices": [choice]}

    def _whole(self, parts: list[Piece]) -> Response:
        text = "".join(piece.text for piece in parts)
        content: dict[str, Any] = (
            {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        )
        body = {**self._with_choice(content, parts[-1].finish), "usage": self._usage(parts[-1])}
        return Response(msgspec.json.encode(body), media_type="application/json")

    async def _stream(self, first: Piece, send: Send) -> None:
        async def event(data: dict[str, Any]) -> None:
            body = b"data: " + msgspec.json.encode(data) + b"\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        piece, role = first, {"role": "assistant"}
        try:
            while True:
                if piece.text or piece.finish or role:
                    delta = {"delta": {**role, "content": piece.text}}
                    content: dict[str, Any] = delta if self._chat else {"text": piece.text}
                    await event(self._with_choice(content, piece.finish))
                if piece.finish:
                    break
                piece, role = await anext(self._source), {}
            if self._request.stream_options.include_usage:
                await event({**self._envelope, "choices": [], "usage": self._usage(piece)})
        except ApiError as error:
            await event(error.body())
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
