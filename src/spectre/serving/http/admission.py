"""Refuses work that would only wait, and prepares the rest beside the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from spectre.engine.process.client import EngineClient
from spectre.metrics.requests import RequestMetrics
from spectre.serving.errors import ApiError
from spectre.settings import Settings

T = TypeVar("T")
# A larger body can take seconds to tokenise, so those queue for a thread of their own.
LARGE_BYTES = 128 << 10
WAITING_LARGE_BYTES = 256 << 20


class Admission:
    def __init__(self, settings: Settings, engine: EngineClient, metrics: RequestMetrics) -> None:
        self._settings, self._engine, self._metrics = settings, engine, metrics
        self._small, self._large = ThreadPoolExecutor(2, "small"), ThreadPoolExecutor(1, "large")
        self._preparing = self._large_bytes = 0

    def check(self, choices: int = 1) -> None:
        most = self._settings.most_requests
        if choices > most:
            raise ApiError.about("n", f"prompts times n is over this server's queue of {most}")
        if self._engine.load + self._preparing + choices > most:
            raise self._full("max_num_queued_reqs", f"it takes {most} requests at once")
        if (tokens := self._engine.queued_tokens) >= self._settings.max_num_queued_tokens:
            raise self._full("max_num_queued_tokens", f"{tokens} prompt tokens are waiting")

    async def prepare(self, size: int, work: Callable[[], T]) -> T:
        """Does the work on a body of `size` bytes, holding a place in the queue meanwhile."""
        self.check()
        large = size if size > LARGE_BYTES else 0
        if self._large_bytes + large > WAITING_LARGE_BYTES:
            raise self._full("large_bodies", "too many large bodies are waiting")
        self._preparing += 1
        self._large_bytes += large
        try:
            pool = self._large if large else self._small
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        finally:
            self._preparing -= 1
            self._large_bytes -= large

    def _full(self, limit: str, problem: str) -> ApiError:
        self._metrics.refused.labels(limit).inc()
        message = f"The server is full: {problem}. Try again later"
        return ApiError(message, status=429, code="queue_full")
