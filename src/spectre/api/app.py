"""The routes."""

import asyncio
import ipaddress
import time
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from spectre.api.answers import Answer, pieces
from spectre.api.errors import ApiError
from spectre.api.metrics import StatsCollector
from spectre.api.prompts import Prompter
from spectre.api.schemas import ChatRequest, CompletionRequest, LendingChange
from spectre.checkpoint import Checkpoint
from spectre.client import EngineClient
from spectre.commands import SetTerms
from spectre.core.lender import Terms
from spectre.settings import Settings

MAX_BODY_BYTES = 8 << 20
B = TypeVar("B", bound=BaseModel)


async def _parse(request: Request, schema: type[B]) -> B:
    too_large = ApiError(f"The body is over {MAX_BODY_BYTES} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        return schema.model_validate_json(body)
    except ClientDisconnect:
        raise ApiError("The body was cut short") from None
    except ValidationError as error:
        raise ApiError.invalid(error) from None


def make_app(settings: Settings, checkpoint: Checkpoint, engine: EngineClient) -> FastAPI:
    app = FastAPI(openapi_url=None)
    ready, started = engine.ready.result(), int(time.time())
    prompter = Prompter(checkpoint.tokenizer, ready)
    registry = CollectorRegistry()
    registry.register(StatsCollector(lambda: engine.stats))

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        return ApiError(error.detail, status=error.status_code).response()

    async def answer(body: ChatRequest | CompletionRequest) -> Response:
        if body.model not in (None, settings.model):
            message = f"model: this server has only {settings.model}"
            raise ApiError(message, "model", 404, "model_not_found")
        submit = await asyncio.to_thread(prompter.submit, engine.new_id(), body)
        source = pieces(engine, submit, checkpoint.tokenizer.backend_tokenizer, body)
        return Answer(source, body, settings.model, len(submit.prompt))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(await _parse(request, ChatRequest))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(await _parse(request, CompletionRequest))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        card = {"id": settings.model, "object": "model", "created": started, "owned_by": "spectre"}
        return {"object": "list", "data": [{**card, "max_model_len": ready.window}]}

    @app.get("/health")
    async def health() -> Response:
        if engine.died.is_set():
            raise ApiError("The engine has stopped", status=503)
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/rounds")
    async def rounds() -> Response:
        """The latest rounds, oldest first, for `spectre bench`."""
        body = msgspec.json.encode({"version": 1, "rounds": list(engine.rounds)})
        return Response(body, media_type="application/json")

    if settings.lend:
        _add_lending(app, settings, engine)
    return app


def _add_lending(app: FastAPI, settings: Settings, engine: EngineClient) -> None:
    terms = Terms(time_share=settings.lend_time_share, kv_share=settings.lend_kv_share)

    @app.get("/lending")
    async def show() -> dict[str, Any]:
        return {**msgspec.structs.asdict(terms), "sessions": engine.stats.lent_sessions}

    @app.put("/lending")
    async def change(request: Request) -> dict[str, Any]:
        nonlocal terms
        if not _is_local(request):
            raise ApiError("Lending can be changed only from the server's own host", status=403)
        wanted = await _parse(request, LendingChange)
        terms = msgspec.structs.replace(terms, **wanted.model_dump(exclude_none=True))
        engine.send(SetTerms(terms))
        return await show()


def _is_local(request: Request) -> bool:
    """A proxy on this host connects from loopback too, but says whom it speaks for."""
    if request.client is None or {"forwarded", "x-forwarded-for"} & set(request.headers):
        return False
    address = ipaddress.ip_address(request.client.host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
