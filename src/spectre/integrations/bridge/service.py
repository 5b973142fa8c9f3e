"""The bridge's process: it follows the server's health, serves the link, and reports on both."""

import asyncio
import logging
import signal
import socket
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from spectre.errors import SetupError
from spectre.integrations.bridge.relay import Relay
from spectre.integrations.bridge.servers import Http, StockServer, UnavailableError, detect
from spectre.integrations.bridge.vocabulary import Spellings
from spectre.link.drafter import DrafterLink, Listener
from spectre.link.sockets import readable
from spectre.metrics.overview import overview
from spectre.metrics.page import PAGE, PAGE_HEADERS
from spectre.metrics.stats import LabelledCollector, lending_metrics
from spectre.protocol import messages as wire
from spectre.speculation.drafter.lender import Lender, Terms
from spectre.speculation.drafter.sessions import SESSION_MARGIN

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05  # how often time shares are renewed while no message comes
WATCH_SECONDS = 1.0  # between checks of the server's health
WATCH_TIMEOUT = 10.0  # seconds; a server that takes longer to list its model counts as down
CALL_TIMEOUT = 30.0  # seconds; enough for the prefill of a long prompt on a busy server
# Servers drop a connection after 5 idle seconds. A call could race that, so ours close sooner.
KEEP_ALIVE_SECONDS = 2


@dataclass(frozen=True)
class Limits:
    sessions: int | None  # None leaves it to the kind of server
    tokens: int
    time_share: float
    priority: bool


class Bridge(Collector):
    def __init__(
        self, http: Http, spellings: Spellings, listener: Listener, limits: Limits
    ) -> None:
        self._http, self._spellings = http, spellings
        self._listener, self._limits = listener, limits
        self._totals: Counter[str] = Counter()
        self._relay: Relay | None = None
        self._failing = False
        self.trouble: str | None = "it has not answered yet"
        self._lend(None)

    def _lend(self, server: StockServer | None) -> None:
        """Starts afresh. Targets learn at their next message that their sessions are gone."""
        if self._relay:
            self._relay.cancel()
            self._relay = None
        hello, limits = self._spellings.hello, self._limits
        window = min(server.window, wire.MAX_MESSAGE_TOKENS) if server else 0
        welcome = wire.Welcome(
            hello.version, hello.model, hello.fingerprint, window,
            base_fingerprint=hello.base_fingerprint,
        )  # fmt: skip
        sessions = limits.sessions or (server.max_sessions if server else 1)
        terms = Terms(enabled=server is not None, time_share=limits.time_share, kv_share=1)
        others = self._spellings.other_tokenizers
        self._lender = Lender(welcome, terms, sessions, limits.tokens + SESSION_MARGIN, others)
        self._link = DrafterLink(self._lender, self._listener)
        if server:
            self._relay = Relay(
                self._lender, server, self._spellings, sessions, self._totals, self._call_finished
            )

    def _call_finished(self, failure: Exception | None) -> None:
        if failure and not self._failing:
            log.warning("A call to %s failed: %s", self._http.url, failure)
        self._failing = failure is not None
        self.pump()

    def pump(self) -> None:
        """Takes in asks, starts their calls, and sends the replies that are ready."""
        now = time.monotonic()
        self._link.receive(now)
        self._lender.tick(now)
        if self._relay:
            self._relay.start_jobs()
        self._link.send(now)
        # ZeroMQ makes its descriptor readable only when a socket's state changes, and a send can
        # clear that. So a message that came meanwhile would not wake the loop.
        if readable(self._listener.socket):
            asyncio.get_running_loop().call_soon(self.pump)

    async def tick(self) -> None:
        while True:
            self.pump()
            await asyncio.sleep(TICK_SECONDS)

    async def watch(self) -> None:
        """Lends the server while it is healthy.

        If it cannot be used when it first answers, that is a mistake in the command, and this
        raises. After that, any trouble is waited out.
        """
        first = True
        while True:
            try:
                if self.trouble is None:
                    await self._check_health()
                else:
                    await self._connect()
                    first = False
            except (UnavailableError, SetupError) as error:
                if first and isinstance(error, SetupError):
                    raise
                if self.trouble is None:
                    self._lend(None)
                if str(error) != self.trouble:
                    log.warning("Not lending %s, and will keep trying: %s", self._http.url, error)
                self.trouble = str(error)
            await asyncio.sleep(WATCH_SECONDS)

    async def _check_health(self) -> None:
        # Not /health, which makes SGLang generate a token.
        try:
            async with asyncio.timeout(WATCH_TIMEOUT):
                await self._http("/v1/models")
        except (TimeoutError, msgspec.DecodeError):
            raise UnavailableError("it no longer lists its model") from None

    async def _connect(self) -> None:
        """Checks everything each time, because a server may come back with another model."""
        server = await detect(self._http, priority=self._limits.priority)
        await self._spellings.check(server)
        self._lend(server)
        self.trouble = None
        log.info(
            "Lending %a from the %s server at %s: window %d, %s",
            server.model, server.kind, self._http.url, server.window,
            "no priority" if server.priority is None else f"priority {server.priority}",
        )  # fmt: skip

    def collect(self) -> Iterator[Metric]:
        totals = self._totals
        for name, meaning, value in (
            ("bridge_up", "1 while the server is being lent.", self.trouble is None),
            ("draft_sessions", "Sessions held for targets.", self._lender.session_count),
        ):
            yield GaugeMetricFamily(f"spectre:{name}", meaning, value)
        for name, meaning, total in (
            ("bridge_calls", "Calls to the server.", totals["calls"]),
            ("bridge_failed_calls", "Calls that gave no drafts.", totals["failed_calls"]),
            ("bridge_draft_tokens", "Drafts sent to targets.", totals["draft_tokens"]),
            ("lent_seconds", "Time that calls have taken.", totals["microseconds"] / 1e6),
        ):
            yield CounterMetricFamily(f"spectre:{name}", meaning, total)
        yield from lending_metrics(self._lender.terms.enabled, self._lender.targets.stats)

    def stop(self) -> None:
        """Lets targets move their sessions at once."""
        self._lender.set_terms(Terms(enabled=False))
        self._link.send(time.monotonic())
        self._lend(None)


