"""Answers the rows of a batch file."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence

from spectre.serving.batch.results import Results, result_line
from spectre.serving.batch.rows import Row
from spectre.serving.batch.runner import BatchRunner, progress_bar
from spectre.serving.dialects.shapes.choices import ChoicesWriter
from spectre.serving.errors import ApiError
from spectre.serving.generation.choices import Choices
from spectre.serving.generation.transcript import PreparedRequest
from spectre.settings import Settings

log = logging.getLogger(__name__)

Started = tuple[int, ChoicesWriter]  # a row's index, and what writes its response


async def answer_rows(
    runner: BatchRunner,
    settings: Settings,
    rows: Sequence[Row],
    ids: Sequence[str],
    results: Results,
    width: int | None,
) -> None:
    """Those that `results` lacks."""
    remaining = [index for index in range(len(rows)) if index not in results.written]
    if kept := len(rows) - len(remaining):
        log.info("Going on from an interrupted run, which answered %d of %d", kept, len(rows))
    failed = 0

    def prepare(index: int) -> tuple[Started, PreparedRequest]:
        prepared = runner.prepare(body := rows[index].request())
        writer = ChoicesWriter(body, prepared, body.model or settings.names[0], ids[index])
        return (index, writer), prepared

    async def requests() -> AsyncIterator[tuple[Started, PreparedRequest]]:
        for index in remaining:
            try:
                request = await asyncio.to_thread(prepare, index)
            except ApiError as error:
                write(index, error)
            except Exception:  # as in a server, or no rerun could ever get past this row
                log.exception("Could not prepare %s", rows[index].place)
                write(index, ApiError("an internal error, which the log describes", status=500))
            else:
                yield request

    def deliver(started: Started, outcome: Choices | ApiError) -> None:
        index, writer = started
        if isinstance(outcome, ApiError):
            write(index, outcome)
            return
        for transcript in outcome.transcripts.values():
            writer.write(transcript, transcript.take())
        write(index, writer.end(outcome.usage))

    def write(index: int, outcome: bytes | ApiError) -> None:
        nonlocal failed
        results.add(index, result_line(rows[index], ids[index], outcome))
        bar.update()
        if isinstance(outcome, ApiError) and (failed := failed + 1) == 1:
            # If all rows have the same fault, the user should not have to wait to learn of it.
            log.warning("The first error row is for %s: %.300r", rows[index].place, str(outcome))

    results.begin()
    with progress_bar(len(rows), kept, shown=settings.log_format == "text") as bar:
        await runner.run(requests(), deliver, width)
    results.finish()
    log.info("Wrote %d answers and %d error rows", len(rows) - failed, failed)
