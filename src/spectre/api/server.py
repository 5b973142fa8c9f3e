"""Runs the HTTP server and its engine until a signal, or the engine's death, ends them."""

import asyncio
import logging
import signal
import socket

import uvicorn

from spectre.api.app import make_app
from spectre.checkpoint import Checkpoint
from spectre.client import start_engine
from spectre.errors import SetupError
from spectre.settings import Settings

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 5
# How long /health goes on failing after the engine dies, before the process exits too.
MOURNING_SECONDS = 5


def bind(settings: Settings) -> socket.socket:
    """Done before the model loads, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:
        listener.close()
        raise SetupError(
            f"Cannot listen on {settings.host}:{settings.port} ({error}). "
            "Choose another --host or --port"
        ) from None
    return listener


async def serve(
    settings: Settings, listener: socket.socket, checkpoint: Checkpoint, draft: Checkpoint | None
) -> bool:
    """Returns whether the engine was still alive at the end."""
    # As for Ctrl-C, so that the engine's process is always stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    async with start_engine(settings, checkpoint, draft) as engine:
        config = uvicorn.Config(
            make_app(settings, checkpoint, engine),
            log_level="warning",
            lifespan="off",
            proxy_headers=False,
            timeout_keep_alive=75,  # longer than clients keep a connection, or they race its close
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        server = uvicorn.Server(config)

        async def follow_engine() -> None:
            await engine.died.wait()
            log.error("The engine has stopped, so the server will exit")
            await asyncio.sleep(MOURNING_SECONDS)
            server.should_exit = True

        following = asyncio.create_task(follow_engine())
        listener.listen(config.backlog)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("Serving %s at http://%s:%d", settings.model, host, settings.port)
        if settings.lend:
            log.info("Lending at %s", settings.lend)
        try:
            await server.serve([listener])
        finally:
            following.cancel()
        return not engine.died.is_set()
