"""Real: a speculating pair is offered many times the requests that it can serve."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import time
from collections import Counter

import aiohttp

from benchmarks.rigs.common import DRAFTER
from benchmarks.rigs.servers import Server, free_port

TOKENS = 16


class Load:
    def __init__(self, client: aiohttp.ClientSession) -> None:
        self._client, self._numbers = client, itertools.count()
        self.outcomes: Counter[str] = Counter()
        self.refusals: list[float] = []

    async def one(self) -> None:
        body = {"prompt": f"Story {next(self._numbers)}:", "max_tokens": TOKENS, "ignore_eos": True}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        began = time.perf_counter()
        try:
            async with self._client.post("/v1/completions", json=body) as response:
                text = await response.text()
        except aiohttp.ClientError as error:
            self.outcomes[type(error).__name__] += 1
            return
        outcome = f"status {response.status}"
        if response.status == 429 and json.loads(text)["error"]["code"] == "queue_full":
            outcome = "refused"
            self.refusals.append(time.perf_counter() - began)
        elif response.status == 200:
            whole = f'"completion_tokens":{TOKENS},' in text and text.endswith("[DONE]\n\n")
            outcome = "finished" if whole else "cut short"
        self.outcomes[outcome] += 1

    async def capacity(self, concurrency: int) -> float:
        """Requests a second, with the batch kept full."""

        async def user() -> None:
            for _ in range(4):
                await self.one()

        began = time.perf_counter()
        await asyncio.gather(*(user() for _ in range(concurrency)))
        return self.outcomes.pop("finished") / (time.perf_counter() - began)


async def run(target: Server, args: argparse.Namespace) -> Counter[str]:
    connector, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(None)
    async with aiohttp.ClientSession(target.url, connector=connector, timeout=patient) as client:
        load, rng, memory = Load(client), random.Random(0), []
        await load.capacity(args.batch)  # warms up
        rate = await load.capacity(args.batch)
        began = due = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for tenth in range(1, 11):
                while (
                    due := due + rng.expovariate(args.times * rate)
                ) < began + args.seconds * tenth / 10:
                    await asyncio.sleep(due - time.perf_counter())
                    group.create_task(load.one())
                memory.append([each.memory_info().rss >> 20 for each in target.processes()])
            offered = time.perf_counter() - began
        served = load.outcomes["finished"] / (time.perf_counter() - began)
    print(f"It serves {rate:.1f} requests/s, and was offered {load.outcomes.total() / offered:.1f}")
    print(f"{dict(load.outcomes)}; {served:.1f} finished a second")
    cuts = statistics.quantiles(load.refusals, n=100)
    print(f"A refusal takes {1000 * cuts[49]:.1f} ms; 99th percentile {1000 * cuts[98]:.1f} ms")
    for name, sizes in zip(("HTTP", "engine"), zip(*memory, strict=True), strict=True):
        print(f"The {name} process after each tenth, MiB: {list(sizes)}")
    return load.outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default=DRAFTER)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--queue", type=int, default=64)
    parser.add_argument("--times", type=float, default=10)
    parser.add_argument("--seconds", type=float, default=120)
    args = parser.parse_args()

    link = f"tcp://127.0.0.1:{free_port()}"
    # A cache this small is soon full, so growth after that is a leak.
    small = "--kv-cache-memory-bytes", 64 << 20, "--max-model-len", 256
    limits = "--max-num-seqs", args.batch, "--max-num-queued-reqs", args.queue
    with (
        Server(args.drafter, "--lend", link, *small).ready(),
        Server(args.target, "--drafter", link, "--policy", "hybrid", *small, *limits) as target,
    ):
        outcomes = asyncio.run(run(target.connected(), args))
        print(f"Drafts accepted: {target.metric('spec_decode_num_accepted_tokens_total'):.0f}")
    if set(outcomes) != {"finished", "refused"}:
        raise SystemExit("Every request should have been finished or refused")


if __name__ == "__main__":
    main()
