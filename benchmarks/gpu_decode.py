"""Planted: decoding through the whole engine on one GPU, plain and with a private drafter."""

import argparse
import copy
import dataclasses
import gc
import socket
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.common import save, spread
from benchmarks.planted import SHAPES, Trace, planted
from spectre.commands import Abort, Submit
from spectre.engine.build import assemble, load_runners
from spectre.engine.engine import Engine
from spectre.engine.warmup import warm_up
from spectre.link.address import Tcp
from spectre.link.resolver import Resolver
from spectre.link.target import TargetLink
from spectre.settings import Settings

CONTEXT = 512


class Run(NamedTuple):
    decode: float  # tokens a second, over the steps that had no prefill
    overall: float  # over all steps
    round_ms: float
    length: float  # tokens a request commits in a round


def run(engine: Engine, trace: Trace, batch: int, first: int, requests: int, answer: int) -> Run:
    """Keeps `batch` requests running, and measures until `requests` of them have finished."""
    issued, last = first, {}

    def submit(tokens: int) -> None:
        nonlocal issued
        prompt = trace.prompt(issued, CONTEXT + answer // 2 - tokens)
        engine.obey(Submit(issued, prompt, tokens, ignore_eos=True))
        last[issued] = prompt[-1]
        issued += 1

    # The first ones start part-way through their answers, as in a server that has been running.
    for index in range(batch):
        submit(answer * (index + 1) // batch)
    started, finished, measuring = set(), 0, False
    rounds: list[tuple[float, int, int, bool]] = []
    then = time.perf_counter()
    while finished < requests:
        engine.step()
        if not engine.has_outputs:
            continue
        report = engine.report()
        msgspec.msgpack.encode(report)  # as the engine's process does
        now, outputs = time.perf_counter(), report.outputs
        prefill = any(output.id not in started for output in outputs)
        if measuring:
            tokens = sum(len(output.tokens) for output in outputs)
            rounds.append((now - then, tokens, len(outputs), prefill))
        for output in outputs:
            started.add(output.id)
            expected = (last[output.id] + len(output.tokens)) % len(trace)
            last[output.id] = output.tokens[-1]
            if last[output.id] != expected:
                raise RuntimeError("The answer left the trace")
            if output.finish:
                del last[output.id]
                finished += measuring
                submit(answer)
        measuring = measuring or len(started) >= batch
        then = now
    for key in last:
        engine.obey(Abort(key))
    while engine.step() == 0:
        pass
    seconds, tokens, rows, _ = map(sum, zip(*(r for r in rounds if not r[3]), strict=True))
    all_seconds, all_tokens, *_ = map(sum, zip(*rounds, strict=True))
    steps = sum(not prefill for *_, prefill in rounds)
    return Run(tokens / seconds, all_tokens / all_seconds, 1000 * seconds / steps, tokens / rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="JSONL with `rank` and `confidence` lists")
    parser.add_argument("--target", choices=SHAPES, default="32B")
    parser.add_argument("--drafter", choices=SHAPES)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument(
        "--policies",
        nargs="*",
        default=[],
        help="NAME, NAME:DRAFTS, or dead for a drafter that is down",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--requests", type=int, default=12, help="measured in a run, at least")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    trace = Trace.read(args.trace)
    target = planted(args.target, trace)
    draft = planted(args.drafter, trace, drafter=True) if args.drafter else None
    base = Settings(
        args.target, draft_model=args.drafter, max_model_len=1024, enable_prefix_caching=False
    )
    runner, draft_runner = load_runners(base, target, draft)
    cost, private = warm_up(runner, graphs=True), None
    if draft and draft_runner:
        warm_up(draft_runner, graphs=True)
        private = draft, draft_runner
    gc.freeze()

    def engine_for(policy: str) -> Engine:
        if policy == "dead":
            engine = assemble(dataclasses.replace(base, drafter=("dead",)), target, runner, cost)
            nobody = Resolver([Tcp("127.0.0.1", unused.getsockname()[1])])
            engine.links.append(TargetLink(engine.borrower, nobody, None))
            return engine
        name, _, depth = policy.partition(":")
        drafts = int(depth) if depth else None
        settings = dataclasses.replace(base, policy=name, num_speculative_tokens=drafts)
        return assemble(settings, target, runner, copy.deepcopy(cost), private)

    unused = socket.socket()
    unused.bind(("127.0.0.1", 0))  # it never listens, so every connection is refused

    results: dict[str, dict[str, list[Run]]] = {}
    for batch in args.batches:
        runs = results[str(batch)] = {policy: [] for policy in ["off", *args.policies]}
        # Short answers at batch 1, so that a few seconds visit many parts of the trace.
        answer, requests = (64, args.requests) if batch == 1 else (256, max(batch, args.requests))
        engines = {policy: engine_for(policy) for policy in runs}
        for repeat in range(args.repeats):
            for policy, own in runs.items():
                # Plain decoding does not depend on the trace, so a shorter run will do.
                count = max(requests // 3, 1) if policy in ("off", "dead") else requests
                own.append(run(engines[policy], trace, batch, repeat * 2 * requests, count, answer))
        for engine in engines.values():
            engine.close()
        for policy, own in runs.items():
            pairs = list(zip(own, runs["off"], strict=True))
            print(
                f"{args.target} batch {batch} {policy}: "
                f"round {spread(r.round_ms for r in own)} ms, "
                f"{statistics.median(r.decode for r in own):.0f} tokens/s, "
                f"length {statistics.mean(r.length for r in own):.2f}, "
                f"speed-up {spread((r.decode / plain.decode for r, plain in pairs), 3)}, "
                f"with prefill {spread(r.overall / plain.overall for r, plain in pairs)}",
                flush=True,
            )
    save(args.out, results)


if __name__ == "__main__":
    main()
