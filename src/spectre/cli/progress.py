"""Shows how far a long command has come: as a bar in a terminal, and as lines in a log."""

import contextlib
import sys
import time
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from spectre.cli.options import printable

LINE_SECONDS = 10  # between a log's lines while a stage lasts


class Progress:
    def __init__(self, bar: progress.Progress, total: int | None) -> None:
        self._bar, self._task = bar, bar.add_task("", total=total)
        self._total, self._done, self._stage = total, 0, ""
        self._began = self._last_line = time.monotonic()

    def say(self, stage: str) -> None:
        self._stage = printable(stage)
        self._bar.update(self._task, description=self._stage)
        self._write_line()

    def advance(self) -> None:
        self._done += 1
        self._bar.advance(self._task)
        if time.monotonic() - self._last_line > LINE_SECONDS:
            self._write_line()

    def _write_line(self) -> None:
        self._last_line = time.monotonic()
        if self._bar.disable:
            count = f", {self._done} of {self._total}" if self._total else ""
            line = f"[{self._last_line - self._began:.0f} s{count}] {self._stage}"
            print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def showing_progress(total: int | None = None) -> Iterator[Progress]:
    columns = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *([progress.MofNCompleteColumn()] if total else []),
        progress.TimeElapsedColumn(),
    ]
    console = Console(stderr=True)
    with progress.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_interactive,
    ) as bar:
        yield Progress(bar, total)
