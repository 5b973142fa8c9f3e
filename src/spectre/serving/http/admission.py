"""Refuses work that would only wait, and prepares the rest beside the event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from spectre.engine.process.client import EngineClient
from spectre.metrics.requests import RequestMetrics
from spectre.serving.errors import ApiError
from spectre.settings import Settings

T = TypeVar("T")
# Tokenising takes about a second a megabyte, so a body waits only behind others of its own class.
LARGE_BYTES = 128 << 10
HUGE_BYTES = 1 << 20
WAITING_LARGE_BYTES = 256 << 20
# Requests whose new schemas are on trial at once, each in a process of its own.
SCHEMA_CHECKS = 8


class Admission:
    def __init__(self, settings: Settings, engine: EngineClient, metrics: RequestMetrics) -> None:
        self._settings, self._engine, self._metrics = settings, engine, metrics
        self._small = ThreadPoolExecutor(2, "small")
        self._large, self._huge = ThreadPoolExecutor(1, "large"), ThreadPoolExecutor(1, "huge")
        self._schemas = ThreadPoolExecutor(SCHEMA_CHECKS, "schemas")
        self._preparing = self._large_bytes = 0

    def check(self, choices: int = 1) -> None:
        most = self._settings.most_requests
        if choices > most:
            raise ApiError.about("n", f"prompts times n is over this server's queue of {most}")
        if self._engine.load + self._preparing + choices > most:
            raise self._full("max_num_queued_reqs", f"it takes {most} requests at once")
        if (tokens := self._engine.queued_tokens) >= self._settings.max_num_queued_tokens:
            raise self._full("max_num_queued_tokens", f"{tokens} prompt tokens are waiting")

    @contextlib.contextmanager
    def place(self, size: int) -> Iterator[None]:
        """Holds a place in the queue while a body of `size` bytes is prepared."""
        self.check()
        large = size if size > LARGE_BYTES else 0
        if self._large_bytes + large > WAITING_LARGE_BYTES:
            raise self._full("large_bodies", "too many large bodies are waiting")
        self._preparing += 1
        self._large_bytes += large
        try:
            yield
        finally:
            self._preparing -= 1
            self._large_bytes -= large

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Does work whose time follows the size of a body. If cancelled, it leaves the queue."""
        pool = self._large if size > LARGE_BYTES else self._small
        return await asyncio.wrap_future((self._huge if size > HUGE_BYTES else pool).submit(work))

    async def check_schemas(self, work: Callable[[], object]) -> None:
        """A small schema can be slow, so this has threads that no other request needs."""
        await asyncio.wrap_future(self._schemas.submit(work))

    def _full(self, limit: str, problem: str) -> ApiError:
        self._metrics.refused.labels(limit).inc()
        message = f"The server is full: {problem}. Try again later"
        return ApiError(message, status=429, code="queue_full")
