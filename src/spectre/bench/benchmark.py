"""Runs a benchmark: every server or policy in turn, under every load, several times over."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

from spectre.bench.load import Arrivals, Sender
from spectre.bench.pair import Pair, set_policy, started
from spectre.bench.prompts import Prompt, by_turns
from spectre.bench.results import (
    LOOKUPS,
    Measurement,
    by_category,
    counted_only_ours,
    own_accepted_length,
    source_shares,
    speculation,
    summarise,
    timeline,
)
from spectre.bench.server import ServerUnderTest, open_client
from spectre.errors import SetupError
from spectre.planner.prices import Prices
from spectre.speculation.journal import Round

WARM_TOKENS = 24
# Unless --requests is given, there are enough to refill a fixed concurrency a few times, or to
# keep up a rate for a while, and never too few for percentiles.
REFILLS, RATE_SECONDS, LEAST_REQUESTS = 4, 10, 16
# No timestamp in seconds is this large, even as a Unix time, so one that is has another unit.
LATEST_SECONDS = 1e11
SETTLE_SECONDS = 0.15  # for a server's counters to catch up with its last answer
NATIVE = "native"  # the name of the server at --native-url


class Variant(NamedTuple):
    """One column of the report: a server that is running, or a pair under one policy."""

    name: str
    policy: str = ""
    pair: Pair | None = None
    baseline: str = ""


@dataclass
class Recording:
    """The rounds of a target and its remote drafter, to which a profile is fitted."""

    target: list[list[Round]] = field(default_factory=list)  # in unbroken stretches
    drafter: list[Round] = field(default_factory=list)


def variants_of(pairs: list[Pair], policies: list[str]) -> list[Variant]:
    """Two targets may not fit on one device, so pairs run one after another.

    A machine's speed drifts meanwhile. So each pair takes turns with a plain decoding of its own.
    """
    variants = []
    for at, pair in enumerate(pairs):
        plain = f"off beside {pair.name}" if at else "off"
        variants.append(Variant(plain, "off", pair, plain))
        if at and pair.name == LOOKUPS:
            variants.append(Variant(LOOKUPS, "auto", pair, plain))
            continue
        prefix = f"{pair.name} " if len(pairs) > 2 else ""
        variants += [
            Variant(prefix + each, each, pair, plain) for each in policies if each != "off"
        ]
    return variants


@dataclass
class Benchmark:
    prompts: list[Prompt]
    loads: list[Arrivals]
    requests: int | None
    options: dict[str, Any]  # fields of every request
    repeats: int
    prices: Prices
    urls: dict[str, str]
    variants: list[Variant]  # of the pairs to start, if there are no URLs
    native_rate: float = 0.0
    native_url: str | None = None
    model: str | None = None
    api_key: str | None = None
    server_keys: dict[str, str] = field(default_factory=dict)  # by the server's name
    silence: float = 300.0
    # What it has found so far, which an interruption leaves in place.
    runs: list[Measurement] = field(default_factory=list)
    recordings: dict[str, Recording] = field(default_factory=dict)  # by the drafter's name

    def chosen(self, load: Arrivals) -> list[Prompt]:
        if load.kind != "replay":
            times = REFILLS if load.kind == "concurrency" else RATE_SECONDS
            usual = max(LEAST_REQUESTS, int(times * load.amount))
            return list(
                itertools.islice(itertools.cycle(by_turns(self.prompts)), self.requests or usual)
            )
        if any(prompt.at is None for prompt in self.prompts):
            raise SetupError("--replay needs a timestamp for every request in --prompts")
        if any((prompt.at or 0) > LATEST_SECONDS for prompt in self.prompts):
            raise SetupError("The timestamps are too large to be seconds. Give --time-unit")
        trace = sorted(self.prompts, key=lambda prompt: prompt.at or 0)[: self.requests]
        return [each._replace(at=(each.at or 0) - (trace[0].at or 0)) for each in trace]

    @property
    def total_requests(self) -> int:
        each = sum(len(self.chosen(load)) for load in self.loads)
        return each * self.repeats * (len(self.urls) + len(self.variants))

    @property
    def replay_seconds(self) -> float | None:
        """How long it takes to send the trace once, if there is one."""
        for load in self.loads:
            if load.kind == "replay":
                return (self.chosen(load)[-1].at or 0) / load.amount
        return None

    async def run(self, say: Callable[[str], None], done: Callable[[], None]) -> None:
        async with open_client(self.api_key, self.silence) as client:
            if self.urls:
                await self._run_urls(client, say, done)
            for pair, variants in itertools.groupby(self.variants, lambda each: each.pair):
                assert pair
                say(f"Starting {pair.model} with {pair.name}")
                async with started(client, pair) as (target, drafter):
                    if drafter:
                        warm_ups = [await target.new_rounds()], await drafter.new_rounds()
                        self.recordings[pair.name] = Recording(*warm_ups)
                    await self._take_turns(
                        [(each, target) for each in variants], drafter, say, done
                    )

    async def _run_urls(
        self, client: aiohttp.ClientSession, say: Callable[[str], None], done: Callable[[], None]
    ) -> None:
        turns = [
            (Variant(name), ServerUnderTest(client, url, self.model, self.server_keys.get(name)))
            for name, url in self.urls.items()
        ]
        drafter = None
        if self.native_url:
            drafter = ServerUnderTest(client, self.native_url, None, self.server_keys.get(NATIVE))
        for server in filter(None, [*(server for _, server in turns), drafter]):
            await server.find_model()
        await self._take_turns(turns, drafter, say, done)

    async def _take_turns(
        self,
        turns: list[tuple[Variant, ServerUnderTest]],
        drafter: ServerUnderTest | None,
        say: Callable[[str], None],
        done: Callable[[], None],
    ) -> None:
        for repeat, load in itertools.product(range(self.repeats), self.loads):
            for variant, server in turns:
                say(f"{variant.name}, {load}, repeat {repeat + 1} of {self.repeats}")
                await self._prepare(variant, server)
                self.runs.append(await self._measure(variant, server, drafter, load, repeat, done))

    async def _prepare(self, variant: Variant, server: ServerUnderTest) -> None:
        if variant.policy:
            await set_policy(server, variant.policy)
        # The warm-up has a prompt of its own, so that it puts no measured one in a prefix cache.
        sender = Sender(server, self.options, lambda: None)
        await sender.send(0, Prompt([{"role": "user", "content": "Count to twenty."}], WARM_TOKENS))
        measured_before = any(run.name == variant.name for run in self.runs)
        if (error := sender.timings[0].error) and not measured_before:
            raise SetupError(f"{server.url} failed its first request: {error!a}")
        await asyncio.sleep(SETTLE_SECONDS)
        await server.new_rounds()

    async def _measure(
        self,
        variant: Variant,
        server: ServerUnderTest,
        drafter: ServerUnderTest | None,
        load: Arrivals,
        repeat: int,
        done: Callable[[], None],
    ) -> Measurement:
        rounds, native_sender = list[Round](), None
        sender, before = Sender(server, self.options, done), await server.metrics()
        work = sender.run(self.chosen(load), load, repeat)
        if drafter and self.native_rate:
            native_sender = Sender(drafter, self.options, lambda: None)
            work = native_sender.beside(work, self.prompts, self.native_rate, repeat)
        followed = [(server, rounds)]
        if variant.pair and drafter:
            recording = self.recordings[variant.pair.name]
            recording.target.append(rounds)
            followed.append((drafter, recording.drafter))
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
        counted = await server.metrics() - before
        target = summarise(sender.timings, seconds)
        native = summarise(native_sender.timings, seconds) if native_sender else None
        # Only a remote drafter has a GPU of its own.
        drafted = counted["rounds_total/ordinary"] + counted["rounds_total/parallel"]
        borrowed = drafted and before["remote_drafters"]
        gpus = self.prices.target_gpus + self.prices.drafter_gpus * bool(borrowed or native)
        benefit = self.prices.benefit(target.throughput, native.throughput if native else 0, gpus)
        run = Measurement(
            variant.name, str(load), repeat, seconds, target, native,
            own_accepted_length(sender.timings), None, {}, benefit, [],
            categories=by_category(sender.timings), baseline=variant.baseline,
            drafter=variant.pair.name if variant.pair and variant.policy != "off" else "",
        )  # fmt: skip
        # Nobody else knows the port of a server that `bench` has started.
        if variant.pair or counted_only_ours(counted, sender.timings):
            length, run.rollback_ratio, run.modes = speculation(counted)
            run.accepted_length = run.accepted_length or length
            run.sources, run.timeline = source_shares(counted), timeline(rounds)
        else:
            run.other_traffic = counted["generation_tokens_total"] > 0
        return run
