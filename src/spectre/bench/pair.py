"""Starts a target and its drafter as `spectre serve` would, and switches the target's policy."""

import asyncio
import contextlib
import os
import platform
import re
import secrets
import shlex
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple, get_args

import aiohttp

from spectre.bench.results import LOOKUPS
from spectre.bench.server import ServerUnderTest
from spectre.errors import SetupError
from spectre.protocol.messages import MAX_DEPTH
from spectre.settings import PolicyName

PAIRING_SECONDS = 30  # once both are up, a target that can use its drafter does so far sooner
EXAMPLE_LINK = "tcp://127.0.0.1:7100"
LOG_CHARACTERS = 1500  # shown from the end of the log of a server that did not start
_SECRET_FLAGS = ("--api-key", "--hf-token")
# With it, the policy can be switched even on a target that has been given API keys.
_OPERATOR_KEY = secrets.token_hex(16)


class Pair(NamedTuple):
    """A target, and what drafts for it."""

    name: str  # of what drafts
    model: str
    target_flags: list[str]
    remote_model: str | None = None  # a drafter that has a server of its own
    drafter_flags: list[str] = []

    def commands(self, policy: str) -> list[str]:
        """How to serve it by hand."""
        name, depth = parse_policy(policy)
        target = [self.model, *self.target_flags]
        target += ["--policy", name] if name != "auto" else []
        target += ["--num-speculative-tokens", str(depth)] if depth else []
        servers = [target]
        if self.remote_model:
            drafter = [self.remote_model, "--port", "8001", "--lend", EXAMPLE_LINK]
            servers = [drafter + self.drafter_flags, [*target, "--drafter", EXAMPLE_LINK]]
        return [f"spectre serve {without_secrets(shlex.join(words))}" for words in servers]


def this_cpu() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{named[1] if named else platform.machine()}, cores: {len(os.sched_getaffinity(0))}"


def parse_policy(text: str) -> tuple[str, int | None]:
    name, colon, depth = text.partition(":")
    depths = map(str, range(1, MAX_DEPTH + 1))
    if name not in get_args(PolicyName) or (colon and depth not in depths):
        raise SetupError(
            f"--policy takes one of {', '.join(get_args(PolicyName))}, then perhaps drafts from "
            f"1 to {MAX_DEPTH} as in hybrid:4; not {text!a}"
        )
    return name, int(depth) if colon else None


async def set_policy(target: ServerUnderTest, text: str) -> None:
    policy, depth = parse_policy(text)
    body = {"policy": policy, "num_speculative_tokens": depth}
    async with target.request("PUT", "/policy", body, {"x-api-key": _OPERATOR_KEY}) as response:
        if response.status != 200:
            raise SetupError(f"The target refused the policy {text}: {await response.text()}")


def without_secrets(flags: str) -> str:
    """A server's flags as a report may show them."""
    shown, secret = [], False
    for word in split_flags(flags):
        name, equals, _ = word.partition("=")
        # A flag may be shortened.
        if len(name) > 2 and any(full.startswith(name.replace("_", "-")) for full in _SECRET_FLAGS):
            shown.append(f"{name}=***" if equals else name)
            secret = True
            continue
        secret = secret and not word.startswith("--")
        shown.append("***" if secret else shlex.quote(word))
    return " ".join(shown)


def split_flags(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise SetupError(f"Cannot read --target-flags or --drafter-flags: {error}") from None


@contextlib.asynccontextmanager
async def _serving(
    client: aiohttp.ClientSession, model: str, flags: list[str]
) -> AsyncIterator[ServerUnderTest]:
    # With no prefix cache, every repeat pays for its prefill.
    command = [sys.executable, "-m", "spectre", "serve", "--no-enable-prefix-caching", *flags]
    # Variables that are meant for the user's own server must not configure these two.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SPECTRE_", "VLLM_API_KEY"))
    }
    environment["SPECTRE_OPERATOR_KEY"] = _OPERATOR_KEY
    with tempfile.TemporaryFile() as log, socket.socket() as claim:
        # While this is bound, the system gives its port to no one else. The server can still bind
        # it, because this socket does not listen.
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claim.bind(("127.0.0.1", 0))
        port = claim.getsockname()[1]
        command += ["--host", "127.0.0.1", "--port", str(port), "--", model]
        process = await asyncio.create_subprocess_exec(
            *command, stdout=log, stderr=log, env=environment
        )
        try:
            server = ServerUnderTest(client, f"127.0.0.1:{port}")
            while not await server.metrics():
                if process.returncode is not None:
                    log.seek(0)
                    said = log.read().decode(errors="replace").strip()[-LOG_CHARACTERS:]
                    raise SetupError(f"The server for {model} did not start:\n{said}")
                await asyncio.sleep(0.2)
            await server.find_model()
            yield server
        finally:
            if process.returncode is None:
                process.terminate()
            await process.wait()


@contextlib.asynccontextmanager
async def started(
    client: aiohttp.ClientSession, pair: Pair
) -> AsyncIterator[tuple[ServerUnderTest, ServerUnderTest | None]]:
    """The target, and the drafter if it has a server of its own."""
    async with contextlib.AsyncExitStack() as stack:
        drafter, flags = None, pair.target_flags
        if pair.remote_model:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="spectre-", dir="/tmp"))
            link = f"ipc://{folder}/link"
            serving = _serving(client, pair.remote_model, ["--lend", link, *pair.drafter_flags])
            drafter, flags = await stack.enter_async_context(serving), ["--drafter", link, *flags]
        target = await stack.enter_async_context(_serving(client, pair.model, flags))
        try:
            async with asyncio.timeout(PAIRING_SECONDS):
                while pair.name != LOOKUPS and not (await target.metrics())["drafter_up"]:
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise SetupError(f"{pair.model} started, but cannot use {pair.name}") from None
        yield target, drafter
