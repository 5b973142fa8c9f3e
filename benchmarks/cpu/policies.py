"""Simulated: `auto` against every fixed policy and depth, on each recorded trace."""

import argparse
import itertools
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from functools import partial

import msgspec

from benchmarks.rigs.steady import Workload
from benchmarks.rigs.traces import MAIN, OTHERS, load_trace
from spectre.planner.fleet import Load, simulate
from spectre.planner.profile import Profile, load_profile

FIXED = "ordinary", "parallel", "hybrid"
DEPTHS = 1, 2, 3, 4, 5, 6, 8, 10, 12, 16
Runs = dict[tuple[str, int | None], Future]


def speed(profile: Profile, load: Load) -> tuple[float, float]:
    found = simulate(profile, load, 1).target
    return found.decode, found.overall


def start(pool: Executor, profile: Profile, work: Workload, round_trip_ms: float) -> Runs:
    load = partial(Load, work.batch, work.prompt, work.answer, 0, round_trip_ms / 1000)
    cases = [("off", None), ("auto", None), *itertools.product(FIXED, DEPTHS)]
    return {case: pool.submit(speed, profile, load(*case)) for case in cases}


def row(runs: Runs) -> str:
    fixed = {case: run.result() for case, run in runs.items()}
    plain, plain_overall = fixed.pop(("off", None))
    auto, auto_overall = fixed.pop(("auto", None))
    policy, depth = best = max(fixed, key=fixed.__getitem__)
    best_overall = max(overall for _, overall in fixed.values())
    return (
        f"{auto / plain:.2f} | {fixed[best][0] / plain:.2f}, `{policy}` {depth} | "
        f"{auto_overall / plain_overall:.2f} | {best_overall / plain_overall:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="qwen3-32b-h200", help="gives the step times")
    parser.add_argument("--traces", nargs="+", default=[MAIN, *OTHERS])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 64, 128])
    parser.add_argument("--round-trip-ms", type=float, default=0.2)
    args = parser.parse_args()
    print("| trace | batch | `auto` | best fixed | `auto` with prefill | best fixed with prefill |")
    with ProcessPoolExecutor() as pool:
        cells = {}
        for name, batch in itertools.product(args.traces, args.batches):
            trace = load_trace(name)
            agreement = {"rank": trace.rank.tolist(), "confidence": trace.confidence.tolist()}
            profile = msgspec.structs.replace(load_profile(args.profile), **agreement)
            cells[name, batch] = start(pool, profile, Workload(batch), args.round_trip_ms)
        for (name, batch), runs in cells.items():
            print(f"| {name} | {batch} | {row(runs)}", flush=True)


if __name__ == "__main__":
    main()