def _make_app(bridge: Bridge, model: str) -> web.Application:
    labelled = LabelledCollector([bridge], "spectre", {"model_name": model})

    async def health(_: web.Request) -> web.Response:
        return web.Response(status=503 if bridge.trouble else 200, text=bridge.trouble)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(labelled), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def page(_: web.Request) -> web.Response:
        return web.Response(body=PAGE.encode(), headers=PAGE_HEADERS)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(msgspec.to_builtins(overview(labelled.collect())))

    app = web.Application()
    routes = {"/health": health, "/metrics": metrics, "/status": page, "/status.json": status}
    app.add_routes([web.get(path, handler) for path, handler in routes.items()])
    return app


async def run(
    url: str,
    api_key: str | None,
    spellings: Spellings,
    listener: Listener,
    limits: Limits,
    http_socket: socket.socket,
) -> None:
    """Returns at SIGTERM or SIGINT."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(CALL_TIMEOUT),
        json_serialize=lambda body: msgspec.json.encode(body).decode(),
    ) as client:
        bridge = Bridge(Http(client, url), spellings, listener, limits)
        runner = web.AppRunner(_make_app(bridge, spellings.hello.model), access_log=None)
        await runner.setup()
        await web.SockSite(runner, http_socket).start()
        descriptor = listener.socket.fileno()
        loop.add_reader(descriptor, bridge.pump)
        tasks = [
            loop.create_task(work) for work in (stopping.wait(), bridge.watch(), bridge.tick())
        ]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        loop.remove_reader(descriptor)
        for task in tasks:
            task.cancel()
        bridge.stop()
        await runner.cleanup()
        done.pop().result()
