"""Synthetic: what a step costs for each family of models and each way to store its weights.

    python -m benchmarks.gpu.families 32B 32B-FP8 32B:quantization=fp8 3.5-27B
    python -m benchmarks.gpu.families 0.6B:draft_weights=fp8,draft_vocab=32768

Settings may follow a shape. With one that begins `draft_`, the shape is run as a --draft-model.
"""

import argparse
import gc
import itertools
import json
import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.rigs.common import save, spread
from benchmarks.rigs.controls import own_times
from benchmarks.rigs.gpu import drafter_alone, fill_memory, make_rows, queue
from benchmarks.rigs.sampling import WAYS, SampledSteps
from benchmarks.rigs.synthetic import synthetic
from benchmarks.rigs.traces import load_trace
from spectre.engine.device.batch import Room
from spectre.engine.device.graphs import cuda_recorder
from spectre.engine.device.loading import load_runners
from spectre.engine.device.runner import Runner
from spectre.engine.step import Kind, Spans, Step
from spectre.settings import Settings

CONTEXT, CHUNK = 512, 2048
STEPS = 16  # in a repeat: enough for recurrent state to be written as often as it usually is
# Requests, and tokens for each.
CASES = {
    "batch 1": (1, 1),
    "batch 32": (32, 1),
    "batch 1, 8 each": (1, 8),
    "batch 32, 4 each": (32, 4),
    "batch 64": (64, 1),
    "batch 64, 4 each": (64, 4),
}


def load(
    case: str, layers: int | None, kv_bytes: int, window: int, trees: bool = False
) -> tuple[Settings, Runner]:
    shape, _, text = case.partition(":")
    pairs = (each.split("=") for each in text.split(",") if each)
    options = {name: json.loads(value) if value.isdecimal() else value for name, value in pairs}
    if trees:  # only a target that has a drafter gets graphs for them
        options["drafter"] = ("tcp://127.0.0.1:7100",)
    settings = Settings(
        shape, max_model_len=window, max_num_seqs=64, max_num_batched_tokens=256,
        enable_prefix_caching=False, kv_cache_memory_bytes=kv_bytes, **options,
    )  # fmt: skip
    trace, changes = load_trace(), {"num_hidden_layers": layers} if layers else {}
    if any(name.startswith("draft_") for name in options):
        drafter = synthetic(shape, trace, drafter=True, **changes)
        runner = drafter_alone(settings, *load_runners(settings, synthetic("tiny", trace), drafter))
    else:
        runner = load_runners(settings, synthetic(shape, trace, **changes))[0]
    fill_memory(runner)
    if runner.overlaps:
        with runner.on_stream():
            runner.passes.capture(cuda_recorder())
    return settings, runner


def step_ms(runner: Runner, context: int, batch: int, width: int) -> float:
    rows, tickets = make_rows(runner, batch, width, context, ahead=STEPS), []
    for step in range(STEPS + 1):
        moved = [row._replace(start=context + step * width) for row in rows]
        tickets.append(queue(runner, Step(rows=moved)))
    # The first step uploads the tokens.
    return 1000 * statistics.mean([runner.collect(ticket).seconds for ticket in tickets][1:])


def tree_ms(runner: Runner, context: int, tokens: int) -> float:
    """The forward pass over a lone request's binary tree."""
    rows, paths = make_rows(runner, 1, tokens, context), [0]
    runner.collect(queue(runner, Step(rows=rows)))  # uploads the tokens
    for node in range(tokens - 1):
        paths.append(paths[node // 2] | 1 << node)
    tree = Spans.of(rows)._replace(kind=Kind.TREE, ancestors=np.array([paths[1:]]))
    with runner.on_stream():
        prepared = runner.passes.prepare([tree], [], Room(trees=True))
        runner.passes.forward(prepared)
        began = runner.mark()
        for _ in range(STEPS):
            runner.passes.forward(prepared)
        ended = runner.mark()
    while not ended.passed():
        pass
    return 1000 * began.seconds_until(ended) / STEPS


def prefill_ms(runner: Runner, context: int) -> float:
    [row] = make_rows(runner, 1, CHUNK, context)
    return 1000 * runner.collect(queue(runner, Step(rows=[row._replace(sampled=1)]))).seconds


def measurements(runner: Runner, long_contexts: list[int]) -> dict[str, Callable[[], float]]:
    work = {name: partial(step_ms, runner, CONTEXT, *case) for name, case in CASES.items()}
    for context in long_contexts:
        work[f"batch 1 after {context}"] = partial(step_ms, runner, context, 1, 1)
        work[f"8 tokens after {context}"] = partial(step_ms, runner, context, 1, 8)
    for context in (0, *long_contexts):
        work[f"prefill of {CHUNK} after {context}"] = partial(prefill_ms, runner, context)
    return work


def whole_steps(settings: Settings, runner: Runner) -> dict[str, Callable[[], float]]:
    steps = SampledSteps(settings, synthetic(settings.model, load_trace()), runner)
    return {f"the whole engine, {way}": partial(steps.step_ms, way) for way in WAYS}


def kernels(work: Callable[[], object]) -> str:
    """The kernels that take most of the time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    times = own_times(profile)
    total = sum(times.values())
    return ", ".join(f"{name[:24]} {ms / total:.0%}" for name, ms in list(times.items())[:8])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--layers", type=int, help="in place of the real number, to tune kernels")
    parser.add_argument("--cache-gib", type=float, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long", type=int, nargs="+", default=[], help="also these contexts")
    parser.add_argument("--trees", type=int, nargs="+", default=[], help="of so many tokens")
    parser.add_argument("--sampling", metavar="CASE", help="also time this one's whole engine")
    parser.add_argument("--kernels", metavar="REGEX", help="say where these cases' time goes")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    results: dict[str, dict[str, list[float]]] = {}
    window = max(args.long, default=0) + 2 * CHUNK
    for case in args.cases:
        kv_bytes = int(args.cache_gib * 2**30)
        settings, runner = load(case, args.layers, kv_bytes, window, bool(args.trees))
        results[case] = times = {}
        print(case)
        works = measurements(runner, args.long)
        for context, tokens in itertools.product((CONTEXT, *args.long), args.trees):
            works[f"a tree of {tokens} after {context}"] = partial(tree_ms, runner, context, tokens)
        if case == args.sampling:
            works |= whole_steps(settings, runner)
        for name, work in works.items():
            try:
                work()  # compiles
            except MemoryError:
                continue
            times[name] = [work() for _ in range(args.repeats)]
            print(f"  {name}: {spread(times[name])} ms", flush=True)
            if args.kernels and re.search(args.kernels, name):
                print(f"    {kernels(work)}")
        del runner, work, works
        save(args.out, results)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
