"""Decoding through the whole engine: planted on one GPU, or with --paced on none.

Each experiment is BATCH[xCONTEXT]=CASE,CASE,... and is compared with plain decoding. A case is a
policy, then any of these:

    :3      drafts              @20     a paced drafter, this many ms away (else a private one)
    ~0.9    every position agrees by this chance      %0.1    --draft-context-keep
    !       run once, not --repeats times

Beside the policies there are `budget` (auto that always waits), `wait-or-go` (auto with one
outcome), and `dead` (a drafter that is down).
"""

import argparse
import contextlib
import re
import socket
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from benchmarks.gpu import steps as gpu_steps
from benchmarks.rigs.common import save, spread
from benchmarks.rigs.gpu import Planted, measure_drafter
from benchmarks.rigs.paced import PacedDrafter, PacedPair, connect
from benchmarks.rigs.planted import SHAPES, degraded, read_trace, with_agreement
from benchmarks.rigs.steady import Workload, run
from spectre.engine.engine import Engine
from spectre.engine.process.loop import quiet_collector
from spectre.planner.profile import load_profile
from spectre.planner.steady import figures
from spectre.planner.trace import Trace
from spectre.speculation.journal import WARM_UP
from spectre.speculation.policy.auto import Auto
from spectre.speculation.target.compression import AUTO_KEEP

ABLATIONS = {"budget": (), "wait-or-go": (1,)}
# By the share of the prompt that is kept: rag and summarization together, from `compression`.
AGREEMENT = {1.0: 0.735, AUTO_KEEP: 0.695, 0.1: 0.518}
_CASE = re.compile(r"([a-z-]+)(?::(\d+))?(?:@([\d.]+))?(?:~([\d.]+))?(?:%([\d.]+|auto))?(!)?")


