"""Planted: how long a whole server takes to start, and how idle its GPU is while it streams."""

import argparse
import asyncio
import itertools
import multiprocessing
import socket
import time
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.common import spread
from benchmarks.planted import SHAPES, planted, read_trace
from benchmarks.steady import Workload
from spectre.bench.server import Server, open_session
from spectre.bench.steady import figures
from spectre.bench.trace import Trace
from spectre.settings import Settings


def serve(settings: Settings, trace: Trace) -> None:
    from spectre.api import server

    with server.bind(settings) as listener:
        uvloop.run(server.serve(settings, listener, planted(settings.model, trace), None))


async def measure(server: Server, trace: Trace, work: Workload, seconds: float) -> None:
    ids = itertools.count()

    async def user(first: int) -> None:
        for tokens in itertools.chain([first], itertools.repeat(work.answer)):
            prompt = trace.prompt(next(ids), work.prompt + work.answer - tokens)
            body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
            async with server.request("POST", "/v1/completions", body) as response:
                response.raise_for_status()
                async for _ in response.content.iter_any():
                    pass

    async with asyncio.TaskGroup() as group:
        firsts = (work.answer * (index + 1) // work.batch for index in range(work.batch))
        users = [group.create_task(user(max(first, 1))) for first in firsts]
        await asyncio.sleep(4 * seconds + 2)
        rounds = await server.new_rounds()
        for each in users:
            each.cancel()
    ends = [rounds[-1].ended - back * seconds for back in (3, 2, 1)]
    parts = [[each for each in rounds if 0 < each.ended - end <= seconds] for end in ends]
    busy = [
        sum(each.seconds for each in part[1:]) / (part[-1].ended - part[0].ended) for part in parts
    ]
    print(
        f"{sum(each.batch for each in parts[1]) / len(parts[1]):.0f} requests a round, "
        f"{spread((figures(part).overall for part in parts), 0)} tokens/s with prefill, "
        f"GPU idle {spread(100 * (1 - share) for share in busy)}%"
    )


async def drive(settings: Settings, trace: Trace, args: argparse.Namespace) -> None:
    began = time.monotonic()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(settings, trace))
    process.start()
    try:
        async with open_session(None, 60) as session:
            server = Server(session, f"127.0.0.1:{settings.port}")
            while not await server.metrics():
                if not process.is_alive():
                    raise aiohttp.ClientError("The server did not start")
                await asyncio.sleep(0.1)
            print(f"{settings.model} was ready after {time.monotonic() - began:.1f} s", flush=True)
            await measure(server, trace, Workload(args.batch), args.seconds)
    finally:
        process.terminate()
        process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="JSONL with `rank` and `confidence` lists")
    parser.add_argument("--target", choices=SHAPES, default="8B")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=2, help="of each of three stretches")
    args = parser.parse_args()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = Settings(args.target, port=port, log_level="warning", shutdown_timeout=1)
    asyncio.run(drive(settings, read_trace(args.trace), args))


if __name__ == "__main__":
    main()
