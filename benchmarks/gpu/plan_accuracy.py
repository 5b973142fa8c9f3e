"""Fits a profile to some runs of `decode`, as `spectre bench` would, and predicts others."""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchmarks.gpu.experiments import AUTO, PLAIN, Case
from benchmarks.rigs.steady import Workload
from benchmarks.rigs.traces import MAIN
from spectre.planner.fit import fit_profile
from spectre.planner.fleet import Load, simulate
from spectre.planner.profile import Profile
from spectre.speculation.journal import WARM_UP, Round

FITTED_CASES = PLAIN, AUTO


def _cells(results: dict) -> Iterator[tuple[Workload, Case, list[dict]]]:
    """Those that the planner models: the usual context, and a drafter on a device of its own."""
    for cell in results["cells"]:
        work, case = Workload(*cell["workload"]), msgspec.convert(cell["case"], Case)
        if work.context == 512 and case.drafter == "emulated":
            yield work, case, cell["runs"]


def _warm_up(curve: dict[str, float]) -> list[Round]:
    return [Round(WARM_UP, seconds=seconds, tokens=int(size)) for size, seconds in curve.items()]


def fit(results: dict, batches: list[int], description: str) -> Profile:
    runs, lent = [_warm_up(results["target"])], _warm_up(results["drafter"]["curve"])
    for work, case, own in _cells(results):
        for run in own if work.batch in batches and case in FITTED_CASES else ():
            runs.append(msgspec.convert(run["rounds"], list[Round]))
            lent += msgspec.convert(run["lent"], list[Round])
    return fit_profile(description, runs, lent)


def predict(profile: Profile, work: Workload, case: Case) -> tuple[float, float]:
    if case.agreement is not None or case.trace != MAIN:
        trace = case.agreement_trace()
        rank, confidence = trace.rank.tolist(), trace.confidence.tolist()
        profile = msgspec.structs.replace(profile, rank=rank, confidence=confidence)
    round_trip = case.round_trip_ms / 1000
    load = Load(work.batch, work.prompt, work.answer, 0, round_trip, case.policy, case.depth)
    figures = simulate(profile, load, 1).target
    return figures.decode, figures.overall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from `decode --out`")
    parser.add_argument("--fit", type=int, nargs="+", default=[1, 32, 128], help="batches")
    parser.add_argument("--save", type=Path, help="for the profile")
    parser.add_argument("--description", default="")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())["results"]
    profile, errors = fit(results, args.fit, args.description), []
    if args.save:
        profile.save(args.save)
    for work, case, runs in _cells(results):
        if work.batch in args.fit and case in FITTED_CASES:
            continue
        measured = [statistics.mean(run[key] for run in runs) for key in ("decode", "overall")]
        predicted = predict(profile, work, case)
        errors.append([100 * (a / b - 1) for a, b in zip(predicted, measured, strict=True)])
        print(f"{work.batch} {case}: {errors[-1][0]:+.1f}%, with prefill {errors[-1][1]:+.1f}%")
    for label, own in zip(("decoding", "with prefill"), zip(*errors, strict=True), strict=True):
        sizes = sorted(map(abs, own))
        within = sum(size <= 10 for size in sizes)
        print(
            f"{label}: median error {statistics.median(sizes):.1f}%, largest {sizes[-1]:.1f}%; "
            f"{within} of {len(sizes)} within 10%"
        )


if __name__ == "__main__":
    main()