class Case(NamedTuple):
    policy: str
    depth: int | None
    round_trip: float | None
    agreement: float | None
    keep: str | None
    once: bool

    @classmethod
    def parse(cls, text: str) -> "Case":
        if not (match := _CASE.fullmatch(text)):
            raise SystemExit(f"{text!r} is not a case")
        policy, depth, ms, agreement, keep, once = match.groups()
        round_trip, agreement = ms and float(ms) / 1000, agreement and float(agreement)
        return cls(policy, depth and int(depth), round_trip, agreement, keep, bool(once))

    def trace(self, recorded: Trace, *, cut: bool = False) -> Trace:
        if self.keep:
            auto = AUTO_KEEP if cut else 1.0
            return degraded(recorded, AGREEMENT[auto if self.keep == "auto" else float(self.keep)])
        return recorded if self.agreement is None else with_agreement(recorded, self.agreement)

    def tokens(self, work: Workload) -> int:
        """How many to measure. Fewer will do where the place in the trace does not matter."""
        if work.long:  # each run is to have as many prefills
            return work.tokens
        if self.policy in ("off", "dead"):
            return max(work.tokens // (4 if work.batch < 256 else 2), 100)
        if self.agreement == 0 or (self.round_trip or 0) > 0.05:
            return 288 if work.batch == 1 else work.tokens * 3 // 4
        return work.tokens if self.agreement is None else work.tokens * 3 // 4

    def ablate(self, engine: Engine) -> None:
        if self.policy in ABLATIONS:
            kind = type("Ablated", (Auto,), {"outcomes": ABLATIONS[self.policy]})
            engine.borrower.policy = kind(engine.borrower.policy.depth, engine.borrower.cost)

    @property
    def settings(self) -> dict[str, Any]:
        policy = "auto" if self.policy in (*ABLATIONS, "dead") else self.policy
        keep = self.keep or "auto"
        return {"policy": policy, "num_speculative_tokens": self.depth, "draft_context_keep": keep}


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.paced, self.trace = PacedDrafter(), read_trace(args.trace)
        if args.paced:
            self.planted = PacedPair(load_profile(args.paced), self.trace)
            self.times = self.planted.draft_times
        else:
            self.planted = Planted(self.trace, args.target, args.drafter)
            curve = self.planted.draft_cost.measured
            self.times, error = measure_drafter(self.planted.draft_runner, curve)
            print(f"The paced drafter's times fit the real one's within {error:.1%}", flush=True)
        self._unused = socket.socket()
        self._unused.bind(("127.0.0.1", 0))  # it never listens, so every connection is refused

    def engine(self, case: Case) -> Engine:
        address = None if case.round_trip is None else self.paced.address
        if case.policy == "dead":
            address = f"tcp://127.0.0.1:{self._unused.getsockname()[1]}"
        drafters = (address,) if address else ()
        private = not address and case.policy != "off"
        engine = self.planted.engine(private=private, drafter=drafters, **case.settings)
        case.ablate(engine)
        if address:
            connect(engine, address)
        return engine

    @contextlib.contextmanager
    def drafter(self, case: Case, trace: Trace) -> Iterator[None]:
        if case.round_trip is not None:
            with self.paced.lending(self.times, trace, case.round_trip):
                yield
            return
        if case.policy not in ("off", "dead"):
            self.planted.replant(trace)
        yield

    def experiment(self, work: Workload, names: list[str], repeats: int) -> dict[str, list[dict]]:
        cases = {name: Case.parse(name) for name in ["off", *names]}
        if names and all(name.endswith("!") for name in names):
            repeats = 1
        engines = {name: self.engine(case) for name, case in cases.items()}
        traces = {name: case.trace(self.trace) for name, case in cases.items()}
        runs: dict[str, list[dict]] = {name: [] for name in cases}
        quiet_collector()
        for repeat in range(repeats):
            for name, case in cases.items():
                if case.once and repeat:
                    continue
                engine, drafting = engines[name], case.policy not in ("off", "dead")
                if case.keep == "auto":  # the agreement to plant depends on what it will keep
                    traces[name] = case.trace(self.trace, cut=self._cuts(case, engine, work))
                with self.drafter(case, traces[name]):
                    rounds = run(
                        engine,
                        self.trace,
                        work,
                        repeat * 1000,
                        drafting=drafting,
                        tokens=case.tokens(work),
                        reopen=case.keep == "auto" and work.prompt > 1024,
                    )
                lent = self.paced.rounds[:: len(self.paced.rounds) // 400 + 1]
                choices = engine.borrower and engine.borrower.choices
                result = {
                    "rounds": rounds,
                    "choices": choices,
                    "agreement": (traces[name].rank == 0).mean().item(),
                }
                result["lent"] = [
                    each for each in lent if each.mode != WARM_UP and case.round_trip is not None
                ]
                runs[name].append(result | figures(rounds)._asdict())
        for engine in engines.values():
            engine.close()
        return runs

    def _cuts(self, case: Case, engine: Engine, work: Workload) -> bool:
        if work.prompt <= 1024:
            return False
        if not hasattr(engine, "cuts"):
            cuts, close = [], engine.borrower.roster.close
            engine.borrower.roster.close = lambda s: (cuts.append(s.cut.dropped > 0), close(s))
            with self.drafter(case, case.trace(self.trace)):
                run(engine, self.trace, work, 0, tokens=1, reopen=True)
            engine.cuts = statistics.mean(cuts[-work.batch :]) > 0.5
        return engine.cuts


def show(label: str, runs: dict[str, list[dict]]) -> None:
    for name, own in runs.items():
        pairs = [(each, runs["off"][index]) for index, each in enumerate(own)]
        mean = {
            key: statistics.mean(each[key] for each in own)
            for key in ("length", "rollback", "idle")
        }
        choices = own[-1]["choices"]
        print(
            f"{label} {name}: {spread((a['decode'] / b['decode'] for a, b in pairs), 3)}, "
            f"with prefill {statistics.median(a['overall'] / b['overall'] for a, b in pairs):.2f}, "
            f"{statistics.median(each['round_ms'] for each in own):.2f} ms, "
            + " ".join(f"{key} {value:.3f}" for key, value in mean.items()),
            *([choices.plan, *choices.chosen.values()] if choices else []),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("trace", type=Path, help="JSONL with `rank` and `confidence` lists")
    parser.add_argument("experiments", nargs="+")
    parser.add_argument("--target", choices=SHAPES, default="32B")
    parser.add_argument("--drafter", choices=SHAPES, default="0.6B")
    parser.add_argument("--paced", metavar="PROFILE", help="pace the target too, by this profile")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", action="store_true", help="run `gpu_steps` on the same load")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    bench, began = Bench(args), time.monotonic()
    if args.steps:
        gpu_steps.report(bench.planted)
    results = {"target": bench.planted.cost.measured, "drafter": bench.times, "experiments": []}
    for experiment in args.experiments:
        label, _, names = experiment.partition("=")
        work = Workload(*map(int, label.split("x")))
        runs = bench.experiment(work, names.split(",") if names else [], args.repeats)
        show(label, runs)
        print(f"({time.monotonic() - began:.0f} s)")
        results["experiments"].append({"workload": work, "runs": runs})
        save(args.out, msgspec.to_builtins(results))
    bench.paced.close()


if __name__ == "__main__":
    main()
