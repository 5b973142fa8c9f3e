"""What every request passes first: it gets an id, shows its key, and leaves a line in the log."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import Collection, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spectre.serving.errors import ApiError, speaks_anthropic
from spectre.serving.http.access import OPEN_PATHS, STATUS_PATH, admit
from spectre.serving.http.keys import Keyring

log = logging.getLogger(__name__)

T = TypeVar("T")
_POLLED_PATHS = (*OPEN_PATHS, "/rounds", STATUS_PATH)
_REFUSED = (401, 403)
_ID = re.compile(rb"[\w.:-]{1,128}")
CLIENT_LEFT = 499  # as nginx logs it


@dataclass(slots=True)
class RequestRecord:
    """What the log says about one HTTP request."""

    id: str
    arrived_at: float
    fields: dict[str, object] = field(default_factory=dict)  # never a user's text


class Gate:
    def __init__(self, app: ASGIApp, keys: Keyring, allowed_origins: Collection[str]) -> None:
        self._app, self._keys, self._allowed_origins = app, keys, allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers, status = scope["path"], dict(scope["headers"]), CLIENT_LEFT
        given = headers.get(b"x-request-id", b"")
        name = given.decode() if _ID.fullmatch(given) else uuid.uuid4().hex
        record = scope["record"] = RequestRecord(name, time.monotonic())
        id_headers = [(b"x-request-id", name.encode())]
        if speaks_anthropic(path):
            id_headers.append((b"request-id", name.encode()))

        async def send_named(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *id_headers]
            await send(message)

        app, request = self._app, Request(scope)
        if label := self._keys.label_of(request.headers):
            record.fields["key"] = label
        try:
            scope["account"] = admit(request, self._keys, self._allowed_origins)
        except ApiError as refusal:
            app = refusal.response(path)
        try:
            await app(scope, receive, send_named)
        except Exception:
            log.exception("A request failed", extra={"fields": {"request_id": name}})
            if status == CLIENT_LEFT:
                failure = ApiError(f"The server failed; its log has request {name}", status=500)
                await failure.response(path)(scope, receive, send_named)
        if path not in _POLLED_PATHS or status in _REFUSED:
            # The path is the client's text and may be private, so the route's pattern is logged.
            route = getattr(scope.get("route"), "path", "-")
            seconds = round(time.monotonic() - record.arrived_at, 3)
            fields = {"request_id": name, "route": route, "status": status, "seconds": seconds}
            log.info("Request", extra={"fields": fields | record.fields})


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Does the work, unless the client leaves first. The request's body must have been read."""

    async def client_left() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(client_left())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
        await asyncio.wait([working, watching])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
