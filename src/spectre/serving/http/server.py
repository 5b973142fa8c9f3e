"""Runs the HTTP server and its engine until a signal, or the engine's death, ends them."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
from functools import partial
from types import FrameType

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from spectre.engine.process.child import Child
from spectre.engine.process.client import EngineClient, start_engine
from spectre.errors import SetupError
from spectre.models.checkpoint import Checkpoint
from spectre.serving.dialects.generation_config import model_defaults
from spectre.serving.http.app import make_app
from spectre.serving.http.connections import LimitedConnection, OpenFiles
from spectre.serving.http.keys import Keyring
from spectre.serving.http.tls import stop_awaiting_peer
from spectre.settings import Settings

log = logging.getLogger(__name__)

# A connection whose client has taken nothing of what is sent to it for this long is closed.
STALLED_SECONDS = 120
# How long the requests that a shutdown cuts short get to say so.
LAST_ERRORS_SECONDS = 0.5
# How long /health goes on failing after the engine dies, before the process exits too.
EXIT_DELAY_SECONDS = 5
# Clients drop an idle connection sooner than this, so none sends a request just as it is closed.
KEEP_ALIVE_SECONDS = 75
# How often a drain looks for TLS connections that have nothing more to send.
CLOSING_POLL_SECONDS = 0.1
WANTED_OPEN_FILES = 1 << 16


def bind(settings: Settings) -> socket.socket:
    """Done before the model loads, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_SECONDS * 1000)
    try:
        listener.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:
        listener.close()
        raise _cannot_listen(settings, error) from None
    return listener


def _cannot_listen(settings: Settings, error: Exception) -> SetupError:
    return SetupError(
        f"Cannot listen on {settings.host}:{settings.port} ({error}). "
        "Choose another --host or --port"
    )


def with_cors(app: ASGIApp, settings: Settings) -> ASGIApp:
    """This goes outside the check of the key, because a browser sends none with a preflight."""
    cors = CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=settings.allowed_methods,
        allow_headers=settings.allowed_headers,
        allow_credentials=settings.allow_credentials,
        expose_headers=("retry-after", "x-request-id"),
    )
    if settings.allowed_origins:
        return cors

    async def refuse_preflights(scope: Scope, receive: Receive, send: Send) -> None:
        """Other requests go around the middleware, which would handle each chunk of a stream."""
        await (cors if scope["method"] == "OPTIONS" else app)(scope, receive, send)

    return refuse_preflights


class _DrainingServer(uvicorn.Server):
    """Drains on a signal. At the timeout or a second Ctrl-C, what is left gets an error."""

    def __init__(self, config: uvicorn.Config, engine: EngineClient, timeout: float) -> None:
        super().__init__(config)
        self._engine, self._timeout = engine, timeout
        self._loop = asyncio.get_running_loop()
        self.engine_failed = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # SIGTERM often comes twice: to the process group, and passed on by a wrapper.
        if not self.should_exit:
            self._loop.call_soon_threadsafe(self._drain)
        elif sig == signal.SIGINT:
            self._loop.call_soon_threadsafe(self._cut_short)

    async def follow_engine(self) -> None:
        await self._engine.died.wait()
        if not self.should_exit:
            self.engine_failed = True
            log.error("%s, so the server will exit", self._engine.failure)
            await asyncio.sleep(EXIT_DELAY_SECONDS)
            self._cut_short()

    def _drain(self) -> None:
        fields = {"requests": self._engine.load, "timeout": self._timeout}
        log.info("Shutting down", extra={"fields": fields})
        self.should_exit = True
        self._loop.call_later(self._timeout, self._cut_short)
        if self.config.is_ssl:
            self._finish_closing()

    def _finish_closing(self) -> None:
        for connection in self.server_state.connections:
            stop_awaiting_peer(connection.transport)
        self._loop.call_later(CLOSING_POLL_SECONDS, self._finish_closing)

    def _cut_short(self) -> None:
        self.should_exit = True
        self._engine.fail_all("The server is shutting down")
        self._loop.call_later(LAST_ERRORS_SECONDS, self._hang_up)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def serve(
    settings: Settings,
    keys: Keyring,
    listener: socket.socket,
    checkpoint: Checkpoint,
    draft: Checkpoint | None,
    child: Child | None = None,
) -> bool:
    """Returns whether it was asked to stop, and did not lose its engine."""
    if defaults := model_defaults(settings, checkpoint).fields:
        log.info("Requests take the model's defaults", extra={"fields": defaults})
    # SIGTERM raises KeyboardInterrupt as Ctrl-C does, so the engine is stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    async with start_engine(settings, checkpoint, draft, child) as engine:
        config = uvicorn.Config(
            with_cors(make_app(settings, checkpoint, engine, keys), settings),
            http=partial(LimitedConnection, settings.upload_timeout, OpenFiles()),  # type: ignore[arg-type]
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_cert_reqs=settings.ssl_cert_reqs,
            ssl_ca_certs=settings.ssl_ca_certs,
            ssl_ciphers=settings.ssl_ciphers,
        )
        server = _DrainingServer(config, engine, settings.shutdown_timeout)
        try:
            listener.listen(config.backlog)
        except OSError as error:  # another server bound it too, and loaded sooner
            raise _cannot_listen(settings, error) from None
        _allow_many_connections()
        gc.collect()
        gc.freeze()  # a full collection over transformers' objects would pause every stream
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        scheme = "https" if config.is_ssl else "http"
        log.info("Serving %s at %s://%s:%d", settings.names[0], scheme, host, settings.port)
        if settings.lend:
            log.info("Lending at %s", settings.lend)
        following = asyncio.create_task(server.follow_engine())
        try:
            await server.serve([listener])
        finally:
            following.cancel()
        return not server.engine_failed


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is under the length of the queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_OPEN_FILES)), hard))
