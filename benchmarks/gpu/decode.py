"""The whole engine decoding at a steady batch: synthetic on a GPU, or --emulated on none."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchmarks.gpu.experiments import EXPERIMENTS, PLAIN, Case
from benchmarks.rigs.common import save, spread
from benchmarks.rigs.emulated import EmulatedDrafter, EmulatedPair, connect
from benchmarks.rigs.entrants import DRIVER_SECONDS
from benchmarks.rigs.gpu import Synthetic, measure_drafter
from benchmarks.rigs.idle import IdleMeter
from benchmarks.rigs.shapes import SHAPES, config_of
from benchmarks.rigs.steady import Workload, run
from benchmarks.rigs.traces import load_trace
from spectre.engine.engine import Engine
from spectre.engine.process.loop import quiet_collector
from spectre.kernels.layout import BRANCHING_RING
from spectre.planner.profile import load_profile
from spectre.planner.steady import figures
from spectre.speculation.journal import WARM_UP

KEPT_DRAFTER_ROUNDS = 400  # of a run, for fitting a profile


class Bench:
    def __init__(self, args: argparse.Namespace, cases: set[Case]) -> None:
        self.emulated, self.trace = EmulatedDrafter(), load_trace()
        self.times, self._ring = None, 0
        if args.emulated:
            self.pair = EmulatedPair(load_profile(args.emulated), self.trace)
            self.times = self.pair.draft_times
        else:
            drafters = {case.drafter for case in cases if case.drafts}
            measures = "emulated" in drafters and not args.drafter_times
            loads = measures or "private" in drafters
            self.pair = Synthetic(self.trace, args.target, args.drafter if loads else None)
            layers = getattr(config_of(args.drafter), "layer_types", None) or ()
            self._ring = BRANCHING_RING if "linear_attention" in layers else 0
            if measures:
                self.times, error = measure_drafter(self.pair.draft_runner)
                print(
                    f"The emulated drafter's times fit the real one's within {error:.1%}",
                    flush=True,
                )
        if args.drafter_times:
            measured = load_profile(args.drafter_times).drafter
            self.times = msgspec.structs.replace(measured, host=DRIVER_SECONDS, host_per_row=0.0)

    def engine(self, case: Case) -> Engine:
        private = case.drafter == "private"
        addresses = () if private else (self.emulated.address,)
        options = {"connect": connect(addresses)}
        return self.pair.engine(options, private=private, drafter=addresses, policy=case.policy)

    @contextlib.contextmanager
    def drafter(self, case: Case) -> Iterator[None]:
        if case.drafts and case.drafter == "emulated":
            with self.emulated.lending(self.times, case.agreement_trace(), self._ring):
                yield
            return
        if case.drafts:
            self.pair.follow(case.agreement_trace())
        yield

    def measure(self, work: Workload, cases: list[Case], repeats: int) -> dict[Case, list[dict]]:
        engines = {case: self.engine(case) for case in [PLAIN, *cases]}
        meters = {case: IdleMeter(engine) for case, engine in engines.items()}
        runs: dict[Case, list[dict]] = {case: [] for case in engines}
        quiet_collector()
        for repeat in range(repeats):
            for case, engine in engines.items():
                with self.drafter(case), meters[case].timing_draft_prefills():
                    first, tokens = repeat * 1000, case.tokens(work)
                    rounds = run(
                        engine, self.trace, work, first, tokens=tokens, drafting=case.drafts
                    )
                lent = self.emulated.rounds if case.drafts and case.drafter == "emulated" else []
                lent = lent[:: len(lent) // KEPT_DRAFTER_ROUNDS + 1]
                result = {
                    "rounds": rounds,
                    "lent": [each for each in lent if each.mode != WARM_UP],
                    "choices": engine.stats.choices,
                }
                runs[case].append(result | figures(rounds)._asdict() | meters[case].take(rounds))
        for engine in engines.values():
            engine.close()
        return runs


def show(work: Workload, runs: dict[Case, list[dict]]) -> None:
    def over_plain(own: list[dict], key: str) -> str:
        return spread(a[key] / b[key] for a, b in zip(own, runs[PLAIN], strict=True))

    def percent(own: list[dict], key: str) -> str:
        return f"{spread((100 * each[key] for each in own), 1)}%"

    for case, own in runs.items():
        mean = {
            key: statistics.mean(each[key] for each in own)
            for key in ("decode", "round_ms", "length", "rollback")
        }
        choices = own[-1]["choices"]
        print(
            f"batch {work.batch}, context {work.context}, {case}: {over_plain(own, 'decode')},",
            f"with prefill {over_plain(own, 'overall')},",
            f"idle {percent(own, 'idle_unwaiting')} of the",
            f"{statistics.mean(each['unwaiting'] for each in own):.0%} of rounds with no wait,",
            f"{percent(own, 'idle_decoding')} of all, {percent(own, 'idle_overall')} with prefill;",
            *(f"{key} {value:.2f}" for key, value in mean.items()),
            choices.plan,
            *(f"{value:g}" for value in choices.chosen.values()),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--batches", type=int, nargs="+", help="run only these")
    parser.add_argument("--target", choices=SHAPES, default="32B")
    parser.add_argument("--drafter", choices=SHAPES, default="0.6B")
    parser.add_argument(
        "--emulated", metavar="PROFILE", help="pace the target too, by this profile"
    )
    parser.add_argument(
        "--drafter-times", metavar="PROFILE", help="pace the drafter by this, and do not time it"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    # Experiments with the same workload share its plain runs.
    wanted: dict[Workload, dict[Case, None]] = {}
    for name in args.experiments:
        for work, cases in EXPERIMENTS[name]:
            if work.batch in (args.batches or [work.batch]):
                wanted.setdefault(work, {}).update(dict.fromkeys(cases))
    bench = Bench(args, {case for cases in wanted.values() for case in cases})
    results = {"target": bench.pair.cost.measured, "drafter": bench.times, "cells": []}
    began = time.monotonic()
    for work, cases in wanted.items():
        runs = bench.measure(work, list(cases), args.repeats)
        show(work, runs)
        print(f"({time.monotonic() - began:.0f} s)", flush=True)
        results["cells"] += ({"workload": work, "case": case, "runs": runs[case]} for case in runs)
        save(args.out, msgspec.to_builtins(results))
    bench.emulated.close()


if __name__ == "__main__":
    main()
