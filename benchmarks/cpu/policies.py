"""Simulated: `auto` against every fixed policy and depth, on each recorded trace."""

import argparse

import msgspec

from benchmarks.rigs.steady import Workload
from benchmarks.rigs.traces import MAIN, OTHERS, load_trace
from spectre.planner.fleet import Load, simulate
from spectre.planner.profile import Profile, load_profile

FIXED = "ordinary", "parallel", "hybrid"
DEPTHS = 1, 2, 3, 4, 5, 6, 8, 10, 12, 16


def row(profile: Profile, work: Workload, round_trip_ms: float) -> str:
    def speed(policy: str, depth: int | None = None) -> tuple[float, float]:
        load = Load(work.batch, work.prompt, work.answer, 0, round_trip_ms / 1000, policy, depth)
        found = simulate(profile, load, 1).target
        return found.decode, found.overall

    plain, plain_overall = speed("off")
    auto, auto_overall = speed("auto")
    fixed = {(policy, depth): speed(policy, depth) for policy in FIXED for depth in DEPTHS}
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
    for name in args.traces:
        trace = load_trace(name)
        profile = msgspec.structs.replace(
            load_profile(args.profile),
            rank=trace.rank.tolist(),
            confidence=trace.confidence.tolist(),
        )
        for batch in args.batches:
            print(
                f"| {name} | {batch} |",
                row(profile, Workload(batch), args.round_trip_ms),
                flush=True,
            )


if __name__ == "__main__":
    main()
