"""Builds the app from its routes, and adds those that say how the server is doing."""

from functools import cache
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from spectre import __version__
from spectre.engine.process.client import EngineClient, EngineDiedError
from spectre.metrics.overview import overview
from spectre.metrics.page import PAGE, PAGE_HEADERS
from spectre.metrics.requests import RequestMetrics
from spectre.metrics.stats import LabelledCollector, StatsCollector
from spectre.models.checkpoint import Checkpoint
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.errors import ApiError
from spectre.serving.http import controls, openapi
from spectre.serving.http.access import STATUS_PATH
from spectre.serving.http.bodies import json_response
from spectre.serving.http.gate import CLIENT_LEFT, Gate
from spectre.serving.http.keys import Keyring
from spectre.serving.http.missing import advice_for
from spectre.serving.http.routes import ModelRoutes
from spectre.settings import Settings


def make_app(
    settings: Settings, checkpoint: Checkpoint, engine: EngineClient, keys: Keyring
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Gate, keys, settings.allowed_origins)
    metrics = RequestMetrics(engine.ready.result().window)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.response(request.scope["path"])

    @app.exception_handler(EngineDiedError)
    async def unavailable(request: Request, error: EngineDiedError) -> Response:
        return ApiError(str(error), status=503).response(request.scope["path"])

    @app.exception_handler(ClientDisconnect)
    async def client_left(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=CLIENT_LEFT)  # only the log sees it

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path, message = request.scope["path"], error.detail
        if error.status_code == HTTPStatus.NOT_FOUND:
            message += f". {advice_for(path)}"
        response = ApiError(message, status=error.status_code).response(path)
        response.headers.update(error.headers or {})
        return response

    prompter = Prompter(settings, checkpoint, engine.ready.result())
    ModelRoutes(settings, prompter, engine, metrics).add_to(app)
    _add_status(app, settings, engine, metrics, keys)
    if settings.lend:
        controls.add_lending(app, settings, engine)
    if settings.speculates or checkpoint.head:
        controls.add_policy(app, settings, engine)
        controls.add_drafters(app, settings, engine)
    return app


def _add_status(
    app: FastAPI, settings: Settings, engine: EngineClient, requests: RequestMetrics, keys: Keyring
) -> None:
    labels = {"model_name": settings.names[0], "engine": "0"}
    collectors = StatsCollector(lambda: engine.stats), requests
    labelled = LabelledCollector(collectors, settings.metrics_prefix, labels)
    schema = cache(lambda keyed: openapi.describe(app, keyed))

    @app.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)  # as in vLLM
    @app.get("/health")
    async def health() -> Response:
        if engine.died.is_set():
            raise EngineDiedError(engine.failure)
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(labelled), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status", include_in_schema=False)
    async def page() -> Response:
        return Response(PAGE, headers=PAGE_HEADERS)

    @app.get(STATUS_PATH, include_in_schema=False)
    async def status() -> Response:
        if engine.died.is_set():
            raise EngineDiedError(engine.failure)
        return json_response(overview(labelled.collect()))

    @app.get("/rounds")
    async def rounds() -> Response:
        """The latest rounds, oldest first, for `spectre bench`."""
        return json_response({"version": 1, "rounds": list(engine.rounds)})

    @app.get("/openapi.json", include_in_schema=False)
    async def described() -> Response:
        return json_response(schema(keys.has_api_keys))
