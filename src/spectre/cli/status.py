"""`spectre status`."""

import asyncio
import contextlib
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from spectre.errors import SetupError
from spectre.logs import printable

if TYPE_CHECKING:
    from spectre.metrics.overview import Overview

TIMEOUT_SECONDS = 5
MAX_METRICS_BYTES = 16 << 20


def status(
    urls: Annotated[
        list[str], typer.Argument(metavar="URL", help="Servers or bridges, as http://HOST:PORT.")
    ],
) -> None:
    """Show who borrows from whom, and what each target gains.

    It reads each server's /metrics, so it needs no key. It exits with 1 if one cannot be read.
    """
    bases = list(dict.fromkeys(map(_base_of, urls)))

    async def read_all() -> list["Overview | str"]:
        return await asyncio.gather(*map(_read, bases))

    console, results = Console(highlight=False), asyncio.run(read_all())
    for base, result in zip(bases, results, strict=True):
        if base != bases[0]:
            console.print()
        if isinstance(result, str):
            console.print(_text(f"{base}  cannot be read: {result}", "bold red"))
        else:
            _show(console, base, result)
    if any(isinstance(result, str) for result in results):
        raise typer.Exit(1)


def _base_of(url: str) -> str:
    """An OpenAI client's base URL will do too, and so will HOST:PORT."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.username is not None or parts.query:
            raise SetupError(
                "A URL may hold no user name, password or query: /metrics needs no key"
            )
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/v1").removesuffix("/metrics")
            return f"{parts.scheme}://{parts.netloc}{path.removesuffix('/status')}"
    raise SetupError(f"{url!r} is not a server's URL: write http://HOST:PORT")


async def _read(base: str) -> "Overview | str":
    """The server's overview, or why there is none."""
    import aiohttp
    from prometheus_client.parser import text_string_to_metric_families

    from spectre.metrics.overview import overview

    body, timeout = bytearray(), aiohttp.ClientTimeout(TIMEOUT_SECONDS)
    try:
        async with aiohttp.request("GET", f"{base}/metrics", timeout=timeout) as response:
            if not response.ok:
                return f"its /metrics gives status {response.status}"
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_METRICS_BYTES:
                    return f"its /metrics has over {MAX_METRICS_BYTES >> 20} MiB"
        return overview(text_string_to_metric_families(body.decode()))
    except TimeoutError:
        return f"it gave no answer in {TIMEOUT_SECONDS} s"
    except (aiohttp.ClientError, SetupError) as error:
        return str(error)
    except (ValueError, IndexError):
        return "its /metrics is not in Prometheus's format"


def _show(console: Console, base: str, server: "Overview") -> None:
    console.print(_text(f"{base}  {server.model}", "bold"))
    facts = Table.grid(padding=(0, 2))
    facts.add_column(no_wrap=True)
    facts.add_column(overflow="fold")
    for fact in server.facts:
        facts.add_row(*map(_text, fact))
    tables = [facts]
    for header, *rows in server.tables:
        tables.append(table := Table(box=None, pad_edge=False))
        for at, name in enumerate(header):
            table.add_column(name, justify="right" if at > 1 else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(_text, row), style=None if row[1] == "up" else "red")
    for table in tables:
        console.print(Padding.indent(table, 2))


def _text(text: str, style: str = "") -> Text:
    """Rich would read a plain string as markup."""
    return Text(printable(text), style)
