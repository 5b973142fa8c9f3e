"""`spectre run-batch`."""

import contextlib
import hashlib
import os
import sys
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from spectre.cli.inputs.keywords import offline_settings
from spectre.cli.inputs.merge import gather
from spectre.errors import SetupError
from spectre.logs import configure_logging
from spectre.settings import Settings

if TYPE_CHECKING:
    from spectre.serving.batch.results import Results
    from spectre.serving.batch.rows import Row

_ENGINE_WORDS = "spectre.engine_words"
_URLS = "http://", "https://"
# A download or an upload fails if it stands still for so long.
NETWORK_SECONDS = 300


class RunBatchCommand(TyperCommand):
    """Typer reads the command's own flags. The other words are read as those of `serve` are."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {flag for param in self.params for flag in param.opts}
        own, others, words = [], [], iter(args)
        for word in words:
            name, equals, value = word.partition("=")
            if name in ("--help", "-h"):
                return super().parse_args(ctx, ["--help"])
            if (flag := name.replace("_", "-")) in flags:
                own += [flag, value] if equals else [flag, *islice(words, 1)]
            else:
                others.append(word)
        ctx.meta[_ENGINE_WORDS] = others
        return super().parse_args(ctx, own)


def run_batch(
    context: typer.Context,
    input_file: Annotated[
        str, typer.Option("--input-file", "-i", help="A request on each line: a path or a URL.")
    ],
    output_file: Annotated[
        str, typer.Option("--output-file", "-o", help="A path, or a URL that takes a PUT.")
    ],
    max_inflight: Annotated[
        int | None,
        typer.Option(min=1, help="Most choices in the engine. By default, twice --max-num-seqs."),
    ] = None,
    output_tmp_dir: Annotated[
        Path,
        typer.Option(exists=True, file_okay=False, help="Where answers wait for their upload."),
    ] = Path(),
) -> None:
    """Answer an OpenAI batch file. After an interruption, the same command goes on with it.

    Name the model with --model. The engine's flags are those of `spectre serve`.
    """
    settings = offline_settings(gather(context.meta[_ENGINE_WORDS]), "spectre run-batch")
    configure_logging(settings.log_level, settings.log_format)
    from spectre.serving.batch.results import open_results, row_ids
    from spectre.serving.batch.rows import read_rows

    # Both files are checked first, so that a mistake does not have to wait for a download.
    with _explained(f"Cannot read {_shown(input_file)}"):
        rows = read_rows(_read(input_file))
    ids, path = row_ids(rows, settings), Path(output_file)
    if uploads := output_file.startswith(_URLS):
        # The name is the same on a rerun, even if the URL has been signed again.
        name = hashlib.sha256(_shown(output_file).encode()).hexdigest()[:16]
        path = output_tmp_dir / f"spectre-batch-{name}.jsonl"
    elif os.path.isfile(path) and os.path.isfile(input_file) and path.samefile(input_file):
        raise SetupError("The output would overwrite the input. Give -o another file")
    with contextlib.ExitStack() as stack:
        with _explained(f"Cannot write {path}"):
            results = stack.enter_context(open_results(path, ids))
        _answer(settings, rows, ids, results, max_inflight, path)
        if uploads:
            with _explained(f"The answers are in {path}, but cannot go to {_shown(output_file)}"):
                _upload(path, output_file)
            path.unlink()


def _answer(
    settings: Settings,
    rows: "list[Row]",
    ids: list[str],
    results: "Results",
    width: int | None,
    path: Path,
) -> None:
    import uvloop

    from spectre.engine.process.client import EngineDiedError
    from spectre.models.checkpoint import open_models
    from spectre.serving.batch.job import answer_rows
    from spectre.serving.batch.runner import start_runner

    checkpoint, draft = open_models(settings)

    async def run() -> None:
        async with start_runner(settings, checkpoint, draft) as runner:
            await answer_rows(runner, settings, rows, ids, results, width)

    advice = f"The finished answers are in {path}. Run the same command to go on"
    try:
        uvloop.run(run())
    except (EngineDiedError, OSError) as error:
        raise SetupError(f"{error}. {advice}") from None
    except KeyboardInterrupt:
        print(f"Interrupted. {advice}", file=sys.stderr)
        raise


def _read(source: str) -> bytes:
    if not source.startswith(_URLS):
        return Path(source).read_bytes()
    with urllib.request.urlopen(source, timeout=NETWORK_SECONDS) as response:
        return bytes(response.read())


def _upload(path: Path, url: str) -> None:
    headers = {
        "Content-Length": str(path.stat().st_size),
        "Content-Type": "application/octet-stream",
    }
    with path.open("rb") as file:
        request = urllib.request.Request(url, file, headers, method="PUT")
        urllib.request.urlopen(request, timeout=NETWORK_SECONDS).close()


def _shown(place: str) -> str:
    """A URL's query may be a signature, which lets anyone use it."""
    return place.partition("?")[0] if place.startswith(_URLS) else place


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, HTTPException) as error:
        raise SetupError(f"{failure}: {getattr(error, 'strerror', None) or error}") from None
