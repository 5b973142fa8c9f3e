"""A batch's output file, which never loses a finished answer.

Each answer is appended as it finishes, and the rows are put in the input's order at the end. Until
then a marker lies beside the file. A run that finds the marker keeps the answers that are there.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

import msgspec

from spectre.errors import SetupError
from spectre.serving.batch.rows import Row
from spectre.serving.errors import ApiError
from spectre.settings import Settings

MARKER_SUFFIX = ".unfinished"
_MARKER = b'{"version": 1}\n'
# The settings that decide an answer. Any other, such as memory or a drafter, may differ on a rerun.
_DECIDING = (
    "model", "revision", "tokenizer", "tokenizer_revision", "chat_template", "dtype",
    "quantization", "default_chat_template_kwargs", "generation_defaults", "split_reasoning",
)  # fmt: skip


class _Written(msgspec.Struct):
    id: str
    error: dict[str, object] | None


def row_ids(rows: Sequence[Row], settings: Settings) -> list[str]:
    """An id stands for the request and the model, so no answer to another is ever kept."""
    model = json.dumps([getattr(settings, name) for name in _DECIDING])
    return [hashlib.sha256((model + row.digest).encode()).hexdigest()[:32] for row in rows]


def result_line(row: Row, row_id: str, outcome: bytes | ApiError) -> bytes:
    """In vLLM's shape. `outcome` is the response's body, or why there is none."""
    status, body, error = HTTPStatus.OK.value, None, None
    if isinstance(outcome, ApiError):
        # A message may quote bytes of the file that are not UTF-8.
        message = f"{row.place}: {outcome}".encode(errors="replace").decode()
        status, error = (
            outcome.status,
            ApiError(message, outcome.param, outcome.status, outcome.code),
        )
    else:
        body = msgspec.Raw(outcome)
    line = {
        "id": f"batch_req_{row_id}",
        "custom_id": msgspec.Raw(json.dumps(row.custom_id)),
        "response": {"status_code": status, "request_id": row_id, "body": body},
        "error": error and error.openai_body(),
    }
    return msgspec.json.encode(line) + b"\n"


class Results:
    """For a pipe or a terminal, which can be neither read again nor put in order."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.written: dict[int, tuple[int, int]] = {}  # each row's offset and size, by its index

    def begin(self) -> None:
        """The model has been loaded, so answers are about to come."""

    def add(self, index: int, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()

    def finish(self) -> None:
        """Every row has been added."""

    def release(self) -> None:
        """The rows are where they should be, so the next run is to start afresh."""


class _FileResults(Results):
    def __init__(self, file: BinaryIO, path: Path, ids: Sequence[str]) -> None:
        super().__init__(file)
        self._path, self._marker, self._end = path, Path(f"{path}{MARKER_SUFFIX}"), 0
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another run is writing {path}") from None
        except OSError:
            pass  # some network file systems have no locks
        if not os.access(path.parent, os.W_OK):
            raise SetupError(f"Cannot write in {path.parent}, where the rows are put in order")
        if self._marker.exists():
            if not _MARKER.startswith(self._marker.read_bytes()):  # a crash may have cut it short
                raise SetupError(f"{self._marker} is from a later release. Go on with that one")
            self._keep_answers({f"batch_req_{each}": index for index, each in enumerate(ids)})

    def _keep_answers(self, indices: dict[str, int]) -> None:
        """Error rows are tried again. So is a last row that the interruption cut short."""
        self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            offset, self._end = self._end, self._end + len(line)
            try:
                written = msgspec.json.decode(line, type=_Written)
            except msgspec.DecodeError:
                continue
            if written.error is None and written.id not in indices:
                raise SetupError(
                    f"{self._path} has answers from an interrupted run with other requests or "
                    "another model. Repeat that run, or move the file away to start afresh"
                )
            if written.error is None:
                self.written[indices[written.id]] = offset, len(line)

    def begin(self) -> None:
        # In this order, so that the rows of a run that had finished are never taken as this one's.
        self._file.truncate(self._end)
        self._marker.write_bytes(_MARKER)

    def add(self, index: int, line: bytes) -> None:
        super().add(index, line)
        self.written[index], self._end = (self._end, len(line)), self._end + len(line)

    def finish(self) -> None:
        ordered = Path(f"{self._marker}.ordered")
        with ordered.open("wb") as file:
            for _, (offset, size) in sorted(self.written.items()):
                self._file.seek(offset)
                file.write(self._file.read(size))
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(self._path, ordered)
        ordered.replace(self._path)

    def release(self) -> None:
        self._marker.unlink()


@contextlib.contextmanager
def open_results(path: Path, ids: Sequence[str]) -> Iterator[Results]:
    """Nothing that the file holds is lost before `begin`."""
    is_stream = path.exists() and not path.is_file()
    file = path.open("wb") if is_stream else path.open("a+b")
    try:
        results = Results(file) if is_stream else _FileResults(file, path.resolve(), ids)
        yield results
        results.release()
    finally:
        with contextlib.suppress(OSError):  # a write that failed would only fail again
            file.close()
