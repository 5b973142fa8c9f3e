"""`spectre bridge`."""

import asyncio
import contextlib
import re
import signal
from typing import Annotated
from urllib.parse import urlsplit

import typer
from typer import Option

from spectre.errors import SetupError
from spectre.settings import Settings


def bridge(
    context: typer.Context,
    url: Annotated[str, typer.Argument(help="The server, as http://HOST:PORT.")],
    tokenizer: Annotated[str, Option(help="Its model on huggingface.co, or a folder.")],
    lend: Annotated[str, Option(help="Draft for targets at tcp://HOST:PORT or ipc://PATH.")],
    lend_tokenizer: Annotated[
        list[str] | None,
        Option(help="Also lend to targets with this model's tokenizer. Repeat for several."),
    ] = None,
    host: Annotated[
        str, Option(help="Address of the bridge's /health and /metrics.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="Their port.")] = 8200,
    server_api_key: Annotated[
        str | None, Option(help="The key that the server requires.", envvar="SERVER_API_KEY")
    ] = None,
    priority: Annotated[
        bool, Option(help="Put drafts before the server's own requests, if it has priorities.")
    ] = True,
    lend_max_sessions: Annotated[
        int | None,
        Option(
            help="Most sessions, and prompts at the server. Default: 32; half llama.cpp's slots."
        ),
    ] = None,
    lend_max_tokens: Annotated[int, Option(min=64, help="Most tokens in all sessions.")] = 65_536,
    lend_time_share: Annotated[
        float, Option(help="Most of the time that calls may take; 1 is no limit.")
    ] = 1.0,
    link_key: Annotated[str | None, Option(help="drafter.key from `spectre keygen`.")] = None,
    link_insecure: Annotated[
        bool, Option("--link-insecure", help="Allow TCP beyond loopback with no key.")
    ] = False,
) -> None:
    """Lend a running vLLM, SGLang or llama.cpp server as a drafter."""
    if context.args:
        raise SetupError("`spectre bridge` takes one URL, and one --server-api-key")
    base = _base_of(url)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the link's keys are read again without it
    from spectre.integrations.bridge import service
    from spectre.integrations.bridge.vocabulary import Spellings
    from spectre.link import address
    from spectre.link.drafter import Listener
    from spectre.serving.http.server import bind

    # These flags mean what they do for `spectre serve`, so they get the same checks.
    settings = Settings(
        tokenizer, host=host, port=port, link_key=link_key, link_insecure=link_insecure,
        lend_time_share=lend_time_share,
        lend_max_sessions=1 if lend_max_sessions is None else lend_max_sessions,
    )  # fmt: skip
    if server_api_key and not re.fullmatch(r"[ -~]+", server_api_key):
        raise SetupError("--server-api-key must be printable ASCII")
    where = address.checked(lend, settings)
    limits = service.Limits(lend_max_sessions, lend_max_tokens, lend_time_share, priority)
    with bind(settings) as pages, contextlib.closing(Listener(where, link_key)) as listener:
        vocabulary = Spellings.load(tokenizer, lend_tokenizer or ())
        asyncio.run(service.run(base, server_api_key, vocabulary, listener, limits, pages))


def _base_of(url: str) -> str:
    """An OpenAI client's base URL, which ends in /v1, will do too."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.username is not None:
            raise SetupError("The URL would show in the log: pass a key with --server-api-key")
        plain = url.isprintable() and not (parts.query or parts.fragment)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return url.rstrip("/").removesuffix("/v1")
    raise SetupError(f"{url!r} is not a server's URL: write http://HOST:PORT")
