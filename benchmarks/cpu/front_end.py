"""Real: what the HTTP process spends on a streamed token, and how far large requests delay it."""

import argparse
import asyncio
import json
import time

import aiohttp

from benchmarks.rigs.common import DRAFTER, spread
from benchmarks.rigs.servers import Server

TEXT = "The quick brown fox jumps over the lazy dog. "
MESSAGE = {"role": "user", "content": "Hi"}
LARGE = {
    "8 MB prompt": ("/v1/completions", {"prompt": TEXT * 180_000}),
    "8 MB to /tokenize": ("/tokenize", {"prompt": TEXT * 180_000}),
    "2 million token ids": ("/v1/completions", {"prompt": [1] * 2_000_000}),
    "16,384 messages": ("/v1/chat/completions", {"messages": [MESSAGE] * 16_384}),
    "500,000 unknown fields": ("/v1/completions", dict.fromkeys(map(str, range(500_000)), 1)),
    "2 million arrays": ("/v1/completions", {"prompt": [[]] * 2_000_000}),
}


async def cost(server: Server, client: aiohttp.ClientSession, batch: int, tokens: int) -> float:
    """Microseconds of CPU time for each token."""

    async def stream() -> None:
        body = {"messages": [MESSAGE], "max_tokens": tokens, "ignore_eos": True, "stream": True}
        async with client.post("/v1/chat/completions", json=body | {"temperature": 0}) as response:
            response.raise_for_status()
            await response.read()

    process = server.processes()[0]
    before = sum(process.cpu_times()[:2])
    await asyncio.gather(*(stream() for _ in range(batch)))
    return 1e6 * (sum(process.cpu_times()[:2]) - before) / (batch * tokens)


async def delay(client: aiohttp.ClientSession, path: str, body: object) -> str:
    """The slowest of the small requests that run while a large one does."""

    async def post(path: str, data: str) -> tuple[int, float]:
        began = time.perf_counter()
        async with client.post(path, data=data) as response:
            await response.read()
            return response.status, time.perf_counter() - began

    large, slowest = asyncio.create_task(post(path, json.dumps(body))), 0.0
    while not large.done():
        slowest = max(slowest, (await post("/tokenize", '{"prompt": "Hi"}'))[1])
        await asyncio.sleep(0.005)
    status, seconds = large.result()
    return f"{status} in {seconds:.2f} s; a small request took {1000 * slowest:.0f} ms at most"


async def run(server: Server, args: argparse.Namespace) -> None:
    connector, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(None)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=patient) as client:
        costs = [await cost(server, client, args.batch, args.tokens) for _ in range(3)]
        print(f"Microseconds for each streamed token at batch {args.batch}: {spread(costs, 0)}")
        for name, request in LARGE.items():
            print(f"{name}: {await delay(client, *request)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DRAFTER)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=100)
    args = parser.parse_args()
    with Server(args.model) as server:
        asyncio.run(run(server.ready(), args))


if __name__ == "__main__":
    main()
