"""Synthetic: how long a whole server takes to start, and how idle its GPU is while it streams.

With --strain, it is sent the requests that need most memory instead, and must answer them all.
"""

import argparse
import asyncio
import itertools
import json
import subprocess
import sys
import time

from benchmarks.rigs.common import spread
from benchmarks.rigs.servers import free_port
from benchmarks.rigs.shapes import SHAPES
from benchmarks.rigs.steady import Workload
from benchmarks.rigs.traces import load_trace
from spectre.bench.pair import set_policy
from spectre.bench.server import ServerUnderTest, open_client
from spectre.planner.steady import figures
from spectre.planner.trace import Trace


async def measure(server: ServerUnderTest, trace: Trace, work: Workload, seconds: float) -> None:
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
    # With no remote drafter, `repair` is the time that the device took to draft.
    busy = [
        sum(each.seconds + each.repair for each in part[1:]) / (part[-1].ended - part[0].ended)
        for part in parts
    ]
    print(
        f"{sum(each.batch for each in parts[1]) / len(parts[1]):.0f} requests a round, "
        f"{spread((figures(part).overall for part in parts), 0)} tokens/s with prefill, "
        f"GPU idle {spread(100 * (1 - share) for share in busy)}%"
    )


async def strain(server: ServerUnderTest, trace: Trace, args: argparse.Namespace) -> None:
    costly = {"logprobs": 1, "logit_bias": {"5": -1}, "frequency_penalty": 0.01, "temperature": 0}

    async def ask(key: int, prompt: int, answer: int, **more: object) -> None:
        body = {"prompt": trace.prompt(key, prompt), "max_tokens": answer, **costly, **more}
        async with server.request("POST", "/v1/completions", body) as response:
            response.raise_for_status()
            if (await response.json())["usage"]["completion_tokens"] != answer:
                raise RuntimeError("An answer was cut short")

    if args.drafter:
        await set_policy(server, "ordinary:16")  # so that whole steps of tokens are sampled
    async with server.request("GET", "/v1/models") as response:
        window = (await response.json())["data"][0]["max_model_len"]
    longest = min(window, args.longest) - 32
    crowd = [ask(key, 64, 96) for key in range(1, args.batch)]
    await asyncio.gather(ask(0, longest, 32, echo=True), *crowd)
    largest = max(each.tokens - each.prefill for each in await server.new_rounds() if each.ended)
    print(
        f"Answered a prompt of {longest} tokens with its logprobs, and {len(crowd)} more requests, "
        f"in steps that sampled up to {largest} tokens"
    )


async def drive(args: argparse.Namespace) -> None:
    port = free_port()
    settings = {"model": args.target, "draft_model": args.drafter}
    settings |= {"shutdown_timeout": 1, "gpu_memory_utilization": 1.0 if args.strain else 0.9}
    command = [
        sys.executable,
        "-m",
        "benchmarks.rigs.synthetic_server",
        json.dumps(settings),
        f"--port={port}",
    ]
    trace, began = load_trace(), time.monotonic()
    with subprocess.Popen(command) as process:
        try:
            async with open_client(None, 60) as client:
                server = ServerUnderTest(client, f"127.0.0.1:{port}")
                while not await server.metrics():
                    if process.poll() is not None:
                        raise SystemExit("The server did not start")
                    await asyncio.sleep(0.1)
                print(f"Ready after {time.monotonic() - began:.1f} s", flush=True)
                if args.strain:
                    await strain(server, trace, args)
                else:
                    await measure(server, trace, Workload(args.batch), args.seconds)
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=SHAPES, default="8B")
    parser.add_argument("--drafter", choices=SHAPES, help="as --draft-model")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=2, help="of each of three stretches")
    parser.add_argument("--strain", action="store_true", help="with all of the GPU's memory in use")
    parser.add_argument("--longest", type=int, default=1 << 20, help="tokens, else the window")
    asyncio.run(drive(parser.parse_args()))


if __name__ == "__main__":
    main()
