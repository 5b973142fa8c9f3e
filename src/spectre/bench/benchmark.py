"""Runs a benchmark: every server or policy in turn, under every load, several times over."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spectre.bench import pair as pairs
from spectre.bench.load import Arrivals, Sender
from spectre.bench.prompts import Prompt
from spectre.bench.results import (
    Measurement,
    own_accepted_length,
    served_others,
    source_shares,
    speculation,
    summarise,
    timeline,
)
from spectre.bench.server import ServerUnderTest, open_client
from spectre.errors import SetupError
from spectre.planner.prices import Prices
from spectre.speculation.journal import Round

log = logging.getLogger(__name__)

WARM_TOKENS = 24
# Unless --requests is given, there are enough to refill a fixed concurrency a few times, or to
# keep up a rate for a while, and never too few for percentiles.
REFILLS, RATE_SECONDS, LEAST_REQUESTS = 4, 10, 16
# No timestamp in seconds is this large, even as a Unix time, so one that is has another unit.
LATEST_SECONDS = 1e11
SETTLE_SECONDS = 0.15  # for a server's counters to catch up with its last answer


class Variant(NamedTuple):
    name: str
    server: ServerUnderTest
    policy: str | None = None


@dataclass
class Benchmark:
    prompts: list[Prompt]
    loads: list[Arrivals]
    requests: int | None
    options: dict[str, Any]  # fields of every request
    repeats: int
    prices: Prices
    urls: dict[str, str]
    pair: pairs.Pair | None
    policies: list[str]
    native_rate: float = 0.0
    native_url: str | None = None
    model: str | None = None
    api_key: str | None = None
    silence: float = 300.0
    # What it has found so far, which an interruption leaves in place.
    runs: list[Measurement] = field(default_factory=list)
    rounds: list[list[Round]] = field(default_factory=list)
    lent: list[Round] = field(default_factory=list)  # the drafter's rounds

    def chosen(self, load: Arrivals) -> list[Prompt]:
        if load.kind != "replay":
            times = REFILLS if load.kind == "concurrency" else RATE_SECONDS
            usual = max(LEAST_REQUESTS, int(times * load.amount))
            return list(itertools.islice(itertools.cycle(self.prompts), self.requests or usual))
        if any(prompt.at is None for prompt in self.prompts):
            raise SetupError("--replay needs a timestamp for every request in --prompts")
        if any((prompt.at or 0) > LATEST_SECONDS for prompt in self.prompts):
            raise SetupError("The timestamps are too large to be seconds. Give --time-unit")
        trace = sorted(self.prompts, key=lambda prompt: prompt.at or 0)[: self.requests]
        return [each._replace(at=(each.at or 0) - (trace[0].at or 0)) for each in trace]

    @property
    def total_requests(self) -> int:
        each = sum(len(self.chosen(load)) for load in self.loads)
        return each * self.repeats * len(self.urls or self.policies)

    @property
    def replay_seconds(self) -> float | None:
        """How long it takes to send the trace once, if there is one."""
        for load in self.loads:
            if load.kind == "replay":
                return (self.chosen(load)[-1].at or 0) / load.amount
        return None

    async def run(self, say: Callable[[str], None], done: Callable[[], None]) -> None:
        async with (
            open_client(self.api_key, self.silence) as client,
            contextlib.AsyncExitStack() as stack,
        ):
            variants = [
                Variant(name, ServerUnderTest(client, url, self.model))
                for name, url in self.urls.items()
            ]
            drafter = ServerUnderTest(client, self.native_url) if self.native_url else None
            if self.pair:
                say("Starting the servers")
                target, drafter = await stack.enter_async_context(pairs.started(client, self.pair))
                variants = [Variant(policy, target, policy) for policy in self.policies]
                self.rounds.append(await target.new_rounds())
                self.lent += await drafter.new_rounds() if drafter else []
            for server in filter(None, [*(variant.server for variant in variants), drafter]):
                await server.find_model()
            for repeat, load in itertools.product(range(self.repeats), self.loads):
                for variant in variants:
                    say(f"{variant.name}, {load}")
                    await self._prepare(variant)
                    self.runs.append(await self._measure(variant, drafter, load, repeat, done))

    async def _prepare(self, variant: Variant) -> None:
        if variant.policy:
            await pairs.set_policy(variant.server, variant.policy)
        # The warm-up has a prompt of its own, so that it puts no measured one in a prefix cache.
        sender = Sender(variant.server, self.options, lambda: None)
        await sender.send(0, Prompt([{"role": "user", "content": "Count to twenty."}], WARM_TOKENS))
        measured_before = any(run.name == variant.name for run in self.runs)
        if (error := sender.timings[0].error) and not measured_before:
            raise SetupError(f"{variant.server.url} failed its first request: {error!a}")
        await asyncio.sleep(SETTLE_SECONDS)
        await variant.server.new_rounds()

    async def _measure(
        self,
        variant: Variant,
        drafter: ServerUnderTest | None,
        load: Arrivals,
        repeat: int,
        done: Callable[[], None],
    ) -> Measurement:
        server, rounds, native_sender = variant.server, list[Round](), None
        sender, before = Sender(server, self.options, done), await server.metrics()
        work = sender.run(self.chosen(load), load, repeat)
        if drafter and self.native_rate:
            native_sender = Sender(drafter, self.options, lambda: None)
            work = native_sender.beside(work, self.prompts, self.native_rate, repeat)
        followed = [(server, rounds), *([(drafter, self.lent)] if self.pair and drafter else [])]
        async with asyncio.TaskGroup() as group:
            following = [group.create_task(each.follow_rounds(into)) for each, into in followed]
            began = time.perf_counter()
            await work
            seconds = time.perf_counter() - began
            for task in following:
                task.cancel()
        await asyncio.sleep(SETTLE_SECONDS)
        for each, into in followed:
            into += await each.new_rounds()
        self.rounds.append(rounds)
        counted = await server.metrics() - before
        target = summarise(sender.timings, seconds)
        native = summarise(native_sender.timings, seconds) if native_sender else None
        # Only a remote drafter has a GPU of its own.
        drafted = counted["rounds_total/ordinary"] + counted["rounds_total/parallel"]
        borrowed = drafted and before["remote_drafters"]
        gpus = self.prices.target_gpus + self.prices.drafter_gpus * bool(borrowed or native)
        benefit = self.prices.benefit(target.throughput, native.throughput if native else 0, gpus)
        figures, sources = speculation(counted), source_shares(counted)
        if served_others(counted, sender.timings):
            log.warning(
                "%s served other requests too, so figures from its metrics are left out",
                server.url,
            )
            figures, sources, rounds = (own_accepted_length(sender.timings), None, {}), {}, []
        return Measurement(
            variant.name,
            str(load),
            repeat,
            seconds,
            target,
            native,
            *figures,
            benefit,
            timeline(rounds),
            sources,
        )
