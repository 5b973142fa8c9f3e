"""Starts an engine, and keeps it busy with a batch of requests."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import TypeVar

from tqdm import tqdm

from spectre.engine.process.client import EngineClient, start_engine
from spectre.models.checkpoint import Checkpoint
from spectre.serving import limits
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.dialects.schemas import Generation
from spectre.serving.errors import ApiError
from spectre.serving.generation.allowance import Allowance, TooLong, TooSlow
from spectre.serving.generation.choices import Choices
from spectre.serving.generation.transcript import PreparedRequest
from spectre.settings import Settings

K = TypeVar("K")
# A batch may be short, so a drafter gets this long to answer before the first one starts.
DRAFTER_SECONDS = 2.0
# The least time between two updates of the progress, in a terminal and in a log.
BAR_SECONDS, LINE_SECONDS = 0.2, 10.0
_LINE = "{desc}: {n_fmt} of {total_fmt} [{elapsed}<{remaining}, {rate_fmt}]\n"


class BatchRunner:
    def __init__(self, settings: Settings, engine: EngineClient, prompter: Prompter) -> None:
        self._names, self._engine, self._prompter = settings.names, engine, prompter
        # Twice what can run, so that the engine always has a request ready to admit.
        self._usual_width = 2 * settings.max_num_seqs

    def prepare(self, body: Generation) -> PreparedRequest:
        """Raises `ApiError` for a bad request. It can take seconds, so keep it off the loop."""
        if body.model is not None and body.model not in self._names:
            problem = f"only {', '.join(self._names)} is served. See --served-model-name"
            raise ApiError(f"model: {problem}", "model", 404, "model_not_found")
        if body.stream:
            raise ApiError.about("stream", "a batch has whole answers only")
        try:
            allowance = Allowance(limits.RENDER_SECONDS)
            return allowance.run(lambda: self._prompter.prepare(body, self._engine.new_id))
        except (TooSlow, TooLong):
            problem = "the chat template takes too long over them, or makes too much text"
            raise ApiError.about("messages", problem) from None

    async def run(
        self,
        requests: AsyncIterable[tuple[K, PreparedRequest]],
        deliver: Callable[[K, Choices | ApiError], None],
        width: int | None = None,
    ) -> None:
        """Keeps up to `width` choices in the engine, and delivers each request as it finishes.

        If `deliver` raises or the engine dies, the other requests are aborted.
        """
        width = width or self._usual_width
        places = asyncio.Semaphore(width)

        async def answer(key: K, prepared: PreparedRequest, taken: int) -> None:
            with contextlib.closing(Choices(prepared, self._engine)) as choices:
                try:
                    while choices.unfinished:
                        await choices.next()
                except ApiError as error:
                    deliver(key, error)
                else:
                    deliver(key, choices)
            for _ in range(taken):
                places.release()

        try:
            async with asyncio.TaskGroup() as group:
                async for key, prepared in requests:
                    for _ in range(taken := min(len(prepared.submits), width)):
                        await places.acquire()
                    group.create_task(answer(key, prepared, taken))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


@contextlib.asynccontextmanager
async def start_runner(
    settings: Settings, checkpoint: Checkpoint, draft: Checkpoint | None
) -> AsyncIterator[BatchRunner]:
    async with start_engine(settings, checkpoint, draft) as engine:
        prompter = Prompter(settings, checkpoint, engine.ready.result())
        with contextlib.closing(prompter.grammars):
            if settings.borrows:
                await engine.await_drafter(DRAFTER_SECONDS)
            yield BatchRunner(settings, engine, prompter)


def progress_bar(total: int, done: int = 0, *, shown: bool = True) -> tqdm:
    """In a log it writes whole lines. A batch that ends before its first update shows nothing."""
    in_terminal = sys.stderr is not None and sys.stderr.isatty()
    seconds = BAR_SECONDS if in_terminal else LINE_SECONDS
    return tqdm(
        desc="Answered",
        total=total,
        initial=done,
        unit="req",
        disable=not shown,
        delay=seconds,
        mininterval=seconds,
        miniters=1,
        bar_format=None if in_terminal else _LINE,
    )
