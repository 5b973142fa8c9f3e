"""What lending costs both sides: a synthetic drafter with its own users, and an emulated target."""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

from benchmarks.rigs.common import save, spread
from benchmarks.rigs.emulated import emulated_target
from benchmarks.rigs.shapes import SHAPES
from benchmarks.rigs.steady import Workload, run
from benchmarks.rigs.synthetic import synthetic
from benchmarks.rigs.traces import load_trace
from spectre.engine.commands import Submit
from spectre.engine.engine import Engine
from spectre.engine.process.client import EngineClient, start_engine
from spectre.planner.profile import load_profile
from spectre.planner.steady import Figures, figures
from spectre.planner.trace import Trace
from spectre.settings import Settings

TOKENS = 256
KV_BYTES = 20 << 30  # enough for a full batch of native requests beside the sessions


@cache
def _target(settings: Settings, profile: str) -> tuple[Engine, Trace]:
    ring = load_trace()
    return emulated_target(settings, load_profile(profile).target, ring), ring


def run_target(settings: Settings, args: argparse.Namespace, first: int, tokens: int) -> Figures:
    engine, trace = _target(settings, args.profile)
    return figures(run(engine, trace, Workload(args.batch), first, tokens=tokens))


async def native_load(
    engine: EngineClient, trace: Trace, rate: float, seed: int, until: asyncio.Future[object]
) -> tuple[float, float]:
    """Poisson arrivals until `until` is done.

    Returns the mean milliseconds between tokens, and to the first. A request that is still
    waiting at the end counts with its wait so far.
    """
    seconds = gaps = 0.0
    arrived: dict[int, float] = {}
    started: dict[int, float] = {}

    async def one(index: int) -> None:
        nonlocal seconds, gaps
        then, arrived[index] = None, time.perf_counter()
        submit = Submit(engine.new_id(), trace.prompt(index, TOKENS), TOKENS, ignore_eos=True)
        async for output in engine.generate(submit):
            now = time.perf_counter()
            if then is not None:
                seconds, gaps = seconds + now - then, gaps + len(output.tokens)
            then = now
            started.setdefault(index, now)

    rng, tasks, due = random.Random(seed), [], time.perf_counter()
    while rate and not until.done():
        tasks.append(asyncio.create_task(one(len(tasks))))
        due += rng.expovariate(rate)
        await asyncio.wait([until], timeout=max(due - time.perf_counter(), 0))
    await until
    waits = [started.get(index, time.perf_counter()) - at for index, at in arrived.items()]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return (1000 * seconds / gaps, 1000 * statistics.mean(waits)) if gaps else (0.0, 0.0)


async def measure(args: argparse.Namespace, link: str) -> dict[str, list[dict[str, float]]]:
    trace = load_trace()
    checkpoint = synthetic(args.drafter, trace, drafter=True)
    target = Settings(
        "emulated 32B",
        drafter=(link,),
        policy=args.policy,
        lookup=False,
        enable_prefix_caching=False,
    )
    emulated = partial(run_target, target, args)
    # Runs repeat their prompts, so a prefix cache would spare the later ones their prefill.
    settings = Settings(
        args.drafter,
        lend=link,
        max_model_len=1024,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=KV_BYTES,
    )
    results: dict[str, list[dict[str, float]]] = {str(rate): [] for rate in [0, *args.rates]}
    loop = asyncio.get_running_loop()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        started = loop.run_in_executor(pool, load_trace)
        async with start_engine(settings, checkpoint) as engine:
            await started
            await loop.run_in_executor(pool, emulated, 0, args.tokens // 4)
            for repeat in range(args.repeats):
                for rate in [0, *args.rates]:
                    running = loop.run_in_executor(pool, emulated, 1000 * repeat, args.tokens)
                    began = time.perf_counter()
                    lending = await native_load(engine, trace, rate, repeat, running)
                    same_time = time.perf_counter() - began
                    pause = asyncio.ensure_future(asyncio.sleep(same_time / 2 if rate else 0))
                    alone = await native_load(engine, trace, rate, repeat, pause)
                    row = running.result()._asdict()
                    row["tokens_per_second"] = row.pop("decode")
                    row["lending_ms"], row["lending_first_ms"] = lending
                    row["alone_ms"], row["alone_first_ms"] = alone
                    results[str(rate)].append(row)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="qwen3-32b-h200", help="gives the target's times")
    parser.add_argument("--drafter", choices=SHAPES, default="0.6B")
    parser.add_argument("--policy", default="auto")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rates", type=int, nargs="+", default=[2, 8, 32, 64, 128])
    parser.add_argument("--tokens", type=int, default=8000, help="that the target commits in a run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = asyncio.run(measure(args, f"ipc://{folder}/link"))
    save(args.out, results)
    for rate, rows in results.items():
        speeds = [row["tokens_per_second"] for row in rows]
        idle = [row["tokens_per_second"] for row in results["0"]]
        losses = (100 * (1 - a / b) for a, b in zip(speeds, idle, strict=True))
        print(
            f"{rate}/s: target {statistics.median(speeds):.0f} tokens/s, "
            f"loss {spread(losses, 1)}%, "
            f"round {spread(row['round_ms'] for row in rows)} ms, "
            f"length {statistics.mean(row['length'] for row in rows):.2f}; native ms a token "
            f"{spread(row['lending_ms'] for row in rows)} lending, "
            f"{spread(row['alone_ms'] for row in rows)} alone, ratio "
            f"{spread(row['lending_ms'] / (row['alone_ms'] or 1) for row in rows)}; "
            f"to the first {spread((row['lending_first_ms'] for row in rows), 0)} lending, "
            f"{spread((row['alone_first_ms'] for row in rows), 0)} alone"
        )


if __name__ == "__main__":
    main()
