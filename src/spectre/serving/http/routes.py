"""The routes that use the model or its tokenizer."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response

from spectre.engine.process.client import EngineClient
from spectre.metrics.requests import RequestMetrics
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.dialects.schemas import (
    ChatRequest,
    CompletionRequest,
    Generation,
    MessagesRequest,
    ModelRequest,
    ResponsesRequest,
)
from spectre.serving.dialects.schemas.chat import DetokenizeRequest, TokenizeRequest
from spectre.serving.dialects.shapes.choices import ChoicesWriter
from spectre.serving.dialects.shapes.messages import MessagesWriter
from spectre.serving.dialects.shapes.responses import ResponsesWriter
from spectre.serving.dialects.shapes.writer import Writer
from spectre.serving.dialects.store import Conversation, ResponseStore
from spectre.serving.errors import ApiError
from spectre.serving.generation import neutral
from spectre.serving.generation.transcript import PreparedRequest
from spectre.serving.http import bodies
from spectre.serving.http.admission import Admission
from spectre.serving.http.answers import Answer
from spectre.serving.http.bodies import JsonArray, json_response
from spectre.serving.http.gate import while_connected
from spectre.serving.http.keys import Account
from spectre.serving.http.rendering import Renderer
from spectre.settings import Settings

M = TypeVar("M", bound=ModelRequest)
G = TypeVar("G", bound=Generation)
T = TypeVar("T")
Started = tuple[PreparedRequest, Writer]


class ModelRoutes:
    """Whatever takes time in proportion to a body is done in a thread, by `Admission.run`."""

    def __init__(
        self, settings: Settings, prompter: Prompter, engine: EngineClient, metrics: RequestMetrics
    ) -> None:
        self._settings, self._prompter = settings, prompter
        self._engine, self._metrics = engine, metrics
        self._admission = Admission(settings, engine, metrics)
        self._window, self._started_at = engine.ready.result().window, int(time.time())
        self._renderer = Renderer(prompter.render)

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.complete)
        app.post("/v1/messages")(self.message)
        app.post("/v1/messages/count_tokens")(self.count_message)
        app.post("/v1/responses")(self.respond)
        app.post("/v1/responses/input_tokens")(self.count_response)
        # The pattern leaves a path such as /v1/responses/compact to the advice on missing routes.
        app.get("/v1/responses/resp_{name}")(self.get_response)
        app.delete("/v1/responses/resp_{name}")(self.delete_response)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)

    async def chat(self, request: Request) -> Response:
        return await self._answer_body(request, ChatRequest, ChoicesWriter)

    async def complete(self, request: Request) -> Response:
        return await self._answer_body(request, CompletionRequest, ChoicesWriter)

    async def message(self, request: Request) -> Response:
        return await self._answer_body(request, MessagesRequest, MessagesWriter)

    async def count_message(self, request: Request) -> Response:
        async def count(raw: bytes) -> int:
            return await self._count(len(raw), partial(self._parse, raw, MessagesRequest))

        return json_response({"input_tokens": await self._admit(request, count)})

    async def respond(self, request: Request) -> Response:
        store = self._store_of(request)

        async def prepare(raw: bytes) -> Started:
            body, conversation = await self._recall(raw, store)
            writer_for = partial(ResponsesWriter, store=store, inputs=conversation.new)
            load, size = partial(conversation.put_into, body), max(len(raw), conversation.size)
            return await self._prepare(request, size, load, writer_for)

        return self._answer(request, *await self._admit(request, prepare))

    async def count_response(self, request: Request) -> Response:
        async def count(raw: bytes) -> int:
            body, conversation = await self._recall(raw, self._store_of(request))
            size = max(len(raw), conversation.size)
            return await self._count(size, partial(conversation.put_into, body))

        tokens = await self._admit(request, count)
        return json_response({"object": "response.input_tokens", "input_tokens": tokens})

    async def get_response(self, request: Request, name: str) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError.about("stream", "a stored response is returned only whole")
        stored = self._store_of(request).get(f"resp_{name}")
        return Response(stored.whole_response(), media_type="application/json")

    async def delete_response(self, request: Request, name: str) -> Response:
        self._store_of(request).delete(f"resp_{name}")
        return json_response({"id": f"resp_{name}", "object": "response.deleted", "deleted": True})

    async def tokenize(self, request: Request) -> Response:
        def translate(raw: bytes) -> tuple[TokenizeRequest, neutral.Chat | str, bool]:
            body = self._parse(raw, TokenizeRequest)
            return body, *body.to_prompt()

        def encode(body: TokenizeRequest, text: str, special: bool) -> Response:
            tokens, pieces = JsonArray(), JsonArray()
            for part in self._prompter.vocabulary.encode_in_parts(text, special):
                tokens.extend(part)
                if body.return_token_strs:
                    pieces.extend(list(map(self._prompter.vocabulary.backend.id_to_token, part)))
            sizes = {"count": tokens.count, "max_model_len": self._window}
            spelled = pieces.finish() if body.return_token_strs else None
            return json_response({**sizes, "tokens": tokens.finish(), "token_strs": spelled})

        async def work(raw: bytes) -> Response:
            body, prompt, special = await self._admission.run(len(raw), partial(translate, raw))
            text = prompt if isinstance(prompt, str) else await self._renderer.render(prompt)
            size = max(len(raw), len(text))
            return await self._admission.run(size, partial(encode, body, text, special))

        return await self._admit(request, work)

    async def detokenize(self, request: Request) -> Response:
        def decode(raw: bytes) -> Response:
            body = self._parse(raw, DetokenizeRequest)
            self._prompter.encoder.check_ids(body.tokens, "tokens")
            return json_response({"prompt": self._prompter.vocabulary.decode(body.tokens)})

        return await self._admit(
            request, lambda raw: self._admission.run(len(raw), partial(decode, raw))
        )

    async def models(self) -> Response:
        cards = [self._card(name) for name in self._settings.names]
        return json_response({"object": "list", "data": cards})

    async def model(self, name: str) -> Response:
        return json_response(self._card(self._served(name)))

    def _card(self, name: str) -> dict[str, Any]:
        named = {"id": name, "object": "model", "created": self._started_at, "owned_by": "spectre"}
        return {**named, "root": self._settings.model, "max_model_len": self._window}

    def _served(self, name: str | None) -> str:
        names = self._settings.names
        if name is not None and name not in names:
            message = f"model: this server has only {', '.join(names)}"
            raise ApiError(message, "model", 404, "model_not_found")
        return name or names[0]

    def _store_of(self, request: Request) -> ResponseStore:
        account: Account = request.scope["account"]
        return account.responses

    def _parse(self, raw: bytes, schema: type[M]) -> M:
        body = bodies.parse(raw, schema)
        self._served(body.model)
        return body

    async def _count(self, size: int, load: Callable[[], Generation]) -> int:
        chat = await self._admission.run(size, lambda: load().to_neutral().prompt)
        assert isinstance(chat, neutral.Chat)
        text = await self._renderer.render(chat)
        parts = partial(self._prompter.vocabulary.encode_in_parts, text, False)
        return await self._admission.run(max(size, len(text)), lambda: sum(map(len, parts())))

    async def _admit(self, request: Request, work: Callable[[bytes], Awaitable[T]]) -> T:
        """Reads the body, and works on it while it holds a place and its client is still there."""

        async def in_place(raw: bytes) -> T:
            with self._admission.place(len(raw)):
                return await work(raw)

        self._admission.check()  # a full server does not even read the body
        return await while_connected(request.receive, in_place(await bodies.read(request)))

    async def _recall(
        self, raw: bytes, store: ResponseStore
    ) -> tuple[ResponsesRequest, Conversation]:
        """A step of its own, since a small body may stand for a large conversation."""

        def recall() -> tuple[ResponsesRequest, Conversation]:
            body = self._parse(raw, ResponsesRequest)
            return body, store.recall(body)

        return await self._admission.run(len(raw), recall)

    async def _answer_body(
        self,
        request: Request,
        schema: type[G],
        writer: Callable[[G, PreparedRequest, str, str], Writer],
    ) -> Response:
        def writer_for(body: G, prepared: PreparedRequest, model: str) -> Writer:
            return writer(body, prepared, model, request.scope["record"].id)

        async def prepare(raw: bytes) -> Started:
            load = partial(self._parse, raw, schema)
            return await self._prepare(request, len(raw), load, writer_for)

        return self._answer(request, *await self._admit(request, prepare))

    async def _prepare(
        self,
        request: Request,
        size: int,
        load: Callable[[], G],
        writer_for: Callable[[G, PreparedRequest, str], Writer],
    ) -> Started:
        prompter, account = self._prompter, request.scope["account"]

        def translate() -> tuple[G, neutral.Request, bool]:
            wanted = prompter.to_neutral(body := load(), account.id)
            return body, wanted, prompter.grammars.needs_check(wanted)

        def prepare() -> Started:
            prepared = prompter.prepare_neutral(wanted, text, self._engine.new_id)
            return prepared, writer_for(body, prepared, self._served(body.model))

        body, wanted, needs_check = await self._admission.run(size, translate)
        if needs_check:
            await self._admission.check_schemas(partial(prompter.grammars.check, wanted))
        chat = wanted.prompt
        text = await self._renderer.render(chat) if isinstance(chat, neutral.Chat) else ""
        return await self._admission.run(max(size, len(text)), prepare)

    def _answer(self, request: Request, prepared: PreparedRequest, writer: Writer) -> Response:
        self._admission.check(len(prepared.submits))
        return Answer(prepared, writer, self._engine, self._metrics, request.scope["record"])
