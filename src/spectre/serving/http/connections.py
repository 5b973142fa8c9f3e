"""Limits on an HTTP connection itself: how slowly a request may arrive, and how many are open."""

import asyncio
import logging
import math
import resource
import time
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from spectre.serving import limits
from spectre.serving.errors import ApiError

log = logging.getLogger(__name__)

# Each this many bytes of a body earn it a second more, so a large one may cross a slow link.
UPLOAD_BYTES_PER_SECOND = 16 << 10
# The warning comes while this many files are left, since the event loop drops connections silently.
SPARE_FILES = 16
WARNING_INTERVAL_SECONDS = 60


class OpenFiles:
    """Warns when the process is about to run out of file descriptors."""

    def __init__(self) -> None:
        self._warned_at = -math.inf

    def note(self, descriptor: int) -> None:
        """The lowest free descriptor is always taken, so a high one means that few are left."""
        limit, now = resource.getrlimit(resource.RLIMIT_NOFILE)[0], time.monotonic()
        if descriptor + SPARE_FILES >= limit and now - self._warned_at > WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            log.warning(
                "Connections have reached the limit of %d open files, past which they are reset. "
                "Raise it with `ulimit -n`, or LimitNOFILE under systemd",
                limit,
            )


class LimitedConnection(HttpToolsProtocol):
    """uvicorn by itself would wait for ever for a request, and take headers of any size."""

    def __init__(self, upload_timeout: float, files: OpenFiles, **options: Any) -> None:
        super().__init__(**options)
        self._upload_timeout, self._files = upload_timeout, files
        self._timer: asyncio.TimerHandle | None = None
        self._began_at = 0.0
        self._head_bytes = self._body_bytes = 0
        self._in_head = self._in_body = self._closes = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._files.note(transport.get_extra_info("socket").fileno())
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # Any bytes cancel uvicorn's timer for idle connections, even those that begin no request.
        if self._timer is None:
            self._start_timer()
        if self._in_body:
            super().data_received(data)
            return
        # The parser keeps all of an unfinished header, so it gets no more than a head may have.
        room = limits.HEAD_BYTES - self._head_bytes
        self._head_bytes += min(len(data), room)
        super().data_received(data[:room])
        if self._head_bytes == limits.HEAD_BYTES:
            self._refuse(f"The headers are over {limits.HEAD_BYTES} bytes", 431)
        elif data[room:] and not self.transport.is_closing():
            self.data_received(data[room:])

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True
        self._start_timer()

    def on_headers_complete(self) -> None:
        self._in_head, self._in_body, self._head_bytes = False, True, 0
        super().on_headers_complete()
        # Closing while a body still arrives resets the connection, and the client would never
        # read an early answer, such as a 413. So it stays open until the body has ended.
        self._closes, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._in_body = False
        if self._closes:
            self.shutdown()  # at once if the request has been answered, or else after its answer
        # If it was answered before it had all arrived, nothing else would close the connection.
        if not self.cycle.response_complete:
            self._stop_timer()

    def _start_timer(self) -> None:
        self._stop_timer()
        self._began_at, self._body_bytes = self.loop.time(), 0
        self._timer = self.loop.call_later(self._upload_timeout, self._on_timeout)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _on_timeout(self) -> None:
        earned = min(self._body_bytes, limits.BODY_BYTES) / UPLOAD_BYTES_PER_SECOND
        left = self._began_at + self._upload_timeout + earned - self.loop.time()
        if left > 0:
            self._timer = self.loop.call_later(left, self._on_timeout)
        elif self._answering_earlier_request:
            self._start_timer()
        elif self._in_head or (self._in_body and not self.cycle.response_started):
            self._refuse(f"The request took over {self._upload_timeout:g} s to arrive", 408)
        else:
            self.transport.close()

    @property
    def _answering_earlier_request(self) -> bool:
        """A client may send its next request during an answer, and then waits for us."""
        answering = self.cycle is not None and not self.cycle.response_complete
        return bool(self.pipeline) or (answering and not self._in_body)

    def _refuse(self, problem: str, status: int) -> None:
        if not self._answering_earlier_request:
            path = self.url.decode("latin-1") if self._in_head or self._in_body else ""
            body = bytes(ApiError(problem, status=status).response(path).body)
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
